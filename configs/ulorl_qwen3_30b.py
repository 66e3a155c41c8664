"""UloRL on Qwen3-30B-A3B, with 128k tokens in 8 segments of 16k, for 128 × TPU v5p.

YaRN stretches Qwen3's 32,768 trained positions fourfold. Prompts get 1,024 of the positions.

python -m experiments.train --config=configs/ulorl_qwen3_30b.py --config.data.train=FILE
python -m experiments.train --config=configs/ulorl_qwen3_30b.py:small
"""

from ml_collections import ConfigDict

import rljax

_FULL = {
    "steps": 1000,
    "model.name": "Qwen/Qwen3-30B-A3B",
    "model.yarn_factor": 4.0,
    "model.yarn_original": 32768,
    "data.train": "train.jsonl",
    "data.max_prompt_tokens": 1024,
    "rollout.prompts": 128,
    "rollout.max_new_tokens": 131072 - 1024,
    "rollout.segments": 8,
    "rollout.temperature": 0.85,
    "eval.samples": 32,
    "eval.top_p": 0.95,
    "eval.top_k": 20,
    "mesh.tensor": 4,
}
_SMALL = {
    "steps": 3,
    "rollout.max_new_tokens": 24,
    "rollout.segments": 8,
    "rollout.temperature": 0.85,
    "model.yarn_factor": 1.5,
}


def get_config(size: str = "full") -> ConfigDict:
    """Returns the config for `size`: `full`, or `small` for a short trial on a CPU."""
    config = rljax.recipe("ulorl")
    config.workdir = f"runs/ulorl_qwen3_30b_{size}"
    config.update_from_flattened_dict({"full": _FULL, "small": _SMALL}[size])
    return config
