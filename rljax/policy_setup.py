"""All that can be read and checked before a policy's weights load."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from ml_collections import ConfigDict

from rljax.algorithms.loading import PluginLoader
from rljax.checkpoints import origin, saved_config
from rljax.checkpoints.model_source import ModelSource
from rljax.checkpoints.origin import Origin
from rljax.checkpoints.run_folder import RunFolder
from rljax.config.conversion import assigned_fields
from rljax.config.fields import Config
from rljax.config.validation import validate
from rljax.data.rows import Row
from rljax.devices import hosts
from rljax.errors import from_python
from rljax.learner.settings import UpdateSettings
from rljax.policy_job import Job, open_job
from rljax.rollout.sampler import Generation
from rljax.tasks.prompts import prompt_limit
from rljax.tools.toolbox import Toolbox
from rljax.trajectories import Group, Prompt


@dataclass(frozen=True)
class Setup:
    config: Config
    origin: Origin
    parts: PluginLoader
    job: Job
    toolbox: Toolbox | None

    @classmethod
    def of(cls, values: ConfigDict, loss: Any, optimizer: Any, **of_episodes: Any) -> "Setup":
        """For a policy outside a run, whose prompts aren't known yet."""
        given = {"loss": loss, "optimizer": optimizer}
        config = validate(values, advantage=from_python("advantages"), **given, **of_episodes)
        hosts.connect(config.hosts)
        toolbox = Toolbox.of(config, **of_episodes)
        found = origin.find(config, None, warnings.warn)
        model, config, longest = found.model, found.model.settings, config.data.max_prompt_tokens
        model.tokenizer.now = hosts.share(model.tokenizer.now)[0]
        prompt_limit(model.arch, longest, config.rollout.max_new_tokens)
        parts = PluginLoader(config, warnings.warn, assigned_fields(values), **given)
        return cls(
            config,
            found,
            parts,
            open_job(config, model, longest, parts.update_settings(), warnings.warn),
            toolbox,
        )

    @property
    def model(self) -> ModelSource:
        return self.origin.model

    @property
    def update(self) -> UpdateSettings:
        assert self.job.update
        return self.job.update

    def continuing(self, run: RunFolder) -> "Setup":
        """Returns the setup for going on from a run's checkpoint, with that run's loss settings."""
        config = saved_config.as_started(self.config, self.parts.assigned, run)
        if config is self.config:
            return self
        update = replace(self.update, loss=config.loss)
        return replace(self, config=config, job=replace(self.job, update=update))

    def new_generation(self) -> Generation:
        return Generation(
            self.job, self.config.model.name, self.config.seed, self.model.tokenizer.decode
        )

    def describer(
        self, row_of: Callable[[Prompt], Row], temperature: float, job: Job
    ) -> Callable[[Group], Group]:
        """Returns a function that gives a group its row, its texts and how `job` sampled it."""
        long_rope = job.spec.arch.rope != self.job.spec.arch.rope
        decode = self.model.tokenizer.decode

        def describe(group: Group) -> Group:
            group.row, group.temperature = row_of(group.prompt), temperature
            group.long_rope = long_rope
            for response in group.responses:
                response.detokenize = decode
            return group

        return describe
