"""Checkpoints, through Orbax. Each is whole or absent, and opens on any mesh.

A checkpoint leaves only through `remove`, or once a whole one of the same step has replaced it.
`retention.py` decides which ones to remove.
"""

import contextlib
import itertools
import json
import logging
import os
import re
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint.experimental.v1 as ocp
from etils import epath

from rljax.checkpoints import files, migration
from rljax.checkpoints.files import StorageError, retrying
from rljax.devices import hosts
from rljax.errors import RljaxError, advice_for
from rljax.trajectories import Episode, Group, Prompt, Response, SchedulerState

# Checksums of a checkpoint's contents. Orbax has none over an array's values.

_ODD = (0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D, 0x27D4EB2F, 0x165667B1)


def checksum_of_tree(tree: Any) -> list[int]:
    """One for each array. Those on devices are summed there, alike under any sharding."""
    # Each is read before the next begins: a mesh of CPUs deadlocks with dozens of programs queued.
    return [
        int(_on_devices(x).addressable_data(0)) if isinstance(x, jax.Array) else _on_host(x)
        for x in jax.tree.leaves(tree)
    ]


def checksum_of_json(value: Any) -> int:
    return checksum_of_text(json.dumps(value))


def checksum_of_text(text: str) -> int:
    return zlib.crc32(text.encode())


def _on_host(array: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(array).data)


@jax.jit
def _on_devices(array: jax.Array) -> jax.Array:
    """Each value is mixed with its place, so values that have changed places are found too."""
    array = array.astype(jnp.uint8) if array.dtype == bool else array
    unsigned = jnp.dtype(f"uint{8 * min(array.dtype.itemsize, 4)}")
    bits = jax.lax.bitcast_convert_type(array, unsigned).astype(jnp.uint32)
    for axis in range(bits.ndim):
        places = jax.lax.broadcasted_iota(jnp.uint32, bits.shape, axis)
        bits += places * np.uint32(_ODD[axis % len(_ODD)])
    return jnp.sum((bits ^ (bits >> 15)) * np.uint32(_ODD[0]), dtype=jnp.uint32)


# How a checkpoint holds the groups that have been drawn but not trained.
#
# Each column of their responses is one array, and a small JSON index says whose its values are.

Arrays = dict[str, np.ndarray]

_PROMPTS = "prompt-token_ids"  # No argument can have this name, so no column does.


def encode_in_flight(state: SchedulerState) -> tuple[dict[str, Any], Arrays]:
    """The index, and the arrays that aren't empty: Orbax refuses those."""
    parts, groups = defaultdict(list), []
    for group in state.groups:
        parts[_PROMPTS].append(np.array(group.prompt.token_ids, np.int32))
        responses = []
        for response in group.responses:
            flags: dict[str, Any] = {"finished": response.finished, "truncated": response.truncated}
            if episode := response.episode:  # A call may finish while this is being written.
                flags["episode"] = episode._replace(results=episode.results.copy())._asdict()
            columns = response.columns if len(response) else {}
            responses.append({"length": len(response), "columns": list(columns), **flags})
            for name, column in columns.items():
                parts[name].append(column)
        task, row, ids = group.prompt
        prompt = {"task": task, "row": row, "length": len(ids)}
        groups.append({"number": group.number, "prompt": prompt, "responses": responses})
    arrays = {name: np.concatenate(own) for name, own in parts.items()}
    return {**state._asdict(), "groups": groups}, arrays


def decode_in_flight(index: dict[str, Any], arrays: Arrays) -> SchedulerState:
    ends: dict[str, int] = defaultdict(int)

    def take(name: str, length: int) -> np.ndarray:
        ends[name] += length
        return arrays[name][ends[name] - length : ends[name]].copy()

    def response(saved: dict[str, Any]) -> Response:
        columns = {name: take(name, saved["length"]) for name in saved["columns"]}
        episode = Episode(**saved["episode"]) if "episode" in saved else None
        flags = saved["finished"], saved["truncated"]
        return Response(Response().columns | columns, *flags, episode=episode)

    def group(number: int, prompt: dict[str, int], responses: list) -> Group:
        ids = take(_PROMPTS, prompt["length"]).tolist()
        return Group(
            number, Prompt(prompt["task"], prompt["row"], ids), [*map(response, responses)]
        )

    return SchedulerState(
        index["version"], index["next_number"], [group(**g) for g in index["groups"]]
    )


