"""Schedules: how many prompts are drawn, and which finished groups train. See docs/rollouts.md.

A schedule is a plug-in. The three built-in ones are classes here, and a user's is written in the
same way, in a file that `rollout.schedule` names. `Schedule` calls either, and checks its answers.
The scheduler does the rest, such as filling slots, preemption and the staleness limit.
"""

import difflib
import numbers
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from rljax.buckets import ceil_div, round_up
from rljax.config.fields import RolloutConfig
from rljax.errors import RljaxError
from rljax.plugins import Extra, Plugin, Setting, plugin_warnings
from rljax.trajectories import Group

# A schedule's constructor may name these fields of `config.rollout`. Other parts read the sizes
# too, but the settings have an effect only if the schedule names them.
_SIZES = ("prompts", "group_size", "max_new_tokens")
SETTINGS = ("segments", "cohort_batches", "overlap_cohorts")
# Past this many times what the built-in schedules can hold in flight, a schedule has run away.
_RUNAWAY_FACTOR = 64


class Progress(NamedTuple):
    """How far the rollout is. A schedule's `admit` and `choose` may name any of these."""

    needed: int  # The number of groups that the batch takes.
    groups: Mapping[int, Group]  # Those in flight, by number and oldest first.
    ready: Mapping[int, int]  # The finished ones' token counts, by number, as they finished.
    idle_slots: int  # Free slots, if no response is waiting for one.
    drawn: int  # The number of prompts drawn so far, which is the next group's number.
    step: int  # The training step that will take this batch, counting from 1.


class Synchronous:
    """Draws exactly one batch of prompts, and so waits for every response."""

    def admit(self, needed: int, groups: Mapping[int, Group]) -> int:
        return needed - len(groups)


class _Overlapping:
    """Keeps the slots busy with later steps' prompts, whose responses then span updates."""

    def __init__(self, prompts: int, cohort_batches: int, max_staleness: int) -> None:
        self.cohort_size = prompts * cohort_batches
        self.max_staleness = max_staleness

    def choose(self, ready: Mapping[int, int]) -> list[int]:
        """Prefers the shortest groups."""
        return sorted(ready, key=lambda number: (ready[number], number))

    def may_draw_ahead(self, groups: Mapping[int, Group], drawn: int) -> bool:
        if self.max_staleness > 0:
            return True
        # With no deadline to force it in, a long group would lose to new short ones for ever.
        return drawn - min(groups) < 2 * self.cohort_size


class Segmented(_Overlapping):
    """UloRL's segment rollouts: decodes a segment at a time, and refills the slots in between."""

    def __init__(
        self,
        prompts: int,
        max_new_tokens: int,
        segments: int,
        cohort_batches: int,
        max_staleness: int,
    ) -> None:
        super().__init__(prompts, cohort_batches, max_staleness)
        self.segment_steps = ceil_div(max_new_tokens, segments)

    def admit(self, needed: int, groups: Mapping[int, Group], idle_slots: int, drawn: int) -> int:
        if len(groups) < needed:
            return needed - len(groups)
        return 1 if idle_slots and self.may_draw_ahead(groups, drawn) else 0


class Sorted(_Overlapping):
    """SortedRL: draws a cohort of several batches at once, whose shortest groups train first."""

    def __init__(
        self, prompts: int, cohort_batches: int, overlap_cohorts: bool, max_staleness: int
    ) -> None:
        super().__init__(prompts, cohort_batches, max_staleness)
        self.overlap_cohorts = overlap_cohorts

    def admit(self, needed: int, groups: Mapping[int, Group], idle_slots: int, drawn: int) -> int:
        if len(groups) < needed:
            return round_up(needed - len(groups), self.cohort_size)
        if idle_slots and self.overlap_cohorts and self.may_draw_ahead(groups, drawn):
            return self.cohort_size
        return 0


# `SCHEDULES` in config/fields.py lists these names too, for validation.
BY_NAME: dict[str, Any] = {"sync": Synchronous, "segment": Segmented, "sorted": Sorted}


