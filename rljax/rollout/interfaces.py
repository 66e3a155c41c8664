"""What the scheduler works with: an engine, prompts, an environment and pending tool calls."""

from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, NamedTuple, Protocol

import numpy as np

from rljax.trajectories import Group, Prompt, Response, Tokens

RequestId = tuple[int, int]  # A group's number, and a response's index in it.
# Tools run on other threads, but only the scheduler's thread may change a response. So a tool's
# future gives a function that makes the change, and the scheduler calls it.
Change = Callable[[], None]

_GRACE_SECONDS = 0.005  # The wait for a new call, so a quick tool doesn't miss the next dispatch.


class Decoded(NamedTuple):
    """The tokens that one dispatch added to the responses in N slots."""

    slots: np.ndarray  # [N]
    counts: np.ndarray  # [N]: how many of each row's tokens are real.
    token_ids: np.ndarray  # [N, W], like the next two.
    logprobs: np.ndarray
    entropy: np.ndarray
    ended: np.ndarray  # [N]: the last token is an end token.
    experts: np.ndarray | None = None  # [N, W, ...], under router replay.

    @classmethod
    def empty(cls) -> "Decoded":
        return cls(
            slots=np.zeros(0, int),
            counts=np.zeros(0, int),
            token_ids=np.zeros((0, 0), int),
            logprobs=np.zeros((0, 0), int),
            entropy=np.zeros((0, 0), int),
            ended=np.zeros(0, bool),
        )


class ExpertRecord(NamedTuple):
    """The experts of the tokens that a starting request may have to prefill, for router replay.

    `Engine.start` takes it as one more argument. The prefill keeps the experts that are known, so
    a preempted response goes on as it began, and fills in the rest.
    """

    experts: np.ndarray  # A row for each token of the prompt and the response but the last.
    on_prefilled: Callable[[np.ndarray], None]  # It gets that array once it has been filled in.


class PromptSource(Protocol):
    """The endless sequence of prompts that a schedule draws from."""

    @property
    def longest(self) -> int:
        """The most tokens that a prompt can have."""

    def draw(self, number: int, step: int) -> Prompt:
        """Returns the prompt of the group with this number."""

    def state(self) -> Any:
        """Returns what `restore` needs to undo the draws that follow."""

    def restore(self, state: Any) -> None:
        """Goes back to `state`."""


class EngineInterface(Protocol):
    """Decodes one request in each of its slots. `Engine` and `ExternalEngine` implement it."""

    slots: int
    dispatches_ahead: int  # How many to queue before the oldest is collected.

    def start(
        self, slot: int, request: RequestId, prompt: Tokens, so_far: Tokens, max_tokens: int
    ) -> int | None:
        """Starts a request in a free slot, or resumes one whose response has the tokens `so_far`.

        Returns the number of tokens prefilled, or None if the KV cache has no room.
        """

    def stop(self, slot: int) -> None:
        """Frees a slot and its KV cache. Its tokens that aren't collected yet are dropped."""

    def park(self, slot: int, request: RequestId, length: int) -> None:
        """Frees a slot, but may keep the KV cache of its `length` tokens for the next `start`."""

    def free_parked(self, request: RequestId) -> None:
        """Frees a parked request's KV cache, if it still has one."""

    def make_room_for_dispatch(self) -> list[int]:
        """Returns slots of which one must be preempted, or none if the next dispatch has room."""

    def dispatch(self, max_steps: int) -> int:
        """Queues a few decode steps of the running slots, and returns how many at most."""

    def collect(self) -> Decoded:
        """Waits for the oldest dispatch, and returns its tokens."""


class EnvironmentRunner(Protocol):
    """Answers the model's turns with tools or environments. See tools/episodes.py."""

    def needs_opening(self, group: Group) -> bool:
        """Returns whether `open` must be called before the group's responses can start."""

    def open(self, group: Group) -> Future[Change]:
        """Begins a group's episodes. The change sets its prompt, and each response's episode."""

    def answer(self, group: Group, response: Response) -> Future[Change]:
        """Runs a turn's tool calls. The change appends their results, or finishes the response."""

    def poll(self) -> None:
        """Completes the futures whose answers have come from other hosts."""

    def resume(self, group: Group) -> bool:
        """Restores a checkpointed group's environments. Returns False if it must start over."""

    def end_batch(self) -> None:
        """Raises if all the tool calls keep failing. It is called before a batch is handed over."""

    def close(self, groups: list[Group]) -> None:
        """Closes the environments of the groups' episodes."""


class PendingToolCalls:
    """The requests that are waiting for a tool, or for their environment to open."""

    def __init__(self) -> None:
        self._requests: dict[Future[Change], list[RequestId]] = {}
        self._just_added: list[Future[Change]] = []

    def __bool__(self) -> bool:
        return bool(self._requests)

    def __iter__(self) -> Iterator[RequestId]:
        return (request for requests in self._requests.values() for request in requests)

    def add(self, future: Future[Change], requests: list[RequestId]) -> None:
        self._requests[future] = requests
        self._just_added.append(future)

    def wait(self, seconds: float) -> None:
        """Waits until any call has completed, or for `seconds` at most."""
        wait(self._requests, seconds, FIRST_COMPLETED)

    def pop_completed(self) -> Iterator[RequestId]:
        """Applies the change of each completed call, and yields the requests that waited for it."""
        if self._just_added:
            wait(self._just_added, _GRACE_SECONDS)
            self._just_added = []
        completed = [future for future in self._requests if future.done()]
        for future in completed:
            apply_change = future.result()
            apply_change()
            yield from self._requests.pop(future)

    def clear(self) -> None:
        """Cancels every pending call."""
        for future in self._requests:
            future.cancel()
        self._requests = {}
        self._just_added = []
