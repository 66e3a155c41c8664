"""The way into a run from Python."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from ml_collections import ConfigDict

from rljax.algorithms import loading
from rljax.checkpoints import origin, pins, resumed_models, retention, saved_config
from rljax.checkpoints.run_folder import RunFolder
from rljax.config import validation
from rljax.config.conversion import ConfigWatcher, assigned_fields
from rljax.config.validation import validate
from rljax.data.sources import Source
from rljax.devices import hosts
from rljax.errors import RljaxError, advice_for
from rljax.importing import import_function
from rljax.learner import memory
from rljax.models import hub
from rljax.policy import Policy
from rljax.policy_persistence import model_pins
from rljax.tools.toolbox import Toolbox
from rljax.training import code_digest, identity, logs, pinned_inputs, progress
from rljax.training.metrics import Metrics
from rljax.training.preparation import prepare
from rljax.training.progress import Display
from rljax.training.run import Run
from rljax.trajectories import Group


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
        advantage, loss, optimizer, curriculum: plug-ins, in place of `advantage.estimator`,
            `loss.surrogate`, `optimizer.name` and `data.curriculum`. See docs/own-method.md.
        tools, environment_factory, parser: a list of functions, a class or a mapping of them, and
            a function, in place of `tools`, `environment` and `episodes.parser`. See docs/tools.md.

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
        tools: Any = None,
        environment_factory: Any = None,
        parser: Any = None,
    ) -> None:
        plug_ins = {
            "advantage": advantage,
            "loss": loss,
            "optimizer": optimizer,
            "curriculum": curriculum,
        }
        answering = {"tools": tools, "environment_factory": environment_factory, "parser": parser}
        checked = validate(config, **plug_ins, **answering)
        if checked.data.supervised and (rewards is not None or advantage is not None):
            raise RljaxError("Supervised training has no rewards or advantages. Leave them out.")
        self._values, self._since_made = config, ConfigWatcher(config)
        hosts.connect(checked.hosts)
        self._folder, self._display = RunFolder(checked.workdir, writes=hosts.is_first()), Display()
        resumes = self._folder.is_run and bool(self._folder.checkpoints.steps())
        assigned = assigned_fields(config)
        checked = saved_config.as_started(checked, assigned, self._folder)
        if not resumes:
            validation.check_quoting(checked)
        self._inputs = pinned_inputs.for_training(
            checked,
            self._folder,
            resumes=resumes,
            data=data,
            eval_data=eval_data,
            rewards=rewards,
            **answering,
        )
        tasks = self._inputs.tasks
        caller = next((task.toolbox.caller for task in tasks if task.toolbox), None)
        toolbox = Toolbox.of(checked, caller, **answering) if checked.tasks else tasks[0].toolbox
        if checked.rollout.engine:
            import_function(checked.rollout.engine)
        if checked.wandb.project:
            logs.import_wandb()
        self._folder.check_is_free_or_a_run()
        with self._display.live():
            progress.describe_data(tasks, self._display)
            progress.describe_rewards([] if checked.data.supervised else tasks, self._display)
            self._display.wait(
                f"Reading the config and tokenizer of {checked.init_from or checked.model.name}"
            )
            found = origin.find(checked, self._folder, self._display.warn)
        sources = {"train": data, "eval": eval_data}
        plain = identity.settings_to_record(found.model.settings, plug_ins, sources, rewards, tasks)
        saved = loading.with_plugin_values(plain, checked, assigned, plug_ins)
        self._saved_config, self._identity = saved, identity.describe_run(checked, tasks, plug_ins)
        self._changed_settings: list[str] = []
        self._compared_config = saved
        if resumes and self._folder.record()["format_version"] < 3:
            # That run recorded the config's defaults, and its plug-ins kept their own.
            self._compared_config = plain
            self._changed_settings = loading.overriding_defaults(checked, assigned, plug_ins)
        self._pins = {**found.pins, **self._inputs.resumed_pins}
        self._verified_fields = resumed_models.fields_of(self._pins)
        hosts.together(lambda: self._folder.check(self._compared_config, self._verified_fields))
        _check_hosts_agree(saved, [self._identity[name] for name in ("rows", "held_out")])
        with self._display.live():
            tokenizer, first = found.model.tokenizer, self._folder.record() if resumes else {}
            tokenizer.now = hosts.share(first.get("date", tokenizer.now))[0]
            self._identity |= {"date": tokenizer.now, "origin": found.record}
            if tokenizer.given_template:
                self._identity["plug_ins"]["chat template"] = code_digest.digest(
                    tokenizer.given_template
                )
            self._prepared = prepare(found, tasks, plug_ins, assigned, toolbox, self._display.warn)
            progress.describe_prompts(tasks, self._prepared.training, tokenizer, self._display)
            if data is None:
                progress.warn_of_default_data(checked, self._prepared.training, self._display)
            for warning in hosts.together(self._compare)[0][0]:
                self._display.warn(warning)
            for field in self._changed_settings:
                self._display.warn(f"From now on the plug-in gets {field}, not its own default.")
        self.history: list[Metrics] = []
        self.groups: list[Group] = []
        self._run: Run | None = None
        self._policy: Policy | None = None

    @property
    def policy(self) -> Policy:
        """The run's, to sample, save or export. Outside the loop it is read from the workdir."""
        if self._policy is None:
            policy = Policy(self._prepared.setup)
            if self._folder.checkpoints.steps():
                policy.restore(self._folder.home)
            self._policy, policy.is_read_only = policy, True
        return self._policy

    def log(self, **metrics: float) -> None:
        """Adds numbers to this step's line, in every log. Call it inside the loop."""
        if self._run is None:
            raise RljaxError("trainer.log joins a step's line, so call it in `for … in trainer:`.")
        self._run.log(metrics)

    def __iter__(self) -> Iterator[Metrics]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._display.live())
            try:
                checksums = hosts.together(self._pin_models)
                if any(theirs != checksums[0] for theirs in checksums):
                    raise RljaxError("The hosts read different weights. Give them all the same.")
                hosts.together(lambda: self._claim_folder(stack))
                if not all(hosts.share(self._folder.is_at_home)):
                    raise RljaxError(
                        "Not every host sees the workdir. Use a shared folder or a bucket."
                    )
                yield from self._steps(stack)
            except OSError as error:
                advice = advice_for(error, "Once that is mended, run the same command again.")
                raise RljaxError(
                    f"The run stopped on a system error: {error}. Its checkpoints are whole. "
                    f"{advice}"
                ) from error
            except (RuntimeError, ValueError) as error:
                if "RESOURCE_EXHAUSTED" in str(error):
                    raise memory.exhausted(error) from error
                if isinstance(error, jax.errors.JaxRuntimeError) and jax.process_count() > 1:
                    raise RljaxError(
                        f"The run stopped, perhaps because another host did: {str(error)[:300]}\n"
                        "Its checkpoints are whole. Start every host again to resume."
                    ) from error
                raise

    def _steps(self, stack: contextlib.ExitStack) -> Iterator[Metrics]:
        if changed := self._since_made.changed():
            self._display.warn(
                f"This trainer keeps its own {', '.join(changed)}, from when it was made."
            )
        watch, self._policy = ConfigWatcher(self._values), None
        stack.callback(self._forget_run)
        run = Run(self._prepared, self._folder, self._display, stack)
        self._run, self._policy, self.history = run, run.policy, run.logs.history
        with contextlib.closing(run.steps()) as steps:
            for metrics in steps:
                self.groups = run.groups
                yield metrics
                if changed := watch.changed():
                    raise RljaxError(
                        f"{', '.join(changed)} changed while the trainer was running, and can't "
                        "take effect. The run is saved. For other settings, make a new Trainer."
                    )

    def _forget_run(self) -> None:
        self._run = self._policy = None

    def _pin_models(self) -> dict[str, str]:
        """Pins each model that has no pin yet, which downloads it. Returns all the checksums."""
        setup = self._prepared.setup
        if "model" not in self._pins and not setup.config.init_from:
            model = setup.config.model
            is_here = hub.has_weights_on_disk(model.name, model.revision)
            self._display.wait(f"{'Reading' if is_here else 'Downloading'} {model.name}")
        self._pins = model_pins(setup, self._pins)
        for role, grader in self._inputs.graders.items():
            if role not in self._pins:
                self._pins[role] = grader.source.pin().with_checksum()
        return {role: pin.checksum for role, pin in self._pins.items()}

    def _claim_folder(self, stack: contextlib.ExitStack) -> None:
        folder = self._folder
        setup = self._prepared.setup
        stack.enter_context(folder.locked())
        folder.check(self._compared_config, self._verified_fields)
        record = self._identity | {
            "best_since": self._compare()[1],
            "changes": identity.changes_so_far(folder, self._identity, self._changed_settings),
            "models": pins.as_json(self._pins),
            "datasets": self._inputs.dataset_commits,
        }
        keeps_best = identity.may_score_differently(folder, self._identity, self._saved_config)
        retention.carry_over(folder, setup.config.checkpoint, keeps_best=keeps_best)
        self._folder.write(
            self._saved_config,
            record,
            setup.model.description,
            setup.job.spec.dtype,
            setup.model.tokenizer.given_template,
            setup.model.other_weights,
        )

        self._compared_config = self._saved_config
        self._changed_settings = []
        for companion in setup.job.companions:
            if companion.source and not companion.has_own_base:
                folder.keep_critic_description(companion.source.description)

    def _compare(self) -> tuple[list[str], int]:
        return identity.compare(self._folder, self._identity, self._prepared)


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
        tools=tools,
        environment_factory=environment_factory,
        parser=parser,
    )
    for _ in trainer:
        pass
    return trainer.history


def _check_hosts_agree(config: dict[str, Any], rows: list[Any]) -> None:
    """Otherwise they would run different programs, and hang."""
    own = {name: value for name, value in config.items() if name != "hosts"} | {"the rows": rows}
    first, *others = hosts.share(own)
    if differing := [name for name in first if any(other[name] != first[name] for other in others)]:
        raise RljaxError(f"The hosts differ in {', '.join(differing)}. Give them all the same.")
