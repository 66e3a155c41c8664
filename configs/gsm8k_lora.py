"""GSM8K with LoRA on Qwen2.5-1.5B-Instruct, sized for a free Colab T4 or TPU v5e.

python -m experiments.train --config=configs/gsm8k_lora.py  # Reads train.jsonl and test.jsonl.
python -m experiments.train --config=configs/gsm8k_lora.py:small
"""

from ml_collections import ConfigDict

import rljax

_FULL = {
    "steps": 200,
    "model.name": "Qwen/Qwen2.5-1.5B-Instruct",
    "data.train": "train.jsonl",
    "data.eval": "test.jsonl",
    "data.max_prompt_tokens": 256,
    "rollout.prompts": 8,
    "rollout.max_new_tokens": 512,
    "eval.prompts": 256,
    "eval.temperature": 0.0,
}
_SMALL = {
    "steps": 3,
    "rollout.max_new_tokens": 24,
}


def get_config(size: str = "full") -> ConfigDict:
    """Returns the config for `size`: `full`, or `small` for a short trial on a CPU."""
    config = rljax.recipe("lite_ppo_instruct")
    config.workdir = f"runs/gsm8k_lora_{size}"
    config.lora.rank = 16
    config.optimizer.learning_rate = 2e-5
    config.update_from_flattened_dict({"full": _FULL, "small": _SMALL}[size])
    return config
