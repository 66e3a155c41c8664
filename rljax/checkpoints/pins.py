"""Pin: the exact version of a model, and where its files are.

A name can come to mean other weights: the Hub gets a new commit, a run trains further, or a folder
is overwritten. A pin adds the commit or the step, and a checksum. A run records a pin for each of
its models in run.json, so that it goes on with the same weights.

`ModelSource` and `StartingModel`, which are both in model_source.py, read a published model
through its pin. A published model is a model or a PEFT adapter in Hugging Face's format, on the Hub
or in a folder. resumed_models.py compares a run's pins with the models that its config names today.
"""

import dataclasses
import functools
import hashlib
import os
import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

from rljax.checkpoints import files, migration
from rljax.checkpoints.run_folder import RunFolder
from rljax.config.fields import LoraConfig
from rljax.errors import RljaxError
from rljax.models import hub, lora, weights
from rljax.models.architecture import Architecture

# The subfolder in which an exported adapter has its base model, if that isn't on the Hub.
BUNDLED_BASE = "base"
# How the adapter's config names that base. No model on the Hub has such a name.
BUNDLED_BASE_NAME = f"./{BUNDLED_BASE}"


@dataclass(frozen=True)
class Pin:
    """One version of a model. Its fields are stored in run.json.

    Attributes:
        name: a hub name, a folder or a bucket's address. An adapter's config names its base model.
        adapter: an adapter to merge into the model `name`.
        step: the saved step, if `name` is a run.
        commits: by hub name, those of the model and of any adapter. They override `revision`.
        checksum: covers all the weights. It is empty until they have been read.
    """

    name: str
    revision: str = ""
    adapter: str = ""
    step: int | None = None
    commits: Mapping[str, str] = field(default_factory=dict)
    checksum: str = ""

    @classmethod
    def resolve(
        cls, name: str, revision: str = "", adapter: str = "", earlier: "Pin | None" = None
    ) -> "Pin":
        """Pins a model by its name, which may be RUN@STEP.

        Where the name leaves the step or a commit open, it is that of `earlier`, or the latest.
        """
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
        return cls(absolute(name), revision, absolute(adapter), commits=commits).with_commits()

    @property
    def is_on_hub(self) -> bool:
        is_local = os.path.isabs(self.name) or os.path.isdir(self.name)
        return not is_local and not files.is_remote(self.name)

    def with_checksum(self) -> "Pin":
        """Returns the pin with its checksum, which may download the weights."""
        return self if self.checksum else replace(self, checksum=self.compute_checksum())

    def compute_checksum(self) -> str:
        """Returns a checksum of every value of the weights as they are today."""
        if self.step is not None:
            return _checksum_of_step(RunFolder(self.name), self.step)
        base, adapter = self.folders(with_weights=True)
        if not adapter:
            return weights.checksum(base)
        return f"{weights.checksum(base)}+{lora.peft_checksum(adapter)}"

    # The methods below are for a published model, and not for a run.

    def with_commits(self) -> "Pin":
        """Returns the pin with a commit for each of its parts on the Hub, by default the latest."""
        _, _, commits = self._locate(with_weights=False)
        return replace(self, commits=commits)

    def folders(self, *, with_weights: bool) -> tuple[Path, Path | None]:
        """Returns the local folders of the base model and of any adapter, downloaded if need be."""
        base, adapter, _ = self._locate(with_weights=with_weights)
        return base, adapter

    def description(self) -> Path:
        """Returns a folder with the config and tokenizer. An adapter's replace its base model's."""
        base, adapter = self.folders(with_weights=False)
        if not adapter:
            return base
        combined = Path(_temporary_folder(base, adapter, adapter.stat().st_mtime_ns).name)
        hub.copy_description(base, combined)
        hub.copy_description(adapter, combined)
        return combined

    def fingerprint(self, arch: Architecture) -> str:
        """Returns a hash of a corner of each weight, which is much quicker than the checksum."""
        base, adapter = self.folders(with_weights=True)
        if not adapter:
            return weights.fingerprint(base, arch)
        digest = hashlib.sha256(weights.fingerprint(base, arch).encode())
        for array in self._read_adapter(base, adapter, arch).values():
            digest.update(array.tobytes())
        return digest.hexdigest()[:16]

    def unused_weight_warnings(self, arch: Architecture) -> list[str]:
        """Returns warnings about the stored weights that `arch` has no place for."""
        base, _ = self.folders(with_weights=True)
        return weights.check_unused_weights(base, arch)

    def read_params(
        self, arch: Architecture, mesh: Mesh, matrices: str, quantize: str | None
    ) -> weights.Params:
        """Reads the weights as `weights.read_params` does, with any adapter merged in."""
        base, adapter = self.folders(with_weights=True)
        if not adapter:
            return weights.read_params(base, arch, mesh, matrices, quantize)
        adapters = self._read_adapter(base, adapter, arch)
        merged = lora.merge(weights.read_params(base, arch, mesh), adapters, LoraConfig(1, 1.0))
        return weights.cast_params(merged, arch, mesh, matrices, quantize)

    def read_other_adapter(self, name: str, arch: Architecture) -> dict[str, Any]:
        """Reads a PEFT adapter of this model, as `lora.read_peft_adapter` does."""
        with_adapter = replace(self, adapter=absolute(name))
        base, adapter = with_adapter.folders(with_weights=True)
        assert adapter
        return with_adapter._read_adapter(base, adapter, arch)

    def _locate(self, *, with_weights: bool) -> tuple[Path, Path | None, dict[str, str]]:
        """Returns the folders of the base model and the adapter, and their commits by hub name."""
        commits: dict[str, str] = {}

        def locate(name: str, revision: str = "", subfolder: str = "") -> Path:
            if Path(name).expanduser().is_dir():
                return hub.locate(name, weights=with_weights, revision=revision)
            revision = self.commits.get(name, revision)
            folder = hub.locate(name, weights=with_weights, revision=revision, subfolder=subfolder)
            if commit := hub.commit_of(folder):
                commits[name] = commit
            return folder

        folder = locate(self.name, self.revision)
        if (folder / "config.json").is_file():
            adapter = locate(self.adapter) if self.adapter else None
            if adapter:
                hub.check_is_adapter(self.adapter, adapter)
            return folder, adapter, commits

        # `name` is an adapter, whose config says where its base model is.
        if self.adapter:
            raise RljaxError(f"{self.name} is an adapter already. Name its base as model.name.")
        adapter_config = hub.read_json(folder / hub.ADAPTER_CONFIG)
        base_name = adapter_config.get("base_model_name_or_path") or "(none)"
        if base_name == BUNDLED_BASE_NAME:
            folder = locate(self.name, self.revision, subfolder=BUNDLED_BASE)
        if (folder / BUNDLED_BASE / "config.json").is_file():
            return folder / BUNDLED_BASE, folder, commits
        try:
            base = locate(base_name, adapter_config.get("revision") or "")
        except RljaxError as error:
            raise RljaxError(
                f"The adapter {self.name} needs its base. {error} If it is elsewhere, give that "
                "as model.name, and the adapter as model.adapter."
            ) from error
        return base, folder, commits

    def _read_adapter(self, base: Path, adapter: Path, arch: Architecture) -> dict[str, Any]:
        """Reads an adapter's weights, and refuses one that was trained on another base model.

        An adapter that rljax exported has its base's fingerprint. Any other has only the name.
        """
        adapters = lora.read_peft_adapter(adapter, arch)
        notes = adapter / hub.EXPORT_NOTES
        base_fingerprint = hub.read_json(notes).get("base") if notes.exists() else None
        if base_fingerprint:
            if base_fingerprint != weights.fingerprint(base, arch):
                raise lora.wrong_base_error(adapter, "the weights differ")
            return adapters
        base_name = hub.read_json(adapter / hub.ADAPTER_CONFIG).get("base_model_name_or_path")
        if self.adapter and base_name and Path(base_name).name != Path(self.name).name:
            raise lora.wrong_base_error(adapter, f"it doesn't name {self.name}")
        return adapters


