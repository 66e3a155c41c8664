"""LoRA (arXiv 2106.09685): creates and merges adapters, and reads and writes PEFT's format.

An adapted projection's weight is W + (α / rank)·A·B. Like W, the adapters are stacked over the
layers: A is [layers, in, rank] and B is [layers, rank, out]. `blocks.Linear` applies them.
"""

import hashlib
import json
import re
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from jax.sharding import Mesh

from rljax.config.fields import LoraConfig
from rljax.devices import hosts, sharding
from rljax.errors import RljaxError
from rljax.models import hub, weights
from rljax.models.architecture import Architecture
from rljax.models.layout import PROJECTIONS, Weight, name_in_layer, weight_table
from rljax.models.weights import Params

_PEFT_PREFIX = "base_model.model."
_PEFT_KEY = "{module}.lora_{side}.weight"
# With any other `init_lora_weights`, PEFT changes the base's weights as it makes the adapter.
_PLAIN_INITS = (True, False, None, "gaussian", "eva", "orthogonal")
_UNSUPPORTED_OPTIONS = ("use_dora", "use_qalora", "alora_invocation_tokens", "layer_replication")
_PROJECTION_KEY = re.compile(r"model\.layers\..*_proj\w*\.lora_[AB]\.weight")


def adapter_table(arch: Architecture, rank: int) -> dict[str, Weight]:
    """Returns the layout of A and B for each projection. Experts get no adapters."""
    table = {}
    for name, weight in _adaptable_weights(arch).items():
        layers, inputs, outputs = weight.shape
        _, in_axis, out_axis = weight.axes
        table[f"{name}_lora_a"] = Weight(
            "", (layers, inputs, rank), (None, in_axis, None), layers=weight.layers
        )
        table[f"{name}_lora_b"] = Weight(
            "", (layers, rank, outputs), (None, None, out_axis), layers=weight.layers
        )
    return table


@partial(jax.jit, static_argnums=(0, 1, 2, 3))
def init_adapters(arch: Architecture, mesh: Mesh, rank: int, seed: int) -> Params:
    """Creates adapters with B zero, so the model starts as its base, and A uniform in ±1/√in."""
    adapters = {}
    for index, (name, weight) in enumerate(adapter_table(arch, rank).items()):
        key = jax.random.fold_in(jax.random.key(seed % 2**31), index)
        bound = weight.shape[1] ** -0.5 if name.endswith("_a") else 0.0
        values = jax.random.uniform(key, weight.shape, jnp.float32, -bound, bound)
        adapters[name] = sharding.constrain(values, mesh, weight.axes)
    return adapters


def continued_adapters(fresh: Params, given: dict[str, np.ndarray], config: LoraConfig) -> Params:
    """Returns adapters of the config's rank and scale that act exactly as the given ones do.

    Args:
        fresh: from `init_adapters`. They fill the ranks and the projections that `given` lacks.
        given: from `read_peft_adapter`.
    """
    check_rank_suffices(given, config)
    adapters = dict(fresh)
    for b_name, ranks_by_layer in _used_ranks(given).items():
        a_name = b_name.removesuffix("_b") + "_a"
        a = np.array(hosts.fetch(fresh[a_name]))
        b = np.zeros(fresh[b_name].shape, np.float32)
        for layer, ranks in enumerate(ranks_by_layer):
            a[layer, :, : ranks.sum()] = given[a_name][layer][:, ranks]
            b[layer, : ranks.sum()] = given[b_name][layer][ranks] / config.scale
        for name, values in ((a_name, a), (b_name, b)):
            adapters[name] = jax.make_array_from_callback(
                values.shape, fresh[name].sharding, values.__getitem__
            )
    return adapters


def check_rank_suffices(given: dict[str, np.ndarray], config: LoraConfig) -> None:
    """Refuses adapters from `read_peft_adapter` whose rank is above `lora.rank`."""
    needed_rank = max(int(ranks.sum(axis=1).max()) for ranks in _used_ranks(given).values())
    if needed_rank > config.rank:
        raise RljaxError(
            f"The adapter {config.init_from} has the rank {needed_rank}. Set lora.rank to that, "
            "or higher."
        )


