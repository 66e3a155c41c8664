"""A published model: a checkpoint at a revision, perhaps with an adapter, which is merged in."""

import functools
import hashlib
import tempfile
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import jax
from jax.sharding import Mesh

from rljax.config.fields import LoraConfig
from rljax.errors import RljaxError
from rljax.models import hub, lora, weights
from rljax.models.architecture import Architecture
from rljax.models.layout import weight_table

OWN_BASE = "base"  # The folder in which an exported adapter has a base that isn't on the Hub.
OWN_BASE_NAME = f"./{OWN_BASE}"  # As the adapter names it. No model on the Hub has such a name.


class Pretrained(NamedTuple):
    name: str  # It may be an adapter's, which then says what its base is.
    revision: str = ""
    adapter: str = ""
    commits: Mapping[str, str] = MappingProxyType({})  # By hub name. They override any revision.

    def folders(self, *, weights: bool) -> tuple[Path, Path | None]:
        """Of the base, and of the adapter."""
        return self._find(weights, commits_used={})

    def pinned(self) -> "Pretrained":
        """Returns the same model, fixed at the commit that each of its parts on the Hub has now."""
        commits: dict[str, str] = {}
        self._find(False, commits)
        return self._replace(commits=commits)

    def _find(self, weights: bool, commits_used: dict[str, str]) -> tuple[Path, Path | None]:
        """Returns the folders of the base and the adapter, and fills in `commits_used`."""

        def locate(name: str, revision: str = "", subfolder: str = "") -> Path:
            if Path(name).expanduser().is_dir():
                return hub.locate(name, weights=weights, revision=revision)
            revision = self.commits.get(name, revision)
            folder = hub.locate(name, weights=weights, revision=revision, subfolder=subfolder)
            if commit := hub.commit_of(folder):
                commits_used[name] = commit
            return folder

        folder = locate(self.name, self.revision)
        if (folder / "config.json").is_file():
            adapter = locate(self.adapter) if self.adapter else None
            if adapter and not (adapter / hub.ADAPTER_CONFIG).is_file():
                raise RljaxError(f"{self.adapter} is a whole model. Give it as model.name.")
            return folder, adapter
        if self.adapter:
            raise RljaxError(f"{self.name} is an adapter already. Empty model.adapter.")
        stated = hub.read_json(folder / hub.ADAPTER_CONFIG)
        base, revision = (stated.get(key) or "" for key in ("base_model_name_or_path", "revision"))
        if base == OWN_BASE_NAME:
            folder = locate(self.name, self.revision, subfolder=OWN_BASE)
        if (folder / OWN_BASE / "config.json").is_file():
            return folder / OWN_BASE, folder
        try:
            return locate(base or "(none)", revision), folder
        except RljaxError as error:
            raise RljaxError(
                f"The adapter {self.name} needs its base. {error} If it is elsewhere, give that "
                "as model.name, and the adapter as model.adapter."
            ) from error

    def description(self) -> Path:
        """The folder of its config and tokenizer. An adapter's own come before its base's."""
        base, adapter = self.folders(weights=False)
        return Path(_overlaid(base, adapter).name) if adapter else base

    def fingerprint(self, arch: Architecture) -> str:
        base, adapter = self.folders(weights=True)
        if not adapter:
            return weights.fingerprint(base, arch)
        digest = hashlib.sha256(weights.fingerprint(base, arch).encode())
        for array in self._adapters(base, adapter, arch).values():
            digest.update(array.tobytes())
        return digest.hexdigest()[:16]

    def checksum(self) -> str:
        """Covers every value of every weight, whereas `fingerprint` reads a corner of each."""
        base, adapter = self.folders(weights=True)
        if not adapter:
            return weights.checksum(base)
        return f"{weights.checksum(base)}+{lora.peft_checksum(adapter)}"

    def warnings(self, arch: Architecture) -> list[str]:
        return weights.check_unused_weights(self.folders(weights=True)[0], arch)

    def params(self, arch: Architecture, mesh: Mesh, matrices: str = "float32") -> weights.Params:
        base, adapter = self.folders(weights=True)
        if not adapter:
            return weights.read_params(base, arch, mesh, matrices)
        adapters = self._adapters(base, adapter, arch)
        merged = lora.merge(weights.read_params(base, arch, mesh), adapters, LoraConfig(1, 1.0))
        wanted = weights.abstract_params(weight_table(arch), mesh, matrices)
        return {
            n: jax.device_put(merged.pop(n).astype(x.dtype), x.sharding) for n, x in wanted.items()
        }

    def _adapters(self, base: Path, adapter: Path, arch: Architecture) -> dict:
        """An export of ours knows its base's weights. Of any other adapter there is only a name."""
        adapters, notes = lora.read_peft_adapter(adapter, arch), adapter / hub.EXPORT_NOTES
        known = hub.read_json(notes).get("base") if notes.exists() else None
        if known and known != weights.fingerprint(base, arch):
            raise lora.wrong_base_error(adapter, "the weights differ")
        stated = hub.read_json(adapter / hub.ADAPTER_CONFIG).get("base_model_name_or_path")
        if self.adapter and stated and not known and Path(stated).name != Path(self.name).name:
            raise lora.wrong_base_error(adapter, f"it doesn't name {self.name}")
        return adapters


def _overlaid(base: Path, adapter: Path) -> tempfile.TemporaryDirectory:
    folder = _scratch(base, adapter, adapter.stat().st_mtime_ns)
    for source in (base, adapter):
        hub.copy_description(source, Path(folder.name))
    return folder


@functools.cache
def _scratch(*key: object) -> tempfile.TemporaryDirectory:
    """It lasts as long as the process."""
    return tempfile.TemporaryDirectory(prefix="rljax-")
