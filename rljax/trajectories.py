"""Responses and groups, finished or not: what the scheduler holds and the learner trains on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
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


class Prompt(NamedTuple):
    task: int
    row: int
    token_ids: Sequence[int]


class Episode(NamedTuple):
    """What a response has besides its tokens, where something can answer it. JSON holds it."""

    limit: int  # The most tokens that the response may have.
    results: dict[str, Any]  # Of the plain tools' finished calls, by place in the awaited turn.
    opening: str = ""  # What the environment added to the prompt.
    messages: Sequence[Mapping[str, Any]] = ()  # Those after the prompt.
    is_waiting: bool = False  # A turn has ended, and has no answer yet.
    is_out_of_turns: bool = False
    calls: int = 0
    errors: Sequence[str] = ()  # Of the calls that failed.
    seconds: float = 0.0  # Spent waiting.
    reward: float | None = None  # The environment's own.
    reward_error: str = ""
    saved: Any = None  # The environment as the last answer left it, if it can be saved.

    @property
    def turns(self) -> int:
        return sum(message["role"] == "assistant" for message in self.messages)


def _column(name: str, meaning: str) -> Any:
    return property(lambda response: response.columns[name], doc=meaning)


@dataclass(eq=False)
class Response:
    """Named columns, each with a value for every token.

    Tokens are only ever appended, so a view of a column stays as it is.
    """

    columns: dict[str, np.ndarray] = field(
        default_factory=lambda: {name: np.empty(0, dtype) for name, dtype in COLUMNS.items()}
    )
    finished: bool = False
    truncated: bool = False
    detokenize: Callable[[list[int]], str] | None = field(default=None, repr=False)
    episode: Episode | None = field(default=None, repr=False)
    actor: Any = field(default=None, repr=False)  # It runs the episode's environment.

    token_ids = _column("token_ids", "With the end token, unless the response is truncated.")
    logprobs = _column("logprobs", "The sampler's, at its temperature.")
    entropy = _column("entropy", "Of the distribution from which each token was drawn.")
    versions = _column("versions", "The steps that the weights had taken, at each token.")
    written = _column("written", "True where the model wrote the token. Only those are trained.")

    def __post_init__(self) -> None:
        self._room: dict[str, np.ndarray] = {}  # The longer arrays of which columns are views.

    def __len__(self) -> int:
        return len(self.columns["token_ids"])

    @property
    def length(self) -> int:
        """The tokens that the model wrote."""
        return int(np.count_nonzero(self.written))

    @property
    def turn_start(self) -> int:
        """The place after the last token that the model didn't write."""
        return 0 if self.written.all() else len(self) - int(self.written[::-1].argmin())

    @property
    def messages(self) -> list[Mapping[str, Any]]:
        """The model's turns, and the answers to them."""
        if self.episode:
            return list(self.episode.messages)
        return [{"role": "assistant", "content": self.text}]

    @property
    def environment(self) -> Any:
        return self.actor.environment if self.actor else None

    @property
    def text(self) -> str:
        """Of all the tokens but the end token, whoever wrote them."""
        assert self.detokenize, "Only a response that a policy has handed out has a text."
        return self.detokenize(self.token_ids.tolist())

    def extend(self, values: Any) -> None:
        """Appends `values[name]` to each column."""
        old = len(self)
        new = old + len(values["token_ids"])
        for name, column in self.columns.items() if new > old else ():
            room = self._room.get(name)
            if room is None or column.base is not room or new > len(room):
                room = self._room[name] = np.empty(new + old, column.dtype)
                room[:old] = column
            room[old:new] = values[name]
            self.columns[name] = room[:new]

    def add_unwritten(self, tokens: Tokens) -> None:
        self.extend(dict.fromkeys(COLUMNS, 0) | {"token_ids": tokens, "versions": -1})

    def snapshot(self) -> "Response":
        return replace(self, columns=dict(self.columns))


@dataclass(eq=False)
class Group:
    """The responses to one prompt. Groups are numbered in the order in which they were drawn."""

    number: int
    prompt: Prompt
    responses: list[Response]
    # A policy fills these in as it hands the group out.
    row: Mapping[str, Any] = field(default_factory=dict)
    temperature: float | None = None
    long_rope: bool | None = None  # Whether the sampler changed to LongRoPE's long factors.
    # And a run, these: a value for each response.
    rewards: dict[str, np.ndarray] = field(default_factory=dict)
    advantages: np.ndarray | None = None

    @property
    def finished(self) -> bool:
        return all(response.finished for response in self.responses)

    @property
    def token_count(self) -> int:
        return sum(response.length for response in self.responses)

    @property
    def oldest_version(self) -> int | None:
        begun = (r for r in self.responses if r.written.any())
        return min((int(r.versions[r.written.argmax()]) for r in begun), default=None)

    def snapshot(self) -> "Group":
        """The group as it is now, whatever is added later. No token is copied."""
        return replace(self, responses=[response.snapshot() for response in self.responses])


def given(tokens: Tokens, logprobs: Sequence[float] | np.ndarray | float = 0.0) -> Response:
    """A finished response that wasn't sampled here."""
    values = {"token_ids": tokens, "logprobs": logprobs, "written": True}
    columns = {name: np.full(len(tokens), values.get(name, 0), COLUMNS[name]) for name in COLUMNS}
    return Response(columns, finished=True)


class SchedulerState(NamedTuple):
    """What a scheduler needs to continue after a step, and so what a checkpoint holds of it."""

    version: int  # Of the weights, which is the number of steps taken.
    next_number: int  # For the next group that is drawn.
    groups: list[Group]  # Those that have been drawn, but haven't trained.
