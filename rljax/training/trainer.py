"""Trainer: a run from its config to its last checkpoint.

Making a `Trainer` checks everything that needs no weights. Iterating it starts or resumes the run,
and then repeats `Trainer._advance`: one step of the loop (loop.py), an evaluation if
one is due, the logs, and a checkpoint if one is due.
"""

import contextlib
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from rljax import plugins as plugin_contract
from rljax.algorithms.loading import PluginLoader
from rljax.checkpoints import pins, resumed_models, run_folder, saved_config
from rljax.checkpoints.model_source import open_for_training
from rljax.checkpoints.run_folder import RunFolder
from rljax.checkpoints.store import DamagedCheckpointError
from rljax.config import validation
from rljax.config.conversion import ConfigWatcher, assigned_fields, fields_set_by_user
from rljax.config.fields import Config
from rljax.data.sources import Source
from rljax.devices import hosts
from rljax.devices.interrupts import Interrupted, StopRequest
from rljax.errors import RljaxError, advice_for
from rljax.importing import import_function
from rljax.learner import memory
from rljax.policy import Policy
from rljax.rollout.scheduler import RolloutCounters
from rljax.tasks.loading import load_for_training
from rljax.tasks.task import Task
from rljax.tools.toolbox import Toolbox
from rljax.training import alarms, progress
from rljax.training.logs import Logs, import_wandb, wandb_logger
from rljax.training.loop import RLLoop, SFTLoop
from rljax.training.manifest import RunManifest, settings_to_record
from rljax.training.metrics import Metrics
from rljax.training.progress import Display
from rljax.trajectories import Group, Response


