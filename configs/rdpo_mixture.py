"""RDPO's four tasks: math, code, instruction following and open conversation.

python -m experiments.train --config=configs/rdpo_mixture.py:full,FOLDER
python -m experiments.train --config=configs/rdpo_mixture.py:small,FOLDER

FOLDER, which is `data` by default, holds four files, with these columns beside the prompt:
    math.jsonl     answer, reference_length
    code.jsonl     tests (or HumanEval's or MBPP's columns), reference_length
    ifeval.jsonl   instruction_id_list, kwargs, rubrics
    chat.jsonl     rubrics, reference_length
`rljax data profile` writes reference_length. The models and sizes are ours.
The full size is for 8 × H100. Each host also holds the judge and the reward model.
"""

from ml_collections import ConfigDict

import rljax

_FULL = {
    "steps": 500,
    "model.name": "Qwen/Qwen3-8B",
    "data.max_prompt_tokens": 2048,
    "rollout.prompts": 128,
    "rollout.max_new_tokens": 8192,
    "judge.model": "Qwen/Qwen2.5-7B-Instruct",
}
_SMALL = {"steps": 8, "rollout.max_new_tokens": 64, "judge.model": "Qwen/Qwen2.5-0.5B-Instruct"}


def get_config(argument: str = "full") -> ConfigDict:
    """Returns the config for `SIZE` or `SIZE,FOLDER`, where SIZE is `full` or `small`."""
    size, _, folder = argument.partition(",")
    config = rljax.recipe("rdpo")
    config.workdir = f"runs/rdpo_mixture_{size}"
    config.update_from_flattened_dict({"full": _FULL, "small": _SMALL}[size])
    config.reward_model.name = "Skywork/Skywork-Reward-V2-Qwen3-0.6B"
    rewards_by_task = {
        "math": "math,length",
        "code": "code,length",
        "ifeval": "ifeval,rubrics",
        "chat": "rubrics,rm,length",
    }
    config.tasks = [
        {"name": name, "train": f"{folder or 'data'}/{name}.jsonl", "rewards": rewards}
        for name, rewards in rewards_by_task.items()
    ]
    return config
