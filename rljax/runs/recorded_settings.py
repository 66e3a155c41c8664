"""The settings that a run records in config.json."""

from collections.abc import Mapping, Sequence
from typing import Any

from rljax.config.fields import PLUG_INS, Config
from rljax.errors import from_python, is_from_python
from rljax.importing import function_name
from rljax.storage import saved_config
from rljax.tasks import object_arguments
from rljax.tasks.task import Task


def of_run(
    config: Config,
    plug_ins: Mapping[str, Any],
    sources: Mapping[str, Any],
    rewards: Any,
    tasks: Sequence[Task],
) -> dict[str, Any]:
    """Returns the config as JSON, with a description of whatever came from Python.

    Args:
        sources: the `train` and `eval` data that were given in place of the config's, or None.
        rewards: those that were given in place of the config's, or None.
    """
    saved = saved_config.as_json(config)
    for name, source in sources.items():
        saved["data"][name] = saved_config.source_name(source) or saved["data"][name]
    if rewards is not None:
        names = " + ".join(reward.name for reward in tasks[0].rewards)
        saved["rewards"] = rewards if isinstance(rewards, str) else from_python(names)
    for kind, part in plug_ins.items():
        section, field = PLUG_INS[kind].split(".")
        if is_from_python(saved[section][field]) and (arguments := object_arguments.describe(part)):
            saved[section][field] = from_python(f"{function_name(part)}({arguments})")
    return saved
