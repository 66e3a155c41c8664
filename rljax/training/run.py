"""A run with its weights in memory: start or resume, steps, evaluations, checkpoints."""

import contextlib
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from rljax import plugins
from rljax.checkpoints import pins, retention
from rljax.checkpoints.run_folder import RunFolder
from rljax.checkpoints.store import DamagedCheckpointError
from rljax.devices import hosts
from rljax.devices.hosts import Interrupted, StopRequest
from rljax.errors import RljaxError
from rljax.policy import Policy
from rljax.rollout.scheduler import RolloutCounters
from rljax.training import alarms, logs
from rljax.training.course import Course
from rljax.training.logs import Logs
from rljax.training.metrics import Metrics
from rljax.training.preparation import Prepared
from rljax.training.progress import Display
from rljax.training.reinforcement import Reinforcement
from rljax.training.supervision import Supervision
from rljax.trajectories import Group, Response


@dataclass
class _Progress:
    """Apart from the run, so that no cycle of references keeps the weights after it ends."""

    display: Display
    stop: StopRequest
    activity: str = ""

    def __call__(self, counters: RolloutCounters) -> None:
        if self.activity:  # Otherwise it is the user who is sampling.
            self.display.phase(f"{self.activity}: {counters.generated_tokens:,} tokens")
            self.stop.check()


