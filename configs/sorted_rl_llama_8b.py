"""SortedRL on Llama-3.1-8B-Instruct: REINFORCE++ on Knights and Knaves, for 8 × H100.

It has the paper's partial mode and cohorts. The batch and the length limit are ours.

python -m experiments.train --config=configs/sorted_rl_llama_8b.py
python -m experiments.train --config=configs/sorted_rl_llama_8b.py:small
"""

from ml_collections import ConfigDict

import rljax

_FULL = {
    "steps": 600,
    "model.name": "meta-llama/Llama-3.1-8B-Instruct",
    "data.max_prompt_tokens": 512,
    "rollout.prompts": 128,
    "rollout.max_new_tokens": 8192,
}
_SMALL = {
    "steps": 3,
    "rollout.max_new_tokens": 24,
}


def get_config(size: str = "full") -> ConfigDict:
    """Returns the config for `size`: `full`, or `small` for a short trial on a CPU."""
    config = rljax.recipe("sorted_rl")
    config.workdir = f"runs/sorted_rl_llama_8b_{size}"
    config.data.train = "knights"
    config.rewards = "knights"
    config.advantage.estimator = "reinforce_pp"
    config.rollout.overlap_cohorts = False
    config.update_from_flattened_dict({"full": _FULL, "small": _SMALL}[size])
    return config
