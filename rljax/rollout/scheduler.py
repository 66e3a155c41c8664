"""Decides which responses decode, and which groups train. Host code only: no JAX.

The three schedules are settings of one loop. See docs/rollouts.md.
"""

import heapq
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from rljax.buckets import ceil_div
from rljax.config import RolloutConfig
from rljax.rollout import buffer
from rljax.rollout.buffer import Group, Piece, Prompt, Response

Identity = tuple[int, int]  # A group's number, and a response's index in it.


class Sampler(Protocol):
    """What the scheduler needs of an engine."""

    slots: int

    def fits(self, lengths: Iterable[int]) -> bool:
        """Whether the cache lets sequences of these lengths take one more dispatch."""

    def start(
        self,
        slot: int,
        identity: Identity,
        prompt: Sequence[int],
        so_far: Sequence[int],
        max_tokens: int,
    ) -> int:
        """Starts or resumes a response in a free slot. Returns the number of tokens prefilled."""

    def stop(self, slot: int) -> None:
        """Frees a slot."""

    def decode(self, max_steps: int) -> dict[int, Piece]:
        """One dispatch: the new tokens of each running slot."""


@dataclass
class Counters:
    decode_steps: int = 0
    generated_tokens: int = 0
    discarded_tokens: int = 0
    reprefilled_tokens: int = 0


