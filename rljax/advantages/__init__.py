"""Advantage estimators: pure functions of [P, G] rewards, for P prompts with G responses each.

They work under `jit`, `vmap` and `grad`, and compute in float32. A NaN reward is missing, and
enters no statistic. Every std has ddof = 1, and 1e-6 is added to it before it divides.

Under `shard_map`, a function that takes statistics of the whole batch needs `axis_name`: the mapped
axis that splits P.
"""

from rljax.advantages.baselines import (
    dr_grpo,
    gfpo,
    grpo,
    lite_ppo,
    normalize,
    reinforce_pp,
    rloo,
    select,
)
from rljax.advantages.decorrelation import (
    combine,
    gdpo,
    init_whitening,
    maq,
    rdpo,
    whiten,
    z_scores,
)
from rljax.advantages.temporal import gae

__all__ = [
    "combine",
    "dr_grpo",
    "gae",
    "gdpo",
    "gfpo",
    "grpo",
    "init_whitening",
    "lite_ppo",
    "maq",
    "normalize",
    "rdpo",
    "reinforce_pp",
    "rloo",
    "select",
    "whiten",
    "z_scores",
]
