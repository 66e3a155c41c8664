"""ModelSource: the one way to open a model, from a hub name, a folder or a saved step of a run.

A source gives the model's architecture, tokenizer and weights. Its `Pin` (pins.py) identifies the
version that it reads, so that a run can open the same one again.

`open_for_training` also finds a run's `StartingModel`: the weights that the run began with. No
checkpoint holds them, but LoRA needs them as its base and the KL penalty as its reference. So they
are read again after each resume, and must still be the same. A published model is read through its
pin. A branch, which starts from another run's step with `init_from`, copies that step's weights
into its own folder, so that it outlives its parent.
"""

import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
import safetensors.numpy
from jax.sharding import Mesh

from rljax.checkpoints import migration, pins, saved_config
from rljax.checkpoints.pins import Pin
from rljax.checkpoints.run_folder import OTHER_WEIGHTS, RunFolder
from rljax.checkpoints.store import DamagedCheckpointError
from rljax.config.conversion import build_dataclass
from rljax.config.fields import Config, LoraConfig, ModelConfig
from rljax.config.validation import check_quantizes_frozen_weights
from rljax.devices import hardware, hosts
from rljax.errors import RljaxError
from rljax.models import lora
from rljax.models.architecture import Architecture, is_classifier, read_architecture
from rljax.models.layout import weight_table
from rljax.models.spec import ModelSpec, check_kernels, make_spec
from rljax.models.tokenizer import PromptFormat, Tokenizer
from rljax.models.weights import Params, abstract_params, cast_params, read_non_text_tensors

PathLike = str | os.PathLike[str]