class Scheduler:
    def __init__(
        self,
        config: RolloutConfig,
        sampler: Sampler,
        next_prompt: Callable[[], Prompt],
        *,
        on_finished: Callable[[Group], None] = lambda group: None,
        on_dispatch: Callable[[Counters], None] = lambda counters: None,
    ) -> None:
        self._config, self._sampler, self._next_prompt = config, sampler, next_prompt
        self._on_finished, self._on_dispatch = on_finished, on_dispatch
        self._cohort = config.prompts * config.cohort_batches
        self._next_number = 0
        self._waiting: list[Identity] = []  # A heap: the oldest group goes first.
        self._running: dict[int, Identity] = {}
        self._deadlines: dict[int, int] = {}  # The last version that may train each begun group.
        self._ready: set[int] = set()
        self.groups: dict[int, Group] = {}
        self.version = 0
        self.counters = Counters()

    def take(self, count: int) -> list[Group]:
        """Decodes until `count` groups can train, and hands them over in the order drawn."""
        while (chosen := self._choose(count)) is None:
            self._load(count - len(self.groups))
            self._fill_slots(count)
            if self._config.schedule == "segment":
                self._decode_segment()
            else:
                self._dispatch(self._config.max_new_tokens)
        for number in chosen:
            self._ready.remove(number)
            del self._deadlines[number]
        return [self.groups.pop(number) for number in sorted(chosen)]

    def advance(self) -> Counters:
        """Ends a step, after which the weights change. Returns the step's counters."""
        self.version += 1
        if self._config.max_staleness == 0 or not self._config.keep_cache:
            for slot in list(self._running):
                self._pause(slot)
        if self._config.max_staleness == 0:
            for group in self.groups.values():
                self.counters.discarded_tokens += group.token_count
                group.responses = [Response() for _ in group.responses]
            self._reindex()
        counters, self.counters = self.counters, Counters()
        return counters

    def state(self) -> dict[str, Any]:
        groups = buffer.to_json(self.groups.values())
        return {"version": self.version, "next_number": self._next_number, "groups": groups}

    def restore(self, state: dict[str, Any]) -> None:
        self.version, self._next_number = state["version"], state["next_number"]
        self.groups = {group.number: group for group in buffer.from_json(state["groups"])}
        self._reindex()
        for number in sorted(self._ready):
            self._on_finished(self.groups[number])

    def _reindex(self) -> None:
        self._waiting, self._ready, self._deadlines = [], set(), {}
        for number, group in self.groups.items():
            self._waiting += [(number, i) for i, r in enumerate(group.responses) if not r.finished]
            if group.finished:
                self._ready.add(number)
            if (oldest := group.oldest_version) is not None:
                self._deadlines[number] = oldest + self._config.max_staleness

    def _choose(self, count: int) -> set[int] | None:
        """The shortest ready groups whose training lets every other one meet its deadline."""
        if len(self._ready) < count:
            return None
        ready = sorted(self._ready, key=lambda number: (self.groups[number].token_count, number))
        chosen: set[int] = set()
        # With a limit of 0 nothing is waited for: what isn't trained now is sampled again.
        for deadline in sorted(set(self._deadlines.values()) if self._config.max_staleness else ()):
            due = {n for n, last in self._deadlines.items() if last <= deadline} - chosen
            later_places = (deadline - self.version) * self._config.prompts
            needed = max(len(due) - later_places, 0)
            candidates = [number for number in ready if number in due]
            if len(candidates) < needed:
                return None
            chosen.update(candidates[:needed])
        others = [number for number in ready if number not in chosen]
        return chosen.union(others[: count - len(chosen)])

    def _load(self, groups: int) -> None:
        """Draws at least that many prompts: whole cohorts, under the sorted schedule."""
        if self._config.schedule == "sorted":
            groups = ceil_div(groups, self._cohort) * self._cohort
        for number in range(self._next_number, self._next_number + groups):
            members = range(self._config.group_size)
            self.groups[number] = Group(number, self._next_prompt(), [Response() for _ in members])
            for member in members:
                heapq.heappush(self._waiting, (number, member))
            self._next_number += 1

    def _may_load_ahead(self) -> bool:
        config = self._config
        if config.schedule == "sync" or (
            config.schedule == "sorted" and not config.overlap_cohorts
        ):
            return False
        # With no deadline to force it in, a long group would lose to new short ones for ever.
        return config.max_staleness > 0 or self._next_number - min(self.groups) < 2 * self._cohort

    def _fill_slots(self, count: int) -> None:
        # Begin no more groups than this step and the next ones can train in time.
        places = count + self._config.prompts * self._config.max_staleness
        for slot in sorted(set(range(self._sampler.slots)) - set(self._running)):
            if not self._waiting and self._may_load_ahead():
                self._load(1)
            if not self._waiting:
                return
            number, _ = identity = self._waiting[0]
            begins = number not in self._deadlines
            if begins and self._config.max_staleness and len(self._deadlines) >= places:
                return
            if self._running and not self._has_room_for(identity):
                return
            self._running[slot] = heapq.heappop(self._waiting)
            self._deadlines.setdefault(number, self.version + self._config.max_staleness)
            so_far = self._response(identity).tokens
            allowed = self._config.max_new_tokens - len(so_far)
            prompt = self.groups[number].prompt.tokens
            prefilled = self._sampler.start(slot, identity, prompt, so_far, allowed)
            self.counters.reprefilled_tokens += prefilled if so_far else 0

    def _has_room_for(self, identity: Identity) -> bool:
        # Asking for room to grow keeps a response from being paused as soon as it has started.
        lengths = map(self._length, [*self._running.values(), identity])
        return self._sampler.fits(length + length // 4 for length in lengths)

    def _decode_segment(self) -> None:
        steps = ceil_div(self._config.max_new_tokens, self._config.segments)
        while self._running and steps > 0:
            steps -= self._dispatch(steps)

    def _dispatch(self, max_steps: int) -> int:
        """Decodes a few steps, and returns how many."""
        while not self._sampler.fits(map(self._length, self._running.values())):
            self._pause(max(self._running, key=self._running.__getitem__))
        steps = 0
        for slot, piece in sorted(self._sampler.decode(max_steps).items()):
            identity = self._running[slot]
            group, response = self.groups[identity[0]], self._response(identity)
            added = response.extend(piece, self.version, self._config.max_new_tokens)
            self.counters.generated_tokens += added
            steps = max(steps, len(piece.tokens))
            if response.finished:
                self._sampler.stop(slot)
                del self._running[slot]
                if group.finished:
                    self._ready.add(group.number)
                    self._on_finished(group)
        self.counters.decode_steps += steps
        self._on_dispatch(self.counters)
        return steps

    def _pause(self, slot: int) -> None:
        self._sampler.stop(slot)
        heapq.heappush(self._waiting, self._running.pop(slot))

    def _response(self, identity: Identity) -> Response:
        return self.groups[identity[0]].responses[identity[1]]

    def _length(self, identity: Identity) -> int:
        return len(self.groups[identity[0]].prompt.tokens) + len(self._response(identity))
