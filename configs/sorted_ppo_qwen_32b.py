"""SortedRL's math run: PPO with sorted rollouts on Qwen2.5-32B, for 64 × H100.

It has the paper's model, algorithm and partial mode. The other settings are ours.

python -m experiments.train --config=configs/sorted_ppo_qwen_32b.py --config.data.train=FILE
python -m experiments.train --config=configs/sorted_ppo_qwen_32b.py:small
"""

from ml_collections import ConfigDict

import rljax

_FULL = {
    "steps": 600,
    "model.name": "Qwen/Qwen2.5-32B",
    "data.train": "train.jsonl",
    "data.max_prompt_tokens": 1024,
    "rollout.prompts": 512,
    "rollout.max_new_tokens": 16384,
    "optimizer.minibatches": 4,
    "critic.warmup_steps": 20,
    "mesh.tensor": 4,
}
_SMALL = {
    "steps": 3,
    "rollout.prompts": 8,
    "rollout.max_new_tokens": 24,
    "critic.warmup_steps": 1,
}


def get_config(size: str = "full") -> ConfigDict:
    """Returns the config for `size`: `full`, or `small` for a short trial on a CPU."""
    config = rljax.recipe("ppo")
    config.workdir = f"runs/sorted_ppo_qwen_32b_{size}"
    config.rollout.schedule = "sorted"
    config.rollout.overlap_cohorts = False
    config.loss.old_logprobs = "sampler"
    config.loss.clip_high = 0.28
    config.update_from_flattened_dict({"full": _FULL, "small": _SMALL}[size])
    return config
