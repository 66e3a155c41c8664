"""ml-collections flags for an experiment's own settings."""

from collections.abc import Callable, Mapping
from typing import Any

from absl import app, logging
from ml_collections import ConfigDict, config_flags

from rljax import RljaxError


def check_at_least(flags: ConfigDict, least: Mapping[str, int]) -> None:
    for name in least:
        if name in flags and flags[name] < least[name]:
            raise RljaxError(f"--config.{name} must be at least {least[name]}, not {flags[name]}.")


def run(main: Callable[[ConfigDict], None], **defaults: Any) -> None:
    """Calls `main` with the defaults, as changed by `--config.NAME=VALUE`."""
    flag = config_flags.DEFINE_config_dict("config", ConfigDict(defaults))

    def call(_: list[str]) -> str | None:
        logging.set_verbosity(logging.WARNING)  # absl would show every library's chatter.
        try:
            main(flag.value)
        except RljaxError as error:
            return str(error)
        return None

    def parse(arguments: list[str]) -> list[str]:
        try:
            return app.parse_flags_with_usage(arguments)
        except (KeyError, AttributeError, SyntaxError, ValueError) as error:
            fields = " ".join(f"--config.{name}={value}" for name, value in defaults.items())
            raise SystemExit(f"{str(error).splitlines()[0]}\nThe flags are: {fields}") from None

    app.run(call, flags_parser=parse)
