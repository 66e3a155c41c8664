"""A model with its engine and its optimizer: what a loop samples from, and updates."""

import sys
import warnings
import weakref
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from rljax import buckets, policy_inputs, policy_metrics
from rljax.checkpoints import export
from rljax.checkpoints.model_source import PathLike
from rljax.config.conversion import ConfigWatcher, checked
from rljax.config.fields import Count, RolloutConfig
from rljax.data.rows import Columns
from rljax.devices import process
from rljax.errors import RljaxError
from rljax.learner import critic
from rljax.learner.learner import Learner
from rljax.learner.packing import Example
from rljax.learner.settings import UpdateSettings
from rljax.learner.surrogate import Surrogate
from rljax.policy_job import Job
from rljax.policy_persistence import Persistence
from rljax.policy_setup import Setup
from rljax.rollout.sampler import InOrder, OnFinished, Prompts
from rljax.tasks.prompts import EncodedPrompts, encode_all
from rljax.trajectories import Group

_READ = {
    *("seed", "extra", "model", "lora", "rollout", "loss", "optimizer", "learner", "mesh"),
    *("critic", "teacher", "tools", "environment", "episodes", "steps", "init_from", "hosts"),
    *("data.template", "data.system_prompt", "data.max_prompt_tokens"),
}
_LOSSES_KEPT = 8
_ASSESSED = [("critic", "values", "values"), ("teacher", "teacher_logprobs", "logprobs")]


