"""What the scheduler needs of an engine, and what a dispatch gives back."""

from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import NamedTuple, Protocol

import numpy as np

from rljax.trajectories import Group, Response, Tokens

# What the scheduler needs of an engine, and what a dispatch gives back.

RequestId = tuple[int, int]  # A group's number, and a response's index in it.


class Decoded(NamedTuple):
    """What one dispatch added to the responses in some slots."""

    slots: np.ndarray  # [N]
    counts: np.ndarray  # [N]: how many of each row's tokens are real.
    token_ids: np.ndarray  # [N, W], like the next two.
    logprobs: np.ndarray
    entropy: np.ndarray
    ended: np.ndarray  # [N]: the last token is an end token.

    @classmethod
    def empty(cls) -> "Decoded":
        rows, table = np.zeros(0, int), np.zeros((0, 0), int)
        return cls(rows, rows, table, table, table, rows > 0)


class EngineInterface(Protocol):
    slots: int
    ahead: int  # The dispatches to queue before the oldest is collected.

    def start(
        self, slot: int, identity: RequestId, prompt: Tokens, so_far: Tokens, max_tokens: int
    ) -> int | None:
        """Starts or resumes a response in a free slot.

        Returns the number of tokens prefilled, or None if it must wait for others to end.
        """

    def stop(self, slot: int) -> None:
        """Frees a slot. Its tokens that aren't collected yet never will be."""

    def park(self, slot: int, identity: RequestId, length: int) -> None:
        """Frees a slot, but may keep the cache of its `length` tokens for the next `start`."""

    def free_parked(self, identity: RequestId) -> None:
        """Drops a parked response's cache, if it still has one."""

    def preemption_candidates(self) -> list[int]:
        """Slots of which one must stop before the next dispatch, or none if the cache has room."""

    def dispatch(self, max_steps: int) -> int:
        """Queues a few decode steps of the running slots, and returns how many at most."""

    def collect(self) -> Decoded:
        """Waits for the oldest dispatch."""


# What the scheduler needs of whoever answers the model's turns, and who is waiting for one.

# It is worked out on other threads, but only the scheduler's may change a response.
Change = Callable[[], None]

_GRACE_SECONDS = 0.005  # A quick tool then doesn't miss the next dispatch.


class EnvironmentRunner(Protocol):
    def needs_opening(self, group: Group) -> bool: ...

    def open(self, group: Group) -> Future[Change]:
        """The change gives the group its prompt, and each response an episode."""

    def answer(self, group: Group, response: Response) -> Future[Change]:
        """The change adds the answer to a turn, or finishes the response."""

    def resume(self, group: Group) -> bool:
        """Whether a saved group can go on. Otherwise it starts over."""

    def end_batch(self) -> None:
        """Is called before a batch is handed over, and raises if all calls keep failing."""

    def close(self, groups: list[Group]) -> None:
        """Frees what their episodes hold."""


class PendingToolCalls:
    def __init__(self) -> None:
        self._inside: dict[Future[Change], list[RequestId]] = {}
        self._newcomers: list[Future[Change]] = []

    def __bool__(self) -> bool:
        return bool(self._inside)

    def __iter__(self) -> Iterator[RequestId]:
        return (identity for own in self._inside.values() for identity in own)

    def add(self, future: Future[Change], identities: list[RequestId]) -> None:
        self._inside[future] = identities
        self._newcomers.append(future)

    def wait(self, seconds: float) -> None:
        wait(self._inside, seconds, FIRST_COMPLETED)

    def pop_completed(self) -> Iterator[RequestId]:
        """Makes the changes that are ready, and yields whose they were."""
        if self._newcomers:
            wait(self._newcomers, _GRACE_SECONDS)
            self._newcomers = []
        for future in [future for future in self._inside if future.done()]:
            future.result()()
            yield from self._inside.pop(future)

    def clear(self) -> None:
        for future in self._inside:
            future.cancel()
        self._inside, self._newcomers = {}, []
