"""The recipes: each built-in method as a few changes to the defaults, which are Lite PPO's.

docs/methods.md describes the methods and cites their papers.
"""

import operator
from typing import Any

from ml_collections import ConfigDict

from rljax.config.conversion import default_config_dict, mark_as_recipe
from rljax.config.fields import Config
from rljax.errors import unknown_name_error

_GRPO_ADVANTAGE = {"advantage.estimator": "grpo"}
_GFPO = {
    **_GRPO_ADVANTAGE,
    "rollout.group_size": 16,
    "selection.metric": "shortest",
    # The weights are 8/13 and 1/13. `math` has none, but is first because accuracy reads it.
    "rewards": "math*0,cosine_length*0.6154,repetition*0.0769",
}
_TWO_REWARDS = {"rewards": "math,repetition"}
_NO_GROUPS = {"rollout.prompts": 32, "rollout.group_size": 1}

RECIPES: dict[str, dict[str, Any]] = {
    "quickstart": {
        "steps": 16,
        "rollout.max_new_tokens": 20,
        "optimizer.learning_rate": 1e-5,
        "optimizer.warmup_steps": 0,
        "eval.every": 8,
        "eval.samples": 2,
        "checkpoint.every": 8,
    },
    "sft": {
        "data.supervised": True,
        "loss.surrogate": "cross_entropy",
        "rollout.prompts": 16,
        "rollout.max_new_tokens": 4096,
        "eval.max_new_tokens": 256,
        "optimizer.learning_rate": 2e-5,
    },
    "lite_ppo": {},
    "lite_ppo_instruct": {
        "loss.clip_high": 0.28,
        "loss.aggregation": "sequence",
        "advantage.truncated": "mask",
    },
    "grpo": {**_GRPO_ADVANTAGE, "loss.aggregation": "sequence", "loss.kl_weight": 0.04},
    "dapo": {
        **_GRPO_ADVANTAGE,
        "loss.clip_high": 0.28,
        "rollout.dynamic_sampling": True,
        "advantage.overlong_share": 0.2,
    },
    "dr_grpo": {"advantage.estimator": "dr_grpo", "loss.aggregation": "constant"},
    "rloo": {"advantage.estimator": "rloo", "loss.aggregation": "sequence"},
    "reinforce_pp": {"advantage.estimator": "reinforce_pp"},
    "ppo": {**_NO_GROUPS, "advantage.estimator": "gae", "critic.enabled": True},
    "distill": {**_NO_GROUPS, "rewards": "", "advantage.estimator": "reinforce_pp"},
    "gspo": {**_GRPO_ADVANTAGE, "loss.surrogate": "gspo", "loss.aggregation": "sequence"},
    "cispo": {**_GRPO_ADVANTAGE, "loss.surrogate": "cispo"},
    "gfpo": _GFPO,
    "gfpo_token_efficiency": {**_GFPO, "selection.metric": "token_efficiency"},
    "gfpo_adaptive": {**_GFPO, "selection.adaptive": True},
    "gdpo": {**_TWO_REWARDS, "advantage.estimator": "gdpo"},
    "rdpo": {**_TWO_REWARDS, "advantage.estimator": "rdpo"},
    "ulorl": {
        **_GRPO_ADVANTAGE,
        "rollout.schedule": "segment",
        "rollout.dynamic_sampling": True,
        "advantage.truncated": "zero",
        "loss.mask_mastered": True,
        "loss.importance_cap": None,  # The paper's POIS is defined without it.
    },
    "sorted_rl": {"rollout.schedule": "sorted", "loss.old_logprobs": "sampler"},
    "sorted_rl_on_policy": {
        "rollout.schedule": "sorted",
        "rollout.max_staleness": 0,
        "rollout.overlap_cohorts": False,
        "loss.old_logprobs": "sampler",
    },
}


def recipe(name: str) -> ConfigDict:
    """Returns a new config for a built-in method, such as `grpo` or `dapo`.

    The config is a locked ConfigDict: its fields can be changed, and a misspelt one raises.
    """
    if name not in RECIPES:
        raise unknown_name_error("recipe", name, RECIPES)
    values = default_config_dict()
    values.update_from_flattened_dict({"workdir": f"runs/{name}", **RECIPES[name]})
    mark_as_recipe(values)
    return values.lock()


def is_recipe_value(field: str, value: Any) -> bool:
    """Returns whether some recipe gives `field` this value, so the user may not have chosen it."""
    default = operator.attrgetter(field)(Config())
    return value in (settings.get(field, default) for settings in RECIPES.values())