def _used_ranks(adapters: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Returns for each B which of its ranks aren't zero, as booleans of [layers, rank].

    The others do nothing, such as those of a fused projection's other parts.
    """
    return {name: np.abs(b).max(axis=2) > 0 for name, b in adapters.items() if name.endswith("_b")}


def merge(base: Params, adapters: Params, config: LoraConfig) -> Params:
    """Adds the adapters into the float32 base weights, whose adapted arrays are donated."""
    merged = dict(base)
    for name, weight in base.items():
        if f"{name}_lora_a" in adapters:
            scaled_a = adapters[f"{name}_lora_a"] * config.scale
            merged[name] = _add_product(weight, scaled_a, adapters[f"{name}_lora_b"])
    return merged


def read_peft_adapter(folder: Path, arch: Architecture) -> dict[str, np.ndarray]:
    """Reads a PEFT adapter as stacked A and B, with the scale multiplied into B.

    Every adapter is padded with zeros to the largest rank, and a layer without one is all zeros.
    """
    config = hub.read_json(folder / hub.ADAPTER_CONFIG)
    if (
        config.get("peft_type") != "LORA"
        or config.get("init_lora_weights") not in _PLAIN_INITS
        or any(config.get(option) for option in _UNSUPPORTED_OPTIONS)
    ):
        raise _unsupported_error(folder, "is no plain LoRA")
    tensors = _read_peft_tensors(folder)
    max_rank = max((min(tensor.shape) for tensor in tensors.values()), default=1)
    unread = set(tensors)
    adapters: dict[str, np.ndarray] = {}
    for name, weight in _adaptable_weights(arch).items():
        layers, inputs, outputs = weight.shape
        first_row, total_rows = weight.fused_rows or (0, outputs)
        a = np.zeros((layers, inputs, max_rank), np.float32)
        b = np.zeros((layers, max_rank, outputs), np.float32)
        for layer in range(layers):
            module = _module_name(arch, weight, layer)
            keys = [_PEFT_KEY.format(module=weights.plain_name(module), side=side) for side in "AB"]
            if not all(key in tensors for key in keys):
                continue
            peft_a, peft_b = (tensors[key].astype(np.float32) for key in keys)
            rank = len(peft_a)
            if peft_a.shape != (rank, inputs) or peft_b.shape != (total_rows, rank):
                raise wrong_base_error(folder, f"its {module} has other sizes")
            scale = _peft_scale(config, module, rank)
            a[layer, :, :rank] = peft_a.T
            b[layer, :rank] = scale * peft_b[first_row : first_row + outputs].T
            adapters |= {f"{name}_lora_a": a, f"{name}_lora_b": b}
            unread -= set(keys)
    if unread:
        key = min(unread)
        if _PROJECTION_KEY.match(key):
            raise wrong_base_error(folder, f"this model has no place for its {key}")
        raise _unsupported_error(folder, f"changes {key}")
    if not adapters:
        raise _unsupported_error(folder, "changes nothing")
    return adapters


def write_peft_adapter(
    folder: Path,
    arch: Architecture,
    adapters: dict[str, Any],
    config: LoraConfig,
    base: tuple[str, str],
    dtype: str,
) -> None:
    """Writes the adapters in PEFT's format. `base` is the base model's name and revision.

    Projections that the checkpoint fuses share one adapter, whose rank is the sum of theirs.
    """
    table = _adaptable_weights(arch)
    names_by_tensor = defaultdict(list)
    for name, weight in table.items():
        names_by_tensor[weight.checkpoint_name, weight.layers].append(name)
    tensors = {}
    counts = {}  # The number of projections in each target module, such as 3 in qkv_proj.
    for names in names_by_tensor.values():
        weight = table[names[0]]
        counts[_module_name(arch, weight, 0).rpartition(".")[2]] = len(names)
        for side, stacked in zip("AB", _fuse(adapters, names, config.rank), strict=True):
            for layer, matrix in enumerate(stacked):
                key = _PEFT_KEY.format(module=_module_name(arch, weight, layer), side=side)
                tensors[_PEFT_PREFIX + key] = np.ascontiguousarray(matrix.T, dtype)
    safetensors.numpy.save_file(tensors, folder / hub.ADAPTER_WEIGHTS, metadata={"format": "pt"})

    target_modules: str | list[str] = list(counts)
    if arch.is_multimodal:  # A vision encoder has modules of the same names.
        target_modules = rf"model\.language_model\..*\.({'|'.join(counts)})"
    elif arch.experts and arch.dense_width:  # PEFT would take gate_proj for the experts' too.
        target_modules = rf"model\.layers\..*\.({'|'.join(counts)})"
    fused = {module: count for module, count in counts.items() if count > 1}
    base_name, base_revision = base
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_name,
        "revision": base_revision or None,
        "r": config.rank,
        "lora_alpha": config.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
        "target_modules": target_modules,
        "rank_pattern": {module: count * config.rank for module, count in fused.items()},
        "alpha_pattern": {module: count * config.alpha for module, count in fused.items()},
    }
    (folder / hub.ADAPTER_CONFIG).write_text(json.dumps(settings, indent=2) + "\n")


def peft_checksum(folder: Path) -> str:
    """Hashes a PEFT adapter's weights, and the settings that scale them."""
    config = hub.read_json(folder / hub.ADAPTER_CONFIG)
    scaling = [config.get(key) or None for key in ("lora_alpha", "alpha_pattern", "use_rslora")]
    try:
        stored = (folder / hub.ADAPTER_WEIGHTS).read_bytes()
    except OSError as error:
        raise RljaxError(f"Can't read {folder / hub.ADAPTER_WEIGHTS} ({error}).") from error
    return hashlib.sha256(json.dumps(scaling).encode() + stored).hexdigest()[:16]


def wrong_base_error(folder: Path, evidence: str) -> RljaxError:
    """Returns the error for an adapter that was trained on another base model."""
    base_name = hub.read_json(folder / hub.ADAPTER_CONFIG).get("base_model_name_or_path")
    return RljaxError(
        f"The adapter {folder} is of another base: {evidence}. Set model.name to the model that "
        f"it was trained on, which its {hub.ADAPTER_CONFIG} gives as {base_name}."
    )


def _unsupported_error(folder: Path, problem: str) -> RljaxError:
    return RljaxError(
        f"The adapter {folder} {problem}, and only LoRA on attention and MLP projections is read. "
        "Save the result of PEFT's merge_and_unload, and name that."
    )


def _adaptable_weights(arch: Architecture) -> dict[str, Weight]:
    table = weight_table(arch)
    return {name: weight for name, weight in table.items() if name_in_layer(name) in PROJECTIONS}


def _module_name(arch: Architecture, weight: Weight, layer: int) -> str:
    """Returns a projection's name in transformers' model, which may not be the checkpoint's."""
    root = "model.language_model." if arch.is_multimodal else "model."
    return root + weight.name_at(layer).removeprefix(arch.prefix).removesuffix(".weight")


def _peft_scale(config: dict[str, Any], module: str, rank: int) -> float:
    """Returns the scale that PEFT gives a module: α / rank, or α / √rank with rsLoRA."""
    alpha = config.get("lora_alpha", 8)
    for pattern, module_alpha in (config.get("alpha_pattern") or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", module):
            alpha = module_alpha
            break
    if not isinstance(alpha, int | float):
        raise RljaxError(f"The adapter's lora_alpha must be a number, not {alpha!r}.")
    return alpha / (rank**0.5 if config.get("use_rslora") else rank)


def _read_peft_tensors(folder: Path) -> dict[str, np.ndarray]:
    """Returns an adapter's tensors, under names that don't depend on the model's class."""
    path = folder / hub.ADAPTER_WEIGHTS
    try:
        tensors = safetensors.numpy.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise RljaxError(
            f"Can't read {path} ({error}). Save the adapter again with PEFT."
        ) from error
    for key, tensor in tensors.items():
        if not np.isfinite(tensor).all():
            raise RljaxError(f"The {key} of the adapter {folder} holds infinities or NaN.")
    return {
        weights.plain_name(key.removeprefix(_PEFT_PREFIX)): tensor
        for key, tensor in tensors.items()
    }


def _fuse(adapters: dict[str, Any], names: list[str], rank: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns one A and one B that act as the adapters of these projections side by side."""
    a_parts = []
    b_parts = []
    for index, name in enumerate(names):
        a_parts.append(np.asarray(adapters[f"{name}_lora_a"]))
        # B is block-diagonal, so that each projection reads only its part of A.
        padding = (index * rank, (len(names) - 1 - index) * rank)
        b_parts.append(np.pad(np.asarray(adapters[f"{name}_lora_b"]), [(0, 0), padding, (0, 0)]))
    return np.concatenate(a_parts, axis=2), np.concatenate(b_parts, axis=2)


@partial(jax.jit, donate_argnums=0)
def _add_product(weight: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    return weight + jnp.matmul(a, b, precision="highest")
