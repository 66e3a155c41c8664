"""Reads and writes weights as Hugging Face safetensors checkpoints."""

import contextlib
import hashlib
import json
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import jax
import ml_dtypes  # noqa: F401 (safetensors reads bfloat16 only once this is imported)
import numpy as np
import safetensors
import safetensors.numpy
from jax.sharding import Mesh

from rljax.devices import sharding
from rljax.errors import RljaxError
from rljax.models import hub
from rljax.models.architecture import Architecture, read_architecture
from rljax.models.layout import ALWAYS_FLOAT32, Weight, weight_table

Params = dict[str, jax.Array]

_FILE_BYTES = 4 * 2**30
_TENSORS_PER_OPENING = 32
_VALUES_PER_PIECE = 2**18  # A piece in float32 stays in the processor's cache.
_FLOATS = ("F16", "BF16", "F32", "F64")
# transformers reads both of the ways in which a checkpoint with other parts names its text model.
_TEXT_MODEL = re.compile(r"^(model\.language_model|language_model\.model)\.")
_TEXT_WEIGHT = re.compile(r"model\.(layers|embed_tokens|norm)\.|lm_head\.")


def plain_name(name: str) -> str:
    """As a checkpoint of the text model alone would have it."""
    return _TEXT_MODEL.sub("model.", name).removeprefix("language_model.")


def abstract_params(
    table: dict[str, Weight], mesh: Mesh, matrices: str = "float32"
) -> dict[str, jax.ShapeDtypeStruct]:
    """Each weight's shape, dtype and sharding. The small ones are always float32."""
    return {
        name: jax.ShapeDtypeStruct(
            weight.shape,
            np.dtype("float32" if name.endswith(ALWAYS_FLOAT32) else matrices),
            sharding=sharding.named(mesh, weight.shape, weight.axes),
        )
        for name, weight in table.items()
    }


def read_params(folder: Path, arch: Architecture, mesh: Mesh, matrices: str = "float32") -> Params:
    """The weights on the mesh. Each device's share is read from the files by itself."""
    table = weight_table(arch)
    params: Params = {}
    for name, target in abstract_params(table, mesh, matrices).items():
        # Opened anew for each weight, so that the pages already read leave memory.
        with _open_tensors(folder) as tensor:
            read = partial(_read_share, tensor, table[name], target.dtype)
            params[name] = jax.make_array_from_callback(target.shape, target.sharding, read)
    return params


def fingerprint(folder: Path, arch: Architecture) -> str:
    """A hash of a corner of each weight, which tells a model from its fine-tuned relatives."""
    digest = hashlib.sha256()
    with _open_tensors(folder) as tensor:
        for _, weight in sorted(weight_table(arch).items()):
            corner = (slice(8),) * len(weight.shape)
            digest.update(_read_share(tensor, weight, np.float32, corner).tobytes())
    return digest.hexdigest()[:16]


