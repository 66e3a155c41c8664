"""Where a policy's weights come from, and where they go: the starting model, and checkpoints."""

import contextlib
import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rljax import plugin_state
from rljax.checkpoints import pins, resumed_models, retention, saved_config, starting_model, store
from rljax.checkpoints.model_source import PathLike, TrainedWeights, naming_the_model
from rljax.checkpoints.pins import Pin
from rljax.checkpoints.run_folder import RunFolder
from rljax.checkpoints.starting_model import KeptStart, Start, StartingModel
from rljax.checkpoints.store import Checkpoints, PolicyCheckpoint
from rljax.devices import hosts, process
from rljax.errors import RljaxError
from rljax.learner.companion_weights import CompanionWeights
from rljax.learner.learner import Weights
from rljax.models import lora
from rljax.models.weights import Params, abstract_params
from rljax.policy_setup import Setup
from rljax.rollout.sampler import Generation


def model_pins(setup: Setup, known: Mapping[str, Pin]) -> dict[str, Pin]:
    """Returns a pin for the starting model, the critic and the teacher, unless it is `known`."""
    sources = {each.role: each.source for each in setup.job.companions if each.source}
    if not setup.config.init_from:
        sources["model"] = setup.model
    found = dict(known)
    for role, source in sources.items():
        if role not in found:
            with naming_the_model(role):
                found[role] = source.pin().with_checksum()
    found.pop("parent", None)  # run.json has it under "origin".
    return found