class Trainer:
    """A run, step by step: `for metrics in Trainer(config): ...`.

    Making one checks the config, data, rewards and plug-ins. Iterating loads the weights, or the
    last checkpoint in `config.workdir`, and yields each step's metrics. Leaving the loop early
    saves the run, and iterating again continues it. Changing `config` in the loop is an error.

    Args:
        config: from `rljax.recipe`.
        data: rows or a file, in place of `config.data.train`.
        eval_data: the same, or a mapping from names to those, in place of `config.data.eval`.
        rewards: in place of `config.rewards`: a function, a list of them, or a mapping from names
            to functions. The first is the main reward.
        advantage: a plug-in, in place of `advantage.estimator`. See docs/own-method.md.
        loss: a plug-in, in place of `loss.surrogate`.
        optimizer: a plug-in, in place of `optimizer.name`.
        curriculum: a plug-in, in place of `data.curriculum`.
        schedule: a plug-in, in place of `rollout.schedule`.
        tools: a list of functions, in place of `config.tools`. See docs/tools.md.
        environment_factory: a class, or a mapping from names to classes, in place of `environment`.
        parser: a function that reads tool calls, in place of `episodes.parser`.

    Attributes:
        history: the lines of metrics.jsonl, with the evaluation at step 0, once iteration begins.
        groups: those of the last step, with their rewards and advantages.
    """

    def __init__(
        self,
        config: ConfigDict,
        *,
        data: Source | None = None,
        eval_data: Source | Mapping[str, Source] | None = None,
        rewards: Any = None,
        advantage: Any = None,
        loss: Any = None,
        optimizer: Any = None,
        curriculum: Any = None,
        schedule: Any = None,
        tools: Any = None,
        environment_factory: Any = None,
        parser: Any = None,
    ) -> None:
        given_plugins = {
            "advantage": advantage,
            "loss": loss,
            "optimizer": optimizer,
            "curriculum": curriculum,
            "schedule": schedule,
        }
        tool_use = {"tools": tools, "environment_factory": environment_factory, "parser": parser}
        valid = validation.validate(config, **given_plugins, **tool_use)
        if valid.data.supervised and (rewards is not None or advantage is not None):
            raise RljaxError("Supervised training has no rewards or advantages. Leave them out.")
        self.history: list[Metrics] = []
        self.groups: list[Group] = []
        self._user_config = config
        self._config_when_made = ConfigWatcher(config)
        self._display = Display()
        self._policy: Policy | None = None
        self._is_running = False

        # The folder, the data and the rewards.
        hosts.connect(valid.hosts)
        self._folder = RunFolder(valid.workdir, writes=hosts.is_first())
        resumes = self._folder.is_run and bool(self._folder.checkpoints.steps())
        assigned = assigned_fields(config)
        valid = saved_config.with_defaults_of_run(valid, assigned, self._folder)
        if not resumes:
            validation.check_quoting(valid)
        inputs = load_for_training(
            valid,
            self._folder,
            resumes=resumes,
            data=data,
            eval_data=eval_data,
            rewards=rewards,
            **tool_use,
        )
        self._tasks = inputs.tasks
        toolbox = _toolbox_for_user_prompts(valid, self._tasks, tool_use)
        _check_imports(valid)
        self._folder.check_is_free_or_a_run()

        with self._display.live():
            # The model's small files, and whether this config continues the folder's run.
            progress.describe_data(self._tasks, self._display)
            if not valid.data.supervised:
                progress.describe_rewards(self._tasks, self._display)
            self._display.long_phase(
                f"Reading the config and tokenizer of {valid.init_from or valid.model.name}"
            )
            model, starting_model = open_for_training(valid, self._folder, self._display.warn)
            pinned = resumed_models.verified_pins(self._folder, valid) if resumes else {}
            pinned_sources = resumed_models.open_critic_and_teacher(self._folder, valid, pinned)
            plugins = PluginLoader(
                model.settings,
                self._display.warn,
                assigned,
                fields_set_by_user(config),
                **given_plugins,
            )
            sources = {"train": data, "eval": eval_data}
            settings = settings_to_record(
                model.settings, given_plugins, sources, rewards, self._tasks
            )
            self._manifest = RunManifest(
                self._folder,
                settings,
                model=model,
                origin=starting_model.origin,
                pinned=pinned,
                inputs=inputs,
                plugins=plugins,
            )

            # The prompts, the plug-ins and the devices.
            loop_class = SFTLoop if valid.data.supervised else RLLoop
            self._loop = loop_class(model, self._tasks, plugins, self._display)
            self._config = self._loop.config
            self._initial_loop_state = self._loop.state()
            plugins.config = self._config  # SFT has lowered the response length to fit its data.
            self._unloaded_policy = Policy.for_run(
                self._config,
                model=model,
                starting_model=starting_model,
                pinned_sources=pinned_sources,
                plugins=plugins,
                toolbox=toolbox,
                longest_prompt=self._loop.training.longest,
            )
            self._loop.check_fits(self._unloaded_policy)
            self._preview(uses_config_data=data is None)

    @property
    def policy(self) -> Policy:
        """The run's policy, to sample, save or export. Outside the loop it is read from disk."""
        if self._policy is None:
            policy = self._unloaded_policy.unloaded_copy()
            if self._folder.checkpoints.steps():
                policy.restore(self._folder.home)
            policy.is_read_only = True
            self._policy = policy
        return self._policy

    def log(self, **metrics: float) -> None:
        """Adds numbers to this step's line, in every log. Call it inside the loop."""
        if not self._is_running:
            raise RljaxError("trainer.log joins a step's line, so call it in `for … in trainer:`.")
        plugin_contract.check_metric_names(
            "trainer.log", metrics, [task.name for task in self._tasks]
        )
        if taken := metrics.keys() & self._names_logged:
            raise RljaxError(f"trainer.log logs {min(taken)!r}, and so does a plug-in. Rename it.")
        self._logs.add_to_last_step(
            {name: _as_number(name, value) for name, value in metrics.items()}
        )

    def __iter__(self) -> Iterator[Metrics]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._display.live())
            with _explaining_failures():
                self._manifest.claim_folder(
                    self._unloaded_policy, self._loop.training, self._display, stack
                )
                if changed := self._config_when_made.changed_fields():
                    self._display.warn(
                        f"This trainer keeps its own {', '.join(changed)}, from when it was made."
                    )
                config_watcher = ConfigWatcher(self._user_config)
                self._start_or_resume(stack)
                with contextlib.closing(self._steps()) as steps:
                    for metrics in steps:
                        yield metrics
                        _check_unchanged(config_watcher)

    def _preview(self, *, uses_config_data: bool) -> None:
        """Shows a prompt, and warns of whatever may not be as its user means."""
        display = self._display
        training = self._loop.training
        set_by_user = self._unloaded_policy.plugins.set_by_user
        for warning in validation.unused_rewards_warnings(self._config, set_by_user):
            display.warn(warning)
        if not self._loop.held_out.prompts:
            for warning in validation.unused_evaluation_warnings(self._config, set_by_user):
                display.warn(warning)
        tokenizer = self._unloaded_policy.model.tokenizer
        progress.describe_prompts(self._tasks, training, tokenizer, display)
        if uses_config_data:
            progress.warn_of_default_data(self._config, training, display)
        for warning in self._manifest.warnings(training):
            display.warn(warning)

    def _start_or_resume(self, stack: contextlib.ExitStack) -> None:
        """Loads the weights, and opens the reward workers and the logs until `stack` closes."""
        folder = self._folder
        self._policy = self._unloaded_policy.unloaded_copy()
        self._is_running = True
        stack.callback(self._release_policy)
        self._stop = StopRequest()
        self._sampling_progress = _SamplingProgress(self._display, self._stop)
        self._policy.sampler.on_dispatch = self._sampling_progress
        stack.enter_context(self._loop.running(self._stop))
        stack.callback(self._policy.sampler.cancel)  # Before the reward workers close.

        self._best_since = folder.record()["best_since"]
        self._is_saving = False
        self._save_failed = False
        self._saved_step = -1
        saved_steps = hosts.all_gather(folder.checkpoints.steps())[0]
        state = self._resume(saved_steps) if saved_steps else self._start()
        self._loop.restore(state["loop"])
        self._loop_state = state["loop"]  # As the last whole step left it.
        self._loop_state_step = self._policy.step
        # A step's metrics wait here for its evaluation, so an interrupted one is taken up again.
        self._unlogged: Metrics | None = state["unlogged"]

        folder.remove_leftovers()
        self._logs = Logs(folder.path, self._saved_step + 1)
        stack.callback(folder.publish)
        stack.callback(self._logs.close)
        self.history = self._logs.history
        self._send_to_wandb: Callable[[Metrics], None] = lambda metrics: None
        if self._config.wandb.project and folder.writes:
            self._send_to_wandb = stack.enter_context(wandb_logger(folder, self.history))
        if self.history and self.history[-1]["step"] == self._policy.step:
            self._unlogged = None

    def _release_policy(self) -> None:
        self._policy = None
        self._is_running = False

    def _start(self) -> dict[str, Any]:
        """Loads the starting model. Returns the state of a run that hasn't taken a step."""
        self._display.long_phase("Loading the weights")
        self.policy.storage.copy_starting_weights(self._folder)
        self.policy.storage.load()
        unlogged = {"step": 0} if self._loop.held_out.prompts else None
        return {"loop": self._initial_loop_state, "unlogged": unlogged}

    def _resume(self, saved_steps: list[int]) -> dict[str, Any]:
        """Restores the newest whole checkpoint, and sets aside the damaged ones after it.

        Any other error stops the run with the folder as it is, and so does a lack of whole ones.
        """
        policy = self.policy
        folder = self._folder
        pinned = pins.recorded(folder)
        damage: dict[int, str] = {}
        for step in reversed(saved_steps):
            self._display.long_phase(f"Resuming {folder.home} from step {step}")
            try:
                state = policy.storage.read_checkpoint(folder, step, policy.sampler, pinned)
            except DamagedCheckpointError as error:
                damage[step] = str(error)
                self._display.warn(str(error))
                continue
            if folder.writes:
                for damaged_step in damage:
                    folder.checkpoints.set_aside(damaged_step)
            self._saved_step = step
            self._restart_outdated_groups()
            return state["run"]
        raise RljaxError(
            f"{damage[saved_steps[-1]]}\nNo checkpoint is whole. Choose another workdir."
        )

    def _restart_outdated_groups(self) -> None:
        """Samples a group in flight again if its row now gives another prompt.

        Otherwise its responses would be scored against a row that they never saw.
        """
        prompts = {(prompt.task, prompt.row): prompt for prompt in self._loop.training.prompts}
        for group in self.policy.sampler.saved_state.groups:
            prompt = prompts.get((group.prompt.task, group.prompt.row))
            if prompt is None or self._tasks[prompt.task].has_environment:
                continue  # An environment adds to the prompt, and restores its episodes itself.
            if list(prompt.token_ids) != list(group.prompt.token_ids):
                group.prompt = prompt
                group.prompt_experts = None
                group.responses = [Response() for _ in group.responses]

    def _steps(self) -> Generator[Metrics, None, None]:
        """Yields each step's metrics.

        It saves the last whole step at the end, and on `break`, Ctrl-C, SIGTERM or an error. A
        second Ctrl-C exits without saving.
        """
        policy = self.policy
        display = self._display
        self._warm_up()
        try:
            while self._unlogged or policy.step < self._config.steps:
                with self._stop.listening():
                    metrics = self._advance()
                policy.is_read_only = True
                self._sampling_progress.activity = ""
                try:
                    if metrics["step"]:  # Step 0 is only an evaluation.
                        yield metrics
                finally:
                    policy.is_read_only = False
                    self._send_to_wandb(metrics)  # Only now does it have what the user added.
            self._stop.check()  # A signal in the last update must stop the program too.
        except GeneratorExit:
            self._save()
            raise
        except Interrupted:
            self._save()
            display.say(f"Stopped after step {policy.step}. Run the same command to resume.")
            raise self._stop.exception() from None
        except Exception as error:
            self._save_after_error(error)
            raise
        self._save()
        display.say(
            f"Step {policy.step} is saved in {self._folder.home}. Raise `steps` to continue, "
            f"or write the model out with: rljax export {self._folder.home} FOLDER"
        )

    def _warm_up(self) -> None:
        """Compiles ahead, if there are steps left to take."""
        policy = self.policy
        steps = self._config.steps
        if policy.step > steps:
            self._display.warn(f"`steps` is {steps}, but the run is at step {policy.step} already.")
        if policy.step < steps:
            self._display.long_phase("Compiling")
            policy.storage.warm_up()
            if policy.learner.spec.hardware.compiles_ahead:
                policy.warm_up(samples=not self._config.data.supervised)

    def _advance(self) -> Metrics:
        """Takes a step, evaluates and saves it if that is due, and returns its line of metrics."""
        config = self._config
        policy = self.policy
        self._display.start_step(policy.step, config.steps)
        self._stop.check()
        if not self._unlogged:
            self._sampling_progress.activity = "sampling"
            result = self._loop.step(policy)
            self._loop_state = self._loop.state()
            self._loop_state_step = policy.step
            self._unlogged = result.metrics
            self.groups = list(result.groups)
            self._logs.write_samples(policy.step, result.samples)

        step = policy.step
        metrics = self._unlogged
        is_evaluation_due = step in (0, config.steps) or _is_due(step, config.eval.every)
        if self._loop.held_out.prompts and is_evaluation_due:
            self._sampling_progress.activity = "evaluating"
            result = self._loop.evaluate(policy)
            self._logs.write_samples(step, result.samples, held_out=True)
            metrics = metrics | result.metrics
        self._finish_saving()  # The last step's checkpoint was being written meanwhile.
        self._write_metrics(metrics)

        is_save_due = _is_due(step, config.checkpoint.every) or config.checkpoint.is_permanent(step)
        if step and (is_save_due or self._best_step() == step):
            self._save(background=True)
        return self.history[-1]

    def _write_metrics(self, metrics: Metrics) -> None:
        self._logs.write(metrics)
        self._names_logged = set(metrics)
        self._folder.publish()
        self._unlogged = None
        self._display.print_metrics(metrics, self._config.steps)
        for warning in alarms.history_warnings(self.history):
            self._display.warn(warning)
        if self.policy.step == 1 and (unread := sorted(self.policy.plugins.extra.unread)):
            self._display.warn(f"No plug-in has read config.extra.{', '.join(unread)} so far.")

    def _save(self, *, background: bool = False) -> None:
        """Saves the present step, unless it is saved already.

        Args:
            background: return once the arrays are copied, and write them during the next step.
        """
        self._finish_saving()
        policy = self.policy
        policy.sampler.cancel()  # It is only still sampling if the next step was cut short.
        folder = self._folder
        if policy.step == self._saved_step:
            return
        self._display.phase("saving")
        state = {"loop": self._loop_state, "unlogged": self._unlogged}
        self._save_failed = True  # It stays so if the next lines raise.
        run_folder.record_kept_steps(
            folder, policy.step, self._config.checkpoint, self._best_step()
        )
        policy.storage.write_checkpoint(
            folder.checkpoints, policy.sampler, background=background, run=state
        )
        self._save_failed = False
        self._saved_step = policy.step
        self._is_saving = True
        if not background:
            self._finish_saving()

    def _finish_saving(self) -> None:
        """Waits for the last save, raises its error if it failed, and removes older steps."""
        if not self._is_saving:
            return
        self._is_saving = False
        self._save_failed = True
        self._folder.checkpoints.wait()
        self._save_failed = False
        run_folder.prune_checkpoints(self._folder, self._config.checkpoint)

    def _save_after_error(self, error: Exception) -> None:
        """Saves the last whole step, if the weights are still that step's."""
        # All the hosts must save together, and only our own errors are raised on all of them.
        if jax.process_count() > 1 and not isinstance(error, RljaxError):
            return
        try:
            self._finish_saving()
        except Exception as save_error:
            self._display.warn(str(save_error))
        step = self.policy.step
        if step <= max(self._saved_step, 0) or self._save_failed:
            return
        try:
            if self._loop_state_step != step:
                raise RljaxError("The step had already changed the weights.")
            self._save()
        except Exception as save_error:
            self._display.warn(f"The last step couldn't be saved. {str(save_error)[:300]}")
        else:
            self._display.say(f"Step {step} is saved. Run the same command to resume.")

    def _best_step(self) -> int:
        return run_folder.best_step(self.history, self._best_since)


