"""When prompts are drawn, and when a free slot is filled. See docs/rollouts.md."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from rljax.buckets import ceil_div, round_up
from rljax.config.fields import RolloutConfig


class Decodes(Protocol):
    def dispatch(self, max_steps: int) -> None: ...

    def run_segment(self, steps: int) -> None: ...


@dataclass(frozen=True)
class Synchronous:
    config: RolloutConfig

    def draws(self, missing: int) -> int:
        """How many prompts to draw, when a batch lacks that many."""
        return missing

    def draws_ahead(self, span: int) -> bool:
        """Whether to draw one for an idle slot, `span` draws after the oldest group held."""
        return False

    def decode(self, scheduler: Decodes) -> None:
        """Decodes until the free slots should be filled again."""
        scheduler.dispatch(self.config.max_new_tokens)


class _Overlapping(Synchronous):
    @property
    def cohort(self) -> int:
        return self.config.prompts * self.config.cohort_batches

    def draws_ahead(self, span: int) -> bool:
        # With no deadline to force it in, a long group would lose to new short ones for ever.
        return self.config.max_staleness > 0 or span < 2 * self.cohort


class Segmented(_Overlapping):
    def decode(self, scheduler: Decodes) -> None:
        scheduler.run_segment(ceil_div(self.config.max_new_tokens, self.config.segments))


class Sorted(_Overlapping):
    def draws(self, missing: int) -> int:
        return round_up(missing, self.cohort)

    def draws_ahead(self, span: int) -> bool:
        return self.config.overlap_cohorts and super().draws_ahead(span)


SCHEDULES: dict[str, Callable[[RolloutConfig], Synchronous]] = {
    "sync": Synchronous,
    "segment": Segmented,
    "sorted": Sorted,
}
