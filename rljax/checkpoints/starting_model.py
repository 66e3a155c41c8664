"""The model that a run started from. LoRA and KL read it again, so it must still be the same."""

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

from jax.sharding import Mesh

from rljax.checkpoints.pins import Pin
from rljax.checkpoints.run_folder import RunFolder
from rljax.checkpoints.store import DamagedCheckpointError
from rljax.config.fields import ModelConfig
from rljax.errors import RljaxError
from rljax.models import hub
from rljax.models.architecture import Architecture
from rljax.models.layout import weight_table
from rljax.models.pretrained import Pretrained
from rljax.models.weights import Params, abstract_params

_IN_CHECKPOINTS = ("name", "fingerprint", "revision", "adapter")


class Start(Protocol):
    def params(self, arch: Architecture, mesh: Mesh, matrices: str = "float32") -> Params: ...


class StartingModel(NamedTuple):
    """A published one, which stays where it is."""

    name: str  # A hub name, or an absolute path.
    fingerprint: str
    revision: str = ""
    adapter: str = ""
    # These two are from the pin in run.json.
    commits: Mapping[str, str] = MappingProxyType({})
    checksum: str = ""

    @classmethod
    def of_pin(cls, pin: Pin, fingerprint: str) -> "StartingModel":
        return cls(
            name=pin.name,
            fingerprint=fingerprint,
            revision=pin.revision,
            adapter=pin.adapter,
            commits=pin.commits,
            checksum=pin.checksum,
        )

    @property
    def published(self) -> Pretrained:
        return Pretrained(self.name, self.revision, self.adapter, self.commits)

    def at_cached_commit(self, arch: Architecture) -> "StartingModel":
        """For a run from before pins, finds the commit with its weights among those on the disk."""
        for commit in [] if self.commits else hub.cached_commits(self.name):
            candidate = self._replace(commits={self.name: commit})
            with contextlib.suppress(RljaxError):
                candidate.check(arch)
                return candidate
        return self

    def at(self, name: str, adapter: str) -> "StartingModel":
        """Prefers folders of those names, since the run may have moved along with them."""

        def moved(given: str, saved: str) -> str:
            folder = Path(given).expanduser()
            return str(folder.absolute()) if given and saved and folder.is_dir() else saved

        return self._replace(name=moved(name, self.name), adapter=moved(adapter, self.adapter))

    def check(self, arch: Architecture) -> None:
        is_same = self.published.fingerprint(arch) == self.fingerprint
        is_one_commit = self.name in self.commits and not self.adapter  # That never changes.
        if is_same and self.checksum and not is_one_commit:
            is_same = self.published.checksum() == self.checksum
        if not is_same:
            raise RljaxError(
                f"The weights of {self.name} have changed since the run started from them. "
                "Put the old ones back, or resume the run with model.name or model.revision set "
                "to where they are."
            )

    def params(self, arch: Architecture, mesh: Mesh, matrices: str = "float32") -> Params:
        self.check(arch)
        return self.published.params(arch, mesh, matrices)


class KeptStart(NamedTuple):
    """A branch's own copy of its parent's weights, so that it outlives that."""

    run: RunFolder

    @classmethod
    def in_folder(cls, run: RunFolder, params: Callable[[], Params]) -> "KeptStart":
        if not run.start.steps():
            run.start.save(0, {"params": params()}, {})
        return cls(run)

    def params(self, arch: Architecture, mesh: Mesh, matrices: str = "float32") -> Params:
        if not self.run.start.steps():
            raise RljaxError(
                f"{self.run.home} lacks its folder start/, which has the weights that it began "
                "with. Copy the whole run."
            )
        wanted = {"params": abstract_params(weight_table(arch), mesh)}
        try:
            arrays, _ = self.run.start.load(0, wanted)
        except (
            DamagedCheckpointError
        ) as error:  # It mustn't be taken for damage to the step that is resumed.
            raise RljaxError(f"{error} Put back a whole copy of the folder start/.") from error
        return cast(arrays["params"], arch, mesh, matrices)


def as_saved(start: Start) -> dict[str, Any] | None:
    if not isinstance(start, StartingModel):
        return None
    return {field: getattr(start, field) for field in _IN_CHECKPOINTS}


def from_saved(
    run: RunFolder, saved: Mapping[str, Any] | None, model: ModelConfig, pin: Pin | None
) -> Start:
    """Returns the start that a checkpoint names. The run's pin knows better where it is now."""
    if saved is None:
        return KeptStart(run)
    start = StartingModel.of_pin(pin, saved["fingerprint"]) if pin else StartingModel(**saved)
    return start.at(model.name, model.adapter)


def cast(params: Params, arch: Architecture, mesh: Mesh, matrices: str) -> Params:
    """Uses `params` up, so that there are never two whole copies."""
    wanted = abstract_params(weight_table(arch), mesh, matrices)
    return {name: params.pop(name).astype(like.dtype) for name, like in wanted.items()}
