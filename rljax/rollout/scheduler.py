"""Decides which responses decode, and which groups train. Host code only: no JAX."""

import heapq
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from rljax.config.fields import RolloutConfig
from rljax.rollout.interfaces import EngineInterface, EnvironmentRunner, PendingToolCalls, RequestId
from rljax.rollout.recorder import Detokenize, Recorder, StopStrings
from rljax.rollout.schedules import SCHEDULES
from rljax.trajectories import Group, Prompt, Response

_POLL_SECONDS = 0.1  # While every episode waits, this often a run can be stopped.


class SchedulerState(NamedTuple):
    version: int
    next_number: int
    groups: list[Group]


@dataclass
class RolloutCounters:
    decode_steps: int = 0
    generated_tokens: int = 0
    discarded_tokens: int = 0
    reprefilled_tokens: int = 0
    restarted_episodes: int = 0
    waiting_seconds: float = 0.0  # With nothing to decode.


class Scheduler:
    def __init__(
        self,
        config: RolloutConfig,
        engine: EngineInterface,
        draw: Callable[[int, int], Prompt],
        *,
        detokenize: Detokenize | None = None,
        partner: EnvironmentRunner | None = None,
        on_finished: Callable[[Group], None] = lambda group: None,
        on_dispatch: Callable[[RolloutCounters], None] = lambda counters: None,
    ) -> None:
        """`draw` is given a new group's number, and the step that is under way.

        Stop strings need `detokenize`. Without a `partner`, every episode has one turn.
        """
        assert detokenize or not config.stop
        stops = StopStrings(config.stop, detokenize) if detokenize and config.stop else None
        self._config, self._engine, self._draw_prompt = config, engine, draw
        self.on_finished, self._on_dispatch = on_finished, on_dispatch
        self.on_growth: Callable[[list[Group]], None] | None = None  # It costs a copy per slot.
        self._schedule = SCHEDULES[config.schedule](config)
        self._next_number = 0
        self._waiting: list[RequestId] = []  # A heap: the oldest group goes first.
        self._running: dict[int, RequestId] = {}
        self._partner, self._away = partner, PendingToolCalls()
        self._answered: deque[RequestId] = deque()  # They have a cache, so they go first.
        self._free_slots = list(range(engine.slots))  # A heap too.
        self._recorder = Recorder(engine.slots, stops)
        self._queued_steps: deque[int] = deque()
        self._deadlines: dict[int, int] = {}  # The last version that may train each begun group.
        self._ready: dict[int, int] = {}  # Each finished group's tokens.
        self.groups: dict[int, Group] = {}
        self.version = 0  # Of the weights that the engine has.
        self.counters = RolloutCounters()

    def take(self, count: int) -> list[Group]:
        """Decodes until `count` groups can train, and hands them over in the order drawn."""
        while self._choose(count) is None:
            self._draw(self._schedule.draws(count - len(self.groups)))
            self._fill_slots(count)
            if self._running:
                self._schedule.decode(self)
            elif self._away:
                self._wait()
            self._welcome_back()
        self._collect()
        if self._partner:
            self._partner.end_batch()
        chosen = self._choose(count) or ()
        for number in chosen:
            del self._ready[number], self._deadlines[number]
        return [self.groups.pop(number) for number in sorted(chosen)]

    def pause(self) -> None:
        """Brings every response up to date, and frees the slots unless their cache is kept."""
        for slot in list(self._running):
            if self._config.keeps_cache:
                self._recorder.hand_over(slot)
            else:
                self._pause(slot)
        for identity in () if self._config.keeps_cache else (*self._away, *self._answered):
            self._engine.forget(identity)

    def close(self) -> None:
        """Gives up the calls that are under way, and closes every environment."""
        if self._partner:
            self._away.clear()
            self._partner.close(list(self.groups.values()))

    def advance(self) -> RolloutCounters:
        """Ends a step, after which the weights change. Returns the step's counters."""
        self.version += 1
        self.pause()
        if self._config.max_staleness == 0:
            self.close()
            for group in self.groups.values():
                self._discard(group)
        self._reindex()  # As a resume would: a group paused before its first token hasn't begun.
        counters, self.counters = self.counters, RolloutCounters()
        return counters

    def state(self) -> SchedulerState:
        """Call it between steps. Later steps don't change it."""
        return SchedulerState(
            self.version, self._next_number, [g.snapshot() for g in self.groups.values()]
        )

    def restore(self, state: SchedulerState) -> None:
        self.version, self._next_number = state.version, state.next_number
        self.groups = {group.number: group.snapshot() for group in state.groups}
        for group in self.groups.values():
            if self._partner and not self._partner.resume(group):
                self.counters.restarted_episodes += sum(r.length > 0 for r in group.responses)
                self._discard(group)
        self._reindex()
        for number in sorted(self._ready):
            self.on_finished(self.groups[number])

    def _discard(self, group: Group) -> None:
        self.counters.discarded_tokens += group.token_count
        group.responses = [Response() for _ in group.responses]

    def _reindex(self) -> None:
        self._waiting, self._answered, self._ready, self._deadlines = [], deque(), {}, {}
        busy = {*self._running.values(), *self._away}
        for number, group in self.groups.items():
            unfinished = ((number, i) for i, r in enumerate(group.responses) if not r.finished)
            self._waiting += [identity for identity in unfinished if identity not in busy]
            if group.finished:
                self._ready[number] = group.token_count
            if (oldest := group.oldest_version) is not None:
                self._deadlines[number] = oldest + self._config.max_staleness
        # A group that was overtaken keeps its place, or it could block those behind it for ever.
        last = max(self._deadlines, default=-1)
        for number in (number for number in self.groups if number < last):
            self._deadlines.setdefault(number, self.version + self._config.max_staleness)

    def _choose(self, count: int) -> set[int] | None:
        """The shortest ready groups whose training lets every other one meet its deadline."""
        if len(self._ready) < count:
            return None
        ready = sorted(self._ready, key=lambda number: (self._ready[number], number))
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

    def _draw(self, groups: int) -> None:
        for number in range(self._next_number, self._next_number + groups):
            members = range(self._config.group_size)
            prompt = self._draw_prompt(number, self.version + 1)
            self.groups[number] = Group(number, prompt, [Response() for _ in members])
            for member in members:
                heapq.heappush(self._waiting, (number, member))
            self._next_number += 1

    def _fill_slots(self, count: int) -> None:
        # Begin no more groups than this step and the next ones can train in time.
        places = count + self._config.prompts * self._config.max_staleness
        while self._free_slots and not self._answered:
            span = self._next_number - next(iter(self.groups))
            if not self._waiting and self._schedule.draws_ahead(span):
                self._draw(self._schedule.draws(1))
            if not self._waiting:
                return
            number, member = identity = self._waiting[0]
            begins = number not in self._deadlines
            if begins and self._config.max_staleness and len(self._deadlines) >= places:
                return
            group = self.groups[number]
            episode = group.responses[member].episode
            if self._partner and self._partner.needs_opening(group):
                # An environment may be costly, so few are opened ahead of their slots.
                if sum(not self._response(x).episode for x in self._away) >= self._engine.slots:
                    return
                members = [heapq.heappop(self._waiting) for _ in group.responses]
                self._away.add(self._partner.open(group), members)
            elif episode and episode.is_waiting:
                self._ask(heapq.heappop(self._waiting))
            elif self._start(identity):
                heapq.heappop(self._waiting)
            else:
                return
            self._deadlines.setdefault(number, self.version + self._config.max_staleness)

    def _start(self, identity: RequestId) -> bool:
        slot, response = self._free_slots[0], self._response(identity)
        limit = response.episode.limit if response.episode else self._config.max_new_tokens
        prompt, allowed = self.groups[identity[0]].prompt.token_ids, limit - len(response)
        prefilled = self._engine.start(slot, identity, prompt, response.token_ids, allowed)
        if prefilled is None:
            return False
        self._running[heapq.heappop(self._free_slots)] = identity
        self._recorder.open(slot, response, allowed)
        self.counters.reprefilled_tokens += prefilled if response.written.any() else 0
        return True

    def _ask(self, identity: RequestId) -> None:
        assert self._partner
        future = self._partner.answer(self.groups[identity[0]], self._response(identity))
        self._away.add(future, [identity])

    def _wait(self) -> None:
        begun = time.perf_counter()
        self._away.wait(_POLL_SECONDS)
        self.counters.waiting_seconds += time.perf_counter() - begun
        self._on_dispatch(self.counters)

    def _welcome_back(self) -> None:
        for identity in self._away.leave():
            if (response := self._response(identity)).finished:
                self._engine.forget(identity)
                self._note_if_finished(identity[0])
            elif response.written.any():
                self._answered.append(identity)
            else:
                heapq.heappush(self._waiting, identity)
        while self._answered and self._free_slots and self._start(self._answered[0]):
            self._answered.popleft()

    def run_segment(self, steps: int) -> None:
        counters = self.counters
        end = counters.decode_steps + steps
        while self._running and (left := end - counters.decode_steps - sum(self._queued_steps)) > 0:
            self.dispatch(left)
            self._welcome_back()
        self._collect()

    def dispatch(self, max_steps: int) -> None:
        while crowded := self._engine.crowded():
            self._pause(max(crowded, key=self._running.__getitem__))
        self._queued_steps.append(self._engine.dispatch(max_steps))
        self._collect(leaving=self._engine.ahead)

    def _collect(self, leaving: int = 0) -> None:
        while len(self._queued_steps) > leaving:
            self._queued_steps.popleft()
            decoded = self._engine.collect()
            added, finished = self._recorder.add(decoded, self.version)
            self.counters.generated_tokens += added
            self.counters.decode_steps += int(decoded.counts.max(initial=0))
            for number in sorted({self._end_turn(slot) for slot in finished}):
                self._note_if_finished(number)
            self._on_dispatch(self.counters)
            if self.on_growth:
                for slot in self._running:
                    self._recorder.hand_over(slot)
                self.on_growth(list(self.groups.values()))

    def _end_turn(self, slot: int) -> int:
        """Returns the group's number."""
        identity = self._release(slot)
        group, response = self.groups[identity[0]], self._response(identity)
        if response.episode:
            length = len(group.prompt.token_ids) + len(response)
            self._engine.park(slot, identity, length)
            response.finished, response.episode = False, response.episode._replace(is_waiting=True)
            self._ask(identity)
        else:
            self._engine.stop(slot)
        return group.number

    def _note_if_finished(self, number: int) -> None:
        if (group := self.groups[number]).finished:
            self._ready[number] = group.token_count
            self.on_finished(group)

    def _pause(self, slot: int) -> None:
        self._engine.stop(slot)
        heapq.heappush(self._waiting, self._release(slot))

    def _release(self, slot: int) -> RequestId:
        self._recorder.close(slot)
        heapq.heappush(self._free_slots, slot)
        return self._running.pop(slot)

    def _response(self, identity: RequestId) -> Response:
        return self.groups[identity[0]].responses[identity[1]]