class ModelSource:
    """An opened model. Only its small files are read until its weights are asked for.

    Args:
        name: a hub name, or the folder of a model, an adapter or a run.
        step: a run's saved step. By default it is the latest.
        config: how to read, prompt and run the model. By default, a run or an export is prompted
            as it was in training.
        description: a folder to take the config and tokenizer from. `name` is then not a run.
        commits: the commit to use for each hub name. By default it is the latest.

    Attributes:
        settings: the whole config.
        config: its section `model`.
        description: the folder with the model's config and tokenizer.
    """

    def __init__(
        self,
        name: PathLike,
        step: int | None = None,
        config: Config | None = None,
        description: Path | None = None,
        commits: Mapping[str, str] = MappingProxyType({}),
    ) -> None:
        self.name = name
        self._run = RunFolder(name)
        is_run = not description and (self._run.is_run or step is not None)
        self.step = self._run.saved_step(step) if is_run else step
        self.settings = config or saved_config.inherit_prompt_settings(Config(), name)[0]
        self.config = self.settings.model
        self._published = Pin(
            os.fspath(name), self.config.revision, self.config.adapter, commits=dict(commits)
        )
        # A chat template may write the date, which for a run is that of its first start.
        self._date = self._run.record()["date"] if is_run else None
        if description:
            self.description = description
        elif is_run:
            self.description = self._run.model
        else:
            self._published = self._published.with_commits()
            self.description = self._published.description()

    @classmethod
    def from_pin(cls, pin: Pin, config: Config, description: Path | None = None) -> "ModelSource":
        """Opens the version of a model that `pin` identifies."""
        model = replace(config.model, revision=pin.revision, adapter=pin.adapter)
        return cls(pin.name, pin.step, replace(config, model=model), description, pin.commits)

    def pin(self) -> Pin:
        """Returns the version that this source reads, as yet without a checksum."""
        pin = self._published
        if self.step is not None:
            return Pin(self._run.address, pin.revision, step=self.step)
        return replace(pin, name=pins.absolute(pin.name), adapter=pins.absolute(pin.adapter))

    @functools.cached_property
    def arch(self) -> Architecture:
        return read_architecture(
            self.description, self.config.yarn_factor, self.config.yarn_original
        )

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """The model's tokenizer, with the config's prompt format."""
        tokenizer = Tokenizer(
            self.description,
            chat_template=self.config.chat_template,
            template=self.config.template_file,
        )
        if self._date:
            tokenizer.now = self._date
        data = self.settings.data
        return tokenizer.with_prompt_format(
            PromptFormat(data.system_prompt, data.template, self.config.template_kwargs)
        )

    def spec(
        self, mesh: Mesh, warn: Callable[[str], None], arch: Architecture | None = None
    ) -> ModelSpec:
        """Returns the model's runtime settings on `mesh`, with its kernels checked.

        All the hosts of the mesh must call it, and they get the same result.
        """
        gather = hosts.all_gather if mesh.is_multi_process else lambda value: [value]
        local = hardware.detect()
        devices = replace(local, memory_bytes=min(gather(local.memory_bytes)))
        cache_dtype = self.settings.rollout.cache_dtype
        known_tokens = self.tokenizer.vocab_size
        spec = make_spec(arch or self.arch, known_tokens, mesh, self.config, devices, cache_dtype)
        return check_kernels(spec, warn, self.config.kernels, gather)

    def params(
        self, arch: Architecture, mesh: Mesh, matrices: str = "float32", quantize: str | None = None
    ) -> Params:
        """Reads the weights as `weights.read_params` does, with any adapters merged in."""
        if self.step is None:
            for warning in self._published.unused_weight_warnings(arch):
                warnings.warn(warning, stacklevel=2)
            return self._published.read_params(arch, mesh, matrices, quantize)
        params, lora_config, starting_model = self.trained_weights(arch, mesh)
        params = starting_model.merge(params, lora_config, arch, mesh)
        return cast_params(params, arch, mesh, matrices, quantize)

    def frozen_spec(self, spec: ModelSpec) -> ModelSpec:
        """Adapts a spec to this model where nothing trains, as in an evaluation or as a judge.

        A run's adapters stay apart from a base that is rounded or quantized, as they were in
        training. Merged into it, much of what they have learned would be rounded away.
        """
        if self.step is None:
            return spec
        lora_config = LoraConfig(**self._run.config()["lora"])
        if lora_config.rank and (spec.quantize or spec.dtype != "float32"):
            return replace(spec, lora=lora_config)
        return spec

    def frozen_params(self, spec: ModelSpec) -> Params:
        """Reads the weights for a `frozen_spec`, with the matrices in its dtype or quantized."""
        if not spec.lora.rank:
            return self.params(spec.arch, spec.mesh, spec.dtype, spec.quantize)
        adapters, _, starting_model = self.trained_weights(spec.arch, spec.mesh)
        return starting_model.params(spec.arch, spec.mesh, spec.dtype, spec.quantize) | adapters

    def trained_weights(
        self, arch: Architecture, mesh: Mesh
    ) -> tuple[Params, LoraConfig, "StartingModel"]:
        """Reads a run's step: the weights or adapters, the LoRA settings and the starting model."""
        assert self.step is not None
        run_config = self._run.config()
        lora_config = LoraConfig(**run_config["lora"])
        rank = lora_config.rank
        table = lora.adapter_table(arch, rank) if rank else weight_table(arch)
        trees, state = self._run.checkpoints.load(
            self.step, {"params": abstract_params(table, mesh)}
        )
        starting_model = StartingModel.from_checkpoint(
            self._run,
            state,
            ModelConfig(**run_config["model"]),
            pins.recorded(self._run).get("model"),
        )
        if rank:
            starting_model = starting_model.with_commit(arch)
        return trees["params"], lora_config, starting_model

    def other_weights(self) -> dict[str, np.ndarray]:
        """Reads the weights beside the text model, such as a vision encoder's, for an export."""
        copy_in_run = self.description / OTHER_WEIGHTS
        if copy_in_run.exists():
            return safetensors.numpy.load_file(copy_in_run)
        if not self.arch.is_multimodal:
            return {}
        if self.step is not None:
            raise RljaxError(f"{self.name} lacks model/{OTHER_WEIGHTS}. Copy the whole run.")
        base, _ = self._published.folders(with_weights=True)
        return read_non_text_tensors(base)

    def fingerprint(self, arch: Architecture) -> str:
        """Returns a short text that changes when the weights do."""
        if self.step is None:
            return self._published.fingerprint(arch)
        return self._run.checkpoints.fingerprint(self.step)


