"""Checkpoints, through Orbax. Each is whole or absent, and opens on any mesh."""

import json
import re
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

import orbax.checkpoint.experimental.v1 as ocp

from rljax.errors import RljaxError


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()

    def steps(self) -> list[int]:
        """Orbax writes under another name, and renames the checkpoint once it is whole."""
        found = (re.fullmatch(r"step_(\d+)", path.name) for path in self._folder.glob("step_*"))
        return sorted(int(match[1]) for match in found if match)

    def save(self, step: int, arrays: dict[str, Any], state: dict[str, Any]) -> None:
        """`arrays` holds named trees of arrays, and `state` is JSON. It waits for the write."""
        try:
            self._folder.mkdir(exist_ok=True)
            ocp.save_checkpointables(
                self._path(step), arrays, custom_metadata={"state": json.dumps(state)}
            )
        except Exception as error:
            earlier = f"Step {self.steps()[-1]} is still whole. " if self.steps() else ""
            raise RljaxError(
                f"Saving step {step} in {self._folder} failed: {str(error)[:300]}\n"
                f"{earlier}Check the free disk space, and run the same command again."
            ) from error

    def load(self, step: int, abstract: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The trees that `abstract` describes, in its shardings, and the JSON state."""
        try:
            metadata: Any = ocp.checkpointables_metadata(self._path(step)).custom_metadata
            return ocp.load_checkpointables(self._path(step), abstract), json.loads(
                metadata["state"]
            )
        except Exception as error:
            raise RljaxError(
                f"Can't read the checkpoint {self._path(step)}: {str(error)[:300]}\n"
                "Move it out of the run's folder to fall back on the one before."
            ) from error

    def prune(self, keep: Collection[int]) -> None:
        """Removes every other checkpoint, and what interrupted saves have left."""
        for step in set(self.steps()) - set(keep):
            self._path(step).rename(self._path(step).with_suffix(".removed"))
        for path in self._folder.glob("step_*.*"):
            if path.suffix == ".removed" or path.suffix.startswith(".orbax-checkpoint-tmp"):
                shutil.rmtree(path)

    def _path(self, step: int) -> Path:
        return self._folder / f"step_{step:06d}"
