"""Lite PPO on Qwen3-4B-Base, with the paper's batch, sampling and optimizer, for 8 × H100.

The system prompt asks for the same thing as the paper's, in our own words.

python -m experiments.train --config=configs/lite_ppo_qwen3_4b.py --config.data.train=FILE
python -m experiments.train --config=configs/lite_ppo_qwen3_4b.py:small
"""

from ml_collections import ConfigDict

import rljax

_SAMPLING = {
    "data.system_prompt": "Work through the problem step by step, and put the result in \\boxed{}.",
    "rollout.temperature": 0.99,
    "rollout.top_p": 0.99,
    "rollout.top_k": 100,
}
_FULL = {
    "steps": 1000,
    "model.name": "Qwen/Qwen3-4B-Base",
    "data.train": "train.jsonl",
    "data.max_prompt_tokens": 1024,
    "rollout.prompts": 128,
    "rollout.max_new_tokens": 8192,
    "optimizer.warmup_steps": 50,
}
_SMALL = {
    "steps": 3,
    "rollout.max_new_tokens": 24,
}


def get_config(size: str = "full") -> ConfigDict:
    """Returns the config for `size`: `full`, or `small` for a short trial on a CPU."""
    config = rljax.recipe("lite_ppo")
    config.workdir = f"runs/lite_ppo_qwen3_4b_{size}"
    config.update_from_flattened_dict(_SAMPLING)
    config.update_from_flattened_dict({"full": _FULL, "small": _SMALL}[size])
    return config
