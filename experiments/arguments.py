"""Reads an experiment's settings from `--config.NAME=VALUE` flags, with ml-collections."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

from absl import flags as absl_flags
from ml_collections import ConfigDict, config_flags

from rljax import RljaxError


def run(main: Callable[[ConfigDict], None], **defaults: Any) -> None:
    """Calls `main` with the defaults, as changed by `--config.NAME=VALUE`."""
    if {"-h", "--help"} & set(sys.argv):
        print(f"{sys.modules['__main__'].__doc__}\n{_list_flags(defaults)}")
        return
    try:
        main(_parse(defaults))
    except RljaxError as error:
        raise SystemExit(str(error)) from None


def check_at_least(flags: ConfigDict, minimums: Mapping[str, int]) -> None:
    """Refuses a flag that is below its minimum. It ignores names that aren't among the flags."""
    for name, minimum in minimums.items():
        if name in flags and flags[name] < minimum:
            raise RljaxError(f"--config.{name} must be at least {minimum}, not {flags[name]}.")


def _parse(defaults: Mapping[str, Any]) -> ConfigDict:
    parser = absl_flags.FlagValues()  # The global one allows only one experiment in a process.
    try:
        # Defining the flag already reads the command line.
        flag = config_flags.DEFINE_config_dict("config", ConfigDict(defaults), flag_values=parser)
        _, *stray = parser(sys.argv)
    except (KeyError, AttributeError) as error:
        raise RljaxError(f"One of the flags is unknown.\n{_list_flags(defaults)}") from error
    except (absl_flags.Error, SyntaxError, ValueError) as error:
        raise RljaxError(f"{error}\n{_list_flags(defaults)}") from error
    if stray:
        raise RljaxError(f"{stray[0]!r} isn't a flag.\n{_list_flags(defaults)}")
    return flag.value


def _list_flags(defaults: Mapping[str, Any]) -> str:
    lines = (f"  --config.{name}={value}" for name, value in defaults.items())
    return "\n".join(["The flags, with their defaults:", *lines])