class Policy:
    """A model to train in a loop of your own. It needs no data, rewards or workdir.

    Args:
        config: from `rljax.recipe`. It reads `seed`, `extra`, `init_from`, `model`, `lora`,
            `rollout`, `loss`, `optimizer`, `learner`, `critic`, `teacher`, `mesh`, `hosts`,
            `tools`, `environment`, `episodes`, the prompt's wording in `data`, and `steps` for a
            decay. Weights load when first needed.
        loss, optimizer: plug-ins, in place of `loss.surrogate` and `optimizer.name`.
        tools, environment_factory, parser: as for `Trainer`.
    """

    def __init__(
        self,
        config: ConfigDict | Setup,
        *,
        loss: Any = None,
        optimizer: Any = None,
        tools: Any = None,
        environment_factory: Any = None,
        parser: Any = None,
    ) -> None:
        answering = {"tools": tools, "environment_factory": environment_factory, "parser": parser}
        setup = (
            config if isinstance(config, Setup) else Setup.of(config, loss, optimizer, **answering)
        )
        if setup is not config and setup.toolbox:
            weakref.finalize(self, setup.toolbox.caller.close_all)
        self._setup, self._watch = setup, None if setup is config else ConfigWatcher(config)
        self.generation, self.persistence = setup.new_generation(), Persistence(setup)
        self.is_read_only = False  # A run's is, while its user has it.
        self._losses: dict[Any, tuple[Any, Surrogate]] = {}
        self._taken_from: tuple[Any, InOrder] | None = None

    @property
    def step(self) -> int:
        """The number of calls of `update` so far."""
        return self.generation.between_updates.version

    @property
    def params(self) -> dict[str, jax.Array]:
        """The weights that train, by name. The next update uses these arrays up, so copy them."""
        return self.persistence.weights.params

    def sample(
        self,
        prompts: Iterable[Any] | EncodedPrompts,
        *,
        seed: int | None = None,
        on_finished: OnFinished = lambda group: None,
        **sampling: Any,
    ) -> list[Group]:
        """A finished group for each prompt, in order. A prompt is a string, messages or a row.

        Args:
            seed: gives the same random numbers at every call. Otherwise each call has new ones.
            on_finished: gets each group as soon as its last response ends.
            sampling: `group_size`, `max_new_tokens`, `temperature`, `top_k`, `top_p`, `stop` or
                `max_turns`, in place of those of `config.rollout`.
        """
        self._check_config()
        rollout = policy_inputs.sampled_as(self._setup.config.rollout, sampling, seed)
        encoded = prompts if isinstance(prompts, EncodedPrompts) else self._encode(prompts, rollout)
        job = self.generation.job.holding(encoded.longest, rollout.max_new_tokens)
        hand_out = self._setup.describer(encoded.row_of, rollout.temperature, job)
        params = self.persistence.weights.whole
        groups = self.generation.sample(
            params, rollout, encoded, seed, lambda group: on_finished(hand_out(group))
        )
        return self._scored(groups)

    def take(
        self,
        rows: Sequence[Any] | Prompts,
        count: int | None = None,
        *,
        on_finished: OnFinished = lambda group: None,
    ) -> list[Group]:
        """The next `count` groups that `rollout.schedule` has ready, by default `rollout.prompts`.

        It draws from `rows` in order, over and over, so give the same ones each time. Unfinished
        responses stay in the policy: they go on after an update, and are saved with it.
        """
        self._check_writable("take")
        rollout = self._setup.config.rollout
        count = checked("count", rollout.prompts if count is None else count, Count)
        source = rows if isinstance(rows, Prompts) else self._in_order(rows)
        job = self.generation.job.holding(source.longest, rollout.max_new_tokens)
        hand_out = self._setup.describer(source.row_of, rollout.temperature, job)
        process.reuse_freed_memory()
        groups = self.generation.take(
            self.persistence.weights.whole, source, count, lambda g: on_finished(hand_out(g))
        )
        return self._scored(groups)

    def assess(self, groups: Sequence[Group], *, values: bool = True) -> None:
        """Gives each response the critic's column `values`, and the teacher's `teacher_logprobs`.

        Each only if the config has that model, and the first only with `values`. The teacher
        scores at the groups' temperature.
        """
        policy_inputs.check_groups(groups)
        examples = [Example(group, response) for group in groups for response in group.responses]
        for role, column, score in _ASSESSED if values else _ASSESSED[1:]:
            if learner := self._companion(role, groups):
                self.generation.rest()
                for response, scores in learner.scores(examples):
                    response.columns[column] = scores[score].copy()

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
            positive: [P, G], for `loss.mask_mastered`. By default, where the advantage is.
            returns: what the critic is to predict, shaped as advantages may be. NaN leaves a
                response out of its update.
        """
        self._check_writable("update")
        credit = policy_inputs.credit_of(groups, advantages, counted, positive, returns)
        critics = self._companion("critic", groups)
        policy_inputs.check_for_critic(groups, credit, has_critic=bool(critics))
        learner, generation = self._learner(groups, self._settings(groups, loss)), self.generation
        if self._setup.config.rollout.schedule != "sync" and not generation.follows_schedule:
            _warn("`sample` waits for all its prompts. For rollout.schedule to apply, use `take`.")
        updates, steps = self._setup.config.optimizer, self._setup.config.steps
        if updates.schedule != "constant" and self.step == steps:
            _warn(f"The learning rate's decay has ended, after config.steps = {steps} steps.")
        generation.rest()
        process.reuse_freed_memory()
        self._scored(generation.in_flight)
        metrics = learner.update(groups, credit, self.step + 1)
        if critics:
            valued = critic.update(critics, groups, credit, self.step + 1)
            metrics |= valued | {
                "skipped_updates": sum(x["skipped_updates"] for x in (metrics, valued))
            }
        metrics |= policy_metrics.of_staleness(groups, self.step)
        metrics |= policy_metrics.of_teacher([r for group in groups for r in group.responses])
        if counters := generation.advance():
            metrics |= policy_metrics.of_counters(
                counters, generation.slots, generation.job.has_turns
            )
        for own in filter(None, (learner, critics)):
            own.weights.is_mid_step = False
        return {"step": self.step, **metrics}

    def logprobs(self, groups: Sequence[Group]) -> list[list[np.ndarray]]:
        """Of each response's tokens, under the present weights and its group's temperature."""
        self.generation.rest()
        examples = [Example(group, response) for group in groups for response in group.responses]
        scores = dict(self._learner(groups, self._settings(groups, None)).scores(examples))
        return [[scores[response]["logprobs"] for response in g.responses] for g in groups]

    def save(self, folder: PathLike, state: Any = None) -> None:
        """Saves the weights, the optimizer, the responses in flight and a `state` of your own.

        The folder keeps the last `checkpoint.keep` saves, and opens wherever a run's does.
        """
        self.persistence.save(folder, self.generation, state)

    def restore(self, folder: PathLike, step: int | None = None, *, like: Any = None) -> Any:
        """Continues from a folder's last save, or a run's. Returns the `state` that was saved.

        If that holds NamedTuples or other pytrees, as optax's do, `like` must have its structure.
        """
        self._check_writable("restore")
        generation = self._setup.new_generation()
        state = self.persistence.restore(folder, step, generation, like)
        self._setup = self.persistence.setup
        self.generation.close()
        self.generation, self._taken_from = generation, None
        return state

    def export(self, folder: PathLike, *, adapter: bool = False, dtype: str = "float32") -> None:
        """Writes the model to a new folder, as `rljax.export` does."""
        if jax.process_count() > 1:
            raise RljaxError("On several hosts, save the policy, and run `rljax export` on one.")
        export.write(self._setup.model, self.persistence.trained, folder, adapter, dtype)

    def warm_up(self, *, samples: bool = True) -> None:
        """Compiles the programs that would otherwise hold up some later step."""
        if samples:
            self.generation.warm_up(self.persistence.weights.whole)
        self._learner([], self._setup.update).warm_up()
        if critic_learner := self._companion("critic", []):
            critic_learner.warm_up()

    def _encode(self, prompts: Iterable[Any], rollout: RolloutConfig) -> EncodedPrompts:
        data, model = self._setup.config.data, self._setup.model
        toolbox = self._setup.toolbox
        rows = policy_inputs.as_rows(prompts, Columns.of(data), toolbox)
        return encode_all(
            model.tokenizer,
            model.arch,
            rows,
            data.max_prompt_tokens,
            rollout.max_new_tokens,
            toolbox,
        )

    def _in_order(self, rows: Sequence[Any]) -> InOrder:
        if not self._taken_from or self._taken_from[0] is not rows:
            self._taken_from = rows, InOrder(self._encode(rows, self._setup.config.rollout))
        return self._taken_from[1]

    def _scored(self, groups: list[Group]) -> list[Group]:
        """Fills in the log-probs and entropy that another engine didn't give."""
        responses = (response for group in groups for response in group.responses)
        if self._setup.config.rollout.engine and any(np.isnan(r.entropy).any() for r in responses):
            learner = self._learner(groups, self._settings(groups, None))
            for response, columns in learner.missing_scores(groups):
                response.columns.update(columns)
        return groups

    def _learner(self, groups: Sequence[Group], settings: UpdateSettings) -> Learner:
        job, width = self._job(groups)
        if settings.needs_reference:
            self.persistence.load_start()
        return Learner(job.spec, settings, self.persistence.weights, job.longest_prompt, width)

    def _companion(self, role: str, groups: Sequence[Group]) -> Learner | None:
        job, width = self._job(groups)
        for each in (x for x in job.companions if x.role == role):
            self.persistence.load()
            settings = each.settings if each.learns else self._settings(groups, None)
            weights = self.persistence.companions.by_role[role]
            return Learner(each.spec, settings, weights, job.longest_prompt, width)
        return None

    def _job(self, groups: Sequence[Group]) -> tuple[Job, int]:
        """One that holds these groups, and the width of the rows that a loss then sees."""
        limit = self._setup.update.max_new_tokens
        prompt = max((len(group.prompt.token_ids) for group in groups), default=0)
        longest = max((len(r) for group in groups for r in group.responses), default=0)
        job = self.generation.job.holding(prompt, max(longest, limit))
        if (long_rope := policy_inputs.long_rope_of(groups)) is not None:
            # The learner takes the factors that sampled the groups, whatever their lengths are.
            arch = self._setup.job.spec.arch.for_length(sys.maxsize if long_rope else 0)
            job = replace(job, spec=replace(job.spec, arch=arch))
        return job, buckets.round_up_by_doubling(limit, longest)

    def _settings(self, groups: Sequence[Group], loss: Any) -> UpdateSettings:
        settings, columns = self._setup.update, policy_inputs.own_columns(groups)
        temperature = policy_inputs.temperature_of(groups, settings.temperature)
        settings = replace(settings, temperature=temperature)
        if loss is None:
            return settings
        # A bound method is a new object at each use, but an equal one.
        key = loss if isinstance(loss, Hashable) else id(loss), frozenset(columns.items())
        known = self._losses.pop(key, None) or (loss, self._setup.parts.surrogate(loss, columns))
        self._losses = dict([*self._losses.items(), (key, known)][-_LOSSES_KEPT:])
        return replace(settings, surrogate=known[1])

    def _check_writable(self, method: str) -> None:
        self._check_config()
        if self.is_read_only:
            raise RljaxError(
                f"A trainer's policy can be sampled, saved and exported, but `{method}` would "
                "change the run. Make your own rljax.Policy(config), and restore the workdir."
            )

    def _check_config(self) -> None:
        changed = self._watch.changed() if self._watch else []
        if own := ", ".join(name for name in changed if {name, name.partition(".")[0]} & _READ):
            _warn(f"A policy keeps the config that it was made with, but {own} changed since.")


def _warn(text: str) -> None:
    warnings.warn(text, stacklevel=3)
