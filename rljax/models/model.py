"""A model with its weights, for use outside a run."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import jax
import numpy as np
from jax.sharding import Mesh

from rljax import buckets, sharding
from rljax.errors import RljaxError
from rljax.hardware import Hardware, detect
from rljax.models import hub
from rljax.models.architecture import Architecture, read_architecture
from rljax.models.decoder import Decoder, ModelSpec
from rljax.models.logprobs import token_logprobs
from rljax.models.weights import Params, read_params


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    _spec: ModelSpec
    _params: Params

    def logprobs(self, token_ids: Sequence[int]) -> np.ndarray:
        """log p(token i + 1 | tokens up to i): n ids give n − 1 values, computed in float32."""
        ids, vocab_size = np.asarray(token_ids), self._spec.arch.vocab_size
        if ids.ndim != 1 or ids.dtype.kind not in "iu" or ((ids < 0) | (ids >= vocab_size)).any():
            raise ValueError(f"token_ids must be one sequence of integers in [0, {vocab_size})")
        arch = self._spec.arch.for_length(len(ids))
        if len(ids) > (arch.window or len(ids)):
            raise ValueError(f"token_ids must fit in the model's sliding window of {arch.window}")
        padded = np.zeros((1, buckets.doubled_to(64, len(ids) - 1) + 1), np.int32)
        padded[0, : len(ids)] = ids
        return np.array(_score(replace(self._spec, arch=arch), self._params, padded))[
            0, : len(ids) - 1
        ]


def load_model(name_or_folder: str | os.PathLike[str]) -> Model:
    """Loads a Llama, Qwen2, Qwen3, Qwen3-MoE or Phi-3 model by its hub name, or from a folder."""
    arch = read_architecture(hub.locate(name_or_folder, weights=False))
    spec = ModelSpec(arch, sharding.make_mesh(), "float32", arch.vocab_size)
    return Model(spec, read_params(hub.locate(name_or_folder, weights=True), arch, spec.mesh))


def unsharded_warning(spec: ModelSpec) -> str:
    fsdp, width = spec.mesh.shape["fsdp"], spec.arch.width
    return (
        f"mesh.fsdp is {fsdp}, which doesn't divide the model's width of {width}, "
        "so it shards no weights. Lower it, and put the other devices on mesh.data."
    ) * bool(width % fsdp)


def make_spec(
    arch: Architecture,
    known_tokens: int,
    mesh: Mesh,
    dtype: str = "auto",
    hardware: Hardware | None = None,
) -> ModelSpec:
    """The spec for sampling and training, by default on the devices that JAX runs on."""
    if arch.kv_heads % mesh.shape["tensor"]:
        sizes = [size for size in range(1, arch.kv_heads + 1) if arch.kv_heads % size == 0]
        raise RljaxError(
            f"mesh.tensor must divide the model's {arch.kv_heads} key-value heads: "
            f"use one of {sizes}."
        )
    hardware = hardware or detect()
    dtype = hardware.compute_dtype if dtype == "auto" else dtype
    return ModelSpec(arch, mesh, dtype, min(arch.vocab_size, known_tokens), hardware=hardware)


@partial(jax.jit, static_argnums=0)
def _score(spec: ModelSpec, params: Params, ids: jax.Array) -> jax.Array:
    decoder = Decoder(spec, params)
    return token_logprobs(decoder, decoder.unpacked(ids[:, :-1]), ids[:, 1:], 1.0)[0]
