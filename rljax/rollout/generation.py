"""One call that samples given prompts to their end, as `Policy.sample` and an evaluation do.

Such a call has its own settings, random stream and scheduler, and leaves nothing in flight.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rljax.config.conversion import build_dataclass, check_value
from rljax.config.fields import CountOrZero, RolloutConfig
from rljax.errors import unknown_name_error
from rljax.rollout.interfaces import EngineInterface, EnvironmentRunner
from rljax.rollout.recorder import Detokenize
from rljax.rollout.scheduler import RolloutCounters, Scheduler
from rljax.trajectories import Group, Prompt, Response, SchedulerState

OnFinished = Callable[[Group], None]
# A request's random numbers depend only on `config.seed`, its stream and its id.
RandomStream = tuple[int, ...]

# These two are even, and `fixed_stream` gives odd ones to the calls that have a `seed`.
TRAINING_STREAM = 0
SIDE_STREAM = 2  # For `Sampler.sample` while a schedule is running.
_SETTINGS_PER_CALL = (
    "group_size",
    "max_new_tokens",
    "temperature",
    "top_k",
    "top_p",
    "stop",
    "max_turns",
)


def sample_all(
    engine: EngineInterface,
    config: RolloutConfig,
    prompts: Sequence[Prompt],
    *,
    prefixes: Sequence[Response | None] = (),
    detokenize: Detokenize | None = None,
    environment_runner: EnvironmentRunner | None = None,
    empty_experts: np.ndarray | None = None,
    version: int = 0,
    first_number: int = 0,
    on_finished: OnFinished = lambda group: None,
    on_dispatch: Callable[[RolloutCounters], None] = lambda counters: None,
    on_growth: Callable[[list[Group]], None] | None = None,
) -> list[Group]:
    """Returns a finished group for each prompt, in order. The engine must have its weights."""
    groups: list[Group] = []
    for prompt, prefix in zip(prompts, prefixes or [None] * len(prompts), strict=True):
        start = Response() if prefix is None else prefix
        responses = [start[:] for _ in range(config.group_size)]
        number = first_number + len(groups)
        groups.append(Group(number, prompt, responses, prefix_length=len(start)))
    scheduler = Scheduler(
        replace(config, schedule="sync", asynchronous=False),
        engine,
        lambda number, step: prompts[number - first_number],  # They have all been drawn already.
        detokenize=detokenize,
        environment_runner=environment_runner,
        empty_experts=empty_experts,
        on_finished=on_finished,
        on_dispatch=on_dispatch,
    )
    scheduler.on_growth = on_growth
    scheduler.restore(SchedulerState(version, first_number + len(groups), groups))
    try:
        return scheduler.next_batch(len(prompts))
    finally:
        scheduler.close()


def fixed_stream(seed: int) -> RandomStream:
    """Returns the random stream for a user's `seed`, which training never uses."""
    return (2 * seed + 1,)


def with_sampling_settings(
    config: RolloutConfig, settings: Mapping[str, Any], seed: int | None
) -> RolloutConfig:
    """Checks the settings that a user gave for one call, and returns `config` with them."""
    if seed is not None:
        check_value("seed", seed, CountOrZero)
    for name in settings:
        if name not in _SETTINGS_PER_CALL:
            raise unknown_name_error("sampling setting", name, _SETTINGS_PER_CALL)
    return build_dataclass(RolloutConfig, {**vars(config), **settings})
