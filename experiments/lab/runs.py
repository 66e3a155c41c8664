"""Trains each arm of a study on each seed with `rljax.Trainer`, in one or several processes."""

import contextlib
import itertools
import json
import multiprocessing
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import cloudpickle

import rljax
from experiments.lab import task, warm_start

History = list[dict[str, Any]]  # The lines of a run's metrics.jsonl.
Histories = Mapping[str, Sequence[History]]  # histories[arm] has a history for each seed.
Settings = Mapping[str, Any]  # Config fields by their dotted names.
Groups = Sequence[Any]  # `Trainer.groups`: the groups of the last step, with their rewards.
ExtraMetrics = Callable[[Groups], Mapping[str, float]]

ONE_DEVICE = {"mesh.data": 1, "mesh.fsdp": 1}
# Every run of the lab's model has these settings, unless its study or its arm changes them.
COMMON_SETTINGS: dict[str, Any] = {
    "rollout.prompts": 8,
    "rollout.max_new_tokens": warm_start.MAX_NEW_TOKENS,
    "optimizer.warmup_steps": 4,
    "learner.micro_batch_tokens": warm_start.MICRO_BATCH_TOKENS,
    "eval.every": 10,
    "checkpoint.every": 0,
    "checkpoint.keep": 1,
    **ONE_DEVICE,
}
_TRAINING_ROWS = 4000
_HELD_OUT_ROWS = 256


class Arm(NamedTuple):
    """One of the methods that a study compares: a recipe, with some settings changed."""

    recipe: str
    changes: Settings = MappingProxyType({})


def train_all(
    arms: Mapping[str, Arm],
    shared_settings: Settings,
    extra_metrics: ExtraMetrics,
    seeds: range,
    folder: Path,
    processes: int,
) -> Histories:
    """Trains each arm on each seed. A stopped run resumes, and a finished run is only read."""
    jobs = {}
    for seed, (name, arm) in itertools.product(seeds, arms.items()):
        label = "_".join(name.replace("/", " of ").replace(",", "").lower().split())
        workdir = folder / f"{label}_seed_{seed}"
        _check_same_evaluation(workdir, shared_settings["eval.prompts"])
        settings = {**shared_settings, **arm.changes, "seed": seed, "workdir": str(workdir)}
        # The standard pickle can't send a study's lambdas to another process.
        jobs[name, seed] = cloudpickle.dumps((arm.recipe, settings, extra_metrics))

    last_step = shared_settings["steps"]  # A run folder may hold more steps than were asked for.
    histories: dict[str, list[History]] = {name: [] for name in arms}
    with _parallel_map(processes) as map_jobs:
        for (name, seed), history in zip(jobs, map_jobs(_train, jobs.values()), strict=True):
            histories[name].append([line for line in history if line["step"] <= last_step])
            print(f"{name}, seed {seed}: done", flush=True)
    return histories


def make_tasks(sizes: Sequence[int] = task.ANY_SIZE, **more_rewards: Any) -> list[dict[str, Any]]:
    """Returns `config.tasks` for the lab's task, with correctness as the main reward.

    `sizes` are the numbers of terms in the training problems. Held-out problems are of any size.
    """
    return [
        {
            "train": list(itertools.islice(task.problems(0, sizes), _TRAINING_ROWS)),
            "eval": list(itertools.islice(task.problems(0, held_out=True), _HELD_OUT_ROWS)),
            "rewards": {"math": reward_entry(rljax.rewards.math_answer), **more_rewards},
        }
    ]


def reward_entry(function: Callable[..., Any], weight: float = 1.0) -> dict[str, Any]:
    """Returns a reward's config. It runs in this process, as it takes less than a worker's call."""
    return {"function": rljax.rewards.in_process(function), "weight": weight}


def _check_same_evaluation(run: Path, eval_prompts: int) -> None:
    """Refuses to resume with another number of held-out prompts, which would bend the curves."""
    file = run / "config.json"
    if file.is_file():
        before = json.loads(file.read_text(encoding="utf-8"))["eval"]["prompts"]
        if before != eval_prompts:
            raise rljax.RljaxError(
                f"{run} was evaluated with --config.eval_prompts={before}. "
                "Give that again, or choose another --config.workdir."
            )


@contextlib.contextmanager
def _parallel_map(processes: int) -> Iterator[Callable[..., Iterator[History]]]:
    """Yields a `map` over worker processes, which suit so small a model better than threads."""
    if processes == 1:
        yield map
        return
    context = multiprocessing.get_context("spawn")
    worker_numbers = context.SimpleQueue()
    for number in range(processes):
        worker_numbers.put(number)
    pool = ProcessPoolExecutor(
        processes, context, initializer=_pin_to_cores, initargs=(worker_numbers, processes)
    )
    try:
        yield pool.map
    finally:
        pool.shutdown(cancel_futures=True)


def _pin_to_cores(worker_numbers: Any, processes: int) -> None:
    """Gives this worker its share of the cores, or all of them if there are too few to share."""
    if hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, cores[worker_numbers.get() :: processes] or cores)


def _train(job: bytes) -> History:
    recipe, settings, extra_metrics = cloudpickle.loads(job)
    config = rljax.recipe(recipe)
    config.update_from_flattened_dict(settings)
    with open(os.devnull, "w") as quiet, contextlib.redirect_stdout(quiet):
        trainer = rljax.Trainer(config)
        for _ in trainer:
            # A step that was stopped in its evaluation comes back without its groups.
            metrics = extra_metrics(trainer.groups) if trainer.groups else {}
            trainer.log(**metrics)
    return trainer.history
