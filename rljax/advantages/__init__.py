"""Advantage estimators: pure functions of [P, G] rewards, for P prompts with G responses each."""

from rljax.advantages.baselines import dr_grpo, grpo, lite_ppo, normalize, reinforce_pp, rloo

__all__ = ["dr_grpo", "grpo", "lite_ppo", "normalize", "reinforce_pp", "rloo"]