@dataclass(frozen=True)
class StartingModel:
    """Where a run's first weights are. Exactly one of `pin`, `parent` and `copy_in` is set.

    Attributes:
        pin: a published model, which stays where it is.
        fingerprint: of that model's weights. It is empty until the run first needs them.
        parent: the step that a branch starts from, until its weights have been copied.
        copy_in: the run that has the weights in its folder start/.
        origin: what run.json says of a branch's parent.
    """

    pin: Pin | None = None
    fingerprint: str = ""
    parent: "ModelSource | None" = None
    copy_in: RunFolder | None = None
    origin: dict[str, Any] | None = None

    @classmethod
    def from_checkpoint(
        cls, run: RunFolder, state: Mapping[str, Any], model: ModelConfig, pin: Pin | None
    ) -> "StartingModel":
        """Returns the starting model that a checkpoint's JSON state names.

        Args:
            model: if it names folders, they are used, since the model may have moved with the run.
            pin: the model's pin in run.json, which is more recent than the checkpoint.
        """
        if state["starting_model"] is None:
            return cls(copy_in=run)
        fields = dict(state["starting_model"])
        fingerprint = fields.pop("fingerprint")
        pin = pin or Pin(**fields)
        name = _moved_folder(model.name, pin.name)
        adapter = _moved_folder(model.adapter, pin.adapter)
        return cls(replace(pin, name=name, adapter=adapter), fingerprint)

    def as_json(self) -> dict[str, Any] | None:
        """Returns what a checkpoint's state says of the model, which for a branch is None."""
        if not self.pin:
            return None
        return {
            "name": self.pin.name,
            "fingerprint": self.fingerprint,
            "revision": self.pin.revision,
            "adapter": self.pin.adapter,
        }

    def params(
        self, arch: Architecture, mesh: Mesh, matrices: str = "float32", quantize: str | None = None
    ) -> Params:
        """Reads the weights onto `mesh`. The last two arguments are `weights.read_params`'s."""
        if self.pin:
            self.check_unchanged(arch)
            return self.pin.read_params(arch, mesh, matrices, quantize)
        if self.parent:
            return self.parent.params(arch, mesh, matrices, quantize)
        assert self.copy_in
        return cast_params(_read_copy(self.copy_in, arch, mesh), arch, mesh, matrices, quantize)

    def merge(self, trained: Params, config: LoraConfig, arch: Architecture, mesh: Mesh) -> Params:
        """Returns a run's whole model: `trained` itself, or under LoRA these weights plus it."""
        if not config.rank:
            return trained
        return lora.merge(self.params(arch, mesh), trained, config)

    def copied_to(self, run: RunFolder, arch: Architecture, mesh: Mesh) -> "StartingModel":
        """Copies a branch's first weights into `run`, and returns a model that reads that copy."""
        if self.pin:
            return self
        if not run.start.steps():
            run.start.save(0, {"params": self.params(arch, mesh)}, {})
        return StartingModel(copy_in=run, origin=self.origin)

    def with_commit(self, arch: Architecture) -> "StartingModel":
        """Returns the model with a pin that names a commit, if one with its weights is found."""
        if not self.pin:
            return self
        pin = migration.with_commit(self.pin, lambda pin: self._has_same_weights(pin, arch))
        return replace(self, pin=pin)

    def check_unchanged(self, arch: Architecture) -> None:
        """Refuses a published model whose weights aren't those that the run began with."""
        if self.pin and not self._has_same_weights(self.pin, arch):
            raise RljaxError(
                f"The weights of {self.pin.name} have changed since the run started from them. "
                "Put the old ones back, or resume the run with model.name or model.revision set "
                "to where they are."
            )

    def _has_same_weights(self, pin: Pin, arch: Architecture) -> bool:
        if pin.fingerprint(arch) != self.fingerprint:
            return False
        is_one_commit = pin.name in pin.commits and not pin.adapter  # A commit never changes.
        return is_one_commit or not pin.checksum or pin.compute_checksum() == pin.checksum


def _read_copy(run: RunFolder, arch: Architecture, mesh: Mesh) -> Params:
    """Reads the weights in a branch's folder start/."""
    if not run.start.steps():
        raise RljaxError(
            f"{run.home} lacks its folder start/, which has the weights that it began "
            "with. Copy the whole run."
        )
    try:
        trees, _ = run.start.load(0, {"params": abstract_params(weight_table(arch), mesh)})
    except DamagedCheckpointError as error:
        # Another type of error, or the trainer would set aside the step that it is resuming.
        raise RljaxError(f"{error} Put back a whole copy of the folder start/.") from error
    return trees["params"]


def _moved_folder(configured: str, saved: str) -> str:
    """Returns the absolute path of `configured` if it is a folder, and otherwise the saved name."""
    folder = Path(configured).expanduser()
    return str(folder.absolute()) if configured and saved and folder.is_dir() else saved


