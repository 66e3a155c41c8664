"""Pins: the exact version of each model that a run uses, as run.json records it.

A name can come to mean other weights. The Hub gets a new commit, a run trains further, or a folder
is overwritten. A pin holds the commit, the step and a checksum, so the run goes on with the same.
"""

import dataclasses
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rljax.checkpoints import files, migration, store
from rljax.checkpoints.run_folder import RunFolder
from rljax.errors import RljaxError
from rljax.models.pretrained import Pretrained


@dataclass(frozen=True)
class Pin:
    name: str  # A hub name, a bucket's address or an absolute path.
    revision: str = ""
    adapter: str = ""
    step: int | None = None  # Set if the model is a run.
    commits: Mapping[str, str] = field(default_factory=dict)  # By hub name, also of an adapter.
    checksum: str = ""  # Of the weights. It is empty until they have been read.

    @classmethod
    def of(
        cls, name: str, revision: str = "", adapter: str = "", earlier: "Pin | None" = None
    ) -> "Pin":
        """Pins a model's name. Where that leaves the step or a commit open, `earlier` gives it."""
        name, step = run_and_step(name)
        run = RunFolder(name)
        if run.is_run or step is not None:
            if step is None and earlier and earlier.step is not None:
                step = earlier.step
                if step not in run.checkpoints.steps():
                    raise RljaxError(
                        f"The run started with step {step} of {earlier.name}, and {run.home} has "
                        "no such checkpoint. Put it back, or start a branch with init_from."
                    )
            return cls(run.address, revision, step=run.saved_step(step))
        commits = dict(earlier.commits) if earlier else {}
        if earlier and revision not in ("", earlier.revision):
            commits.pop(name, None)
        published = Pretrained(absolute(name), revision, absolute(adapter), commits).pinned()
        return cls(published.name, revision, published.adapter, commits=published.commits)

    @property
    def published(self) -> Pretrained:
        return Pretrained(self.name, self.revision, self.adapter, self.commits)

    @property
    def is_on_hub(self) -> bool:
        is_local = os.path.isabs(self.name) or os.path.isdir(self.name)
        return not is_local and not files.is_remote(self.name)

    def with_checksum(self) -> "Pin":
        """Adds the checksum of the weights, which are downloaded if they aren't on the disk."""
        if self.checksum:
            return self
        if self.step is None:
            return dataclasses.replace(self, checksum=self.published.checksum())
        return dataclasses.replace(self, checksum=_checksum_of_run(RunFolder(self.name), self.step))


def recorded(run: RunFolder) -> dict[str, Pin]:
    """Returns the pins in a run's run.json by role, such as "model" or "teacher"."""
    return {role: Pin(**fields) for role, fields in run.record().get("models", {}).items()}


def as_json(pins: Mapping[str, Pin]) -> dict[str, Any]:
    return {role: dataclasses.asdict(pin) for role, pin in pins.items()}


def run_and_step(name: str) -> tuple[str, int | None]:
    """Splits RUN@STEP, unless a folder has that very name."""
    found = re.fullmatch(r"(.+)@(\d+)", name)
    is_whole = not found or RunFolder(name).is_run or Path(name).expanduser().is_dir()
    return (found[1], int(found[2])) if found and not is_whole else (name, None)


def absolute(name: str) -> str:
    """Returns a folder's absolute path, and any other name as it is."""
    folder = Path(name).expanduser()
    return str(folder.absolute()) if name and folder.is_dir() else name


def _checksum_of_run(run: RunFolder, step: int) -> str:
    """Uses the checksums that the step was saved with, so no weight is read."""
    _, state = run.checkpoints.load(step, {})
    if migration.is_old_checkpoint(
        state
    ):  # It has none, but its sampled tokens tell it from other runs.
        return f"step {step}, {store.checksum_of_json(state)}"
    base = (state["starting_model"] or {}).get("fingerprint", "")  # Adapters depend on it.
    return f"{run.checkpoints.fingerprint(step)}, {base}"