def checksum(folder: Path) -> str:
    """A checksum of all the values. It is the same however they are sharded or widened."""
    stamps = []
    for file in sorted(folder.glob("*.safetensors*")):
        status = file.stat()
        stamps.append((file.name, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return _checksum(folder.absolute(), tuple(stamps))


@cache
def _checksum(folder: Path, stamps: tuple) -> str:
    """`stamps` is only a key, so that the files are read once unless they change."""
    with _open_files(folder) as files:
        names = sorted(files, key=plain_name)
    digest = hashlib.sha256()
    for start in range(0, len(names), _TENSORS_PER_OPENING):
        with _open_files(folder) as files:  # Opened anew, so that the pages read leave memory.
            for name in names[start : start + _TENSORS_PER_OPENING]:
                crc = _crc(files[name].get_tensor(name))
                digest.update(f"{plain_name(name)} {crc}\n".encode())
    return digest.hexdigest()[:16]


def _crc(tensor: np.ndarray) -> int:
    values = tensor.reshape(-1)
    crc = 0
    for start in range(0, values.size, _VALUES_PER_PIECE):
        crc = zlib.crc32(values[start : start + _VALUES_PER_PIECE].astype(np.float32).data, crc)
    return crc


def read_others(folder: Path) -> dict[str, np.ndarray]:
    """The tensors that aren't the text model's, as they are stored."""
    with _open_files(folder) as files:
        names = (name for name in files if not _TEXT_WEIGHT.match(plain_name(name)))
        return {name: files[name].get_tensor(name) for name in names}


def unused(folder: Path, arch: Architecture) -> list[str]:
    """Warnings of stored weights that the config leaves out. A head that it ties is refused."""
    table, warnings = weight_table(arch), []
    has_own_head = False
    layer = next(weight for weight in table.values() if weight.stacked == 1)
    with _open_tensors(folder) as tensor:
        with contextlib.suppress(RljaxError):
            tensor(layer.checkpoint_name.format(arch.layers), layer.shape[1:])
            warnings.append(
                f"{folder} has weights for more layers than the {arch.layers} of num_hidden_layers "
                "in its config.json. The others aren't used, or exported."
            )
        with contextlib.suppress(RljaxError):
            names = "lm_head.weight", table["embedding"].checkpoint_name
            head, embedding = (tensor(name, table["embedding"].shape)[:8] for name in names)
            has_own_head = not np.array_equal(head, embedding)
    # transformers would use that head. A critic's `arch` is tied only because it reads no head.
    if has_own_head and arch.tied_head and read_architecture(folder).tied_head:
        raise RljaxError(
            f"{folder} has an lm_head of its own, but its config.json ties the head to the "
            "embedding. To use that head, as transformers does, set tie_word_embeddings to false."
        )
    return warnings


def write_params(
    folder: Path,
    arch: Architecture,
    params: Params,
    dtype: str = "float32",
    *,
    others: Mapping[str, np.ndarray] | None = None,
) -> None:
    """`others` go into the last file as they are."""
    files: list[dict[str, Weight]] = [{}]
    for name, weight in weight_table(arch).items():
        is_full = sum(params[held].nbytes for held in (*files[-1], name)) > _FILE_BYTES
        if files[-1] and is_full and not (weight.within and weight.within[0]):
            files.append({})
        files[-1][name] = weight
    index, size = dict[str, str](), 0
    for number, weights in enumerate(files, 1):
        parts = defaultdict(list)
        for name, weight in weights.items():
            array = np.asarray(params[name]).astype(dtype, copy=False)
            for place in np.ndindex(array.shape[: weight.stacked]):
                parts[weight.name_at(*place)].append(array[place].T if place else array)
        tensors = {name: np.ascontiguousarray(np.concatenate(rows)) for name, rows in parts.items()}
        tensors |= others if others and number == len(files) else {}
        size += sum(x.nbytes for x in tensors.values())
        file = (
            f"model-{number:05d}-of-{len(files):05d}.safetensors" if files[1:] else hub.SINGLE_FILE
        )
        safetensors.numpy.save_file(tensors, folder / file, metadata={"format": "pt"})
        index.update(dict.fromkeys(tensors, file))
    if files[1:]:
        listing = {"metadata": {"total_size": size}, "weight_map": index}
        (folder / hub.INDEX_FILE).write_text(json.dumps(listing))


def _read_share(
    tensor: Callable[[str, tuple[int, ...]], Any], weight: Weight, dtype: Any, index: Any
) -> np.ndarray:
    spans = [range(size)[part] for part, size in zip(index, weight.shape, strict=True)]
    stacked, order = weight.stacked, -1 if weight.stacked else 1
    rows, *columns = spans[stacked:][::order]
    stored = weight.shape[stacked:][::order]
    first, all_rows = weight.within or (0, stored[0])
    inside = (
        slice(first + rows.start, first + rows.stop),
        *(slice(c.start, c.stop) for c in columns),
    )
    share = np.empty(list(map(len, spans)), dtype)
    for place in np.ndindex(share.shape[:stacked]):
        name = weight.name_at(*(spans[axis][i] for axis, i in enumerate(place)))
        part = tensor(name, (all_rows, *stored[1:]))[inside]
        share[place] = part.T if stacked else part
        if not np.isfinite(share[place]).all():
            raise RljaxError(_not_finite(name, part, share.dtype))
    return share


def _not_finite(name: str, stored: np.ndarray, dtype: np.dtype) -> str:
    if np.isfinite(stored).all():
        return f"The model's {name} overflows in {dtype}. Set model.dtype to float32."
    return (
        f"The model's {name} holds infinities or NaN, as if it overflowed when it was saved in "
        f"{stored.dtype}. Use a copy saved in bfloat16 or float32 from the original weights."
    )


@contextlib.contextmanager
def _open_tensors(folder: Path) -> Iterator[Callable[[str, tuple[int, ...]], Any]]:
    """Yields a function from a name and the expected shape to a tensor that is read by slicing."""
    with _open_files(folder) as files:
        spellings = {plain_name(name): name for name in files}

        def tensor(name: str, shape: tuple[int, ...]) -> Any:
            stored = spellings.get(plain_name(name))
            found = files[stored].get_slice(stored) if stored else None
            if found is None or tuple(found.get_shape()) != shape:
                raise RljaxError(
                    f"The weights in {folder} don't match its config.json, which calls for "
                    f"{name} with shape {list(shape)}. Save or download the model again."
                )
            if (dtype := found.get_dtype()) not in _FLOATS:
                raise RljaxError(f"The model's {name} is quantized, as {dtype}. Use the original.")
            return found

        yield tensor


@contextlib.contextmanager
def _open_files(folder: Path) -> Iterator[dict[str, Any]]:
    """Yields the open file of each tensor."""
    if (folder / hub.SINGLE_FILE).exists():
        names = [hub.SINGLE_FILE]
    elif (folder / hub.INDEX_FILE).exists():
        shards = hub.read_json(folder / hub.INDEX_FILE).get("weight_map")
        if not isinstance(shards, dict):
            raise RljaxError(
                f"{folder / hub.INDEX_FILE} has no weight_map. Download the model again."
            )
        names = sorted(set(map(str, shards.values())))
    else:
        raise RljaxError(
            f"{folder} has no {hub.SINGLE_FILE}. Pickled weights (.bin, .pt) are never loaded: "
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
        yield files