def recorded(run: RunFolder) -> dict[str, Pin]:
    """Returns the pins in a run's run.json by role, such as "model" or "teacher"."""
    return {role: Pin(**fields) for role, fields in run.record()["models"].items()}


def as_json(pins: Mapping[str, Pin]) -> dict[str, Any]:
    """Returns pins by role in the form that run.json has."""
    return {role: dataclasses.asdict(pin) for role, pin in pins.items()}


def run_and_step(name: str) -> tuple[str, int | None]:
    """Splits RUN@STEP into the run and the step, unless a folder has that very name."""
    match = re.fullmatch(r"(.+)@(\d+)", name)
    if not match or RunFolder(name).is_run or Path(name).expanduser().is_dir():
        return name, None
    return match[1], int(match[2])


def absolute(name: str) -> str:
    """Returns a folder's absolute path, and any other name as it is."""
    folder = Path(name).expanduser()
    return str(folder.absolute()) if name and folder.is_dir() else name


def _checksum_of_step(run: RunFolder, step: int) -> str:
    """Identifies a run's step by the checksums that were saved with it, so no weight is read."""
    _, state = run.checkpoints.load(step, {})
    if substitute := migration.substitute_checksum(step, state):
        return substitute
    base = (state["starting_model"] or {}).get("fingerprint", "")  # Adapters depend on it.
    return f"{run.checkpoints.fingerprint(step)}, {base}"


@functools.cache
def _temporary_folder(*key: object) -> tempfile.TemporaryDirectory:
    """Returns one folder for each key. The cache keeps it until the process ends."""
    return tempfile.TemporaryDirectory(prefix="rljax-")
