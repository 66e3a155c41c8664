"""The one way to open a model: a hub name, a model's folder, or a saved step of a run."""

import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from jax.sharding import Mesh

from rljax.checkpoints import pins, saved_config, starting_model
from rljax.checkpoints.pins import Pin
from rljax.checkpoints.run_folder import OTHER_WEIGHTS, RunFolder
from rljax.config.conversion import build_dataclass
from rljax.config.fields import Config, LoraConfig, ModelConfig
from rljax.devices import hardware, hosts
from rljax.errors import RljaxError
from rljax.models import lora
from rljax.models.architecture import Architecture, read_architecture
from rljax.models.layout import weight_table
from rljax.models.pretrained import Pretrained
from rljax.models.spec import ModelSpec, check_kernels, make_spec
from rljax.models.tokenizer import PromptFormat, Tokenizer
from rljax.models.weights import Params, abstract_params, read_non_text_tensors

PathLike = str | os.PathLike[str]


class TrainedWeights(NamedTuple):
    params: Params  # Adapters, or with a rank of 0 the whole model.
    lora: LoraConfig
    start: starting_model.Start

    def merged(self, arch: Architecture, mesh: Mesh) -> Params:
        if not self.lora.rank:
            return self.params
        return lora.merge(self.start.params(arch, mesh), self.params, self.lora)


class ModelSource:
    """It reads only the small files until `params` is called.

    Args:
        config: how to read, prompt and run it. By default a run's own prompt settings are kept.
        description: a folder that has the config and tokenizer of `name`, which is then no run.
        commits: the commit to use for each hub name. By default, the one that `name` has now.
    """

    def __init__(
        self,
        name: PathLike,
        step: int | None = None,
        config: Config | None = None,
        description: Path | None = None,
        commits: Mapping[str, str] = MappingProxyType({}),
    ) -> None:
        self._run, self.name, self.step = RunFolder(name), name, step
        if is_run := not description and (self._run.is_run or step is not None):
            self.step = self._run.saved_step(step)
        self.settings = config or saved_config.inherit_prompt_settings(Config(), name)[0]
        self.config = model = self.settings.model
        self._published = Pretrained(os.fspath(name), model.revision, model.adapter, commits)
        if not is_run and not description:
            self._published = self._published.pinned()
        self._now = self._run.record().get("date") if is_run else None
        self.description = (
            self._run.model if is_run else description or self._published.description()
        )

    @classmethod
    def of_pin(cls, pin: Pin, config: Config, description: Path | None = None) -> "ModelSource":
        model = replace(config.model, revision=pin.revision, adapter=pin.adapter)
        return cls(pin.name, pin.step, replace(config, model=model), description, pin.commits)

    def pin(self) -> Pin:
        """Returns the version that this source reads, as yet without a checksum."""
        name, revision, adapter, commits = self._published
        if self.step is not None:
            return Pin(self._run.address, revision, step=self.step)
        return Pin(pins.absolute(name), revision, pins.absolute(adapter), commits=dict(commits))

    @functools.cached_property
    def arch(self) -> Architecture:
        return read_architecture(
            self.description, self.config.yarn_factor, self.config.yarn_original
        )

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer(
            self.description,
            chat_template=self.config.chat_template,
            template=self.config.template_file,
        )
        data, tokenizer.now = self.settings.data, self._now or tokenizer.now
        return tokenizer.with_prompt_format(
            PromptFormat(data.system_prompt, data.template, self.config.template_kwargs)
        )

    def spec(
        self, mesh: Mesh, warn: Callable[[str], None], arch: Architecture | None = None
    ) -> ModelSpec:
        """With its kernels checked. All the hosts of a mesh must call it, and get the same."""
        share = hosts.all_gather if mesh.is_multi_process else lambda value: [value]
        own = hardware.detect()
        devices = replace(own, memory_bytes=min(share(own.memory_bytes)))
        spec = make_spec(arch or self.arch, self.tokenizer.vocab_size, mesh, self.config, devices)
        return check_kernels(spec, warn, self.config.kernels, share)

    def params(self, arch: Architecture, mesh: Mesh, matrices: str = "float32") -> Params:
        """The weights, with a run's adapters merged in."""
        if self.step is None:
            for warning in self._published.warnings(arch):
                warnings.warn(warning, stacklevel=2)
            return self._published.params(arch, mesh, matrices)
        return starting_model.cast(
            self.trained(arch, mesh).merged(arch, mesh), arch, mesh, matrices
        )

    def other_weights(self) -> dict[str, np.ndarray]:
        """Those that aren't the text model's. A run keeps its own copy, for its exports."""
        if (kept := self.description / OTHER_WEIGHTS).exists():
            return safetensors.numpy.load_file(kept)
        if not self.arch.is_multimodal:
            return {}
        if self.step is not None:
            raise RljaxError(f"{self.name} lacks model/{OTHER_WEIGHTS}. Copy the whole run.")
        return read_non_text_tensors(self._published.folders(weights=True)[0])

    def fingerprint(self, arch: Architecture) -> str:
        """It changes when the weights do."""
        if self.step is None:
            return self._published.fingerprint(arch)
        return self._run.checkpoints.fingerprint(self.step)

    def trained(self, arch: Architecture, mesh: Mesh) -> TrainedWeights:
        """What a run's step holds."""
        assert self.step is not None
        saved = self._run.config()
        adapted = LoraConfig(**saved["lora"])
        table = lora.adapter_table(arch, adapted.rank) if adapted.rank else weight_table(arch)
        arrays, state = self._run.checkpoints.load(
            self.step, {"params": abstract_params(table, mesh)}
        )
        pin = pins.recorded(self._run).get("model")
        start = starting_model.from_saved(
            self._run, state["starting_model"], ModelConfig(**saved["model"]), pin
        )
        if adapted.rank and isinstance(start, starting_model.StartingModel):
            start = start.at_cached_commit(arch)
        return TrainedWeights(arrays["params"], adapted, start)


def for_grading(name: PathLike, kernels: str) -> ModelSource:
    """Opens a grader, which may also be given as RUN@STEP."""
    name, step = pins.run_and_step(os.fspath(name))
    return ModelSource(name, step, Config(model=build_dataclass(ModelConfig, {"kernels": kernels})))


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
