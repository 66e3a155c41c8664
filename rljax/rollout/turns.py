"""What the scheduler needs of whoever answers the model's turns, and who is waiting for one."""

from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Protocol

from rljax.rollout.dispatches import Identity
from rljax.trajectories import Group, Response

# It is worked out on other threads, but only the scheduler's may change a response.
Change = Callable[[], None]

_GRACE_SECONDS = 0.005  # A quick tool then doesn't miss the next dispatch.


class Partner(Protocol):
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


class WaitingRoom:
    def __init__(self) -> None:
        self._inside: dict[Future[Change], list[Identity]] = {}
        self._newcomers: list[Future[Change]] = []

    def __bool__(self) -> bool:
        return bool(self._inside)

    def __iter__(self) -> Iterator[Identity]:
        return (identity for own in self._inside.values() for identity in own)

    def add(self, future: Future[Change], identities: list[Identity]) -> None:
        self._inside[future] = identities
        self._newcomers.append(future)

    def wait(self, seconds: float) -> None:
        wait(self._inside, seconds, FIRST_COMPLETED)

    def leave(self) -> Iterator[Identity]:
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
