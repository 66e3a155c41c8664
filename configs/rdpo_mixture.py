"""RDPO's four tasks: math, code, instruction following and open conversation.

python -m experiments.train --config=configs/rdpo_mixture.py:FOLDER

FOLDER holds four files, with these columns beside the prompt:
    math.jsonl     answer, reference_length
    code.jsonl     tests (or HumanEval's or MBPP's columns), reference_length
    ifeval.jsonl   instruction_id_list, kwargs, rubrics
    chat.jsonl     rubrics, reference_length
`rljax data profile` writes reference_length. The models here are small ones, to be replaced.
"""

from ml_collections import ConfigDict

import rljax


def get_config(folder: str = "data") -> ConfigDict:
    config = rljax.recipe("rdpo")
    config.workdir = "runs/rdpo_mixture"
    config.judge.model = "Qwen/Qwen2.5-1.5B-Instruct"
    config.reward_model.name = "Skywork/Skywork-Reward-V2-Qwen3-0.6B"
    rewards = {
        "math": "math,length",
        "code": "code,length",
        "ifeval": "ifeval,rubrics",
        "chat": "rubrics,rm,length",
    }
    config.tasks = [
        {"name": name, "train": f"{folder}/{name}.jsonl", "rewards": entries}
        for name, entries in rewards.items()
    ]
    return config
