"""Prompts, responses and groups: the data that the sampler produces and the learner trains on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import numpy as np

Tokens = Sequence[int] | np.ndarray

# The columns that every response has. A log-prob or entropy is NaN where the engine gave none.
COLUMNS: dict[str, Any] = {
    "token_ids": np.int32,
    "logprobs": np.float32,
    "entropy": np.float32,
    "versions": np.int32,
    "written": np.bool_,
}
# Under router replay, a response also has this column, [T, layers × experts per token], in uint8
# for up to 256 experts. Row t has the experts of the token before t, whose output drew token t. A
# row of zeros means that they aren't known. The sampler's `Recorder` writes the rows of decoded
# tokens, and `Group.set_experts` those of prefilled ones. The learner packs the column into
# `Batch.experts`, and `replay_routes` in models/experts.py routes by it.
EXPERTS = "experts"
# `Policy.assess` and a critic's update add these columns.
MODEL_COLUMNS = ("values", "returns", "teacher_logprobs", "ref_logprobs")


class Prompt(NamedTuple):
    """A tokenized prompt, with the place of the data row that it came from."""

    task: int  # The task's index in the run.
    row: int  # The row's index in that task's data.
    token_ids: Sequence[int]


class Episode(NamedTuple):
    """The state of a multi-turn response, in which tools or an environment answer the model.

    Checkpoints store these fields by name, as JSON.
    """

    limit: int  # The most tokens that the response may have.
    # The function calls of the waiting turn that have finished: [text, has_failed] by call index.
    results: dict[str, Any]
    opening: str = ""  # The text that the environment's `reset` added to the prompt.
    messages: Sequence[Mapping[str, Any]] = ()  # The conversation after the prompt.
    is_waiting: bool = False  # The model's turn has ended, and has no answer yet.
    is_out_of_turns: bool = False  # The episode was ended by `rollout.max_turns`.
    calls: int = 0  # Of tools, and of the environment's `respond`.
    errors: Sequence[str] = ()  # One for each call that failed.
    seconds: float = 0.0  # The time spent waiting for answers.
    reward: float | None = None  # From the environment's `get_reward`.
    reward_error: str = ""  # Why `get_reward` gave no reward.
    saved: Any = None  # The environment's state after the last answer, if it can be saved.

    @property
    def turns(self) -> int:
        """The number of turns that the model has taken."""
        return sum(message["role"] == "assistant" for message in self.messages)


def _column(name: str, doc: str) -> Any:
    """Makes a property that reads one of a response's columns."""
    return property(lambda response: response.columns[name], doc=doc)


@dataclass(eq=False)
class Response:
    """A response, finished or not, as named columns that each have one value for every token.

    Tokens are only ever appended, so a view of a column never changes.
    """

    columns: dict[str, np.ndarray] = field(
        default_factory=lambda: {name: np.empty(0, dtype) for name, dtype in COLUMNS.items()}
    )
    finished: bool = False
    truncated: bool = False  # The response was cut off by the token limit.
    detokenize: Callable[[list[int]], str] | None = field(default=None, repr=False)
    episode: Episode | None = field(default=None, repr=False)
    environment_handle: Any = field(default=None, repr=False)  # An EnvironmentHandle.
    temperature: float | None = field(default=None, repr=False)  # The sampling temperature.

    token_ids = _column("token_ids", "The token ids, with the end token unless truncated.")
    logprobs = _column("logprobs", "The sampler's log-prob of each token, at its temperature.")
    entropy = _column("entropy", "The entropy of the distribution that each token was drawn from.")
    versions = _column("versions", "The version (step count) of the weights at each token.")
    written = _column(
        "written",
        "The loss mask (verl's `response_mask`, TRL's `completion_mask`): true where the model "
        "wrote the token, and false in a prefix, a tool's result or an environment's reply.",
    )

    def __post_init__(self) -> None:
        # Each column is a view of a longer buffer, so that appending seldom copies it.
        self._buffers: dict[str, np.ndarray] = {}

    def __len__(self) -> int:
        return len(self.columns["token_ids"])

    def __getitem__(self, index: slice) -> "Response":
        """Returns a copy of the first n tokens with their columns, for `response[:n]`."""
        if not isinstance(index, slice) or index.start or index.step not in (None, 1):
            raise TypeError("Only a response's start can be taken, as response[:n].")
        columns = {name: np.array(column[index]) for name, column in self.columns.items()}
        if len(columns["token_ids"]) == len(self):
            whole = replace(self, columns=columns)
            vars(whole).update(added_attributes(self))
            return whole
        return Response(columns, detokenize=self.detokenize, temperature=self.temperature)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """Has NumPy take a response for one object, as in `rng.choice`, and not for a sequence."""
        array = np.empty((), object)
        array[()] = self
        return array

    @property
    def length(self) -> int:
        """The number of tokens that the model wrote."""
        return int(np.count_nonzero(self.written))

    @property
    def turn_start(self) -> int:
        """The index at which the last turn starts: after the last token that isn't `written`."""
        if self.written.all():
            return 0
        return len(self) - int(self.written[::-1].argmin())

    @property
    def messages(self) -> list[Mapping[str, Any]]:
        """The model's turns and the answers to them, as chat messages."""
        if self.episode:
            return list(self.episode.messages)
        return [{"role": "assistant", "content": self.text}]

    @property
    def environment(self) -> Any:
        """The episode's environment object, or None."""
        return self.environment_handle.environment if self.environment_handle else None

    @property
    def text(self) -> str:
        """The text of all the tokens, whoever wrote them, without the final end token."""
        assert self.detokenize, "Only a response that a policy has handed out has a text."
        return self.detokenize(self.token_ids.tolist())

    def extend(self, values: Any) -> None:
        """Appends `values[name]` to each column that `values` has, and zeros to any other."""
        given = values.dtype.names if isinstance(values, np.ndarray) else values
        start = len(self)
        end = start + len(values["token_ids"])
        if end == start:
            return
        for name, column in self.columns.items():
            buffer = self._buffers.get(name)
            # A user may have replaced the column with an array that isn't a view of the buffer.
            if buffer is None or column.base is not buffer or end > len(buffer):
                buffer = np.empty((end + start, *column.shape[1:]), column.dtype)
                buffer[:start] = column
                self._buffers[name] = buffer
            buffer[start:end] = values[name] if name in (given or ()) else 0
            self.columns[name] = buffer[:end]

    def add_unwritten(self, tokens: Tokens) -> None:
        """Appends tokens that the model didn't write, such as a tool's result."""
        self.extend(dict.fromkeys(COLUMNS, 0) | {"token_ids": tokens, "versions": -1})

    def snapshot(self) -> "Response":
        """Returns a copy that later tokens won't reach. No token is copied."""
        return replace(self, columns=dict(self.columns))


