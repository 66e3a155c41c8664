"""Lite PPO on GSM8K, from the data set's own train.jsonl and test.jsonl.

python -m experiments.train --config=configs/gsm8k.py \
    --config.data.train=train.jsonl --config.data.eval=test.jsonl
"""

from ml_collections import ConfigDict

import rljax


def get_config() -> ConfigDict:
    config = rljax.recipe("lite_ppo")
    config.workdir = "runs/gsm8k"
    config.data.train = "train.jsonl"
    config.data.eval = "test.jsonl"
    config.data.max_prompt_tokens = 256
    config.eval.temperature = 0.0
    return config
