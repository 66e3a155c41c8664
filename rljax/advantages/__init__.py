"""Advantage estimators: pure functions of [P, G] rewards, for P prompts with G responses each.

Under `shard_map`, give those that take statistics of the whole batch the `axis_name` that splits P.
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