def train(
    config: ConfigDict,
    *,
    data: Source | None = None,
    eval_data: Source | Mapping[str, Source] | None = None,
    rewards: Any = None,
    advantage: Any = None,
    loss: Any = None,
    optimizer: Any = None,
    curriculum: Any = None,
    schedule: Any = None,
    tools: Any = None,
    environment_factory: Any = None,
    parser: Any = None,
) -> list[Metrics]:
    """Runs a `Trainer` to its end, and returns the lines of the run's metrics.jsonl."""
    trainer = Trainer(
        config,
        data=data,
        eval_data=eval_data,
        rewards=rewards,
        advantage=advantage,
        loss=loss,
        optimizer=optimizer,
        curriculum=curriculum,
        schedule=schedule,
        tools=tools,
        environment_factory=environment_factory,
        parser=parser,
    )
    for _ in trainer:
        pass
    return trainer.history


@dataclass
class _SamplingProgress:
    """Shows the tokens sampled so far, and stops between dispatches if that was asked for.

    The sampler refers to this and not to the trainer, since a cycle would keep the weights alive.
    """

    display: Display
    stop: StopRequest
    activity: str = ""  # Empty while the user has the policy.

    def __call__(self, counters: RolloutCounters) -> None:
        if self.activity:
            self.display.phase(f"{self.activity}: {counters.generated_tokens:,} tokens")
            self.stop.check()


