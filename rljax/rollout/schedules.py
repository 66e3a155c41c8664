"""The schedules: when prompts are drawn, and when free slots are filled. See docs/rollouts.md.

To add a schedule, subclass `Synchronous`, override any of its three methods, enter the class in
`SCHEDULES`, and add its name to the choices of `RolloutConfig.schedule` in config/fields.py. The
scheduler does the rest, such as preemption, staleness limits and checkpoints. A schedule holds no
state, so that a resumed run repeats exactly.

Under any name but "sync", responses may span updates, so `rollout.max_staleness` and
`rollout.keep_cache` apply. If the schedule reads a field that another ignores, such as
`rollout.segments`, say so in config/validation.py, which warns of fields that have no effect.
"""

from collections.abc import Callable
from dataclasses import dataclass

from rljax.buckets import ceil_div, round_up
from rljax.config.fields import RolloutConfig


@dataclass(frozen=True)
class Synchronous:
    """Draws exactly one batch of prompts, and decodes every response to its end."""

    config: RolloutConfig

    def prompts_to_draw(self, missing: int) -> int:
        """Returns how many prompts to draw when `missing` more groups are needed."""
        return missing

    def fills_idle_slots(self, drawn_since_oldest: int) -> bool:
        """Returns whether to draw more prompts when a slot is free and no request is waiting.

        Args:
            drawn_since_oldest: the prompts drawn since the oldest group that hasn't trained.
        """
        return False

    def segment_steps(self) -> int | None:
        """Returns the decode steps between refills of the slots, or None to refill at once."""
        return None


class _Overlapping(Synchronous):
    """Keeps the slots busy with later steps' prompts, whose responses then span updates."""

    @property
    def cohort_size(self) -> int:
        return self.config.prompts * self.config.cohort_batches

    def fills_idle_slots(self, drawn_since_oldest: int) -> bool:
        if self.config.max_staleness > 0:
            return True
        # With no deadline to force it in, a long group would lose to new short ones for ever.
        return drawn_since_oldest < 2 * self.cohort_size


class Segmented(_Overlapping):
    """UloRL's segment rollouts: decodes a segment at a time, and refills the slots in between."""

    def segment_steps(self) -> int:
        return ceil_div(self.config.max_new_tokens, self.config.segments)


class Sorted(_Overlapping):
    """SortedRL: draws a cohort of several batches at once, whose shortest groups train first."""

    def prompts_to_draw(self, missing: int) -> int:
        return round_up(missing, self.cohort_size)

    def fills_idle_slots(self, drawn_since_oldest: int) -> bool:
        return self.config.overlap_cohorts and super().fills_idle_slots(drawn_since_oldest)


SCHEDULES: dict[str, Callable[[RolloutConfig], Synchronous]] = {
    "sync": Synchronous,
    "segment": Segmented,
    "sorted": Sorted,
}