class Persistence:
    def __init__(self, setup: Setup) -> None:
        self.setup, self._spec, self._settings = setup, setup.job.spec, setup.update
        self._weights: Weights | None = None
        self._is_half_read = False
        self.companions = CompanionWeights(setup.job.companions)
        self._origin: Start | None = setup.origin.start
        self._pins: Mapping[str, Pin] = {}
        self._saves: dict[str, int] = {}  # The step of ours that each folder has.

    @property
    def weights(self) -> Weights:
        return self._weights or self.load()

    def load(self) -> Weights:
        """The starting model's, unless others have been restored."""
        if self._is_half_read:
            raise RljaxError(
                "A restore failed half way, so the policy has no weights. Restore again."
            )
        if self._weights is None:
            spec, config = self._spec, self.setup.config
            self._pins = model_pins(self.setup, self._pins)  # The files may be gone by a save.
            start = self._starting_model()
            for warning in (
                start.published.warnings(spec.arch) if isinstance(start, StartingModel) else ()
            ):
                self.setup.parts.warn(warning)
            if spec.lora.rank:
                params = lora.init(spec.arch, spec.mesh, spec.lora.rank, config.seed)
            else:
                params = start.params(spec.arch, spec.mesh)
            weights = Weights.fresh(spec, self._settings, params, self._start_if_needed())
            self.companions.load(weights, config.seed)
            self._weights = weights
        return self._weights

    def load_start(self) -> None:
        if self.weights.start is None:
            self.weights.start = self._read_start()

    def trained(self) -> TrainedWeights:
        return TrainedWeights(self.weights.params, self._spec.lora, self._starting_model())

    def keep_start(self, folder: RunFolder) -> None:
        """Copies a branch's first weights into its folder, from which they are then read."""
        start, spec = self._starting_model(), self._spec
        if not isinstance(start, StartingModel):
            self._origin = KeptStart.in_folder(folder, lambda: start.params(spec.arch, spec.mesh))

    def warm_up(self) -> None:
        """Compiles what a save needs."""
        store.checksum_of_tree(
            [self.weights.params, self.weights.optimizer, self.companions.trees()]
        )

    def write(self, checkpoints: Checkpoints, generation: Generation, **states: Any) -> None:
        """`states` are JSON, under the names of their owners."""
        if any(own.is_mid_step for own in (self.weights, *self.companions.by_role.values())):
            raise RljaxError("The last update was cut short, so these weights belong to no step.")
        process.reuse_freed_memory()  # Orbax's threads can't use what this one has freed.
        state = {
            "starting_model": starting_model.as_saved(self._starting_model()),
            "sampled": generation.sampled,
            "companions": self.companions.state(),
        }
        own, others = self.weights, self.companions.trees()
        checkpoints.save_policy(
            PolicyCheckpoint(
                own.params, own.optimizer, generation.between_updates, state | states, others
            )
        )

    def read(
        self, folder: RunFolder, step: int, generation: Generation, pinned: Mapping[str, Pin]
    ) -> dict[str, Any]:
        """Returns the JSON that `write` was given. `pinned` has the folder's models, by role."""
        spec, chosen = self._spec, self._settings.optimizer
        saved = folder.checkpoints.load_policy(
            step, abstract_params(spec.trained, spec.mesh), chosen.abstract_state(spec)
        )
        origin = starting_model.from_saved(
            folder, saved.state["starting_model"], self.setup.config.model, pinned.get("model")
        )
        if isinstance(origin, StartingModel) and Path(origin.name).is_dir():
            origin.check(spec.arch)
        self._origin, self._weights, self._is_half_read = origin, None, True
        self._pins = pinned
        weights = Weights(saved.params, saved.optimizer, self._start_if_needed())
        self.companions.restore(folder, step, saved.state.get("companions", {}), weights, pinned)
        self._weights, self._is_half_read = weights, False
        generation.between_updates, generation.sampled = saved.in_flight, saved.state["sampled"]
        return saved.state

    def save(self, name: PathLike, generation: Generation, state: Any) -> None:
        folder, config = RunFolder(name, writes=hosts.is_first()), self.setup.config
        own, step = (
            plugin_state.encode(state, state, "The policy"),
            generation.between_updates.version,
        )
        with contextlib.ExitStack() as stack:
            hosts.together(lambda: self._claim(folder, stack))
            if self.weights.start is not None:
                self.keep_start(folder)
            retention.before_saving(folder, step, config.checkpoint)
            self.write(folder.checkpoints, generation, user=own)
            self._saves[folder.address] = step
            retention.prune(folder, config.checkpoint)

    def restore(self, name: PathLike, step: int | None, generation: Generation, like: Any) -> Any:
        folder, config = RunFolder(name), self.setup.config
        step, saved = folder.saved_step(step), saved_config.config_of(name)
        pinned = resumed_models.find(folder, config)
        verified = resumed_models.fields_of(pinned)
        if Path(config.model.name).expanduser().is_dir():  # Its weights are compared when read.
            verified.append("model.name")
        for field, before, now in (
            ("model.name", saved.model.name, config.model.name),
            ("lora", saved.lora.to_dict(), dataclasses.asdict(config.lora)),
            *[
                (f"critic.{name}", saved.critic[name], getattr(config.critic, name))
                for name in ("enabled", "name")
                if config.critic.enabled
            ],
            ("optimizer.name", saved.optimizer.name, config.optimizer.name),
        ):
            if before != now and field not in verified:
                raise RljaxError(
                    f"{name} was saved with {field} = {before}, not {now}. Use the same."
                )
        # First, so that a state that doesn't fit `like` leaves the policy as it was.
        state = plugin_state.decode(folder.checkpoints.load(step, {})[1].get("user"), like)
        self.read(folder, step, generation, pinned)
        tokenizer = self.setup.model.tokenizer
        tokenizer.now = folder.record().get("date", tokenizer.now)
        self._saves = {folder.address: step}
        self.setup = self.setup.continuing(folder)
        return state

    def _claim(self, folder: RunFolder, stack: contextlib.ExitStack) -> None:
        """Two histories in one folder would make its newest step the wrong one's."""
        folder.check_is_free_or_a_run()
        stack.enter_context(folder.locked())
        steps = folder.checkpoints.steps()
        if folder.is_run and folder.record()["data"]:
            raise RljaxError(f"{folder.home} is a trainer's workdir. Save the policy elsewhere.")
        if steps and steps[-1] != self._saves.get(folder.address):
            raise RljaxError(
                f"{folder.home} holds step {steps[-1]}, which this policy doesn't continue. "
                "Restore that first, or name a new folder."
            )
        is_own_start = isinstance(self._origin, KeptStart) and (
            self._origin.run.address == folder.address
        )
        if not steps and folder.start.steps() and not is_own_start:
            raise RljaxError(
                f"{folder.home} holds another branch's first weights. Name a new folder, or remove "
                "its folder start/."
            )
        setup = self.setup
        self._pins = model_pins(setup, self._pins)
        retention.carry_over(folder, setup.config.checkpoint, keeps_best=False)
        folder.remove_leftovers()
        record = {
            "data": {},
            "date": setup.model.tokenizer.now,
            "origin": setup.origin.record,
            "models": pins.as_json(self._pins),
        }
        folder.write(
            setup.parts.recorded(saved_config.as_json(setup.config)),
            record,
            setup.model.description,
            self._spec.dtype,
            setup.model.tokenizer.given_template,
            setup.model.other_weights,
        )

    def _start_if_needed(self) -> Params | None:
        return (
            self._read_start() if self._spec.lora.rank or self._settings.needs_reference else None
        )

    def _read_start(self) -> Params:
        return self._starting_model().params(self._spec.arch, self._spec.mesh, self._spec.dtype)

    def _starting_model(self) -> Start:
        if self._origin is None:
            pin = self._pins.get("model") or self.setup.model.pin()
            self._origin = StartingModel.of_pin(pin, pin.published.fingerprint(self._spec.arch))
        return self._origin
