"""GFPO on Phi-4-reasoning, keeping the shortest 8 of 16, for 32 × H100.

The KL and entropy terms are the paper's. The batch, length limit and learning rate are ours.

python -m experiments.train --config=configs/gfpo_phi4.py --config.data.train=FILE
python -m experiments.train --config=configs/gfpo_phi4.py:small
"""

from ml_collections import ConfigDict

import rljax

_FULL = {
    "model.name": "microsoft/Phi-4-reasoning",
    "data.train": "train.jsonl",
    "data.max_prompt_tokens": 1024,
    "rollout.prompts": 64,
    "rollout.max_new_tokens": 31744,
    "loss.kl_weight": 0.001,
    "loss.entropy_weight": 0.001,
    "optimizer.learning_rate": 1e-07,
    "mesh.tensor": 2,
}
_SMALL = {
    "steps": 3,
    "rollout.max_new_tokens": 24,
    "loss.kl_weight": 0.001,
    "loss.entropy_weight": 0.001,
}


def get_config(size: str = "full") -> ConfigDict:
    """Returns the config for `size`: `full`, or `small` for a short trial on a CPU."""
    config = rljax.recipe("gfpo")
    config.workdir = f"runs/gfpo_phi4_{size}"
    config.update_from_flattened_dict({"full": _FULL, "small": _SMALL}[size])
    return config
