"""Moves a policy's state to and from the disk: its first weights, and its checkpoints.

checkpoints/store.py describes what a checkpoint holds. This module gathers that from the learners
and the sampler, and hands it back to them.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from rljax import plugin_state
from rljax.algorithms.loading import PluginLoader
from rljax.assembly import Learners
from rljax.checkpoints import pins, resumed_models, run_folder, saved_config, store
from rljax.checkpoints.model_source import ModelSource, PathLike, StartingModel, naming_the_model
from rljax.checkpoints.pins import Pin
from rljax.checkpoints.run_folder import RunFolder
from rljax.checkpoints.store import Checkpoints, PolicyCheckpoint
from rljax.config.fields import Config, LoraConfig
from rljax.devices import hosts, process
from rljax.errors import RljaxError
from rljax.learner.critic_and_teacher import AuxiliaryLearner
from rljax.learner.optimizer import LossScale
from rljax.models import lora
from rljax.models.weights import Params, abstract_params
from rljax.rollout.sampler import Sampler

# The key under which a checkpoint's JSON has fingerprints of the critic's and teacher's weights.
_FINGERPRINTS_KEY = "companions"
_FIRST_ADAPTERS = "first_adapters"
_LAGGING = "sampler_params"  # The tree of the sampler's older weights, and their key in the JSON.


class PolicyStorage:
    """Loads the learners' weights when they are first needed, and saves and restores them."""

    def __init__(
        self,
        config: Config,
        model: ModelSource,
        starting_model: StartingModel,
        plugins: PluginLoader,
        learners: Learners,
    ) -> None:
        self.config = config
        self._model = model
        self._plugins = plugins
        self._learners = learners
        self._spec = learners.policy.spec
        self._start = starting_model
        self._origin = starting_model.origin  # A restore replaces the starting model, but not this.
        self._pins: Mapping[str, Pin] = {}
        # Under lora.init_from, the starting model has these adapters. Checkpoints hold them.
        self._first_adapters: Params = {}
        self._is_loaded = False
        self._restore_failed = False
        self._last_saved_steps: dict[str, int] = {}  # By the folder's address.

    def load(self) -> None:
        """Gives the learners the starting model's weights, unless they have weights already."""
        if self._restore_failed:
            raise RljaxError(
                "A restore failed half way, so the policy has no weights. Restore again."
            )
        if self._is_loaded:
            return
        spec = self._spec
        self._pins = self.model_pins(self._pins)  # The files may be gone by the time of a save.
        starting_model = self._starting_model()
        if starting_model.pin:
            for warning in starting_model.pin.unused_weight_warnings(spec.arch):
                self._plugins.warn(warning)
        if spec.lora.rank:
            params = lora.init_adapters(spec.arch, spec.mesh, spec.lora.rank, self.config.seed)
        else:
            params = starting_model.params(spec.arch, spec.mesh)
        if spec.lora.init_from:
            assert starting_model.pin
            given = starting_model.pin.read_other_adapter(spec.lora.init_from, spec.arch)
            params = lora.continued_adapters(params, given, spec.lora)
            self._first_adapters = jax.tree.map(jnp.copy, params)
        with self._loading_all_or_none():
            self._learners.policy.load(params, self._frozen_params_if_needed())
            for learner in self._learners.auxiliary:
                with naming_the_model(learner.role):
                    learner.load_initial_weights(self._learners.policy)

    def load_reference_model(self) -> None:
        """Reads the starting model, if a loss needs it as a reference and it isn't loaded."""
        if self._learners.policy.frozen_params is None:
            self._learners.policy.frozen_params = self._read_frozen_params()

    def model_pins(self, known: Mapping[str, Pin]) -> dict[str, Pin]:
        """Returns `known` plus pins for the starting model, critic and teacher, by role."""
        sources = {
            learner.role: learner.source for learner in self._learners.auxiliary if learner.source
        }
        if not self.config.init_from:
            sources["model"] = self._model
        found = dict(known)
        for role, source in sources.items():
            if role not in found:
                with naming_the_model(role):
                    found[role] = source.pin().with_checksum()
        found.pop("parent", None)  # run.json has it under "origin".
        return found

    def trained_weights(self) -> tuple[Params, LoraConfig, StartingModel]:
        """Returns the weights or adapters, the LoRA settings and the starting model, to export."""
        self.load()
        return self._learners.policy.params, self._spec.lora, self._starting_model()

    def copy_starting_weights(self, folder: RunFolder) -> None:
        """Copies a branch's first weights into its folder, from which they are then read."""
        self._start = self._starting_model().copied_to(folder, self._spec.arch, self._spec.mesh)

    def warm_up(self) -> None:
        """Compiles the checksums that a save computes."""
        self.load()
        policy = self._learners.policy
        store.checksum_of_tree([policy.params, policy.optimizer_state, self._auxiliary_trees()])

    def write_checkpoint(
        self, checkpoints: Checkpoints, sampler: Sampler, *, background: bool = False, **states: Any
    ) -> None:
        """Saves the present step.

        Args:
            background: return once the arrays are copied, without waiting for the disk.
            **states: more JSON to save with it: a trainer's as `run`, or a user's as `user`.
        """
        self.load()
        if any(learner.is_mid_step for learner in self._learners.all):
            raise RljaxError("The last update was cut short, so these weights belong to no step.")
        process.return_freed_memory()  # Orbax's threads can't use what this one has freed.
        fingerprints = {
            learner.role: learner.fingerprint
            for learner in self._learners.auxiliary
            if learner.fingerprint
        }
        state = {
            "starting_model": self._starting_model().as_json(),
            "sampled": sampler.groups_sampled,
            _FINGERPRINTS_KEY: fingerprints,
        }
        for learner in self._learners.all:
            if learner.loss_scale:
                state[f"{learner.role}_loss_scale"] = learner.loss_scale._asdict()
        other_trees = self._auxiliary_trees()
        if self._first_adapters:
            other_trees[_FIRST_ADAPTERS] = self._first_adapters
        if lagging := sampler.lagging:
            state[_LAGGING] = {"version": lagging.version, "dtype": self._spec.dtype}
            other_trees[_LAGGING] = {name: lagging.params[name] for name in self._spec.trained}
        checkpoint = PolicyCheckpoint(
            params=self._learners.policy.params,
            optimizer=self._learners.policy.optimizer_state,
            in_flight=sampler.saved_state,
            state=state | states,
            other_trees=other_trees,
        )
        checkpoints.save_policy(checkpoint, background=background)

    def read_checkpoint(
        self, folder: RunFolder, step: int, sampler: Sampler, pinned: Mapping[str, Pin]
    ) -> dict[str, Any]:
        """Restores a step into the learners and `sampler`. Returns the JSON that was saved with it.

        Args:
            pinned: the versions of the folder's models, by role.
        """
        spec = self._spec
        policy = self._learners.policy
        checkpoint = folder.checkpoints.load_policy(
            step, abstract_params(spec.trained, spec.mesh), policy.optimizer.abstract_state(spec)
        )
        starting_model = StartingModel.from_checkpoint(
            folder, checkpoint.state, self.config.model, pinned.get("model")
        )
        if starting_model.pin and Path(starting_model.pin.name).is_dir():
            starting_model.check_unchanged(spec.arch)

        lagging_params = None
        if lagging := checkpoint.state.get(_LAGGING):
            wanted = abstract_params(spec.trained, spec.mesh, lagging["dtype"])
            lagging_params = folder.checkpoints.load(step, {_LAGGING: wanted})[0][_LAGGING]

        if spec.lora.init_from:
            wanted = abstract_params(spec.adapters, spec.mesh)
            trees, _ = folder.checkpoints.load(step, {_FIRST_ADAPTERS: wanted})
            self._first_adapters = trees[_FIRST_ADAPTERS]

        # The old weights are freed before the frozen ones and the critic's are read.
        self._restore_failed = True
        for learner in self._learners.all:
            learner.unload()
        self._start = starting_model
        self._pins = pinned
        fingerprints = checkpoint.state.get(_FINGERPRINTS_KEY, {})
        with self._loading_all_or_none():
            policy.load(
                checkpoint.params, self._frozen_params_if_needed(), checkpoint.optimizer, step
            )
            for auxiliary in self._learners.auxiliary:
                self._restore_auxiliary(auxiliary, folder, step, fingerprints.get(auxiliary.role))
        for learner in self._learners.all:
            # Under model.dtype=auto, the step may have been saved on another kind of device.
            if learner.loss_scale:
                learner.loss_scale = LossScale(
                    **checkpoint.state.get(f"{learner.role}_loss_scale", {})
                )
        self._restore_failed = False
        sampler.saved_state = checkpoint.in_flight
        sampler.groups_sampled = checkpoint.state["sampled"]
        if lagging and lagging_params:
            sampler.restore_lagging(policy.all_params | lagging_params, lagging["version"])
        return checkpoint.state

    def save(self, name: PathLike, sampler: Sampler, user_state: Any) -> None:
        """Saves a policy outside a run, in a folder that has a run's layout."""
        folder = RunFolder(name, writes=hosts.is_first())
        encoded_state = plugin_state.encode(user_state, user_state, "The policy", with_groups=True)
        step = self._learners.policy.step
        with contextlib.ExitStack() as stack:
            hosts.run_on_all(lambda: self._claim_folder(folder, stack))
            self.load()
            if self._learners.policy.frozen_params is not None:
                self.copy_starting_weights(folder)
            run_folder.record_kept_steps(folder, step, self.config.checkpoint)
            self.write_checkpoint(folder.checkpoints, sampler, user=encoded_state)
            self._last_saved_steps[folder.address] = step
            run_folder.prune_checkpoints(folder, self.config.checkpoint)

    def restore(self, name: PathLike, step: int | None, sampler: Sampler, like: Any) -> Any:
        """Restores a policy outside a run, and returns its user's state."""
        folder = RunFolder(name)
        step = folder.saved_step(step)
        pinned = resumed_models.verified_pins(folder, self.config)
        self._check_same_model(name, resumed_models.fields_naming(pinned))
        # The state is decoded first, so that one that doesn't fit `like` changes nothing.
        _, saved_state = folder.checkpoints.load(step, {})
        tokenizer = self._model.tokenizer
        user_state = plugin_state.decode(saved_state.get("user"), like, tokenizer.decode)
        self.read_checkpoint(folder, step, sampler, pinned)
        tokenizer.now = folder.record()["date"] or tokenizer.now
        self._last_saved_steps = {folder.address: step}
        return user_state

    def describe_in(
        self, folder: RunFolder, config: dict[str, Any], record: dict[str, Any]
    ) -> None:
        """Writes the folder's config.json and run.json, and its copy of the model's small files."""
        model = self._model
        folder.write_settings(
            config,
            record,
            model.description,
            self._spec.dtype,
            model.tokenizer.custom_template,
            model.other_weights,
        )

    @contextlib.contextmanager
    def _loading_all_or_none(self) -> Iterator[None]:
        """Frees every learner's weights if one fails to load, so that another attempt has room."""
        steps = [learner.step for learner in self._learners.all]
        try:
            yield
        except BaseException:
            for learner, step in zip(self._learners.all, steps, strict=True):
                learner.unload()
                learner.step = step
            raise
        self._is_loaded = True

    def _restore_auxiliary(
        self, learner: AuxiliaryLearner, folder: RunFolder, step: int, fingerprint: str | None
    ) -> None:
        role = learner.role
        spec = learner.spec
        wanted: dict[str, Any] = {}
        if learner.trains:
            wanted[role] = abstract_params(spec.trained, spec.mesh)
            if abstract_state := learner.optimizer.abstract_state(spec):
                wanted[f"{role}_optimizer"] = abstract_state
        trees, _ = folder.checkpoints.load(step, wanted)
        with naming_the_model(role):
            source = learner.source
            # A policy outside a run learns only now which version of the model the folder used.
            if role in self._pins and learner.has_frozen_params:
                source = ModelSource.from_pin(self._pins[role], Config())
            frozen_params = learner.read_frozen_params(self._learners.policy, source)
        if fingerprint and learner.fingerprint and fingerprint != learner.fingerprint:
            raise RljaxError(
                f"The weights of the {role} have changed since step {step} was saved. Put the "
                "old ones back, or start a branch with init_from."
            )
        learner.load(trees.get(role, {}), frozen_params, trees.get(f"{role}_optimizer", {}), step)

    def _auxiliary_trees(self) -> dict[str, Any]:
        trees = {}
        for learner in self._learners.auxiliary:
            trees[learner.role] = learner.params
            trees[f"{learner.role}_optimizer"] = learner.optimizer_state
        return trees

    def _check_same_model(self, name: PathLike, verified_fields: list[str]) -> None:
        """Refuses a folder that was saved with settings that decide what its arrays mean.

        Args:
            verified_fields: name models whose weights have been compared, so these may differ.
        """
        config = self.config
        run_config = saved_config.load_config(name)
        compared: dict[str, tuple[Any, Any]] = {}
        if not Path(config.model.name).expanduser().is_dir():  # A folder's weights are compared.
            compared["model.name"] = run_config.model.name, config.model.name
        compared["lora"] = run_config.lora.to_dict(), dataclasses.asdict(config.lora)
        compared["model.quantize"] = run_config.model.quantize, config.model.quantize
        if config.critic.enabled:
            compared["critic.enabled"] = run_config.critic.enabled, config.critic.enabled
            compared["critic.name"] = run_config.critic.name, config.critic.name
        compared["optimizer.name"] = run_config.optimizer.name, config.optimizer.name
        for field, (before, now) in compared.items():
            if before != now and field not in verified_fields:
                raise RljaxError(
                    f"{name} was saved with {field} = {before}, not {now}. Use the same."
                )

    def _claim_folder(self, folder: RunFolder, stack: contextlib.ExitStack) -> None:
        """Locks the folder for a save, and describes the policy in it."""
        folder.check_is_free_or_a_run()
        stack.enter_context(folder.locked())
        self._check_continues(folder)
        self._pins = self.model_pins(self._pins)
        run_folder.carry_over_kept_steps(folder, self.config.checkpoint, keeps_best=False)
        folder.remove_leftovers()
        record = {
            "data": {},
            "date": self._model.tokenizer.now,
            "origin": self._origin,
            "models": pins.as_json(self._pins),
        }
        self.describe_in(
            folder,
            self._plugins.with_plugin_values(saved_config.config_as_json(self.config)),
            record,
        )

    def _check_continues(self, folder: RunFolder) -> None:
        """Refuses a folder with another history, whose newest step might hide this policy's."""
        if folder.is_run and folder.record()["data"]:
            raise RljaxError(f"{folder.home} is a trainer's workdir. Save the policy elsewhere.")
        steps = folder.checkpoints.steps()
        if steps and steps[-1] != self._last_saved_steps.get(folder.address):
            raise RljaxError(
                f"{folder.home} holds step {steps[-1]}, which this policy doesn't continue. "
                "Restore that first, or name a new folder."
            )
        copy_in = self._start.copy_in
        starts_here = copy_in and copy_in.address == folder.address
        if not steps and folder.start.steps() and not starts_here:
            raise RljaxError(
                f"{folder.home} holds another branch's first weights. Name a new folder, or remove "
                "its folder start/."
            )

    def _frozen_params_if_needed(self) -> Params | None:
        return self._read_frozen_params() if self._learners.policy.has_frozen_params else None

    def _read_frozen_params(self) -> Params:
        spec = self._spec
        base = self._starting_model().params(spec.arch, spec.mesh, spec.dtype, spec.quantize)
        return base | self._first_adapters

    def _starting_model(self) -> StartingModel:
        """Returns the starting model. A published one gets its fingerprint at the first call."""
        starting_model = self._start
        if starting_model.pin and not starting_model.fingerprint:
            pin = self._pins.get("model") or starting_model.pin
            self._start = StartingModel(pin, pin.fingerprint(self._spec.arch))
        return self._start
