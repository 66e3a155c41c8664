"""`ModelSpec`: everything that a compiled program needs to know of a model, but its weights."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
from jax.sharding import Mesh

from rljax.config.fields import LoraConfig, ModelConfig
from rljax.devices import hardware
from rljax.devices.hardware import Hardware
from rljax.errors import RljaxError
from rljax.models import lora
from rljax.models.architecture import Architecture, LayerKind
from rljax.models.kernels import checks, products, tiles
from rljax.models.kernels.dispatch import Kernels
from rljax.models.layout import Weight, weight_table
from rljax.models.quantization import quantized_table

_DEFAULTS = ModelConfig()


@dataclass(frozen=True)
class ModelSpec:
    """A model's architecture, mesh, dtype, kernels and LoRA settings. It is hashable, for jit."""

    arch: Architecture
    mesh: Mesh
    dtype: str  # Of matrix products and the cache. The residual stream is always float32.
    vocab_limit: int  # Ids from here on have no probability: the tokenizer doesn't know them.
    hardware: Hardware
    kernels: Kernels
    lora: LoraConfig = field(default_factory=LoraConfig)
    quantize: str | None = None  # As model.quantize. A model whose weights train has None.
    replays_router: bool = False  # The sampler records each token's experts for the learner.

    @property
    def activation_dtype(self) -> str:
        """The dtype of the activations between one matrix product and the next."""
        return products.activation_dtype(self.dtype)

    @property
    def shares_prompts(self) -> bool:
        """Whether a packed row may have one copy of a prompt for several responses."""
        return self.kernels.shares_prompts and not self.arch.layers_that(recur=True)

    @property
    def unrolls_layers(self) -> bool:
        """Whether a rollout's programs unroll the layers, in place of scanning over them.

        A CPU compiles a scan in half the time. A GPU would wait for its host at each layer's
        choice of weights, and the experts' weights can't be chosen without a copy.
        """
        return not self.hardware.scans_layers or bool(self.arch.experts)

    def of_kind(self, kind: LayerKind) -> "ModelSpec":
        """Returns the spec that a layer of this kind sees, where its weights have plain names."""
        has_own_sizes = kind.head_dim or kind.mlp_width
        return replace(self, arch=self.arch.of_kind(kind)) if has_own_sizes else self

    def expert_column(self, *shape: int) -> np.ndarray | None:
        """Returns the column `experts` for tokens of this shape, or None without router replay.

        It is [*shape, layers × experts per token], and all zeros, which means "not yet known".
        """
        experts = self.arch.experts
        if not (experts and self.replays_router):
            return None
        dtype = np.min_scalar_type(experts.total - 1)
        return np.zeros((*shape, self.arch.layers * experts.active), dtype)

    def for_packing(self, longest_sequence: int) -> "ModelSpec":
        """Returns the spec with tiles that suit packed sequences of up to that length."""
        is_short = longest_sequence <= tiles.SHORT_SEQUENCE_TOKENS
        return replace(self, kernels=replace(self.kernels, short_sequences=is_short))

    @property
    def adapters(self) -> dict[str, Weight]:
        """The layout of the LoRA adapters, which is empty without LoRA."""
        return lora.adapter_table(self.arch, self.lora.rank) if self.lora.rank else {}

    @property
    def base(self) -> dict[str, Weight]:
        """The layout of the weights without any adapters, which may be quantized."""
        return quantized_table(weight_table(self.arch), self.quantize)

    @functools.cached_property
    def weights(self) -> dict[str, Weight]:
        """The layout of every weight, adapters included."""
        return self.base | self.adapters

    def for_training(self, config: LoraConfig) -> "ModelSpec":
        """Returns the spec of the model as it trains. Only a base under adapters is quantized."""
        return replace(self, lora=config, quantize=self.quantize if config.rank else None)

    @property
    def trained(self) -> dict[str, Weight]:
        """The layout of the trained weights: all of them, or the adapters and any scalar head."""
        table = weight_table(self.arch)
        if not self.lora.rank:
            return table
        if self.arch.scalar_head:
            return self.adapters | {"head": table["head"]}
        return self.adapters


