"""Finds the models of a run that is resumed, and checks that they still have the same weights.

The config names each model, and run.json has the `Pin` (pins.py) that the run began with. The name
may change, as when a folder has moved, but the weights may not.
"""

import dataclasses
import functools
from collections.abc import Iterable, Mapping

from rljax.checkpoints import migration, pins
from rljax.checkpoints.model_source import (
    ModelSource,
    naming_the_model,
    stored_critic_architecture,
)
from rljax.checkpoints.pins import Pin
from rljax.checkpoints.run_folder import RunFolder, default_values
from rljax.config.conversion import flatten
from rljax.config.fields import Config
from rljax.errors import RljaxError
from rljax.models.architecture import read_architecture

# For each role, the config's fields that give its name, revision and adapter, in that order.
_FIELDS = {
    "model": ("model.name", "model.revision", "model.adapter"),
    "critic": ("critic.name", "critic.revision"),
    "teacher": ("teacher.name", "teacher.revision"),
    "parent": ("init_from",),
    "judge": ("judge.model",),
    "reward model": ("reward_model.name",),
}


def verified_pins(run: RunFolder, config: Config) -> dict[str, Pin]:
    """Returns the pins of the starting model or parent, the critic and the teacher, by role.

    A role is left out if nothing shows that its model is the same as before. The fields that name
    the model then mustn't change, like any other setting.
    """
    before = default_values() | flatten(run.config())
    now = flatten(dataclasses.asdict(dataclasses.replace(config, tasks=())))
    # Whether the run needs weights of the model that its checkpoints lack.
    is_needed = {"teacher": True}
    if before["init_from"]:
        is_needed["parent"] = False
    else:
        is_needed["model"] = bool(config.lora.rank or config.loss.kl_weight)
    if config.critic.enabled:
        is_needed["critic"] = bool(config.lora.rank)

    found = {}
    for role in is_needed:
        old_setting = [before[name] for name in _FIELDS[role]]
        setting = [now[name] for name in _FIELDS[role]]
        if not old_setting[0] or not setting[0]:
            continue
        if pin := _find_again(run, role, old_setting, setting, is_needed=is_needed[role]):
            found[role] = pin
    return found


def verify(run: RunFolder, role: str, pin: Pin, earlier: Pin, fingerprint: str = "") -> Pin:
    """Returns `pin` with its checksum, or refuses it if its weights aren't those of `earlier`.

    Args:
        fingerprint: of the earlier weights. It is compared if `earlier` has no checksum.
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
            f"The weights of the {role} have changed since the run started: {_describe(pin)} "
            f"doesn't have those that {run.home} took from {_describe(earlier)}. Put the old ones "
            "back or name a copy of them, or choose another --config.workdir."
        )
    return pin


def fields_naming(roles: Iterable[str]) -> list[str]:
    """Returns the config's fields that name these models. A resume compares the weights instead."""
    return [name for role in roles for name in _FIELDS.get(role, ())]


def open_critic_and_teacher(
    run: RunFolder, config: Config, pinned: Mapping[str, Pin]
) -> dict[str, ModelSource]:
    """Opens whichever of the two is in `pinned`, at that version, and returns them by role."""
    sources = {}
    for role in ("critic", "teacher"):
        if role not in pinned:
            continue
        # Without LoRA, the run's folder has all of the critic, so its source may be gone.
        is_in_folder = role == "critic" and not config.lora.rank and run.critic.is_dir()
        description = run.critic if is_in_folder else None
        with naming_the_model(role):
            sources[role] = ModelSource.from_pin(pinned[role], Config(), description)
    return sources


def _find_again(
    run: RunFolder, role: str, old_setting: list[str], setting: list[str], *, is_needed: bool
) -> Pin | None:
    """Returns the pin of one model, or None if it can't be shown to be the same as before.

    Args:
        old_setting: the values of the role's `_FIELDS` in config.json.
        setting: their values today.
    """
    is_changed = setting != old_setting
    earlier, fingerprint = _earlier_pin(run, role, old_setting)
    if not is_changed and _needs_no_check(role, earlier, is_needed):
        return earlier
    with naming_the_model(role):
        try:
            pin = _resolve(earlier, setting, is_changed)
        except RljaxError:
            if is_changed or is_needed:
                raise
            return earlier  # The model is gone, and the run can do without it.
    if earlier.checksum or fingerprint:
        return verify(run, role, pin, earlier, fingerprint)
    if not is_changed or (pin.name, pin.step) == (earlier.name, earlier.step):
        return pin
    return None


def _earlier_pin(run: RunFolder, role: str, setting: list[str]) -> tuple[Pin, str]:
    """Returns the pin that the run began with, and a fingerprint if that pin has no checksum."""
    recorded = pins.recorded(run).get(role)
    if role == "parent" and (origin := run.record()["origin"]):
        recorded = Pin(origin["run"], step=origin["step"], checksum=origin.get("checksum", ""))
    if recorded and recorded.checksum:
        return recorded, ""
    name, revision, _ = _name_revision_and_adapter(setting)
    name, step = pins.run_and_step(name)
    pin, fingerprint = migration.recover_pin(
        role,
        Pin(pins.absolute(name), revision, step=step),
        run.checkpoints.newest_state(),
        functools.partial(_fingerprint, role),
    )
    return recorded or pin, fingerprint


def _needs_no_check(role: str, earlier: Pin, is_needed: bool) -> bool:
    """Whether a model whose setting is unchanged can be taken as pinned, without opening it."""
    if role == "parent":  # A branch has its own copy of the weights.
        return True
    return earlier.is_on_hub and (bool(earlier.commits) or not is_needed)


def _resolve(earlier: Pin, setting: list[str], is_changed: bool) -> Pin:
    """Pins the model that the config names, or if that isn't found, the one at the earlier path."""
    name, revision, adapter = _name_revision_and_adapter(setting)
    try:
        return Pin.resolve(name, revision, adapter, earlier)
    except RljaxError:
        if is_changed or earlier.name == name:
            raise
    # The name may be relative to the folder in which the run was started before.
    return Pin.resolve(earlier.name, earlier.revision, earlier.adapter, earlier)


def _name_revision_and_adapter(setting: list[str]) -> list[str]:
    """Pads a role's setting with "" for the fields that the role lacks."""
    return [*setting, "", ""][:3]


def _describe(pin: Pin) -> str:
    version = pin.commits.get(pin.name) if pin.step is None else f"step {pin.step}"
    return f"{pin.name} at {version}" if version else pin.name


def _fingerprint(role: str, pin: Pin) -> str:
    """Returns the fingerprint that a checkpoint would hold of the model in this role."""
    if pin.step is not None:
        return RunFolder(pin.name).checkpoints.fingerprint(pin.step)
    description = pin.description()
    arch = read_architecture(description)
    if role == "critic":
        arch = stored_critic_architecture(arch, description)
    return pin.fingerprint(arch)