@dataclass(eq=False)
class Group:
    """The responses to one prompt. Groups are numbered in the order in which they were drawn."""

    number: int
    prompt: Prompt
    responses: list[Response]
    # `Policy` fills these in when it returns the group.
    row: Mapping[str, Any] = field(default_factory=dict)
    temperature: float | None = None
    long_rope: bool | None = None  # Whether the sampler changed to LongRoPE's long factors.
    # The training loop fills these in. Each array has a value for each response.
    rewards: dict[str, np.ndarray] = field(default_factory=dict)
    advantages: np.ndarray | None = None
    prefix_length: int = 0  # The tokens at the start of every response that were given.
    # Under router replay, the experts of each of the prompt's tokens but the last.
    prompt_experts: np.ndarray | None = field(default=None, repr=False)

    @property
    def finished(self) -> bool:
        return all(response.finished for response in self.responses)

    @property
    def token_count(self) -> int:
        """The number of tokens that the model wrote, in all the responses."""
        return sum(response.length for response in self.responses)

    @property
    def oldest_version(self) -> int | None:
        """The oldest weights' version among the sampled tokens, or None if there are none."""
        first_versions = (
            int(response.versions[response.written.argmax()])
            for response in self.responses
            if response.written.any()
        )
        return min(first_versions, default=None)

    def known_experts(self, response: Response, empty_experts: np.ndarray) -> np.ndarray:
        """Returns a new array of the prompt's experts and then the response's, or zeros for them.

        Args:
            empty_experts: the column `experts` for no tokens, which gives the dtype and width.
        """

        def or_zeros(known: np.ndarray | None, length: int) -> np.ndarray:
            shape = (length, empty_experts.shape[1])
            if known is None or known.shape != shape:  # It may have come from another model.
                return np.zeros(shape, empty_experts.dtype)
            return known

        prompt = or_zeros(self.prompt_experts, len(self.prompt.token_ids) - 1)
        return np.concatenate([prompt, or_zeros(response.columns.get(EXPERTS), len(response))])

    def set_experts(self, response: Response, experts: np.ndarray) -> None:
        """Stores an array like that of `known_experts`. A snapshot keeps the arrays that it has."""
        prompt_rows = len(self.prompt.token_ids) - 1
        self.prompt_experts = experts[:prompt_rows].copy()
        response.columns[EXPERTS] = experts[prompt_rows:].copy()

    def snapshot(self) -> "Group":
        """Returns a copy that later tokens won't reach. No token is copied."""
        return replace(self, responses=[response.snapshot() for response in self.responses])


def added_attributes(record: Group | Response) -> dict[str, Any]:
    """Returns the attributes that a user has set on a group or a response, such as a priority."""
    usual = {"_buffers", *(declared.name for declared in fields(record))}
    return {name: value for name, value in vars(record).items() if name not in usual}


def response_from_tokens(
    tokens: Tokens, logprobs: Sequence[float] | np.ndarray | float = 0.0
) -> Response:
    """Makes a finished response from tokens that weren't sampled here. All count as `written`."""
    values = {"token_ids": tokens, "logprobs": logprobs, "written": True}
    columns = {name: np.full(len(tokens), values.get(name, 0), COLUMNS[name]) for name in COLUMNS}
    return Response(columns, finished=True)


class SchedulerState(NamedTuple):
    """What a scheduler needs to continue after a step, and so what a checkpoint holds of it."""

    version: int  # Of the weights, which is the number of steps taken.
    next_number: int  # For the next group that is drawn.
    groups: list[Group]  # Those that have been drawn, but haven't trained.
    schedule: Any = None  # The schedule's own state as JSON, or None for the one it begins with.
    # If the next step's batch has been sampled ahead: its groups' numbers, and the work they took.
    chosen: Sequence[int] = ()
    counters: Mapping[str, Any] | None = None
