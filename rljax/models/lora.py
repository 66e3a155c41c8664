"""Low-rank adapters (arXiv 2106.09685): a projection's weight is W + (α / rank)·A·B."""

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
from rljax.devices import sharding
from rljax.errors import RljaxError
from rljax.models import hub, weights
from rljax.models.architecture import Architecture
from rljax.models.layout import PROJECTIONS, Weight, weight_table
from rljax.models.weights import Params

# Low-rank adapters (arXiv 2106.09685): a projection's weight is W + (α / rank)·A·B.


def adapter_table(arch: Architecture, rank: int) -> dict[str, Weight]:
    """A mixture of experts has adapters on its attention only."""
    table = {}
    for name, weight in weight_table(arch).items():
        if name in PROJECTIONS:
            (layers, inputs, outputs), (_, in_axis, out_axis) = weight.shape, weight.axes
            for side, shape, axes in (
                ("a", (layers, inputs, rank), (None, in_axis, None)),
                ("b", (layers, rank, outputs), (None, None, out_axis)),
            ):
                table[f"{name}_lora_{side}"] = Weight("", shape, axes, layers=weight.layers)
    return table


@partial(jax.jit, static_argnums=(0, 1, 2, 3))
def init(arch: Architecture, mesh: Mesh, rank: int, seed: int) -> Params:
    """B is zero, so the model starts as its base. A is uniform within ±1/√inputs."""
    adapters = {}
    for index, (name, weight) in enumerate(adapter_table(arch, rank).items()):
        key = jax.random.fold_in(jax.random.key(seed % 2**31), index)
        bound = weight.shape[1] ** -0.5 if name.endswith("_a") else 0.0
        values = jax.random.uniform(key, weight.shape, jnp.float32, -bound, bound)
        adapters[name] = sharding.constrain(values, mesh, weight.axes)
    return adapters


def merge(base: Params, adapters: Params, config: LoraConfig) -> Params:
    """Adds the adapters into the float32 base, whose arrays are used up."""
    return {
        name: _add(x, adapters[f"{name}_lora_a"] * config.scale, adapters[f"{name}_lora_b"])
        if f"{name}_lora_a" in adapters
        else x
        for name, x in base.items()
    }


