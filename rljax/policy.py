"""Policy: a Sampler and a Learner behind one interface, for the trainer's loop or a user's own.

Neither of the two knows the other, so the weight sync (verl's `update_weights`) is here: the policy
passes the learner's weights to `Sampler.update_params` at the end of `update`, and again before
each sampling. The two may share the devices, so the policy also tells the sampler to release its
memory before the learner computes.
"""

import contextlib
import copy
import time
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from rljax import assembly
from rljax.algorithms.loading import PluginLoader
from rljax.checkpoints import export, saved_config
from rljax.checkpoints.model_source import ModelSource, PathLike, StartingModel, open_for_training
from rljax.checkpoints.run_folder import RunFolder
from rljax.config.conversion import ConfigWatcher, assigned_fields, check_value, fields_set_by_user
from rljax.config.fields import Config, Count, RolloutConfig
from rljax.config.validation import unused_field_warnings, validate
from rljax.data.rows import Columns, Row
from rljax.devices import hosts, process
from rljax.errors import RljaxError, python_placeholder
from rljax.learner.critic_and_teacher import open_auxiliary_models, teacher_metrics
from rljax.learner.learner import longest_lengths
from rljax.learner.objective import Objective, Surrogate
from rljax.learner.targets import (
    TrainingTargets,
    added_column_dtypes,
    check_groups,
    check_have_columns,
    checked_targets,
)
from rljax.models.spec import spec_warnings
from rljax.policy_storage import PolicyStorage
from rljax.rollout.generation import OnFinished, fixed_stream, with_sampling_settings
from rljax.rollout.sampler import Sampler
from rljax.rollout.scheduler import schedule_metrics, staleness_metrics
from rljax.tasks.given_responses import GivenResponses
from rljax.tasks.order import CycledRows, PromptStream
from rljax.tasks.prompts import EncodedPrompts, as_rows, encode_prompts, prompt_limit
from rljax.tools.episodes import environment_runner_for
from rljax.tools.toolbox import Toolbox
from rljax.trajectories import Group, Prompt

_FIELDS_READ = {
    *("seed", "extra", "model", "lora", "rollout", "loss", "optimizer", "learner", "mesh"),
    *("critic", "teacher", "tools", "environment", "episodes", "steps", "init_from", "hosts"),
    *("data.template", "data.system_prompt", "data.max_prompt_tokens"),
}
_LOSSES_CACHED = 8


