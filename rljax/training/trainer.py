"""A whole run: start or resume, steps, evaluations, checkpoints."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterator
from typing import Any

from ml_collections import ConfigDict

from rljax.config import Config, validate
from rljax.data.sources import Source
from rljax.errors import RljaxError
from rljax.importing import import_function
from rljax.models import hub
from rljax.models.weights import Params, abstract_params, read_params
from rljax.rollout.engine import cast_matrices
from rljax.rollout.scheduler import Counters
from rljax.training import evaluation, optimizer
from rljax.training.interruption import Interrupted, StopRequest
from rljax.training.learner import Learner
from rljax.training.logs import Logs
from rljax.training.loop import Loop
from rljax.training.metrics import Metrics, stall_reason
from rljax.training.progress import Display
from rljax.training.run_folder import RunFolder
from rljax.training.scoring import open_pool
from rljax.training.setup import Setup, prepare
from rljax.training.task_rewards import function_name
from rljax.training.tasks import Task, load_tasks

_IDLE_STEPS_TO_WARN = 3


class Trainer:
    """A run, step by step: `for metrics in Trainer(config): ...`.

    Making one checks the config, data and rewards. Iterating loads the weights, or the last
    checkpoint in `config.workdir`, and yields each step's metrics. Leaving the loop early saves
    the run, and iterating again continues it.

    Args:
        config: from `rljax.recipe`.
        data: rows or a file, in place of `config.data.train`.
        eval_data: the same, in place of `config.data.eval`.
        rewards: in place of `config.rewards`: a function, a list of them, or a mapping from names
            to functions. The first is the main reward.

    Attributes:
        history: the lines of metrics.jsonl, with the evaluation at step 0, once iteration begins.
    """

    def __init__(
        self,
        config: ConfigDict,
        *,
        data: Source | None = None,
        eval_data: Source | None = None,
        rewards: Any = None,
    ) -> None:
        checked = validate(config)
        tasks = load_tasks(checked, data=data, eval_data=eval_data, rewards=rewards)
        if checked.rollout.engine:
            import_function(checked.rollout.engine)
        self._folder, self._display = RunFolder(checked.workdir), Display()
        self._identity = (
            _as_json(checked, tasks, data, eval_data, rewards),
            {task.name: task.fingerprint() for task in tasks},
        )
        self._folder.check(*self._identity)
        with self._display.live():
            self._display.wait(f"Reading the config and tokenizer of {checked.model.name}")
            resumes = self._folder.checkpoints.steps()
            self._model = (
                self._folder.model if resumes else hub.locate(checked.model.name, weights=False)
            )
            self._setup = prepare(checked, tasks, self._model, self._display.warn)
        self.history: list[Metrics] = []

    def __iter__(self) -> Iterator[Metrics]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._folder.locked())
            stack.enter_context(self._display.live())
            self._folder.check(*self._identity)
            try:
                self._folder.write(*self._identity, self._model)
                run = _Run(self._setup, self._folder, self._display, stack)
                self.history = run.logs.history
                yield from run.steps()
            except OSError as error:
                raise RljaxError(
                    f"The run stopped on a system error: {error}. Its checkpoints are whole. "
                    "Check the free disk space, and run the same command again."
                ) from error


def train(
    config: ConfigDict,
    *,
    data: Source | None = None,
    eval_data: Source | None = None,
    rewards: Any = None,
) -> list[Metrics]:
    """Runs a `Trainer` to its end, and returns the lines of the run's metrics.jsonl."""
    trainer = Trainer(config, data=data, eval_data=eval_data, rewards=rewards)
    for _ in trainer:
        pass
    return trainer.history


