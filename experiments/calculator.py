"""SmolLM2 learns to multiply with a calculator: python -m experiments.calculator

A short `sft` demonstrates the calculator in a third of its rows. RL starts from that model on each
seed, once with the tool and once without. Run the command again to resume.
"""

import random
import time
from typing import Any

from ml_collections import ConfigDict

import rljax
from experiments import arguments, tables

# The problems are split three ways.
_HELD_OUT = slice(0, 64)
_SFT = slice(64, 1064)
_RL = slice(1064, 2064)

_TOOLS_BY_ARM = {"with the calculator": "calculator", "without": ""}


def main(flags: ConfigDict) -> None:
    arguments.check_at_least(flags, {"seeds": 1, "sft_steps": 1, "steps": 1, "eval_prompts": 1})
    started = time.monotonic()
    sft_workdir = run_sft(flags)
    sft_seconds = time.monotonic() - started
    rows = []
    for seed in range(flags.first_seed, flags.first_seed + flags.seeds):
        for arm, tools in _TOOLS_BY_ARM.items():
            started = time.monotonic()
            first, *_, last = run_rl(flags, seed, sft_workdir, tools)
            minutes = (sft_seconds + time.monotonic() - started) / 60
            accuracy = f"{first['eval_accuracy']:.0%} → {last['eval_accuracy']:.0%}"
            calls = f"{first.get('eval_calls', 0):.2f} → {last.get('eval_calls', 0):.2f}"
            rows.append([arm, str(seed), accuracy, calls, f"{minutes:.0f}"])
    header = ["RL", "seed", "held-out accuracy", "calls in an episode", "minutes, with the sft"]
    print(tables.markdown(header, sorted(rows)))


def run_sft(flags: ConfigDict) -> str:
    """Fine-tunes the model on demonstrations, and returns the run's folder."""
    settings = {
        "model.name": flags.model,
        "model.template_file": "tools",
        "tools": "calculator",
        "steps": flags.sft_steps,
        "rollout.prompts": 8,
        "optimizer.learning_rate": 1e-4,
        "optimizer.schedule": "linear",
        "checkpoint.every": 0,
    }
    config = make_config("sft", f"{flags.workdir}/sft", 0, settings)
    rows = [
        demonstration(a, b, uses_tool=index % 3 == 0)
        for index, (a, b) in enumerate(factor_pairs()[_SFT])
    ]
    rljax.train(config, data=rows)
    return config.workdir


def run_rl(flags: ConfigDict, seed: int, sft_workdir: str, tools: str) -> list[dict[str, Any]]:
    """Trains the fine-tuned model with RL, and returns each step's metrics."""
    settings = {
        "init_from": sft_workdir,
        "tools": tools,
        "steps": flags.steps,
        "rollout.max_new_tokens": 80,
        "optimizer.learning_rate": 1e-5,
        "eval.every": 0,
        "eval.prompts": flags.eval_prompts,
    }
    config = make_config("lite_ppo", f"{flags.workdir}/{tools or 'no_tool'}_{seed}", seed, settings)
    rows = [question(a, b) for a, b in factor_pairs()]
    return rljax.train(config, data=rows[_RL], eval_data=rows[_HELD_OUT])


def make_config(recipe: str, workdir: str, seed: int, settings: dict[str, Any]) -> ConfigDict:
    config = rljax.recipe(recipe)
    config.workdir = workdir
    config.seed = seed
    config.optimizer.warmup_steps = 0
    config.checkpoint.keep = 1
    config.update_from_flattened_dict(settings)
    return config


def factor_pairs() -> list[tuple[int, int]]:
    """Returns pairs of three-digit numbers. No pair comes twice, in either order."""
    generator = random.Random(0)
    descending = [(a, b) for a in range(100, 1000) for b in range(100, a)]
    pairs = generator.sample(descending, _RL.stop)
    return [generator.choice([(a, b), (b, a)]) for a, b in pairs]


def question(a: int, b: int) -> dict[str, str]:
    return {"prompt": f"What is {a} times {b}?", "answer": str(a * b)}


def demonstration(a: int, b: int, *, uses_tool: bool) -> dict[str, Any]:
    """Returns a conversation that gives the right product, with or without a call to the tool."""
    messages: list[dict[str, Any]] = [{"role": "user", "content": question(a, b)["prompt"]}]
    if uses_tool:
        call = {"function": {"name": "calculator", "arguments": {"expression": f"{a} * {b}"}}}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "name": "calculator", "content": str(a * b)})
    messages.append({"role": "assistant", "content": f"The answer is {a * b}."})
    return {"messages": messages}


if __name__ == "__main__":
    arguments.run(
        main,
        workdir="runs/calculator",
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        seeds=2,
        first_seed=0,
        sft_steps=24,
        steps=6,
        eval_prompts=64,
    )