class Policy:
    """A model to train in a loop of your own. It needs no data, rewards or workdir.

    Args:
        config: from `rljax.recipe`. It reads `seed`, `extra`, `init_from`, `model`, `lora`,
            `rollout`, `loss`, `optimizer`, `learner`, `critic`, `teacher`, `mesh`, `hosts`,
            `tools`, `environment`, `episodes`, the prompt format in `data`, and `steps` for a
            decay. Weights load when first needed.
        loss: a plug-in, in place of `loss.surrogate`.
        optimizer: a plug-in, in place of `optimizer.name`.
        schedule: a plug-in, in place of `rollout.schedule`.
        tools: as for `Trainer`.
        environment_factory: as for `Trainer`.
        parser: as for `Trainer`.
    """

    sampler: Sampler
    learners: assembly.Learners
    storage: PolicyStorage
    _cycled: tuple[Any, CycledRows] | None  # The rows last given to `take`, and their source.

    def __init__(
        self,
        config: ConfigDict,
        *,
        loss: Any = None,
        optimizer: Any = None,
        schedule: Any = None,
        tools: Any = None,
        environment_factory: Any = None,
        parser: Any = None,
    ) -> None:
        given_plugins = {"loss": loss, "optimizer": optimizer, "schedule": schedule}
        tool_use = {"tools": tools, "environment_factory": environment_factory, "parser": parser}
        valid = validate(
            config, advantage=python_placeholder("advantages"), **given_plugins, **tool_use
        )
        hosts.connect(valid.hosts)
        toolbox = Toolbox.from_config(valid, **tool_use)
        model, starting_model = open_for_training(valid, None, warnings.warn)
        valid = model.settings
        model.tokenizer.now = hosts.all_gather(model.tokenizer.now)[0]
        prompt_limit(model.arch, valid.data.max_prompt_tokens, valid.rollout.max_new_tokens)
        plugins = PluginLoader(
            valid,
            warnings.warn,
            assigned_fields(config),
            fields_set_by_user(config),
            **given_plugins,
        )
        self._open(valid, model, starting_model, {}, plugins, toolbox, valid.data.max_prompt_tokens)
        self._config_watcher: ConfigWatcher | None = ConfigWatcher(config)
        if toolbox:
            weakref.finalize(self, toolbox.executor.close_all)

    @classmethod
    def for_run(
        cls,
        config: Config,
        model: ModelSource,
        starting_model: StartingModel,
        pinned_sources: Mapping[str, ModelSource],
        plugins: PluginLoader,
        toolbox: Toolbox | None,
        longest_prompt: int,
    ) -> "Policy":
        """Returns a trainer's policy, from what the trainer has already checked and opened.

        Args:
            pinned_sources: by role, the critic and the teacher that a resumed run began with.
        """
        policy = cls.__new__(cls)
        policy._open(
            config, model, starting_model, pinned_sources, plugins, toolbox, longest_prompt
        )
        policy._config_watcher = None
        return policy

    @property
    def step(self) -> int:
        """The number of calls of `update` so far."""
        return self.learner.step

    @property
    def params(self) -> dict[str, jax.Array]:
        """The weights that train, by name. The next update donates these arrays, so copy them."""
        self.storage.load()
        return self.learner.params

    def sample(
        self,
        prompts: Iterable[Any] | EncodedPrompts,
        *,
        prefixes: Iterable[Any] | None = None,
        seed: int | None = None,
        on_finished: OnFinished = lambda group: None,
        **sampling: Any,
    ) -> list[Group]:
        """Samples a finished group for each prompt, and returns them in order.

        Args:
            prompts: strings, lists of messages, or rows.
            prefixes: for each prompt, the start of all its responses: None, text, token ids, or
                `response[:n]`. It counts towards `max_new_tokens`, and isn't `written`.
            seed: gives the same random numbers at every call. Otherwise each call has new ones.
            on_finished: gets each group as soon as its last response ends.
            **sampling: `group_size`, `max_new_tokens`, `temperature`, `top_k`, `top_p`, `stop` or
                `max_turns`, in place of those of `config.rollout`.
        """
        self._warn_if_config_changed()
        rollout = with_sampling_settings(self.config.rollout, sampling, seed)
        encoded = prompts if isinstance(prompts, EncodedPrompts) else self._encode(prompts, rollout)
        self.check_fits(encoded.longest, rollout.max_new_tokens)
        starts = []
        if prefixes is not None:
            starts = self._given_responses().prefixes(encoded, prefixes, rollout)
        self._send_weights()
        try:
            groups = self.sampler.sample(
                encoded.prompts,
                rollout,
                prefixes=starts,
                longest_prompt=encoded.longest,
                stream=None if seed is None else fixed_stream(seed),
                environment_runner=environment_runner_for(
                    encoded.episode_handlers, rollout, encoded.longest
                ),
                on_finished=_attaching_rows(on_finished, encoded.row_of),
            )
        finally:
            self.sampler.release_memory()
        self._fill_in_missing_scores(groups)
        return groups

    def take(
        self,
        rows: Sequence[Any] | PromptStream,
        count: int | None = None,
        *,
        on_finished: OnFinished = lambda group: None,
    ) -> list[Group]:
        """Returns the next groups that `rollout.schedule` has ready.

        Unfinished responses stay in the policy: they go on after an update, and are saved with it.
        Under `rollout.asynchronous`, the groups were sampled during the last update.

        Args:
            rows: are drawn in order, over and over, so give the same ones each time.
            count: the number of groups, by default `rollout.prompts`.
            on_finished: gets each group as soon as its last response ends. It also gets the next
                step's groups if they are sampled ahead, and then perhaps on another thread.
        """
        self._check_writable("take")
        rollout = self.config.rollout
        count = check_value("count", rollout.prompts if count is None else count, Count)
        source = rows if isinstance(rows, PromptStream) else self._cycle_through(rows)
        self._resize_for_prompts(source.longest)
        self._send_weights()
        with self._waiting_for_sampler():
            groups = self.sampler.next_batch(
                source,
                count,
                environment_runner=environment_runner_for(
                    source.episode_handlers, rollout, source.longest
                ),
                on_finished=_attaching_rows(on_finished, source.row_of),
            )
        self._fill_in_missing_scores(groups)
        return groups

    def sample_ahead(self) -> None:
        """Under `rollout.asynchronous`, begins the next step's batch with the present weights.

        `update` does that by itself. Call this earlier, after the step's last `take`, so that the
        sampler doesn't wait while you score. On shared devices it returns when the batch is ready.
        """
        if self.config.rollout.asynchronous:
            self._check_writable("sample_ahead")
            self._send_weights()
            with self._waiting_for_sampler():
                self.sampler.sample_ahead()

    def make_group(self, prompt: Any, responses: Iterable[Any]) -> Group:
        """Returns a group of given responses, which `update` and `logprobs` take as if sampled.

        Their `logprobs` and `entropy` are the present policy's, but a `Response` keeps its own.

        Args:
            prompt: a string, a list of messages or a row. A group stands for its prompt and its
                temperature.
            responses: each is text, which gets an end token; a list of messages, of which the
                assistant's are `written`; token ids, which are taken as they are; or a `Response`.
        """
        if not isinstance(prompt, Group):
            encoded = self._encode([prompt], self.config.rollout)
            prompt = Group(0, encoded.prompts[0], [], encoded.row_of(encoded.prompts[0]))
        group = self._given_responses().group(
            prompt, responses, self.step, self.config.rollout.temperature
        )
        self.check_fits(*longest_lengths([group]))
        if any(np.isnan(response.logprobs).any() for response in group.responses):
            self._hand_devices_to_learners()
            self.learner.fill_in_missing_scores([group])
        return group

    def assess(
        self, groups: Sequence[Group], *, values: bool = True, reference: bool = False
    ) -> None:
        """Gives each response the critic's column `values`, and the teacher's `teacher_logprobs`.

        A column is added only if the config has that model. The teacher scores at the temperature
        that sampled the groups.

        Args:
            values: if false, the critic is skipped.
            reference: also add the column `ref_logprobs`, from the starting model. The loss's KL
                penalty doesn't need this, since it runs that model itself.
        """
        check_groups(groups)
        if reference:
            self._hand_devices_to_learners()
            self.storage.load_reference_model()
            for response, scores in self.learner.score(groups, self.learner.frozen_params).items():
                response.columns["ref_logprobs"] = scores["logprobs"].copy()
        scorers = [
            (self.learners.critic if values else None, "values", "values"),
            (self.learners.teacher, "logprobs", "teacher_logprobs"),
        ]
        for learner, score_name, column in scorers:
            if learner:
                self._hand_devices_to_learners()
                for response, scores in learner.score(groups).items():
                    response.columns[column] = scores[score_name].copy()

    def update(
        self,
        groups: Sequence[Group],
        advantages: Any,
        *,
        loss: Any = None,
        counted: Any = None,
        positive: Any = None,
        returns: Any = None,
    ) -> dict[str, Any]:
        """Takes one step, of `optimizer.minibatches` × `epochs` updates, and returns its metrics.

        Args:
            advantages: [P, G], or for each response an array with a value for each token.
            loss: a plug-in, in place of the policy's. It may name any column of the responses.
            counted: [P, G]. A response that isn't counted leaves the loss and its denominator.
            positive: [P, G], for `loss.mask_mastered`. By default, those with an advantage above 0.
            returns: what the critic is to predict, shaped as advantages may be. NaN leaves a
                response out of the critic's update.
        """
        self._check_writable("update")
        targets = checked_targets(groups, advantages, counted, positive, returns)
        self._check_critic_inputs(groups, targets)
        objective = self._objective_with(loss, added_column_dtypes(groups))
        check_have_columns(groups, objective.surrogate.columns)
        prompt_tokens, response_tokens = longest_lengths(groups)
        self.check_fits(prompt_tokens, max(response_tokens, self.config.rollout.max_new_tokens))
        self._warn_of_unused_schedules()
        self.sample_ahead()
        self._hand_devices_to_learners()
        if objective.needs_reference:
            self.storage.load_reference_model()
        process.reuse_freed_memory()
        self._fill_in_missing_scores(self.sampler.groups_in_flight)

        metrics = self._update_learners(groups, targets, objective)
        responses = [response for group in groups for response in group.responses]
        metrics |= staleness_metrics(groups, self.step)
        metrics |= teacher_metrics(responses)
        self._end_step()
        return {"step": self.step, **metrics, **self._sampler_metrics()}

    def logprobs(self, groups: Sequence[Group]) -> list[list[np.ndarray]]:
        """Returns each response's token log-probs, at the present weights and its temperature."""
        self._hand_devices_to_learners()
        scores = self.learner.score(groups)
        return [[scores[response]["logprobs"] for response in group.responses] for group in groups]

    def save(self, folder: PathLike, state: Any = None) -> None:
        """Saves the weights, the optimizer, the responses in flight and a `state` of your own.

        The state may hold groups and responses. The folder keeps the last `checkpoint.keep` saves,
        and opens wherever a run's does.
        """
        self.sampler.wait()
        self.storage.save(folder, self.sampler, state)

    def restore(self, folder: PathLike, step: int | None = None, *, like: Any = None) -> Any:
        """Continues from a folder's last save, or a run's. Returns the `state` that was saved.

        Args:
            step: another saved step.
            like: must have the state's structure, if the state holds NamedTuples or other pytrees,
                as optax's do.
        """
        self._check_writable("restore")
        self.sampler.cancel()
        self.sampler.release_memory()
        sampler = self._new_sampler()
        state = self.storage.restore(folder, step, sampler, like)
        for learner in self.learners.all:
            learner.set_longest_prompt(self._longest_prompt)
        sampler.reserved = assembly.reserved_memory(self.learners, sampler.spec, self._grader_bytes)
        self.sampler.close()
        self.sampler = sampler
        self._cycled = None
        self._keep_defaults_of(RunFolder(folder))
        return state

    def resume(self, folder: PathLike, *, like: Any = None) -> Any:
        """Restores the folder's last save and returns its `state`, or None if there is no save."""
        return self.restore(folder, like=like) if RunFolder(folder).checkpoints.steps() else None

    def export(self, folder: PathLike, *, adapter: bool = False, dtype: str = "float32") -> None:
        """Writes the model to a new folder, as `rljax.export` does."""
        if jax.process_count() > 1:
            raise RljaxError("On several hosts, save the policy, and run `rljax export` on one.")
        process.return_freed_memory()  # Or the export's copies would add to the last update's peak.
        export.write_export(self.model, self.storage.trained_weights, folder, adapter, dtype)

    def warm_up(self, *, samples: bool = True) -> None:
        """Compiles the programs that would otherwise hold up some later step.

        Args:
            samples: if false, only the learners' programs are compiled.
        """
        self.storage.load()
        if samples:
            self._send_weights()
            self.sampler.warm_up()
        for learner in self.learners.all:
            if learner.trains:
                learner.warm_up()

    def check_fits(self, prompt_tokens: int, response_tokens: int) -> None:
        """Refuses lengths that the critic or the teacher couldn't read."""
        for learner in self.learners.auxiliary:
            learner.check_can_read(prompt_tokens + response_tokens)

    def unloaded_copy(self) -> "Policy":
        """Returns a policy with the same settings, at step 0 and with no weights loaded yet."""
        policy = copy.copy(self)
        policy._build()
        return policy

    def _open(
        self,
        config: Config,
        model: ModelSource,
        starting_model: StartingModel,
        pinned_sources: Mapping[str, ModelSource],
        plugins: PluginLoader,
        toolbox: Toolbox | None,
        longest_prompt: int,
    ) -> None:
        """Does all that can be checked on these devices before any weights are read."""
        self.config = config
        self.model = model
        self.plugins = plugins
        self._start = starting_model
        self._toolbox = toolbox
        self._longest_prompt = longest_prompt
        training_devices, self._sampling_mesh = assembly.split_devices(config)
        self._spec = assembly.spec_on_devices(self.model, plugins.warn, training_devices)
        self._auxiliary_models = open_auxiliary_models(
            config,
            self.model,
            lambda arch: self.model.spec(self._spec.mesh, plugins.warn, arch),
            pinned_sources,
        )
        self._grader_bytes = assembly.grader_bytes()
        plugins.check_optimizer(self._spec.for_training(config.lora))
        self._build()
        capacity = self.sampler.capacity()
        for warning in (
            *unused_field_warnings(config),
            *spec_warnings(self._spec),
            *capacity.warnings,
        ):
            plugins.warn(warning)

    def _build(self) -> None:
        self.learners = assembly.build_learners(
            self._spec,
            self.config,
            self.plugins,
            self._longest_prompt,
            self._auxiliary_models,
            self._grader_bytes,
        )
        self.learner = self.learners.policy
        self.sampler = self._new_sampler()
        self.storage = PolicyStorage(
            self.config, self.model, self._start, self.plugins, self.learners
        )
        self.is_read_only = False  # A trainer's policy is read-only while its user has it.
        self._learner_wait_seconds = 0.0  # In this step so far.
        self._losses: dict[Any, tuple[Any, Surrogate]] = {}
        self._cycled = None

    def _new_sampler(self) -> Sampler:
        return assembly.build_sampler(
            self._spec,
            self.config,
            self._longest_prompt,
            learners=self.learners,
            mesh=self._sampling_mesh,
            schedule=self.plugins.schedule,
            end_tokens=self.model.tokenizer.end_tokens,
            detokenize=self.model.tokenizer.decode,
            grader_bytes=self._grader_bytes,
        )

    def _keep_defaults_of(self, run: RunFolder) -> None:
        """Continues with the loss settings that a restored run began with, unless they were set."""
        config = saved_config.with_defaults_of_run(self.config, self.plugins.assigned, run)
        if config is not self.config:
            self.config = config
            self.storage.config = config
            assert isinstance(self.learner.objective, Objective)
            self.learner.objective = replace(self.learner.objective, loss=config.loss)

    def _update_learners(
        self, groups: Sequence[Group], targets: TrainingTargets, objective: Objective
    ) -> dict[str, Any]:
        try:
            metrics = self.learner.update(groups, targets, objective)
            if self.learners.critic:
                critic_metrics = self.learners.critic.update(groups, targets)
                critic_metrics["skipped_updates"] += metrics["skipped_updates"]
                metrics |= critic_metrics
        except BaseException:
            self.sampler.cancel()
            raise
        return metrics

    def _end_step(self) -> None:
        """Ends the step on both sides together, so that a checkpoint is of one step."""
        try:
            with self._waiting_for_sampler():
                self.sampler.wait()
        finally:  # After Ctrl-C in the wait, the update still counts.
            self.sampler.update_params(self.learner.all_params, self.step + 1)
            for learner in self.learners.all:
                learner.end_step()

    @contextlib.contextmanager
    def _waiting_for_sampler(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._learner_wait_seconds += time.perf_counter() - started

    def _sampler_metrics(self) -> dict[str, Any]:
        """Returns the metrics of the sampler's work in the step that has just ended."""
        sampler = self.sampler
        if not sampler.last_counters:
            return {}
        metrics = schedule_metrics(sampler.last_counters, sampler.slots, sampler.is_multi_turn)
        if self.config.rollout.asynchronous:
            metrics["learner_wait_seconds"] = self._learner_wait_seconds
            metrics["sampler_wait_seconds"] = sampler.idle_seconds
        self._learner_wait_seconds = 0.0
        return metrics

    def _send_weights(self) -> None:
        self.storage.load()
        process.reuse_freed_memory()  # Or the sampler's arrays would add to the last update's peak.
        self.sampler.update_params(self.learner.all_params, self.step)

    def _hand_devices_to_learners(self) -> None:
        self.storage.load()
        self.sampler.release_memory()

    def _resize_for_prompts(self, prompt_tokens: int) -> None:
        """Sizes the learners for a schedule's prompts, and the KV cache for what they leave."""
        self.check_fits(prompt_tokens, self.config.rollout.max_new_tokens)
        needs_longer_rows = prompt_tokens > self.learner.longest_prompt
        for learner in self.learners.all:
            learner.grow_longest_prompt(prompt_tokens)
        if needs_longer_rows:
            self.sampler.reserved = assembly.reserved_memory(
                self.learners, self.sampler.spec, self._grader_bytes
            )

    def _encode(self, prompts: Iterable[Any], rollout: RolloutConfig) -> EncodedPrompts:
        rows = as_rows(prompts, Columns.from_config(self.config.data), self._toolbox)
        return encode_prompts(
            self.model.tokenizer,
            self.model.arch,
            rows,
            self.config.data.max_prompt_tokens,
            rollout.max_new_tokens,
            self._toolbox,
        )

    def _given_responses(self) -> GivenResponses:
        return GivenResponses(self.model.tokenizer, self._spec, self._toolbox)

    def _cycle_through(self, rows: Sequence[Any]) -> CycledRows:
        """Encodes the rows, unless they are the same object as in the last call."""
        if not self._cycled or self._cycled[0] is not rows:
            self._cycled = rows, CycledRows(self._encode(rows, self.config.rollout))
        return self._cycled[1]

    def _fill_in_missing_scores(self, groups: Sequence[Group]) -> None:
        """Computes the log-probs and entropy that another engine didn't give."""
        if not self.config.rollout.engine:
            return
        responses = [response for group in groups for response in group.responses]
        if any(np.isnan(response.entropy).any() for response in responses):
            self.learner.fill_in_missing_scores(groups)

    def _objective_with(self, loss: Any, column_dtypes: dict[str, Any]) -> Objective:
        """Returns the learner's objective, with any `loss` of a user's as its surrogate."""
        objective = self.learner.objective
        assert isinstance(objective, Objective)
        if loss is None:
            return objective
        # The same Surrogate must be used again, or each call would compile. A bound method is a
        # new object at each use, but an equal one. The cache keeps `loss`, so its id stays taken.
        key = (loss if isinstance(loss, Hashable) else id(loss), frozenset(column_dtypes.items()))
        entry = self._losses.pop(key, None) or (loss, self.plugins.surrogate(loss, column_dtypes))
        self._losses[key] = entry
        if len(self._losses) > _LOSSES_CACHED:
            del self._losses[next(iter(self._losses))]
        return replace(objective, surrogate=entry[1])

    def _check_critic_inputs(self, groups: Sequence[Group], targets: TrainingTargets) -> None:
        if not self.learners.critic:
            if targets.returns is not None:
                raise RljaxError(
                    "`returns` are for a critic, and there is none. Set critic.enabled."
                )
            return
        responses = [response for group in groups for response in group.responses]
        has_values = all("values" in response.columns for response in responses)
        if targets.returns is None or not has_values:
            raise RljaxError(
                "This policy has a critic. Call policy.assess(groups) for its values, and then "
                "give `update` the `returns` that it is to predict."
            )

    def _check_writable(self, method: str) -> None:
        self._warn_if_config_changed(stacklevel=4)
        if self.is_read_only:
            raise RljaxError(
                f"A trainer's policy can be sampled, saved and exported, but `{method}` would "
                "change the run. Make your own rljax.Policy(config), and restore the workdir."
            )

    def _warn_of_unused_schedules(self) -> None:
        """Warns if `rollout.schedule` has no effect, or the learning rate's decay has ended."""
        rollout = self.config.rollout
        is_set = {"schedule": rollout.schedule != "sync", "asynchronous": rollout.asynchronous}
        for field in is_set:
            if is_set[field] and not self.sampler.follows_schedule:
                warnings.warn(
                    f"`sample` waits for all its prompts. For rollout.{field} to apply, "
                    "use `take`.",
                    stacklevel=3,
                )
        steps = self.config.steps
        if self.config.optimizer.schedule != "constant" and self.step == steps:
            warnings.warn(
                f"The learning rate's decay has ended, after config.steps = {steps} steps.",
                stacklevel=3,
            )

    def _warn_if_config_changed(self, stacklevel: int = 3) -> None:
        if not self._config_watcher:
            return
        changed = [
            name
            for name in self._config_watcher.changed_fields()
            if name in _FIELDS_READ or name.partition(".")[0] in _FIELDS_READ
        ]
        if changed:
            warnings.warn(
                f"A policy keeps the config that it was made with, but {', '.join(changed)} "
                "changed since.",
                stacklevel=stacklevel,
            )


def _attaching_rows(on_finished: OnFinished, row_of: Callable[[Prompt], Row]) -> OnFinished:
    """Wraps `on_finished`, so that each group first gets the row of its prompt."""

    def attach(group: Group) -> None:
        group.row = row_of(group.prompt)
        on_finished(group)

    return attach
