"""Lite PPO on Qwen3-4B-Base, with the paper's batch, sampling and optimizer, for 8 × H100.

python -m experiments.train --config=configs/lite_ppo_qwen3_4b.py --config.data.train=FILE
python -m experiments.train --config=configs/lite_ppo_qwen3_4b.py:small
"""

from ml_collections import ConfigDict

import rljax

_FULL = {
    "steps": 1000,
    "model.name": "Qwen/Qwen3-4B-Base",
    "data.train": "train.jsonl",
    "data.max_prompt_tokens": 1024,
    "rollout.prompts": 128,
    "rollout.max_new_tokens": 8192,
    "rollout.temperature": 0.99,
    "optimizer.warmup_steps": 50,
}
_SMALL = {
    "steps": 3,
    "rollout.max_new_tokens": 24,
    "rollout.temperature": 0.99,
}


def get_config(size: str = "full") -> ConfigDict:
    config = rljax.recipe("lite_ppo")
    config.workdir = f"runs/lite_ppo_qwen3_4b_{size}"
    config.update_from_flattened_dict({"full": _FULL, "small": _SMALL}[size])
    return config
