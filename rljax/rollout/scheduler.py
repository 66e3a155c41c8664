"""The scheduler: which responses decode, and which groups train. It is host code, with no JAX.

A request is one response of one group. It moves between these states:

    waiting ──start──▶ running ──ends──▶ finished
       ▲                │   │
       └──preemption────┘   └─turn ends─▶ pending (a tool is working) ─▶ answered ─▶ running

When the KV cache is full, the youngest running request is preempted: its pages are freed, its
tokens are kept, and it is prefilled again when there is room. See `Scheduler.dispatch`.

The functions at the end measure what scheduling costs: staleness, and the bubble ratio.
"""

import heapq
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from types import MappingProxyType

import numpy as np

from rljax.config.fields import RolloutConfig
from rljax.rollout.interfaces import (
    EngineInterface,
    EnvironmentRunner,
    ExpertRecord,
    PendingToolCalls,
    RequestId,
)
from rljax.rollout.recorder import Detokenize, Recorder, StopStrings
from rljax.rollout.schedules import Progress, Schedule
from rljax.trajectories import Group, Prompt, Response, SchedulerState, Tokens

# While every episode waits for a tool, a run can be stopped, and hosts share answers, this often.
_POLL_SECONDS = 0.02
_EPISODE_COUNTERS = ("restarted_episodes", "waiting_seconds")


@dataclass
class RolloutCounters:
    """The work of one step's rollouts. The fields are logged as metrics under these names."""

    decode_steps: int = 0
    generated_tokens: int = 0
    discarded_tokens: int = 0
    reprefilled_tokens: int = 0
    restarted_episodes: int = 0
    waiting_seconds: float = 0.0  # Spent waiting for tools, with nothing to decode.


