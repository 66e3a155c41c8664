"""ml-collections flags for an experiment's own settings."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

from absl import flags as absl_flags
from ml_collections import ConfigDict, config_flags

from rljax import RljaxError


def check_at_least(flags: ConfigDict, least: Mapping[str, int]) -> None:
    for name in least:
        if name in flags and flags[name] < least[name]:
            raise RljaxError(f"--config.{name} must be at least {least[name]}, not {flags[name]}.")


def run(main: Callable[[ConfigDict], None], **defaults: Any) -> None:
    """Calls `main` with the defaults, as changed by `--config.NAME=VALUE`."""
    if {"-h", "--help"} & set(sys.argv):
        print(f"{sys.modules['__main__'].__doc__}\n{_listing(defaults)}")
        return
    try:
        main(_parse(defaults))
    except RljaxError as error:
        raise SystemExit(str(error)) from None


def _parse(defaults: Mapping[str, Any]) -> ConfigDict:
    try:
        # Defining the flag already reads the command line.
        flag = config_flags.DEFINE_config_dict("config", ConfigDict(defaults))
        _, *stray = absl_flags.FLAGS(sys.argv)
    except (KeyError, AttributeError) as error:
        raise RljaxError(f"One of the flags is unknown.\n{_listing(defaults)}") from error
    except (absl_flags.Error, SyntaxError, ValueError) as error:
        raise RljaxError(f"{error}\n{_listing(defaults)}") from error
    if stray:
        raise RljaxError(f"{stray[0]!r} isn't a flag.\n{_listing(defaults)}")
    return flag.value


def _listing(defaults: Mapping[str, Any]) -> str:
    lines = (f"  --config.{name}={value}" for name, value in defaults.items())
    return "\n".join(["The flags, with their defaults:", *lines])
