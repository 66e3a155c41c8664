"""Samples a given list of prompts to the end."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from rljax.config.fields import RolloutConfig
from rljax.rollout.interfaces import EngineInterface, EnvironmentRunner
from rljax.rollout.recorder import Detokenize
from rljax.rollout.scheduler import RolloutCounters, Scheduler, SchedulerState
from rljax.trajectories import Group, Prompt


def sample_all(
    engine: EngineInterface,
    rollout: RolloutConfig,
    prompts: Sequence[Prompt],
    *,
    detokenize: Detokenize | None = None,
    partner: EnvironmentRunner | None = None,
    version: int = 0,
    first_number: int = 0,
    on_finished: Callable[[Group], None] = lambda group: None,
    on_dispatch: Callable[[RolloutCounters], None] = lambda counters: None,
    on_growth: Callable[[list[Group]], None] | None = None,
) -> list[Group]:
    """A group for each prompt, in order. The engine must have its weights.

    `on_growth` sees the groups as they are after each dispatch.
    """

    scheduler = Scheduler(
        replace(rollout, schedule="sync"),
        engine,
        lambda number, _: prompts[number - first_number],
        detokenize=detokenize,
        partner=partner,
        on_finished=on_finished,
        on_dispatch=on_dispatch,
    )
    scheduler.on_growth = on_growth
    scheduler.restore(SchedulerState(version, first_number, []))
    try:
        return scheduler.take(len(prompts))
    finally:
        scheduler.close()