class Schedule:
    """Calls a schedule plug-in, and refuses an answer that the scheduler couldn't follow.

    Args:
        label: how messages name the plug-in.
        definition: an object with a method `admit`, or a class or a function that makes one.
        settings: the values of `SETTINGS`, and whether the user has set them.

    Attributes:
        instance: the plug-in's object.
    """

    def __init__(
        self,
        label: str,
        definition: Any,
        config: RolloutConfig,
        extra: Extra,
        settings: Collection[Setting],
    ) -> None:
        self.label = label
        self._batches_ahead = _RUNAWAY_FACTOR * (config.cohort_batches + config.max_staleness)
        self._prompts = config.prompts

        plugins = []
        self.instance = definition
        is_class = isinstance(definition, type)
        if is_class or (callable(definition) and not hasattr(definition, "admit")):
            sizes = {name: getattr(config, name) for name in _SIZES}
            sizes["max_staleness"] = config.spare_staleness
            factory = Plugin(label, definition, sizes, extra, settings)
            plugins.append(factory)
            self.instance = factory(**sizes)
        if not hasattr(self.instance, "admit"):
            raise RljaxError(
                f"{label} needs a method `admit`, which returns how many prompts to draw. "
                "It may also have the methods `choose` and `observe`."
            )

        def method(name: str, default: Any, offered: Collection[str]) -> Plugin:
            function = getattr(self.instance, name, default)
            plugins.append(Plugin(f"{label}, in {name},", function, offered, extra, settings))
            return plugins[-1]

        self._admit = method("admit", None, Progress._fields)
        self._choose = method("choose", lambda ready: list(ready), Progress._fields)
        self._observe = method("observe", lambda: None, ("batch", "step"))
        self.warnings = [*plugin_warnings(settings, *plugins), *self._misspelled_method_warnings()]
        self.segment_steps()  # A bad value is refused now, and not in the first step.

    def _misspelled_method_warnings(self) -> Iterator[str]:
        attributes = dir(self.instance)
        for name in ("choose", "observe"):
            similar = difflib.get_close_matches(name, attributes, n=1, cutoff=0.8)
            if similar and name not in attributes:
                yield f"{self.label} has `{similar[0]}`, which is never called. Is `{name}` meant?"

    @staticmethod
    def built_in(config: RolloutConfig) -> "Schedule":
        """Returns the built-in schedule that the config names."""
        settings = [
            Setting(f"rollout.{name}", getattr(config, name), is_default=True) for name in SETTINGS
        ]
        label = f"The schedule {config.schedule!r}"
        return Schedule(label, BY_NAME[config.schedule], config, Extra({}), settings)

    def admit(self, progress: Progress) -> int:
        """Returns how many prompts to draw now."""
        count = self._admit(**progress._asdict())
        if not isinstance(count, numbers.Integral):
            raise RljaxError(
                f"{self.label} must return a whole number of prompts from `admit`, "
                f"not {count!r:.80}."
            )
        in_flight = len(progress.groups) + int(count)
        if in_flight > progress.needed + self._batches_ahead * self._prompts:
            raise RljaxError(
                f"{self.label} would have {in_flight:,} groups in flight, for a batch of "
                f"{progress.needed}. `admit` is called many times in a step, so it must count the "
                "`groups` that there are, and `choose` must pick a batch from them."
            )
        return max(int(count), 0)

    def choose(self, progress: Progress) -> list[int]:
        """Returns the numbers of the finished groups that may train, the most wanted first."""
        answer = self._choose(**progress._asdict())
        if isinstance(answer, str) or not isinstance(answer, Iterable):
            raise RljaxError(
                f"{self.label} must return a list of groups' numbers from `choose`, "
                f"not {answer!r:.80}. To wait for more groups, return an empty list."
            )
        chosen = list(answer)
        for number in chosen:
            if not isinstance(number, numbers.Integral) or number not in progress.groups:
                raise self._choice_error(number, "doesn't exist or has already trained", progress)
            if number not in progress.ready:
                raise self._choice_error(number, "hasn't finished", progress)
        if len(set(chosen)) < len(chosen):
            raise RljaxError(f"{self.label} chose a group twice: {chosen!r:.200}.")
        return [int(number) for number in chosen]

    def observe(self, batch: list[Group], step: int) -> None:
        """Shows the plug-in the groups that have been handed over."""
        self._observe(batch=list(batch), step=step)

    def segment_steps(self) -> int | None:
        """Returns the decode steps between refills of the slots, or None to refill at once."""
        steps = getattr(self.instance, "segment_steps", None)
        if steps is not None and not (isinstance(steps, numbers.Integral) and int(steps) > 0):
            raise RljaxError(
                f"{self.label} must have a whole number above 0 or None as its `segment_steps`, "
                f"not {steps!r:.80}."
            )
        return steps  # type: ignore[return-value]

    def stall_error(self, progress: Progress) -> RljaxError:
        """Returns the error for a rollout that has nothing left to decode, and no batch."""
        if len(progress.ready) < progress.needed:
            cause = "`admit` draws no more prompts"
        else:
            cause = "`choose` picks too few of them"
        return RljaxError(
            f"{self.label} has stalled step {progress.step}. Nothing is decoding, the batch needs "
            f"{progress.needed} groups, {len(progress.ready)} have finished, and {cause}."
        )

    def _choice_error(self, number: Any, fault: str, progress: Progress) -> RljaxError:
        return RljaxError(
            f"{self.label} chose the group {number!r:.60}, which {fault}. "
            f"Choose among the numbers in `ready`: {list(progress.ready)!r:.200}."
        )