class Run:
    def __init__(
        self, prepared: Prepared, folder: RunFolder, display: Display, stack: contextlib.ExitStack
    ) -> None:
        setup, config = prepared.setup, prepared.setup.config
        self._prepared, self._config, self._folder = prepared, config, folder
        self._display = display
        self._best_since = folder.record()["best_since"]
        self._stop, self._failed_to_save = StopRequest(), False
        self.policy, self.groups = Policy(setup), list[Group]()
        self._progress = _Progress(display, self._stop)
        self.policy.generation.on_dispatch = self._progress
        self._course = self._open_course(stack)
        saved = hosts.share(folder.checkpoints.steps())[0]
        self._saved_step = max(saved, default=-1)
        state = self._resume(saved) if saved else self._start()
        self._course.restore(state["loop"])
        self._between_steps = self.policy.step, state["loop"]
        # A step's line waits here for its evaluation, so an interrupted one is taken up again.
        self._unlogged: Metrics | None = state["unlogged"]
        folder.remove_leftovers()
        self.logs = Logs(folder.path, self._saved_step + 1)
        stack.callback(folder.publish)
        stack.callback(self.logs.close)
        self._send: Callable[[Metrics], None] = lambda metrics: None
        if config.wandb.project and folder.writes:
            logger = logs.wandb_logger(folder, self.logs.history)
            self._send = stack.enter_context(logger)
        if self.logs.history and self.logs.history[-1]["step"] == self.policy.step:
            self._unlogged = None

    def steps(self) -> Generator[Metrics, None, None]:
        config, policy, display = self._config, self.policy, self._display
        if policy.step < config.steps:
            display.wait("Compiling")
            policy.persistence.warm_up()
            if policy.generation.job.spec.hardware.compiles_ahead:
                self._course.warm_up()
        elif policy.step > config.steps:
            display.warn(
                f"`steps` is {config.steps}, but the run is at step {policy.step} already."
            )
        try:
            while self._unlogged or policy.step < config.steps:
                with self._stop.listening():
                    metrics = self._advance()
                try:
                    policy.is_read_only, self._progress.activity = True, ""
                    yield from [metrics] if metrics["step"] else []
                finally:
                    policy.is_read_only = False
                    self._send(metrics)  # Only now, with what the user has added.
        except GeneratorExit:
            self._save()
            raise
        except Interrupted:
            self._save()
            display.say(f"Stopped after step {policy.step}. Run the same command to resume.")
            raise self._stop.exception() from None
        except Exception as error:
            self._rescue(error)
            raise
        self._save()
        display.say(
            f"Step {policy.step} is saved in {self._folder.home}. Raise `steps` to continue, "
            f"or write the model out with: rljax export {self._folder.home} FOLDER"
        )

    def log(self, metrics: Metrics) -> None:
        plugins.check_free("trainer.log", metrics, [task.name for task in self._prepared.tasks])
        if taken := metrics.keys() & self._plug_ins_metrics:
            raise RljaxError(f"trainer.log logs {min(taken)!r}, and so does a plug-in. Rename it.")
        self.logs.add({name: _as_number(name, value) for name, value in metrics.items()})

    def _open_course(self, stack: contextlib.ExitStack) -> Course:
        own, display = self._prepared, self._display
        if self._config.data.supervised:
            data = own.prompts, own.training, own.held_out, own.tasks
            return Supervision(self.policy, *data, self._config.rollout.prompts, display.phase)
        return Reinforcement(own, self.policy, display, self._stop, stack)

    def _start(self) -> dict[str, Any]:
        self._display.wait("Loading the weights")
        self.policy.persistence.keep_start(self._folder)
        self.policy.persistence.load()
        unlogged = {"step": 0} if self._prepared.held_out.prompts else None
        return {"loop": self._prepared.first_state, "unlogged": unlogged}

    def _resume(self, steps: list[int]) -> dict[str, Any]:
        """Restores the newest whole checkpoint, and sets aside the damaged ones after it.

        Any other error stops the run with the folder as it is, and so does a lack of whole ones.
        """
        policy = self.policy
        pinned = pins.recorded(self._folder)
        faults: dict[int, str] = {}
        for step in reversed(steps):
            self._display.wait(f"Resuming {self._folder.home} from step {step}")
            try:
                state = policy.persistence.read(self._folder, step, policy.generation, pinned)
            except DamagedCheckpointError as fault:
                faults[step] = str(fault)
                self._display.warn(str(fault))
                continue
            if self._folder.writes:
                for damaged_step in faults:
                    self._folder.checkpoints.set_aside(damaged_step)
            self._saved_step = step
            self._restart_outdated_groups()
            return state["run"]
        raise RljaxError(f"{faults[steps[-1]]}\nNo checkpoint is whole. Choose another workdir.")

    def _restart_outdated_groups(self) -> None:
        """Samples a group in flight again if its row now gives another prompt.

        Otherwise its responses would be scored against a row that they never saw.
        """
        prompts = {(prompt.task, prompt.row): prompt for prompt in self._prepared.training.prompts}
        for group in self.policy.generation.between_updates.groups:
            now = prompts.get((group.prompt.task, group.prompt.row))
            if now is None or self._prepared.tasks[now.task].has_environment:
                continue  # An environment adds to the prompt, and restores its episodes itself.
            if list(now.token_ids) != list(group.prompt.token_ids):
                group.prompt = now
                group.responses = [Response() for _ in group.responses]

    def _advance(self) -> Metrics:
        """Makes one line of metrics, and saves the run if that is due."""
        config, prepared = self._config, self._prepared
        self._display.count(self.policy.step, config.steps)
        self._stop.check()
        if not self._unlogged:
            self._progress.activity = "sampling"
            line, samples, groups = self._course.step()
            self._between_steps, self._unlogged = (self.policy.step, self._course.state()), line
            self.groups = list(groups)
            self.logs.write_samples(self.policy.step, samples)
        metrics, step = self._unlogged, self.policy.step
        if prepared.held_out.prompts and (
            step in (0, config.steps) or _due(step, config.eval.every)
        ):
            self._progress.activity = "evaluating"
            scores, samples, _ = self._course.evaluate()
            self.logs.write_samples(step, samples, held_out=True)
            metrics = metrics | scores
        self.logs.write(metrics)
        self._plug_ins_metrics = set(metrics)
        self._folder.publish()
        self._unlogged = None
        self._display.report(metrics, config.steps)
        for warning in alarms.of_history(self.logs.history):
            self._display.warn(warning)
        if step == 1 and (unread := sorted(prepared.setup.parts.extra.unread)):
            self._display.warn(f"No plug-in has read config.extra.{', '.join(unread)} so far.")
        is_due = _due(step, config.checkpoint.every) or config.checkpoint.lasts(step)
        if step and (is_due or self._best_step() == step):
            self._save()
        return self.logs.history[-1]

    def _save(self) -> None:
        folder, policy = self._folder, self.policy
        if policy.step == self._saved_step:
            return
        self._display.phase("saving")
        state = {"loop": self._between_steps[1], "unlogged": self._unlogged}
        self._failed_to_save = True
        retention.before_saving(folder, policy.step, self._config.checkpoint, self._best_step())
        policy.persistence.write(folder.checkpoints, policy.generation, run=state)
        self._failed_to_save = False
        self._saved_step = policy.step
        retention.prune(folder, self._config.checkpoint)

    def _rescue(self, error: Exception) -> None:
        """Saves the last whole step, if that is what the weights still are."""
        step = self.policy.step
        # All the hosts must save, and only our own errors are raised on all of them.
        is_shared = jax.process_count() == 1 or isinstance(error, RljaxError)
        if step > max(self._saved_step, 0) and is_shared and not self._failed_to_save:
            try:
                if self._between_steps[0] != step:
                    raise RljaxError("The step had already changed the weights.")
                self._save()
            except Exception as other:
                self._display.warn(f"The last step couldn't be saved. {str(other)[:300]}")
            else:
                self._display.say(f"Step {step} is saved. Run the same command to resume.")

    def _best_step(self) -> int:
        return retention.best_step(self.logs.history, self._best_since)


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def _as_number(name: str, value: Any) -> float | None:
    number = np.asarray(value)
    if value is not None and (number.ndim or number.dtype.kind not in "biufV"):
        raise RljaxError(f"trainer.log takes one number for {name!r}, not {str(value)[:80]}.")
    return None if value is None else int(number) if number.dtype.kind in "biu" else float(number)
