"""Advantage estimators: pure functions of [P, G] rewards, for P prompts with G responses each."""

from rljax.advantages.baselines import dr_grpo, grpo, lite_ppo, normalize, reinforce_pp, rloo
from rljax.advantages.decorrelation import gdpo, init_whitening, maq, rdpo, whiten
from rljax.advantages.selection import gfpo, select

__all__ = [
    "dr_grpo",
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
]