@partial(jax.jit, donate_argnums=0)
def _add(weight: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    return weight + jnp.matmul(a, b, precision="highest")


# Reads and writes adapters in PEFT's format.

_ROOT = "base_model.model."
_KEY = "{}.lora_{}.weight"
# With any other, PEFT changes the base's own weights as it makes the adapter.
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")
_VARIANTS = ("use_dora", "use_qalora", "alora_invocation_tokens", "layer_replication")


def read_peft_adapter(folder: Path, arch: Architecture) -> dict[str, np.ndarray]:
    """Our stacked A and B, with the scale in B. A layer that has no adapter has zeros."""
    config = hub.read_json(folder / hub.ADAPTER_CONFIG)
    is_plain = config.get("init_lora_weights") in _PLAIN_STARTS and not any(
        map(config.get, _VARIANTS)
    )
    if config.get("peft_type") != "LORA" or not is_plain:
        raise _unsupported(folder, "is no plain LoRA")
    try:
        tensors = safetensors.numpy.load_file(folder / hub.ADAPTER_WEIGHTS)
    except (OSError, safetensors.SafetensorError) as error:
        raise RljaxError(
            f"Can't read {folder / hub.ADAPTER_WEIGHTS} ({error}). Save the adapter again with "
            f"PEFT."
        ) from error
    # Whichever class of model it was made on.
    tensors = {weights.plain_name(key.removeprefix(_ROOT)): x for key, x in tensors.items()}
    rank = max((min(x.shape) for x in tensors.values()), default=1)
    unread, adapters = set(tensors), dict[str, np.ndarray]()
    for name, weight in _adaptable(arch).items():
        (layers, inputs, outputs), (first, rows) = (
            weight.shape,
            weight.within or (0, weight.shape[2]),
        )
        a, b = (
            np.zeros((layers, inputs, rank), np.float32),
            np.zeros((layers, rank, outputs), np.float32),
        )
        for layer in range(layers):
            module = _module(arch, weight, layer)
            keys = [_KEY.format(weights.plain_name(module), side) for side in "AB"]
            if all(key in tensors for key in keys):
                down, up = (tensors[key].astype(np.float32) for key in keys)
                if (down.shape[1:], up.shape) != ((inputs,), (rows, len(down))):
                    raise wrong_base_error(folder, f"its {module} has other sizes")
                a[layer, :, : len(down)] = down.T
                b[layer, : len(down)] = (
                    _scale(config, module, len(down)) * up[first : first + outputs].T
                )
                adapters |= {f"{name}_lora_a": a, f"{name}_lora_b": b}
                unread -= set(keys)
    if unread and re.search(r"^model\.layers\..*_proj\w*\.lora_[AB]\.weight", key := min(unread)):
        raise wrong_base_error(folder, f"this model has no place for its {key}")
    if unread or not adapters:
        raise _unsupported(folder, f"changes {min(unread, default='nothing')}")
    return adapters


def write_peft_adapter(
    folder: Path,
    arch: Architecture,
    adapters: dict[str, Any],
    config: LoraConfig,
    base: tuple[str, str],
    dtype: str,
) -> None:
    """`base` is a name and a revision. Projections that a checkpoint joins share an adapter."""
    table, joined, tensors, widths = _adaptable(arch), defaultdict(list), {}, {}
    for name, weight in table.items():
        joined[weight.checkpoint_name].append(name)
    for names in joined.values():
        weight, count = table[names[0]], len(names)
        widths[_module(arch, weight, 0).rpartition(".")[2]] = count
        a, b = ([np.asarray(adapters[f"{name}_lora_{side}"]) for name in names] for side in "ab")
        # Block-diagonal, so that each projection reads only its own part of A.
        b = [
            np.pad(x, [(0, 0), (i * config.rank, (count - 1 - i) * config.rank), (0, 0)])
            for i, x in enumerate(b)
        ]
        for side, stacked in (("A", np.concatenate(a, axis=2)), ("B", np.concatenate(b, axis=2))):
            for layer, matrix in enumerate(stacked):
                tensors[_ROOT + _KEY.format(_module(arch, weight, layer), side)] = (
                    np.ascontiguousarray(matrix.T, dtype)
                )
    safetensors.numpy.save_file(tensors, folder / hub.ADAPTER_WEIGHTS, metadata={"format": "pt"})
    within_text = rf"model\.language_model\..*\.({'|'.join(widths)})"
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base[0],
        "revision": base[1] or None,
        "r": config.rank,
        "lora_alpha": config.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
        "target_modules": within_text if arch.has_other_parts else list(widths),
        "rank_pattern": {name: n * config.rank for name, n in widths.items() if n > 1},
        "alpha_pattern": {name: n * config.alpha for name, n in widths.items() if n > 1},
    }
    (folder / hub.ADAPTER_CONFIG).write_text(json.dumps(settings, indent=2) + "\n")


def peft_checksum(folder: Path) -> str:
    """Covers an adapter's weights, and the settings that scale them."""
    config = hub.read_json(folder / hub.ADAPTER_CONFIG)
    scaling = [config.get(key) or None for key in ("lora_alpha", "alpha_pattern", "use_rslora")]
    try:
        stored = (folder / hub.ADAPTER_WEIGHTS).read_bytes()
    except OSError as error:
        raise RljaxError(f"Can't read {folder / hub.ADAPTER_WEIGHTS} ({error}).") from error
    return hashlib.sha256(json.dumps(scaling).encode() + stored).hexdigest()[:16]


def wrong_base_error(folder: Path, sign: str) -> RljaxError:
    stated = hub.read_json(folder / hub.ADAPTER_CONFIG).get("base_model_name_or_path")
    return RljaxError(
        f"The adapter {folder} is of another base: {sign}. Set model.name to the model that it was "
        f"trained on, which its {hub.ADAPTER_CONFIG} gives as {stated}."
    )


def _unsupported(folder: Path, what: str) -> RljaxError:
    return RljaxError(
        f"The adapter {folder} {what}, and only LoRA on attention and MLP projections is read. "
        "Save the result of PEFT's merge_and_unload, and name that."
    )


def _adaptable(arch: Architecture) -> dict[str, Weight]:
    return {name: weight for name, weight in weight_table(arch).items() if name in PROJECTIONS}


def _module(arch: Architecture, weight: Weight, layer: int) -> str:
    """Its name in transformers' model, which may not be the one in the checkpoint."""
    root = "model.language_model." if arch.has_other_parts else "model."
    return root + weight.name_at(layer).removeprefix(arch.prefix).removesuffix(".weight")


def _scale(config: dict[str, Any], module: str, rank: int) -> float:
    patterns = (config.get("alpha_pattern") or {}).items()
    own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
    return next(own, config.get("lora_alpha", 8)) / rank ** (0.5 if config.get("use_rslora") else 1)