# Checkpoints, through Orbax. Each is whole or absent, and opens on any mesh.
#
# A checkpoint leaves only through `remove`, or once a whole one of the same step has replaced it.
# `retention.py` decides which ones to remove.

_COMMITTED = "commit_success.txt"
_DAMAGE_MARK = ".is-damaged"  # A bucket can't rename, so there a file beside the folder says so.
# A step whose usual name is taken is saved as step_N-2.
_CHECKPOINT = re.compile(r"step_(\d+)(-\d+)?")
_LEFTOVER = re.compile(r"step_\d{6,}(-\d+)?\.(removed|orbax-checkpoint-tmp.*)")
# TensorStore got all the bytes that it asked for, and they failed its checksum or zstd's checks.
_FAILED_CHECK = re.compile(
    r"checksum verification failed|Digest mismatch|ZSTD_decompressStream\(\) failed"
)
_LARGEST_WEIGHT = 1e8


class DamagedCheckpointError(RljaxError):
    """A checkpoint's contents aren't those that were saved."""


class PolicyCheckpoint(NamedTuple):
    params: dict[str, Any]
    optimizer: dict[str, Any]
    in_flight: SchedulerState  # Its version is the step.
    state: dict[str, Any]  # JSON.
    others: Mapping[str, Any] = MappingProxyType({})  # More trees of arrays, such as a critic's.


