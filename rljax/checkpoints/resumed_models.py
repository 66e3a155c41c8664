"""Finds the models of a run that is resumed, and checks that they still have the same weights."""

import contextlib
import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from rljax.checkpoints import pins
from rljax.checkpoints.model_source import naming_the_model
from rljax.checkpoints.pins import Pin
from rljax.checkpoints.run_folder import RunFolder, default_values
from rljax.checkpoints.store import DamagedCheckpointError
from rljax.config.conversion import flatten
from rljax.config.fields import Config
from rljax.errors import RljaxError
from rljax.models import hub
from rljax.models.architecture import Architecture, is_classifier, read_architecture

# For each role, the config's fields that give its name, revision and adapter, in that order.
FIELDS = {
    "model": ("model.name", "model.revision", "model.adapter"),
    "critic": ("critic.name", "critic.revision"),
    "teacher": ("teacher.name", "teacher.revision"),
    "parent": ("init_from",),
    "judge": ("judge.model",),
    "reward model": ("reward_model.name",),
}


def find(run: RunFolder, config: Config) -> dict[str, Pin]:
    """Returns the pins of the starting model or parent, the critic and the teacher, by role.

    A role is left out if nothing shows that its model is the same as before. The fields that name
    the model then mustn't change, like any other setting.
    """
    before = default_values() | flatten(run.config())
    now = flatten(dataclasses.asdict(dataclasses.replace(config, tasks=())))
    recorded = pins.recorded(run)
    if parent := run.record().get("origin"):
        checksum = parent.get("checksum", "")
        recorded["parent"] = Pin(parent["run"], step=parent["step"], checksum=checksum)
    # Whether each model has weights that the checkpoints lack.
    is_needed = {"teacher": True}
    if before["init_from"]:
        is_needed["parent"] = False
    else:
        is_needed["model"] = bool(config.lora.rank or config.loss.kl_weight)
    if config.critic.enabled:
        is_needed["critic"] = bool(config.lora.rank)
    found = {}
    for role in is_needed:
        old_setting = [before[name] for name in FIELDS[role]]
        setting = [now[name] for name in FIELDS[role]]
        if not old_setting[0] or not setting[0]:
            continue
        is_changed = setting != old_setting
        earlier, fingerprint = recorded.get(role), ""
        if earlier is None or not earlier.checksum:
            guessed, fingerprint = _from_checkpoint(run, role, old_setting)
            earlier = earlier or guessed
        if not is_changed and _needs_no_check(role, earlier, is_needed[role]):
            found[role] = earlier
            continue
        with naming_the_model(role):
            try:
                pin = _reopened(earlier, setting, is_changed)
            except RljaxError:
                if is_changed or is_needed[role]:
                    raise
                found[role] = earlier
                continue
        if earlier.checksum or fingerprint:
            found[role] = verified(run, role, pin, earlier, fingerprint)
        elif not is_changed or (pin.name, pin.step) == (earlier.name, earlier.step):
            found[role] = pin
    return found


def verified(run: RunFolder, role: str, pin: Pin, earlier: Pin, fingerprint: str = "") -> Pin:
    """Returns `pin` with its checksum, or refuses it if its weights aren't those of `earlier`.

    Args:
        fingerprint: stands in for the checksum, which an earlier version didn't record.
    """
    with naming_the_model(role):
        is_same_commit = pin.is_on_hub and pin.commits and pin.commits == earlier.commits
        if is_same_commit and earlier.checksum and not pin.adapter and not earlier.adapter:
            return dataclasses.replace(pin, checksum=earlier.checksum)
        pin = pin.with_checksum()
        if earlier.checksum:
            is_same = pin.checksum == earlier.checksum
        else:
            is_same = _fingerprint(role, pin) == fingerprint
    if not is_same:
        raise RljaxError(
            f"The weights of the {role} have changed since the run started: {_described(pin)} "
            f"doesn't have those that {run.home} took from {_described(earlier)}. Put the old ones "
            "back or name a copy of them, or choose another --config.workdir."
        )
    return pin


def fields_of(roles: Mapping[str, Pin]) -> list[str]:
    """Returns the fields that name these models. A resume compares their weights instead."""
    return [name for role in roles for name in FIELDS.get(role, ())]


def _needs_no_check(role: str, earlier: Pin, is_needed: bool) -> bool:
    """Whether a model whose setting is unchanged can be taken as pinned, without a look at it."""
    if role == "parent":  # A branch has its own copy of the weights.
        return True
    return earlier.is_on_hub and (bool(earlier.commits) or not is_needed)


def _reopened(earlier: Pin, setting: list[str], is_changed: bool) -> Pin:
    try:
        name, revision, adapter = [*setting, "", ""][:3]
        return Pin.of(name, revision, adapter, earlier)
    except RljaxError:
        if is_changed or earlier.name == setting[0]:
            raise
    # The name may be relative to the folder in which the run was started before.
    return Pin.of(earlier.name, earlier.revision, earlier.adapter, earlier)


def _described(pin: Pin) -> str:
    version = pin.commits.get(pin.name) if pin.step is None else f"step {pin.step}"
    return f"{pin.name} at {version}" if version else pin.name


def _from_checkpoint(run: RunFolder, role: str, setting: list[str]) -> tuple[Pin, str]:
    """Makes a pin for a run from before pins, and returns the fingerprint that it saved, if any."""
    state = _newest_state(run)
    if role == "model":
        start = state.get("starting_model") or {"name": setting[0]}
        fingerprint = start.get("fingerprint", "")
        pin = Pin(start["name"], start.get("revision", ""), start.get("adapter", ""))
    else:
        fingerprint = state.get("companions", {}).get(role, "")
        name, step = pins.run_and_step(setting[0])
        if found := re.match(r"step (\d+),", fingerprint):
            step = int(found[1])
        pin = Pin(pins.absolute(name), setting[1] if setting[1:] else "", step=step)
    if fingerprint and pin.step is None and pin.is_on_hub:
        for commit in hub.cached_commits(pin.name):
            candidate = dataclasses.replace(pin, commits={pin.name: commit})
            with contextlib.suppress(RljaxError):  # That commit may hold something else.
                if _fingerprint(role, candidate) == fingerprint:
                    return candidate, fingerprint
    return pin, fingerprint


def _newest_state(run: RunFolder) -> dict[str, Any]:
    for step in reversed(run.checkpoints.steps()):
        try:
            return run.checkpoints.load(step, {})[1]
        except DamagedCheckpointError:
            continue
    return {}


def _fingerprint(role: str, pin: Pin) -> str:
    """Returns the fingerprint that a checkpoint holds of a model in this role."""
    if pin.step is not None:
        return RunFolder(pin.name).checkpoints.fingerprint(pin.step)
    return pin.published.fingerprint(_stored_architecture(role, pin))


def _stored_architecture(role: str, pin: Pin) -> Architecture:
    description = pin.published.description()
    arch = read_architecture(description)
    if role != "critic":
        return arch
    if is_classifier(description):
        return arch.with_scalar_head()
    return dataclasses.replace(arch, tied_head=True)