def open_for_training(
    config: Config, run: RunFolder | None, warn: Callable[[str], None]
) -> tuple[ModelSource, StartingModel]:
    """Opens the model that a config trains: `model.name`, or the run's step in `init_from`.

    Args:
        run: the workdir, if there is one. A run that has begun needs nothing of its parent's.

    Returns:
        A source for the model's config and tokenizer, and where its first weights are.
    """
    check_quantizes_frozen_weights(config)
    if run and run.is_run and run.config() and (run.checkpoints.steps() or run.start.steps()):
        return _open_begun_run(config, run)
    if config.init_from:
        return _open_branch(config, run, warn)
    name = config.model.name
    pin = Pin(name, config.model.revision, config.model.adapter).with_commits()
    model = ModelSource(name, None, config, pin.description(), pin.commits)
    _warn_of_lost_prompt_settings(config, name, warn)
    return model, StartingModel(model.pin())


def open_grader(name: PathLike, kernels: str, quantize: str | None) -> ModelSource:
    """Opens a local judge or a reward model, whose name may also be RUN@STEP."""
    name, step = pins.run_and_step(os.fspath(name))
    model = build_dataclass(ModelConfig, {"kernels": kernels, "quantize": quantize})
    return ModelSource(name, step, Config(model=model))


def stored_critic_architecture(arch: Architecture, description: Path) -> Architecture:
    """Describes the weights that a critic reads: a reward model's head, but not an LM's head."""
    if is_classifier(description):
        return arch.with_scalar_head()
    return replace(arch, tied_head=True)


@contextlib.contextmanager
def naming_the_model(role: str) -> Iterator[None]:
    """Makes an error about "the model" say which model it is, such as the teacher."""
    try:
        yield
    except RljaxError as error:
        message = str(error)
        if role in ("critic", "teacher"):
            message = message.replace("model.revision", f"{role}.revision")
        raise RljaxError(f"The {role} can't be used. {message}") from error


def _open_begun_run(config: Config, run: RunFolder) -> tuple[ModelSource, StartingModel]:
    """Opens the run's own copy of the config and tokenizer."""
    run_config = run.config()
    parent = run_config.get("init_from")
    if not run.checkpoints.steps() and parent != config.init_from:
        raise RljaxError(
            f"{run.home} holds the first weights of a branch from {parent}, which "
            "may be their only copy. Choose another workdir, or remove its folder start/."
        )
    if config.init_from:
        config = _with_model_name(config, run_config["model"]["name"])
    model = ModelSource(config.model.name, None, config, run.model)
    origin = run.record()["origin"]
    if run.start.steps():
        return model, StartingModel(copy_in=run, origin=origin)
    return model, StartingModel(model.pin(), origin=origin)


def _open_branch(
    config: Config, run: RunFolder | None, warn: Callable[[str], None]
) -> tuple[ModelSource, StartingModel]:
    """Opens the step that `init_from` names. The branch takes over its parent's `model.name`."""
    parent_name, step = pins.run_and_step(config.init_from)
    parent_run = RunFolder(parent_name)
    if not parent_run.is_run:
        raise RljaxError(
            f"init_from is {config.init_from!r}, but {parent_name} isn't a run's folder. Write RUN "
            "or RUN@STEP; a model or an export goes in model.name."
        )
    step = parent_run.saved_step(step)
    parent = ModelSource(parent_name, step)
    if run and run.address == parent_run.address:
        raise RljaxError("init_from names this run's own workdir. Give the new run another.")
    name = parent_run.config()["model"]["name"]
    if config.model.name not in (ModelConfig.name, name):
        warn(f"model.name has no effect, since the model is that of {parent_run.home}: {name}.")
    _warn_of_lost_prompt_settings(config, parent_name, warn)

    grandparent = parent_run.record()["origin"]
    origin = {
        "run": parent_run.address,
        "step": step,
        "checksum": parent.pin().compute_checksum(),
        "steps_before": step + (grandparent["steps_before"] if grandparent else 0),
        "experiment": parent_run.experiment_id(),
    }
    model = ModelSource(name, None, _with_model_name(config, name), parent.description)
    return model, StartingModel(parent=parent, origin=origin)


def _with_model_name(config: Config, name: str) -> Config:
    return replace(config, model=replace(config.model, name=name))


def _warn_of_lost_prompt_settings(config: Config, source: str, warn: Callable[[str], None]) -> None:
    _, fields = saved_config.inherit_prompt_settings(config, source)
    if fields:
        warn(f"{source} was trained with {', '.join(fields)} set, and this run has the default.")