class _Run:
    """A run with its weights in memory."""

    def __init__(
        self, setup: Setup, folder: RunFolder, display: Display, stack: contextlib.ExitStack
    ) -> None:
        self._setup, self._config, self._folder, self._display = (
            setup,
            setup.config,
            folder,
            display,
        )
        self._stop, self._activity = StopRequest(), ""
        self._pool = stack.enter_context(open_pool(setup.tasks, setup.config.scoring))
        spec, saved = setup.spec, folder.checkpoints.steps()
        reference = (
            cast_matrices(spec, self._starting_params()) if self._config.loss.kl_weight else None
        )
        # A step's line waits here for its evaluation, so an interrupted one is taken up again.
        self._unlogged: Metrics | None = {"step": 0} if setup.eval_prompts else None
        if saved:
            display.wait(f"Resuming {folder.path} from step {saved[-1]}")
            abstract = {
                "params": abstract_params(spec.arch, spec.mesh),
                "optimizer": optimizer.abstract_state(spec),
            }
            arrays, state = folder.checkpoints.load(saved[-1], abstract)
            learner = Learner(spec, self._config, arrays["params"], arrays["optimizer"], reference)
        else:
            learner = Learner(spec, self._config, self._starting_params(), reference=reference)
        self._loop = Loop(setup, learner, self._pool, display.phase, self._on_dispatch)
        if saved:
            self._loop.restore(state["loop"])
            self._unlogged = state["unlogged"]
        self._between_steps = self._loop.state()
        folder.checkpoints.prune(keep=saved)
        self.logs = Logs(folder.path, saved[-1] + 1 if saved else 0)
        stack.callback(self.logs.close)
        if self.logs.history and self.logs.history[-1]["step"] == self._loop.steps_done:
            self._unlogged = None

    def steps(self) -> Iterator[Metrics]:
        config, loop, display = self._config, self._loop, self._display
        if loop.steps_done < config.steps:
            display.wait("Compiling")
            loop.warm_up()
        try:
            while self._unlogged or loop.steps_done < config.steps:
                with self._stop.listening():
                    metrics = self._advance()
                if metrics["step"]:
                    yield metrics
        except GeneratorExit:
            self._save()
            raise
        except Interrupted:
            self._save()
            display.say(f"Stopped after step {loop.steps_done}. Run the same command to resume.")
            raise self._stop.exception() from None
        self._save()
        display.say(
            f"Step {loop.steps_done} is saved in {self._folder.path}. Raise `steps` to continue, "
            f"or write the model out with: rljax export {self._folder.path} FOLDER"
        )

    def _advance(self) -> Metrics:
        """Makes one line of metrics, and saves the run if that is due."""
        config, loop = self._config, self._loop
        self._display.count(loop.steps_done, config.steps)
        self._stop.check()
        if not self._unlogged:
            self._activity = "sampling"
            self._unlogged, samples = loop.step()
            self._between_steps = loop.state()
            self.logs.write_samples(loop.steps_done, samples)
        metrics, step = self._unlogged, loop.steps_done
        if self._setup.eval_prompts and (
            step in (0, config.steps) or _due(step, config.eval.every)
        ):
            self._activity = "evaluating"
            params = loop.learner.params
            sampled = evaluation.sample(self._setup, params, self._pool, self._on_dispatch)
            metrics = metrics | evaluation.summarize(sampled, self._setup.tasks)
        self.logs.write(metrics)
        self._unlogged = None
        self._display.report(metrics, config.steps)
        self._warn_if_stalled()
        if step and _due(step, config.checkpoint.every):
            self._save()
        return self.logs.history[-1]

    def _save(self) -> None:
        checkpoints, step, learner = (
            self._folder.checkpoints,
            self._loop.steps_done,
            self._loop.learner,
        )
        if step in checkpoints.steps():
            return
        self._display.phase("saving")
        arrays = {"params": learner.params, "optimizer": learner.optimizer_state}
        checkpoints.save(step, arrays, {"loop": self._between_steps, "unlogged": self._unlogged})
        saved = checkpoints.steps()
        evaluated = [m for m in self.logs.history if m["step"] in saved and "eval_accuracy" in m]
        best = sorted(evaluated, key=lambda metrics: metrics["eval_accuracy"])[-1:]
        checkpoints.prune(keep=saved[-self._config.checkpoint.keep :] + [m["step"] for m in best])

    def _on_dispatch(self, counters: Counters) -> None:
        self._display.phase(f"{self._activity}: {counters.generated_tokens:,} tokens")
        self._stop.check()

    def _warn_if_stalled(self) -> None:
        idle = 0
        for metrics in reversed(self.logs.history):
            if metrics.get("signal_fraction", 1):
                break
            idle += 1
        if idle and idle % _IDLE_STEPS_TO_WARN == 0:
            reason = stall_reason(self.logs.history[-1])
            self._display.warn(f"No learning signal for {idle} steps: {reason}")

    def _starting_params(self) -> Params:
        name, spec = self._config.model.name, self._setup.spec
        if not hub.has_weights_on_disk(name):
            self._display.wait(f"Downloading {name}")
        folder = hub.locate(name, weights=True)
        self._display.wait("Loading the weights")
        return read_params(folder, spec.arch, spec.mesh)


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def _as_json(config: Config, tasks: list[Task], data: Any, eval_data: Any, rewards: Any) -> Any:
    """The config as it is saved. What came as Python objects is marked, so it is never mistaken."""
    saved = dataclasses.asdict(dataclasses.replace(config, tasks=()))
    saved["tasks"] = config.tasks
    for name, source in (("train", data), ("eval", eval_data)):
        if source is not None:
            saved["data"][name] = (
                str(source) if isinstance(source, str | os.PathLike) else "<rows from Python>"
            )
    if rewards is not None:
        names = " + ".join(reward.name for reward in tasks[0].rewards)
        saved["rewards"] = rewards if isinstance(rewards, str) else f"<{names} from Python>"

    def describe(value: Any) -> Any:
        return (
            value.to_dict()
            if isinstance(value, ConfigDict)
            else f"<{function_name(value)} from Python>"
        )

    return json.loads(json.dumps(saved, default=describe))