class Checkpoints:
    """Orbax renames a checkpoint once it is whole. In a bucket, it adds a file to say so."""

    def __init__(self, folder: Any) -> None:
        self._is_remote = files.is_remote(folder)
        self._folder = folder if self._is_remote else folder.absolute()

    def steps(self) -> list[int]:
        return sorted(self._paths_by_step())

    def save(self, step: int, arrays: dict[str, Any], state: dict[str, Any]) -> None:
        """`arrays` holds named trees of arrays, and `state` is JSON. It waits for the write."""
        sums = {name: checksum_of_tree(tree) for name, tree in arrays.items()}
        sums["state"] = [checksum_of_json(state)]
        metadata = {"state": json.dumps(state), "checksums": json.dumps(sums)}
        earlier = self._paths_by_step()
        path = self._folder / hosts.share(self._free_name(step))[0]
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with _orbax_silenced():
                ocp.save_checkpointables(path, arrays, custom_metadata=metadata)
        except Exception as error:
            lines = [f"Saving step {step} in {self._folder} failed: {str(error)[:300]}"]
            if earlier:
                lines.append(f"Step {max(earlier)} is still whole.")
            lines.append(advice_for(error, "Run the same command again."))
            raise RljaxError("\n".join(lines)) from error
        if path.name != _usual_name(step):
            hosts.together(lambda: self._replace(earlier.get(step, []), path))

    def load(self, step: int, abstract: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the trees that `abstract` describes, in its shardings, and the JSON state.

        It raises Damaged if a checksum fails, and StorageError if the files can't be read.
        """
        path = self._path(step)
        # Hosts read arrays together, so one of them can't start over alone.
        once = bool(abstract) and jax.process_count() > 1

        def read() -> tuple[dict[str, Any], dict[str, Any]]:
            if not once:
                with contextlib.suppress(
                    DamagedCheckpointError
                ):  # The bytes may have been spoilt on their way.
                    return _read(path, abstract)
            return _read(path, abstract)

        try:
            return retrying(read, f"read the checkpoint {path}", once=once)
        except StorageError as error:
            raise StorageError(
                f"{error} Every checkpoint is kept. If this one stays unreadable, move it out of "
                f"{self._folder}, and the one before it is used."
            ) from error

    def save_policy(self, saved: PolicyCheckpoint) -> None:
        index, columns = encode_in_flight(saved.in_flight)
        trees = {"params": saved.params, "optimizer": saved.optimizer, "in_flight": columns}
        trees |= saved.others
        trees = {name: tree for name, tree in trees.items() if tree}  # Orbax refuses an empty one.
        self.save(
            saved.in_flight.version,
            trees,
            saved.state | {"in_flight": index, "optimizer": _shapes(saved.optimizer)},
        )

    def load_policy(
        self, step: int, params: dict[str, Any], optimizer: dict[str, Any]
    ) -> PolicyCheckpoint:
        """Into the shardings of these abstract trees. A folder may hold both formats."""
        _, state = self.load(step, {})
        if migration.is_one(state):
            names = migration.adam(optimizer)
            wanted = {"params": params, "optimizer": jax.tree.map(optimizer.get, names)}
            arrays, _ = self.load(step, wanted)
            moments = migration.flat(names, arrays["optimizer"])
            return PolicyCheckpoint(
                arrays["params"], moments, migration.scheduler(state), migration.state(state)
            )
        index = state.pop("in_flight")
        if state.pop("optimizer") != _shapes(optimizer):
            raise RljaxError(
                f"{self._path(step)} has another optimizer's state, or another model's. Use the "
                "same."
            )
        wanted = {"params": params} | ({"optimizer": optimizer} if optimizer else {})
        arrays, _ = self.load(step, wanted | ({"in_flight": None} if index["groups"] else {}))
        groups = decode_in_flight(index, arrays.get("in_flight", {}))
        return PolicyCheckpoint(arrays["params"], arrays.get("optimizer", {}), groups, state)

    def fingerprint(self, step: int) -> str:
        """Of the weights. Format 1 has no checksums, so there it is only the step."""
        path = self._path(step)
        metadata = retrying(lambda: _read_metadata(path), f"read the checkpoint {path}")
        sums = json.loads(metadata.custom_metadata.get("checksums", "{}")).get("params")
        return f"step {step}, {checksum_of_json(sums)}"

    def set_aside(self, step: int) -> None:
        """Marks a damaged checkpoint, so that it is never resumed from, removed or overwritten."""
        path = self._path(step)
        if self._is_remote:
            mark = self._folder / (path.name + _DAMAGE_MARK)
            retrying(lambda: mark.write_text(f"{path.name} failed a checksum.\n"), f"write {mark}")
        else:
            candidates = (path.with_suffix(".damaged" + "_" * n) for n in itertools.count())
            path.rename(next(new for new in candidates if not new.exists()))

    def remove(self, steps: Collection[int]) -> None:
        for step, paths in self._paths_by_step().items():
            if step in steps:
                for path in paths:
                    self._remove(path)

    def remove_leftovers(self) -> None:
        """Removes what interrupted saves and removals have left."""
        names = self._names()
        for name in names:
            path = self._folder / name
            is_unmarked = _CHECKPOINT.fullmatch(name) and name + _DAMAGE_MARK not in names
            if _LEFTOVER.fullmatch(name) or (is_unmarked and self._is_unfinished(path)):
                epath.Path(path).rmtree()

    def _is_unfinished(self, path: Any) -> bool:
        """Whether a save in a bucket was cut short. Two different requests must agree on that."""
        return not self._is_committed(path) and not (path / _COMMITTED).exists()

    def _remove(self, path: Any) -> None:
        """The folder stops being a checkpoint before any of its contents go."""
        if self._is_remote:
            (path / _COMMITTED).unlink()
        else:
            path = path.rename(path.with_suffix(".removed"))
        epath.Path(path).rmtree()

    def _replace(self, old_paths: list[Any], new_path: Any) -> None:
        """Removes the earlier saves of a step that has just been saved again."""
        if not hosts.is_first():
            return
        for path in old_paths:
            self._remove(path)
        usual = self._folder / new_path.name.partition("-")[0]
        if not self._is_remote and not {usual.name, usual.name + _DAMAGE_MARK} & self._names():
            new_path.rename(usual)

    def _path(self, step: int) -> Any:
        paths = self._paths_by_step().get(step)
        if not paths:
            raise RljaxError(f"{self._folder} has no checkpoint of step {step}.")
        return paths[-1]

    def _paths_by_step(self) -> dict[int, list[Any]]:
        """Returns the whole checkpoints. A step has two if its replacement was interrupted."""
        names = self._names()
        paths: dict[int, list[Any]] = {}
        for name in sorted(names):
            match = _CHECKPOINT.fullmatch(name)
            path = self._folder / name
            if match and name + _DAMAGE_MARK not in names and self._is_committed(path):
                paths.setdefault(int(match[1]), []).append(path)
        return paths

    def _free_name(self, step: int) -> str:
        taken = {name.removesuffix(_DAMAGE_MARK) for name in self._names()}
        usual = _usual_name(step)
        candidates = itertools.chain([usual], (f"{usual}-{n}" for n in itertools.count(2)))
        return next(name for name in candidates if name not in taken)

    def _names(self) -> set[str]:
        """Lists the folder. A listing that fails is an error, and never an empty folder."""

        def listing() -> set[str]:
            if self._is_remote:
                return {path.name for path in self._folder.glob("step_*")}
            try:
                return set(os.listdir(self._folder))  # Path.glob would hide a lack of permission.
            except (FileNotFoundError, NotADirectoryError):
                return set()

        return retrying(listing, f"list {self._folder}")

    def _is_committed(self, path: Any) -> bool:
        def has_commit_file() -> bool:
            try:
                (path / _COMMITTED).read_bytes()  # `exists` may answer False on any error.
            except FileNotFoundError:
                return False
            return True

        return not self._is_remote or retrying(has_commit_file, f"read {path / _COMMITTED}")


def _usual_name(step: int) -> str:
    return f"step_{step:06d}"


def _shapes(arrays: dict[str, Any]) -> dict[str, list[int]]:
    return {name: list(x.shape) for name, x in arrays.items()}


def _read(path: Any, abstract: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Makes one attempt to read a checkpoint, and verifies what it got."""
    metadata = _read_metadata(path)
    texts = metadata.custom_metadata
    stated = json.loads(texts.get("checksums", "{}"))
    if stated and stated["state"] != [checksum_of_text(texts["state"])]:
        raise _damaged(path, "the checksum of its state doesn't match.")
    state = json.loads(texts["state"])
    with _reading(path):
        arrays = ocp.load_checkpointables(path, abstract) if abstract else {}
    if migration.is_one(state):
        _check_is_plausible(path, arrays)
        return arrays, state
    for name in abstract:
        if checksum_of_tree(arrays[name]) == stated[name]:
            continue
        if metadata.metadata[name] is None:  # Orbax gives None for metadata that it failed to read.
            raise ValueError(f"the metadata of its {name} can't be read")
        if _dtypes(arrays[name]) != _dtypes(metadata.metadata[name]):  # Orbax has converted them.
            raise RljaxError(f"{path} holds its {name} in another dtype. Use the same.")
        raise _damaged(path, f"the checksum of its {name} doesn't match.")
    return arrays, state


def _read_metadata(path: Any) -> Any:
    with _reading(path):
        metadata: Any = ocp.checkpointables_metadata(path)
    if "state" not in (metadata.custom_metadata or {}):
        raise ValueError("its _CHECKPOINT_METADATA is empty or missing")
    return metadata


def _dtypes(tree: Any) -> list[str]:
    return [str(leaf.dtype) for leaf in jax.tree.leaves(tree)]


def _check_is_plausible(path: Any, arrays: dict[str, Any]) -> None:
    """Format 1 has no checksums, but damage seldom leaves a likely number."""
    largest = (abs(x).max() for x in jax.tree.leaves(arrays) if x.dtype.kind == "f")
    if not all(x < _LARGEST_WEIGHT for x in largest):
        raise RljaxError(
            f"The checkpoint {path} holds numbers that no weight has. Move it out of "
            f"{path.parent}, and the one before it is used."
        )


def _damaged(path: Any, proof: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"The checkpoint {path} is damaged: {proof}")


@contextlib.contextmanager
def _reading(path: Any) -> Iterator[None]:
    """Raises the error that Orbax has wrapped, or Damaged if that reports a failed check."""
    try:
        with _orbax_silenced():
            yield
    except Exception as error:
        # Orbax blames an "incompatible handler" for anything, even a 503 or Ctrl-C.
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        if found := _FAILED_CHECK.search(str(cause)):
            raise _damaged(path, f"TensorStore reports {found[0]!r}.") from error
        raise cause from None


@contextlib.contextmanager
def _orbax_silenced() -> Iterator[None]:
    """It logs a traceback for each error that it also raises."""
    loggers = [logging.getLogger(name) for name in ("absl", "asyncio")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