def make_spec(
    arch: Architecture,
    known_tokens: int,
    mesh: Mesh,
    config: ModelConfig = _DEFAULTS,
    devices: Hardware | None = None,
    cache_dtype: str | None = None,
) -> ModelSpec:
    """Builds a spec. Pass it through `check_kernels` before running a model with it.

    `known_tokens` is the size of the tokenizer's vocabulary. By default, `devices` are those that
    JAX runs on. `cache_dtype` is `rollout.cache_dtype`.
    """
    kv_heads = arch.kv_head_groups
    if kv_heads % mesh.shape["tensor"]:
        sizes = [size for size in range(1, kv_heads + 1) if kv_heads % size == 0]
        raise RljaxError(
            f"mesh.tensor must divide the model's {kv_heads} key-value heads: use one of {sizes}."
        )
    devices = hardware.with_kernels(devices or hardware.detect(), config.kernels)
    dtype = devices.compute_dtype if config.dtype == "auto" else config.dtype
    if dtype == "float16" and "tpu" in (devices.platform, devices.kernels):
        raise RljaxError(
            "model.dtype is float16, but a TPU has no float16 arithmetic. Set it to auto, which "
            "gives bfloat16 in as many bytes."
        )
    return ModelSpec(
        arch=arch,
        mesh=mesh,
        dtype=dtype,
        vocab_limit=min(arch.vocab_size, known_tokens),
        hardware=devices,
        kernels=_kernels_for(arch, devices, config.quantize, cache_dtype),
        quantize=config.quantize,
    )


def check_kernels(
    spec: ModelSpec,
    warn: Callable[[str], None],
    choice: str = "auto",
    share: Callable[[str], list[str]] = lambda fault: [fault],
) -> ModelSpec:
    """Compares each kernel with its portable version, and returns a spec with those that pass.

    `choice` is model.kernels. Under "auto", the portable version replaces a kernel that fails.
    Otherwise a failure raises. `share` gathers every host's result, so that all choose alike.
    """
    kernels = spec.kernels
    for operation in checks.operations_with_kernels(spec.kernels, spec.arch):
        sizes = [spec.arch]
        if operation in ("packed", "paged"):  # Some layers' heads may have another size.
            sizes += [
                arch for arch in spec.arch.caches.values() if arch.head_dim != spec.arch.head_dim
            ]
        faults = [checks.find_fault(operation, spec.kernels, arch, spec.dtype) for arch in sizes]
        fault = max(share(max(faults)))
        if not fault:
            continue
        failure = (
            f"The {spec.hardware.kernels} kernel for "
            f"{checks.OPERATION_NAMES[operation]} failed: {fault}"
        )
        if choice != "auto":
            raise RljaxError(f"{failure}\nSet model.kernels to auto, which goes on without it.")
        warn(f"{failure}. Using the portable version.")
        kernels = replace(kernels, **{operation: "portable"})  # type: ignore[arg-type]
    return replace(spec, kernels=kernels)


def spec_warnings(spec: ModelSpec) -> list[str]:
    """Returns a warning for each setting that works, but not as its user would expect."""
    fsdp = spec.mesh.shape["fsdp"]
    width = spec.arch.width
    warnings = []
    if width % fsdp:
        warnings.append(
            f"mesh.fsdp is {fsdp}, which doesn't divide the model's width of {width}, "
            "so it shards no weights. Lower it, and put the other devices on mesh.data."
        )
    is_old_gpu = not spec.hardware.is_cpu and spec.hardware.compute_dtype != "bfloat16"
    if spec.dtype == "bfloat16" and is_old_gpu:
        warnings.append(
            "This GPU has no bfloat16 arithmetic, so every weight is converted at every token. "
            "Set model.dtype to auto, which gives float16 in as many bytes."
        )
    return warnings


def _kernels_for(
    arch: Architecture, devices: Hardware, quantize: str | None, cache_dtype: str | None
) -> Kernels:
    version = devices.kernels
    sizes = arch.recurrence
    # Triton's arrays have powers of two as their sizes.
    fits_triton = sizes is not None and (sizes.key_dim * sizes.value_dim).bit_count() == 1
    return Kernels(
        packed=version,
        paged=version,
        grouped=version,
        recurrent="gpu" if version == "gpu" and fits_triton else "portable",
        quantized="gpu" if version == "gpu" and quantize else "portable",
        int8_cache=cache_dtype == "int8",
        on_cpu=devices.is_cpu,
        generation=devices.generation,
    )