def _toolbox_for_user_prompts(
    config: Config, tasks: list[Task], tool_use: dict[str, Any]
) -> Toolbox | None:
    """Returns the tools for prompts that belong to no task, as in `trainer.policy.sample`."""
    if not config.tasks:
        return tasks[0].toolbox
    executor = next((task.toolbox.executor for task in tasks if task.toolbox), None)
    return Toolbox.from_config(config, executor, **tool_use)


def _check_imports(config: Config) -> None:
    """Fails now, and not after the weights have loaded, if something can't be imported."""
    if config.rollout.engine:
        import_function(config.rollout.engine)
    if config.wandb.project:
        import_wandb()


def _check_unchanged(config_watcher: ConfigWatcher) -> None:
    if changed := config_watcher.changed_fields():
        raise RljaxError(
            f"{', '.join(changed)} changed while the trainer was running, and can't "
            "take effect. The run is saved. For other settings, make a new Trainer."
        )


@contextlib.contextmanager
def _explaining_failures() -> Iterator[None]:
    """Turns the errors of the system and of XLA into messages that say how to go on."""
    try:
        yield
    except OSError as error:
        advice = advice_for(error, "Once that is mended, run the same command again.")
        raise RljaxError(
            f"The run stopped on a system error: {error}. Its checkpoints are whole. {advice}"
        ) from error
    except (RuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" in str(error):
            raise memory.out_of_memory_error(error) from error
        if isinstance(error, jax.errors.JaxRuntimeError) and jax.process_count() > 1:
            raise RljaxError(
                f"The run stopped, perhaps because another host did: {str(error)[:300]}\n"
                "Its checkpoints are whole. Start every host again to resume."
            ) from error
        raise


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def _as_number(name: str, value: Any) -> float | None:
    if value is None:
        return None
    number = np.asarray(value)
    if number.ndim or number.dtype.kind not in "biufV":  # NumPy gives bfloat16 the kind V.
        raise RljaxError(f"trainer.log takes one number for {name!r}, not {str(value)[:80]}.")
    return int(number) if number.dtype.kind in "biu" else float(number)
