"""Loads, saves and restores the weights of a policy's critic and teacher."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from rljax.checkpoints.model_source import ModelSource, naming_the_model
from rljax.checkpoints.pins import Pin
from rljax.checkpoints.run_folder import RunFolder
from rljax.config.fields import Config
from rljax.errors import RljaxError
from rljax.learner import critic
from rljax.learner.companions import Companion
from rljax.learner.learner import Weights
from rljax.models.weights import Params, abstract_params


class CompanionWeights:
    """What learns is saved. What is frozen is read again, so it must still be the same."""

    def __init__(self, companions: Sequence[Companion]) -> None:
        self._companions, self._fingerprints = companions, dict[str, str]()
        self.by_role: dict[str, Weights] = {}

    def load(self, policy: Weights, seed: int) -> None:
        for each in self._companions:
            with naming_the_model(each.role):
                self.by_role[each.role] = Weights({}, {})
                if each.learns:
                    params = critic.first_params(each, policy.params, seed)
                    self.by_role[each.role] = Weights.fresh(each.spec, each.settings, params)
                self.by_role[each.role].start = self._frozen(each, policy)

    def state(self) -> dict[str, str]:
        return dict(self._fingerprints)

    def trees(self) -> dict[str, Any]:
        return {
            name: tree
            for role, own in self.by_role.items()
            for name, tree in ((role, own.params), (f"{role}_optimizer", own.optimizer))
        }

    def restore(
        self,
        folder: RunFolder,
        step: int,
        state: Mapping[str, str],
        policy: Weights,
        pins: Mapping[str, Pin],
    ) -> None:
        self.by_role.clear()
        for each in self._companions:
            role, spec, wanted = each.role, each.spec, dict[str, Any]()
            if each.learns:
                wanted[role] = abstract_params(spec.trained, spec.mesh)
                wanted[f"{role}_optimizer"] = each.settings.optimizer.abstract_state(spec)
            trees, _ = folder.checkpoints.load(step, {name: x for name, x in wanted.items() if x})
            with naming_the_model(role):
                frozen = self._frozen(_at_pin(each, pins.get(role)), policy)
            if role in state and state[role] != self._fingerprints.get(role, state[role]):
                raise RljaxError(
                    f"The weights of the {role} have changed since step {step} was saved. Put the "
                    "old ones back, or start a branch with init_from."
                )
            self.by_role[role] = Weights(
                trees.get(role, {}), trees.get(f"{role}_optimizer", {}), frozen
            )

    def _frozen(self, companion: Companion, policy: Weights) -> Params | None:
        spec, source = companion.spec, companion.source
        if not (source and companion.has_own_base):
            return policy.start if spec.lora.rank else None
        arch = critic.stored_arch(companion) if companion.learns else spec.arch
        self._fingerprints[companion.role] = source.fingerprint(arch)
        return source.params(arch, spec.mesh, spec.dtype)


def _at_pin(companion: Companion, pin: Pin | None) -> Companion:
    """A policy outside a run learns only at its restore which version of the model to read."""
    if pin is None or not companion.has_own_base:
        return companion
    return replace(companion, source=ModelSource.of_pin(pin, Config()))