class Scheduler:
    """Keeps an engine's slots busy, and hands over groups as they become ready to train.

    Args:
        draw_prompt: returns the prompt for a new group, given its number and the current step.
        schedule: decides how many prompts are drawn and which groups train. By default it is the
            built-in one that the config names.
        detokenize: is needed for stop strings.
        environment_runner: answers the model's turns. Without one, every episode has one turn.
        empty_experts: the column `experts` for no tokens, if the engine records that column.
        on_finished: is called with each group when its last response ends.
        on_dispatch: is called after each dispatch, and while waiting for tools.

    Attributes:
        groups: those that have been drawn but not handed over, by number.
        version: of the weights that the next batch will train. It counts the finished steps.
        engine_version: of the weights that the engine has. Under `config.asynchronous` it lags.
        on_growth: is called with the groups so far after each dispatch. It costs a copy per slot.
    """

    def __init__(
        self,
        config: RolloutConfig,
        engine: EngineInterface,
        draw_prompt: Callable[[int, int], Prompt],
        *,
        schedule: Schedule | None = None,
        detokenize: Detokenize | None = None,
        environment_runner: EnvironmentRunner | None = None,
        empty_experts: np.ndarray | None = None,
        on_finished: Callable[[Group], None] = lambda group: None,
        on_dispatch: Callable[[RolloutCounters], None] = lambda counters: None,
    ) -> None:
        self._config = config
        self._engine = engine
        self._draw_prompt = draw_prompt
        self._environment_runner = environment_runner
        self._schedule = schedule or Schedule.built_in(config)
        stop_strings = None
        if config.stop:
            assert detokenize
            stop_strings = StopStrings(config.stop, detokenize)
        self._recorder = Recorder(engine.slots, stop_strings, empty_experts)
        self._empty_experts = empty_experts
        self._on_dispatch = on_dispatch
        self.on_finished = on_finished
        self.on_growth: Callable[[list[Group]], None] | None = None

        self.groups: dict[int, Group] = {}
        self.version = 0
        self.engine_version = 0
        self.counters = RolloutCounters()
        self._next_number = 0
        self._waiting: list[RequestId] = []  # A heap, so the oldest group goes first.
        self._running: dict[int, RequestId] = {}  # By slot.
        self._pending = PendingToolCalls()
        self._answered: deque[RequestId] = deque()  # They have a KV cache, so they start first.
        self._free_slots = list(range(engine.slots))  # A heap too.
        self._queued_steps: deque[int] = deque()  # Of each dispatch that isn't collected yet.
        self._deadlines: dict[int, int] = {}  # The last version that may train each begun group.
        self._ready: dict[int, int] = {}  # The number of tokens in each finished group.
        self._chosen: set[int] = set()  # The next batch, if it has been prepared.

    def next_batch(self, count: int) -> list[Group]:
        """Decodes until `count` groups can train, and returns them in the order drawn."""
        chosen = self._chosen if self.has_prepared(count) else self._decode_until_chosen(count)
        self._chosen = set()
        if self._environment_runner:
            self._environment_runner.end_batch()
        for number in chosen:
            del self._ready[number]
            self._deadlines.pop(number, None)  # A group whose prefix had ended never began.
        batch = [self.groups.pop(number) for number in sorted(chosen)]
        self._schedule.observe(batch, self.version + 1)
        return batch

    def prepare_batch(self, count: int) -> None:
        """Decodes as `next_batch` would, but keeps the batch in flight, where `state` has it."""
        if not self.has_prepared(count):
            self._chosen = self._decode_until_chosen(count)
        self.release_memory()
        self._rebuild_queues()  # As a resume from here would.

    def has_prepared(self, count: int) -> bool:
        """Says whether `next_batch` can return a batch of this size with no decoding."""
        return len(self._chosen) == count and self._chosen <= self._ready.keys()

    def release_memory(self) -> None:
        """Brings the running responses up to date, and preempts them unless the cache is kept."""
        if self._config.keeps_cache:
            for slot in self._running:
                self._recorder.flush(slot)
            return
        for slot in list(self._running):
            self._preempt(slot)
        for request in (*self._pending, *self._answered):
            self._engine.free_parked(request)

    def close(self) -> None:
        """Cancels the pending tool calls, and closes every environment."""
        if self._environment_runner:
            self._pending.clear()
            self._environment_runner.close(list(self.groups.values()))

    def advance(self) -> RolloutCounters:
        """Moves on to the next version of the weights. Returns the counters of the last step."""
        self.version += 1
        self.engine_version = self.version - self._config.lag
        self.release_memory()
        if self._config.spare_staleness == 0:
            self.close()
            for group in self.groups.values():
                self._discard_responses(group)
        # A resume rebuilds the queues, so doing it here too makes the two behave alike.
        self._rebuild_queues()
        counters = self.counters
        self.counters = RolloutCounters()
        return counters

    def state(self) -> SchedulerState:
        """Returns a copy of the groups in flight. Call it between steps."""
        groups = [group.snapshot() for group in self.groups.values()]
        return SchedulerState(
            version=self.version,
            next_number=self._next_number,
            groups=groups,
            chosen=sorted(self._chosen),
            counters=asdict(self.counters),
        )

    def restore(self, state: SchedulerState) -> None:
        """Continues from `state`. A group whose environments can't be restored starts over."""
        self.version = state.version
        self.engine_version = max(state.version - self._config.lag, 0)
        self.counters = RolloutCounters(**state.counters or {})
        self._next_number = state.next_number
        self._chosen = set(state.chosen)
        self.groups = {group.number: group.snapshot() for group in state.groups}
        for group in self.groups.values():
            if self._environment_runner and not self._environment_runner.resume(group):
                begun = [response for response in group.responses if response.length > 0]
                self.counters.restarted_episodes += len(begun)
                self._discard_responses(group)
        self._rebuild_queues()
        for number in sorted(self._ready):
            self.on_finished(self.groups[number])

    def _discard_responses(self, group: Group) -> None:
        self.counters.discarded_tokens += group.token_count
        group.responses = [Response() for _ in group.responses]
        group.prompt_experts = None

    def _rebuild_queues(self) -> None:
        """Derives the queues and the deadlines from the groups."""
        self._waiting = []
        self._answered = deque()
        self._ready = {}
        self._deadlines = {}
        busy = {*self._running.values(), *self._pending}
        for number, group in self.groups.items():
            for index, response in enumerate(group.responses):
                if not response.finished and (number, index) not in busy:
                    self._waiting.append((number, index))
            if group.finished:
                self._ready[number] = group.token_count
            if (oldest_version := group.oldest_version) is not None:
                self._deadlines[number] = oldest_version + self._config.max_staleness
        # `_fill_slots` limits how many groups have a deadline, and starts requests oldest first.
        # So a group that has no tokens yet gets a deadline too, if a later group has begun.
        # Otherwise the limit could hold it at the head of the queue, and block the rest for ever.
        last_begun = max(self._deadlines, default=-1)
        for number in self.groups:
            if number < last_begun:
                self._deadlines.setdefault(number, self.version + self._config.spare_staleness)

    def _decode_until_chosen(self, count: int) -> set[int]:
        """Decodes until the schedule has chosen a batch, and returns its groups' numbers."""
        while (chosen := self._choose_batch(count)) is None:
            self._draw_prompts(count)
            self._fill_slots(count)
            if self._running:
                self._decode()
            elif self._pending:
                self._wait_for_tools()
            elif not self._answered:
                raise self._schedule.stall_error(self._progress(count))
            self._resume_answered()
        finished_before = len(self._ready)
        self._collect()
        if len(self._ready) > finished_before:  # The schedule may prefer one of the latest.
            return self._choose_batch(count) or chosen
        return chosen

    def _progress(self, batch_size: int) -> Progress:
        has_queue = bool(self._waiting or self._answered)
        return Progress(
            needed=batch_size,
            groups=MappingProxyType(self.groups),
            ready=MappingProxyType(self._ready),
            idle_slots=0 if has_queue else len(self._free_slots),
            drawn=self._next_number,
            step=self.version + 1,
        )

    def _choose_batch(self, count: int) -> set[int] | None:
        """Returns the groups that the schedule prefers, after those whose deadline is near.

        A group's deadline is the last version that may train it under `max_staleness`. If more
        groups are due by some deadline than the later steps have places for, this batch must take
        the excess. Returns None if too few groups have finished for that, or to fill the batch.
        """
        if len(self._ready) < count:
            return None
        preferred = self._schedule.choose(self._progress(count))
        chosen: set[int] = set()
        # With a limit of 0 nothing is waited for: what isn't trained now is sampled again.
        deadlines = set(self._deadlines.values()) if self._config.spare_staleness else set()
        in_order = dict.fromkeys([*preferred, *self._ready])
        for deadline in sorted(deadlines):
            due = {number for number, last in self._deadlines.items() if last <= deadline} - chosen
            # A deadline has passed only if a user's loop has updated without taking a batch.
            places_in_later_steps = max(deadline - self.version, 0) * self._config.prompts
            needed_now = min(max(len(due) - places_in_later_steps, 0), count - len(chosen))
            candidates = [number for number in in_order if number in due]
            if len(candidates) < needed_now:
                return None
            chosen.update(candidates[:needed_now])
        others = [number for number in preferred if number not in chosen]
        chosen.update(others[: count - len(chosen)])
        return chosen if len(chosen) == count else None

    def _draw_prompts(self, batch_size: int) -> None:
        """Draws the prompts that the schedule admits, and queues a request for each response."""
        count = self._schedule.admit(self._progress(batch_size))
        group_size = self._config.group_size
        for number in range(self._next_number, self._next_number + count):
            prompt = self._draw_prompt(number, self.version + 1)
            self.groups[number] = Group(number, prompt, [Response() for _ in range(group_size)])
            for index in range(group_size):
                heapq.heappush(self._waiting, (number, index))
            self._next_number += 1

    def _fill_slots(self, batch_size: int) -> None:
        """Starts waiting requests, oldest first, until one can't start."""
        spare_staleness = self._config.spare_staleness
        # Begin no more groups than this step and the next ones can train in time.
        most_begun = batch_size + self._config.prompts * spare_staleness
        while self._free_slots and not self._answered:
            if not self._waiting:
                self._draw_prompts(batch_size)
            if not self._waiting:
                return
            number, _ = self._waiting[0]
            is_new_group = number not in self._deadlines
            if is_new_group and spare_staleness and len(self._deadlines) >= most_begun:
                return
            if not self._admit_first_waiting():
                return
            self._deadlines.setdefault(number, self.version + spare_staleness)

    def _admit_first_waiting(self) -> bool:
        """Starts the oldest waiting request. Returns False if there is no room for it.

        If the request first needs its environment opened or a tool's result, it asks for that.
        """
        request = self._waiting[0]
        group = self.groups[request[0]]
        episode = self._response(request).episode
        if self._environment_runner and self._environment_runner.needs_opening(group):
            # An environment may be costly, so few are opened ahead of their slots.
            being_opened = sum(not self._response(other).episode for other in self._pending)
            if being_opened >= self._engine.slots:
                return False
            requests = [heapq.heappop(self._waiting) for _ in group.responses]
            self._pending.add(self._environment_runner.open(group), requests)
        elif episode and episode.is_waiting:
            self._request_answer(heapq.heappop(self._waiting))
        elif self._start(request):
            heapq.heappop(self._waiting)
        else:
            return False
        return True

    def _start(self, request: RequestId) -> bool:
        """Gives a request the first free slot. Returns False if the KV cache has no room."""
        slot = self._free_slots[0]
        group = self.groups[request[0]]
        response = self._response(request)
        prompt: Tokens = group.prompt.token_ids
        so_far = response.token_ids
        if group.prefix_length:  # As a part of the prompt, it is prefilled once for the group.
            prompt = [*prompt, *so_far[: group.prefix_length].tolist()]
            so_far = so_far[group.prefix_length :]
        limit = response.episode.limit if response.episode else self._config.max_new_tokens
        tokens_left = limit - len(response)
        replay = []
        if self._empty_experts is not None:
            known = group.known_experts(response, self._empty_experts)
            replay.append(ExpertRecord(known, partial(group.set_experts, response)))
        prefilled = self._engine.start(slot, request, prompt, so_far, tokens_left, *replay)
        if prefilled is None:
            return False
        heapq.heappop(self._free_slots)
        self._running[slot] = request
        self._recorder.open(slot, response, tokens_left)
        if response.written.any():
            self.counters.reprefilled_tokens += prefilled
        return True

    def _decode(self) -> None:
        """Decodes until the schedule wants the free slots filled again."""
        segment_steps = self._schedule.segment_steps()
        if segment_steps is None:
            self.dispatch(self._config.max_new_tokens)
            return
        segment_end = self.counters.decode_steps + segment_steps
        while self._running:
            steps_left = segment_end - self.counters.decode_steps - sum(self._queued_steps)
            if steps_left <= 0:
                break
            self.dispatch(steps_left)
            self._resume_answered()
        self._collect()

    def dispatch(self, max_steps: int) -> None:
        """Queues a few decode steps. If the KV cache is full, preempts the youngest requests."""
        while slots := self._engine.make_room_for_dispatch():
            youngest = max(slots, key=self._running.__getitem__)
            self._preempt(youngest)
        self._queued_steps.append(self._engine.dispatch(max_steps))
        self._collect(leave_queued=self._engine.dispatches_ahead)

    def _preempt(self, slot: int) -> None:
        """Frees a running request's slot and pages. It waits again, with its tokens so far."""
        self._engine.stop(slot)
        heapq.heappush(self._waiting, self._free_slot(slot))

    def _collect(self, leave_queued: int = 0) -> None:
        """Waits for the oldest dispatches, and records their tokens."""
        while len(self._queued_steps) > leave_queued:
            self._queued_steps.popleft()
            decoded = self._engine.collect()
            added_tokens, ended_slots = self._recorder.add(decoded, self.engine_version)
            self.counters.generated_tokens += added_tokens
            self.counters.decode_steps += int(decoded.counts.max(initial=0))
            group_numbers = {self._running[slot][0] for slot in ended_slots}
            for slot in ended_slots:
                self._end_turn(slot)
            for number in sorted(group_numbers):
                self._mark_ready_if_finished(number)
            self._on_dispatch(self.counters)
            if self.on_growth:
                for slot in self._running:
                    self._recorder.flush(slot)
                self.on_growth(list(self.groups.values()))

    def _end_turn(self, slot: int) -> None:
        """Frees the slot of a response that has stopped. An episode then awaits its answer."""
        request = self._free_slot(slot)
        response = self._response(request)
        if not response.episode:
            self._engine.stop(slot)
            return
        length = len(self.groups[request[0]].prompt.token_ids) + len(response)
        self._engine.park(slot, request, length)
        response.finished = False
        response.episode = response.episode._replace(is_waiting=True)
        self._request_answer(request)

    def _request_answer(self, request: RequestId) -> None:
        assert self._environment_runner
        future = self._environment_runner.answer(self.groups[request[0]], self._response(request))
        self._pending.add(future, [request])

    def _wait_for_tools(self) -> None:
        started = time.perf_counter()
        self._pending.wait(_POLL_SECONDS)
        self.counters.waiting_seconds += time.perf_counter() - started
        self._on_dispatch(self.counters)

    def _resume_answered(self) -> None:
        """Takes back the requests whose tool calls have returned, and starts those that can."""
        if self._environment_runner:
            self._environment_runner.poll()
        for request in self._pending.pop_completed():
            response = self._response(request)
            if response.finished:
                self._engine.free_parked(request)
                self._mark_ready_if_finished(request[0])
            elif response.written.any():
                self._answered.append(request)
            else:  # Its environment has only just been opened.
                heapq.heappush(self._waiting, request)
        while self._answered and self._free_slots and self._start(self._answered[0]):
            self._answered.popleft()

    def _mark_ready_if_finished(self, number: int) -> None:
        group = self.groups[number]
        if group.finished:
            self._ready[number] = group.token_count
            self.on_finished(group)

    def _free_slot(self, slot: int) -> RequestId:
        """Returns the request that had the slot."""
        self._recorder.close(slot)
        heapq.heappush(self._free_slots, slot)
        return self._running.pop(slot)

    def _response(self, request: RequestId) -> Response:
        number, index = request
        return self.groups[number].responses[index]


def staleness_metrics(groups: Sequence[Group], version: int) -> dict[str, float]:
    """Measures how many updates old the sampled tokens are, for weights of this version."""
    responses = [response for group in groups for response in group.responses]
    versions = np.concatenate([response.versions[response.written] for response in responses])
    lags = version - versions[versions >= 0]  # No weights sampled the others.
    return {
        "useful_tokens": len(versions),
        "staleness": float(lags.sum() / max(len(lags), 1)),
        "max_staleness": int(lags.max(initial=0)),
    }


def schedule_metrics(
    counters: RolloutCounters, slots: int, is_multi_turn: bool
) -> dict[str, float]:
    """Returns the counters, and the bubble ratio: the share of slots that idled while decoding."""
    slot_steps = counters.decode_steps * slots
    metrics = {"bubble_ratio": 1 - counters.generated_tokens / slot_steps if slot_steps else 0.0}
    for name, value in vars(counters).items():
        if is_multi_turn or name not in _EPISODE_COUNTERS:
            metrics[name] = value
    return metrics
