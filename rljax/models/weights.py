"""Reads and writes weights as Hugging Face safetensors checkpoints."""

import contextlib
import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import ml_dtypes  # noqa: F401 (safetensors reads bfloat16 only once this is imported)
import numpy as np
import safetensors
import safetensors.numpy
from jax.sharding import Mesh

from rljax import sharding
from rljax.errors import RljaxError
from rljax.models import hub
from rljax.models.architecture import Architecture, Weight, weight_table

Params = dict[str, jax.Array]

_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"


def abstract_params(arch: Architecture, mesh: Mesh) -> dict[str, jax.ShapeDtypeStruct]:
    """The shape and sharding of each float32 weight."""
    return {
        name: jax.ShapeDtypeStruct(
            weight.shape, np.float32, sharding=sharding.named(mesh, weight.shape, weight.axes)
        )
        for name, weight in weight_table(arch).items()
    }


def read_params(folder: Path, arch: Architecture, mesh: Mesh) -> Params:
    """Float32 weights on the mesh. Each device's share is read from the files by itself."""
    table = weight_table(arch)
    params: Params = {}
    for name, target in abstract_params(arch, mesh).items():
        # Opened anew for each weight, so that the pages already read leave memory.
        with _open_tensors(folder) as tensor:
            read = partial(_read_share, tensor, table[name])
            params[name] = jax.make_array_from_callback(target.shape, target.sharding, read)
    return params


def write_params(
    folder: Path, arch: Architecture, params: Params, *, file_bytes: int = 4 * 2**30
) -> None:
    """Writes the weights in float32: bfloat16 would round most of an RL run's changes away."""
    files: list[dict[str, Weight]] = [{}]
    for name, weight in weight_table(arch).items():
        if files[-1] and sum(params[held].nbytes for held in (*files[-1], name)) > file_bytes:
            files.append({})
        files[-1][name] = weight
    index: dict[str, str] = {}
    for number, weights in enumerate(files, 1):
        tensors = {}
        for name, weight in weights.items():
            array = np.asarray(params[name])
            for layer, part in enumerate([x.T for x in array] if weight.stacked else [array]):
                tensors[weight.checkpoint_name.format(layer)] = np.ascontiguousarray(part)
        file = f"model-{number:05d}-of-{len(files):05d}.safetensors" if files[1:] else _SINGLE_FILE
        safetensors.numpy.save_file(tensors, folder / file, metadata={"format": "pt"})
        index.update(dict.fromkeys(tensors, file))
    if files[1:]:
        metadata = {"total_size": sum(array.nbytes for array in params.values())}
        (folder / _INDEX_FILE).write_text(json.dumps({"metadata": metadata, "weight_map": index}))


def _read_share(
    tensor: Callable[[str, tuple[int, ...]], Any], weight: Weight, index: Any
) -> np.ndarray:
    index = tuple(
        slice(*part.indices(size)[:2]) for part, size in zip(index, weight.shape, strict=True)
    )
    if not weight.stacked:
        return tensor(weight.checkpoint_name, weight.shape)[index].astype(np.float32)
    parts = [
        tensor(weight.checkpoint_name.format(layer), weight.shape[:0:-1])[index[:0:-1]].T
        for layer in range(weight.shape[0])
    ]
    return np.stack(parts).astype(np.float32, order="C")


@contextlib.contextmanager
def _open_tensors(folder: Path) -> Iterator[Callable[[str, tuple[int, ...]], Any]]:
    """Yields a function from a name and the expected shape to a tensor that is read by slicing."""
    if (folder / _SINGLE_FILE).exists():
        names = [_SINGLE_FILE]
    elif (folder / _INDEX_FILE).exists():
        names = sorted(set(hub.read_json(folder / _INDEX_FILE)["weight_map"].values()))
    else:
        raise RljaxError(
            f"{folder} has no {_SINGLE_FILE}. Pickled weights (.bin, .pt) are never loaded: "
            "save the model again with transformers' save_pretrained."
        )
    with contextlib.ExitStack() as stack:
        files = {}
        for path in (folder / name for name in names):
            if not path.exists():
                raise RljaxError(f"The shard {path} is missing. Copy or download the model again.")
            try:
                file = stack.enter_context(safetensors.safe_open(path, framework="numpy"))
            except safetensors.SafetensorError as error:
                raise RljaxError(
                    f"{path} is truncated or damaged ({error}). Copy or download it again."
                ) from error
            files.update(dict.fromkeys(file.keys(), file))

        def tensor(name: str, shape: tuple[int, ...]) -> Any:
            found = files[name].get_slice(name) if name in files else None
            if found is None or tuple(found.get_shape()) != shape:
                raise RljaxError(
                    f"The weights in {folder} don't match its config.json, which calls for "
                    f"{name} with shape {list(shape)}. Save or download the model again."
                )
            return found

        yield tensor
