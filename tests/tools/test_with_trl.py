"""The same tool and environment in TRL's GRPOTrainer and here, with the same scripted turns."""

import runpy
from pathlib import Path

import pytest

import rljax
from tests import tiny
from tests.tools import scripted
from tests.tools.scripted import call

pytestmark = pytest.mark.slow

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples/tool_and_environment.py"))
TOOL_USE = {"tools": [EXAMPLE["count_letter"]], "environment_factory": EXAMPLE["Jar"]}
ROWS = [{"prompt": [{"role": "user", "content": "Count, and fill."}], "target": 5}] * 2
TURNS = [
    call("count_letter", word="berry", letter="r") + call("add_beans", count=2),
    call("add_beans", count=3),
    "It is full.",
]


def recording_reward(seen):
    """Returns a reward function that appends what it is given to `seen`."""

    def reward(prompts, completions, environments, **columns):
        beans = [environment.beans for environment in environments]
        seen.append({"prompts": prompts, "completions": completions, "beans": beans})
        return [float(index) for index in range(len(beans))]

    return reward


def train_with_trl(model, folder):
    """Takes a step. Returns the reward's inputs, the last turn's context and the jar's reward."""
    import datasets
    import torch
    import trl

    config = trl.GRPOConfig(
        str(folder),
        per_device_train_batch_size=2,
        num_generations=2,
        max_completion_length=600,
        max_steps=1,
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        report_to="none",
        save_strategy="no",
    )
    seen = []
    trainer = trl.GRPOTrainer(
        str(model),
        reward_funcs=recording_reward(seen),
        args=config,
        train_dataset=datasets.Dataset.from_list(ROWS),
        **TOOL_USE,
    )
    tokenizer = trainer.processing_class
    turns = iter(TURNS)
    inputs = []

    def generate(input_ids, **_):
        inputs.append(input_ids[0].tolist())
        ids = [*tokenizer.encode(next(turns)), tokenizer.eos_token_id]
        return torch.cat([input_ids, torch.tensor([ids] * len(input_ids))], dim=1)

    trainer.model.generate = generate
    trainer.train()
    return seen[0], inputs[-1], trainer.state.log_history[0]["rewards/Jar/mean"]


def test_both_libraries_run_them_alike(tmp_path, monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    model = tiny.write_model(
        tmp_path / "model", "qwen3", vocab_size=288, architectures=["Qwen3ForCausalLM"]
    )
    scripted.write_tokenizer(model, scripted.published_template("qwen3"))
    trl_seen, trl_ids, trl_reward = train_with_trl(model, tmp_path / "trl")

    # The run's engine is replaced by one that writes TURNS, and needs no weights.
    engine = scripted.EpisodeHarness(model, TURNS, rollout={"group_size": 2}, **TOOL_USE).sampler
    engine.load = engine.unload = engine.warm_up = lambda *_: None
    monkeypatch.setattr("rljax.rollout.sampler.Sampler._new_training_engine", lambda _: engine)
    changes = {
        "steps": 1,
        "rollout.prompts": 1,
        "rollout.group_size": 2,
        "rollout.max_new_tokens": 600,
    }
    config = tiny.config(model, tmp_path / "run", changes=changes)
    seen = []
    trainer = rljax.Trainer(config, data=ROWS, rewards=recording_reward(seen), **TOOL_USE)
    (line,) = trainer

    assert seen == [trl_seen]
    assert trl_seen["beans"] == [5, 5]
    assert line["rewards/environment"] == trl_reward == 1
    assert line["updates"] == 1
    (group,) = trainer.groups
    response = group.responses[0]
    assert [*group.prompt.token_ids, *response.token_ids[: response.turn_start]] == trl_ids
