"""Trains each arm of a study on each seed, through rljax's own loop."""

import contextlib
import itertools
import json
import multiprocessing
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import cloudpickle
from ml_collections import ConfigDict

import rljax
from experiments.lab import task, warm_start

History = list[dict[str, Any]]  # The lines of a run's metrics.jsonl.
Settings = Mapping[str, Any]

ONE_DEVICE = {"mesh.data": 1, "mesh.fsdp": 1}
# Every arm of every study has these, unless its method is about one of them.
SHARED: dict[str, Any] = {
    "rollout.prompts": 8,
    "rollout.max_new_tokens": warm_start.MAX_NEW_TOKENS,
    "optimizer.warmup_steps": 4,
    "learner.micro_batch_tokens": warm_start.ROW_TOKENS,
    "eval.every": 10,
    "eval.samples": 2,
    "checkpoint.every": 0,
    "checkpoint.keep": 1,
    **ONE_DEVICE,
}
CORRECT = {"math": rljax.rewards.in_process(rljax.rewards.math_answer)}
_TRAINING_ROWS = 4000


class Arm(NamedTuple):
    recipe: str
    changes: Settings = MappingProxyType({})


def by_difficulty(rewards: Any = None) -> list[dict[str, Any]]:
    """Two tasks in their natural shares, so that the long problems have figures of their own."""

    def name_of(row: task.Row) -> str:
        return "short" if len(task.terms(row["prompt"])) <= task.MOST_SHORT_TERMS else "long"

    tasks = []
    for name in ("short", "long"):
        train, held_out = ([row for row in rows if name_of(row) == name] for rows in splits())
        own = {"train": train, "eval": held_out, "weight": len(train)}
        tasks.append({"name": name, "rewards": rewards or CORRECT, **own})
    return tasks


def splits() -> tuple[list[task.Row], list[task.Row]]:
    return list(itertools.islice(task.training_rows(0), _TRAINING_ROWS)), task.held_out_rows()


def train_all(
    arms: Mapping[str, Arm], shared: Settings, folder: Path, flags: ConfigDict
) -> dict[str, list[History]]:
    """Each arm's histories, by seed. A run that was stopped resumes, and a finished one is read."""
    seeds = range(flags.first_seed, flags.first_seed + flags.seeds)
    jobs = {}
    for seed, (name, arm) in itertools.product(seeds, arms.items()):
        label = "_".join(name.replace("/", " of ").replace(",", "").lower().split())
        workdir = folder / f"{label}_seed_{seed}"
        _check_same_evaluation(workdir, flags.eval_prompts)
        own = {"seed": seed, "workdir": str(workdir)}
        jobs[name, seed] = cloudpickle.dumps((arm.recipe, {**shared, **arm.changes, **own}))

    histories: dict[str, list[History]] = {name: [] for name in arms}
    with _mapper(flags.processes) as map_:
        for (name, seed), history in zip(jobs, map_(_train, jobs.values()), strict=True):
            histories[name].append([line for line in history if line["step"] <= flags.steps])
            print(f"{name}, seed {seed}: done", flush=True)
    return histories


def _check_same_evaluation(run: Path, eval_prompts: int) -> None:
    """A run may change its evaluation when it resumes, but a study's curves must not mix two."""
    if (file := run / "config.json").is_file():
        before = json.loads(file.read_text(encoding="utf-8"))["eval"]["prompts"]
        if before != eval_prompts:
            raise rljax.RljaxError(
                f"{run} was evaluated with --config.eval_prompts={before}. "
                "Give that again, or choose another --config.workdir."
            )


@contextlib.contextmanager
def _mapper(processes: int) -> Iterator[Callable[..., Iterator[History]]]:
    """A model this small runs faster in several processes than in several threads."""
    if processes == 1:
        yield map
        return
    context = multiprocessing.get_context("spawn")
    numbers = context.SimpleQueue()
    for number in range(processes):
        numbers.put(number)
    pool = ProcessPoolExecutor(processes, context, _take_own_cores, (numbers, processes))
    try:
        yield pool.map
    finally:
        pool.shutdown(cancel_futures=True)


def _take_own_cores(numbers: Any, processes: int) -> None:
    if hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, cores[numbers.get() :: processes] or cores)


def _train(job: bytes) -> History:
    recipe, settings = cloudpickle.loads(job)
    config = rljax.recipe(recipe)
    config.update_from_flattened_dict(settings)
    with open(os.devnull, "w") as quiet, contextlib.redirect_stdout(quiet):
        return rljax.train(config)
