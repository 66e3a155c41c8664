"""Saves and loads checkpoints, through Orbax. Each is whole or absent, and opens on any mesh.

What a checkpoint holds
-----------------------
A checkpoint is the folder `checkpoints/step_N/` of a run. It has a subfolder for each of these
trees of arrays, unless the tree is empty:

    params            the trained weights, or with LoRA only the adapters
    optimizer         the optimizer's state, such as AdamW's moments and its count of updates
    critic            the critic's trained weights or adapters
    critic_optimizer  the state of the critic's optimizer
    in_flight         the groups that have been drawn but not trained on: their prompts' token ids,
                      and their responses' per-token columns (token ids, the sampler's log-probs,
                      entropy, the weights' version, any experts), each joined into one array.
                      With asynchronous rollouts, the next step's batch is among them.
    first_adapters    under lora.init_from, the adapters that the run began with, for the KL
    sampler_params    with asynchronous rollouts, the previous step's weights in the compute dtype,
                      if they have yet to sample a part of the next batch

Its file `_CHECKPOINT_METADATA` has a checksum of every array and of the state. The state is JSON,
and three of its keys describe the trees of the same names:

    in_flight         the step, the next group's number, the schedule's state, and each group's task
                      and row; for each response, its length, whether it has finished, and its
                      episode (messages, tool results and the environment's saved state)
    optimizer         the shape of each of the optimizer's arrays, to refuse another optimizer
    sampler_params    their version and their dtype
    starting_model    the name and fingerprint of the model that the run started from
    companions        the fingerprints of the teacher and of a critic's frozen base
    ROLE_loss_scale   in float16, the state of the policy's loss scale, and of a critic's
    sampled           how many groups `Policy.sample` has numbered
    run               from a trainer: the number of prompts drawn from each task, the state of the
                      curricula and of the advantage estimator, and a line of metrics that is
                      still waiting for its evaluation
    user              from `Policy.save`: the caller's `state`, with any groups in it

It holds no frozen weights: the KL reference, LoRA's base and the teacher are read again from their
sources. It holds no KV cache, since responses in flight are prefilled again, and no random state,
since random numbers are derived from the seed and the counts above. The config, the tokenizer and
the metrics are elsewhere in the run's folder: see `run_folder.py`.

A checkpoint is deleted only by `Checkpoints.remove`, or once a whole checkpoint of the same step
has replaced it. `run_folder.py` decides which steps to remove.
"""

import concurrent.futures
import contextlib
import functools
import itertools
import json
import logging
import os
import re
import threading
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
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

_COMMIT_FILE = "commit_success.txt"  # Orbax writes it last.
_DAMAGE_MARK = ".is-damaged"  # A bucket can't rename, so a file beside the folder marks the damage.
# A step whose usual name is taken is saved as step_N-2.
_CHECKPOINT_NAME = re.compile(r"step_(\d+)(-\d+)?")
_LEFTOVER_NAME = re.compile(r"step_\d{6,}(-\d+)?\.(removed|orbax-checkpoint-tmp.*)")
# TensorStore got all the bytes that it asked for, and they failed its checksum or zstd's checks.
_FAILED_CHECK = re.compile(
    r"checksum verification failed|Digest mismatch|ZSTD_decompressStream\(\) failed"
)
_ODD_MULTIPLIERS = (0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D, 0x27D4EB2F, 0x165667B1)
_PROMPT_EXPERTS = "prompt_experts"
_PROMPT_IDS = "prompt-token_ids"  # Columns are named like arguments, so none can have this name.

# The writes that are under way in the background, by folder. They are listed for the whole process,
# because a reader such as `rljax.export` opens the folder with a `Checkpoints` object of its own.
_background_writes: dict[str, concurrent.futures.Future[None]] = {}


class DamagedCheckpointError(RljaxError):
    """A checkpoint's contents aren't those that were saved."""


class PolicyCheckpoint(NamedTuple):
    """The contents of a policy's checkpoint. The module's docstring describes them."""

    params: dict[str, Any]
    optimizer: dict[str, Any]
    in_flight: SchedulerState  # Its version is the step.
    state: dict[str, Any]  # JSON.
    other_trees: Mapping[str, Any] = MappingProxyType({})  # Such as a critic's.


class Checkpoints:
    """A folder of checkpoints, on a disk or in a bucket.

    Orbax writes a checkpoint, in the background if asked, and commits it atomically: on a disk by
    renaming its folder, and in a bucket by adding a commit file. Every method that reads or changes
    the folder first waits for a background write to end.
    """

    # Steps are listed, replaced and removed here, since `ocp.training.Checkpointer` could lose one:
    # - It lists with `exists`, so a failed request to a bucket can hide a whole checkpoint. It also
    #   knows one name for each step, and can't pass over a damaged checkpoint that keeps that name.
    # - To overwrite a step, it deletes the old checkpoint before it writes the new one.
    # - It deletes in place, as `ocp.delete` does, so a kill leaves part of a checkpoint that is
    #   still listed as whole.

    def __init__(self, folder: Any) -> None:
        self._is_remote = files.is_remote(folder)
        self._folder = folder if self._is_remote else folder.absolute()
        self._address = str(folder) if self._is_remote else os.path.realpath(folder)
        self._write: concurrent.futures.Future[None] | None = None

    def steps(self) -> list[int]:
        """Returns the steps that have a whole checkpoint, in ascending order."""
        return sorted(self._paths_by_step())

    def save_policy(self, checkpoint: PolicyCheckpoint, *, background: bool = False) -> None:
        """Saves a policy at the step `checkpoint.in_flight.version`. See `save`."""
        index, columns = encode_in_flight(checkpoint.in_flight)
        trees = {
            "params": checkpoint.params,
            "optimizer": checkpoint.optimizer,
            "in_flight": columns,
            **checkpoint.other_trees,
        }
        trees = {name: tree for name, tree in trees.items() if tree}  # Orbax refuses an empty tree.
        state = checkpoint.state | {"in_flight": index, "optimizer": _shapes(checkpoint.optimizer)}
        self.save(checkpoint.in_flight.version, trees, state, background=background)

    def load_policy(
        self, step: int, params: dict[str, Any], optimizer: dict[str, Any]
    ) -> PolicyCheckpoint:
        """Loads a policy's checkpoint into the shardings of the two abstract trees."""
        _, state = self.load(step, {})
        if migration.is_old_checkpoint(state):
            load = functools.partial(self.load, step)
            return PolicyCheckpoint(**migration.load_policy(load, params, optimizer))
        index = state.pop("in_flight")
        if state.pop("optimizer") != _shapes(optimizer):
            raise RljaxError(
                f"{self._path(step)} has another optimizer's state, or another model's. Use the "
                "same."
            )
        abstract: dict[str, Any] = {"params": params}
        if optimizer:
            abstract["optimizer"] = optimizer
        if index["groups"]:
            abstract["in_flight"] = None
        trees, _ = self.load(step, abstract)
        return PolicyCheckpoint(
            params=trees["params"],
            optimizer=trees.get("optimizer", {}),
            in_flight=decode_in_flight(index, trees.get("in_flight", {})),
            state=state,
        )

    def save(
        self, step: int, trees: dict[str, Any], state: dict[str, Any], *, background: bool = False
    ) -> None:
        """Saves named trees of arrays and a JSON state. Every host must call it.

        Args:
            background: return once the arrays are in the host's memory, so that the caller may
                donate or change them. Call `wait` before relying on the checkpoint. A step that
                was saved before is never written in the background.
        """
        self.wait()
        checksums = {name: checksum_of_tree(tree) for name, tree in trees.items()}
        checksums["state"] = [checksum_of_json(state)]
        metadata = {"state": json.dumps(state), "checksums": json.dumps(checksums)}
        earlier = self._paths_by_step()
        path = self._folder / hosts.all_gather(self._free_name(step))[0]
        # Orbax copies all the arrays to the host, and holds the copy until it is written. On a CPU
        # that is a view, and XLA keeps it intact by not reusing the buffer of a donated array.
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._saving(step, earlier))
            self._folder.mkdir(parents=True, exist_ok=True)
            response = ocp.save_checkpointables_async(path, trees, custom_metadata=metadata)
            still_saving = stack.pop_all()

        def finish() -> None:
            # A failed write isn't repeated: its arrays may be gone, and no host can start over
            # alone. TensorStore repeats each request to a bucket by itself.
            with still_saving:
                response.result()

        if path.name != _usual_name(step):
            finish()  # Replacing takes a collective, which only the main thread may start.
            hosts.run_on_all(lambda: self._replace(earlier.get(step, []), path))
        elif background:
            # Orbax's threads meet through JAX's coordination service, and start no collective.
            self._write = _finish_in_background(self._address, finish)
        else:
            finish()

    def wait(self) -> None:
        """Blocks until this object's background save has ended, and raises its error, once.

        Readers wait too, but raise no such error: they find no checkpoint of that step.
        """
        write = self._write
        if write is not None:
            concurrent.futures.wait([write])  # After Ctrl-C here, the next call waits again.
            self._write = None
            write.result()

    def load(self, step: int, abstract: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the trees of arrays that `abstract` names, and the JSON state.

        Args:
            abstract: for each tree to read, the shapes and shardings to read it into, or None to
                read it as it was saved.

        Raises:
            DamagedCheckpointError: a checksum fails.
            StorageError: the files can't be read.
        """
        path = self._path(step)
        # Hosts read arrays together, so one of them can't start over alone.
        once = bool(abstract) and jax.process_count() > 1

        def read() -> tuple[dict[str, Any], dict[str, Any]]:
            if not once:
                # Damage counts only if it is seen twice: bytes can also be corrupted in transit.
                with contextlib.suppress(DamagedCheckpointError):
                    return _read_and_verify(path, abstract)
            return _read_and_verify(path, abstract)

        try:
            return retrying(read, f"read the checkpoint {path}", once=once)
        except StorageError as error:
            raise StorageError(
                f"{error} Every checkpoint is kept. If this one stays unreadable, move it out of "
                f"{self._folder}, and the one before it is used."
            ) from error

    def newest_state(self) -> dict[str, Any]:
        """Returns the JSON state of the newest step in which it isn't damaged, or {}."""
        for step in reversed(self.steps()):
            with contextlib.suppress(DamagedCheckpointError):
                return self.load(step, {})[1]
        return {}

    def fingerprint(self, step: int) -> str:
        """Returns a text that identifies a step's weights, from their saved checksums."""
        path = self._path(step)
        metadata = retrying(lambda: _read_metadata(path), f"read the checkpoint {path}")
        checksums = migration.saved_checksums(metadata.custom_metadata)
        return f"step {step}, {checksum_of_json(checksums.get('params'))}"

    def set_aside(self, step: int) -> None:
        """Marks a damaged checkpoint, so that it is never resumed from, removed or overwritten."""
        path = self._path(step)
        if self._is_remote:
            mark = self._folder / (path.name + _DAMAGE_MARK)
            retrying(lambda: mark.write_text(f"{path.name} failed a checksum.\n"), f"write {mark}")
        else:
            new_path = path.with_suffix(".damaged")
            while new_path.exists():
                new_path = new_path.with_name(new_path.name + "_")
            path.rename(new_path)

    def remove(self, steps: Collection[int]) -> None:
        """Deletes the checkpoints of `steps`."""
        for step, paths in self._paths_by_step().items():
            if step in steps:
                for path in paths:
                    self._remove(path)

    def remove_leftovers(self) -> None:
        """Deletes what interrupted saves and removals have left."""
        names = self._names()
        for name in names:
            path = self._folder / name
            is_unmarked = _CHECKPOINT_NAME.fullmatch(name) and name + _DAMAGE_MARK not in names
            if _LEFTOVER_NAME.fullmatch(name) or (is_unmarked and self._is_unfinished(path)):
                epath.Path(path).rmtree()

    @contextlib.contextmanager
    def _saving(self, step: int, whole_steps: Collection[int]) -> Iterator[None]:
        """Turns any error of a save into a message that says what is left and what to do."""
        try:
            with _orbax_silenced():
                yield
        except Exception as error:
            lines = [f"Saving step {step} in {self._folder} failed: {str(error)[:300]}"]
            if whole_steps:
                lines.append(f"Step {max(whole_steps)} is still whole.")
            lines.append(advice_for(error, "Run the same command again."))
            raise RljaxError("\n".join(lines)) from error

    def _remove(self, path: Any) -> None:
        """Deletes a checkpoint, which stops being listed before any of its contents go."""
        if self._is_remote:
            (path / _COMMIT_FILE).unlink()
        else:
            path = path.rename(path.with_suffix(".removed"))
        epath.Path(path).rmtree()

    def _replace(self, old_paths: list[Any], new_path: Any) -> None:
        """Removes the earlier saves of a step that has just been saved again."""
        if not hosts.is_first():
            return
        for path in old_paths:
            self._remove(path)
        usual_name = new_path.name.partition("-")[0]
        if not self._is_remote and not {usual_name, usual_name + _DAMAGE_MARK} & self._names():
            new_path.rename(self._folder / usual_name)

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
            match = _CHECKPOINT_NAME.fullmatch(name)
            path = self._folder / name
            if match and name + _DAMAGE_MARK not in names and self._is_committed(path):
                paths.setdefault(int(match[1]), []).append(path)
        return paths

    def _free_name(self, step: int) -> str:
        """Returns the first of step_N, step_N-2, step_N-3, ... that is unused."""
        taken = {name.removesuffix(_DAMAGE_MARK) for name in self._names()}
        usual_name = _usual_name(step)
        numbered = (f"{usual_name}-{number}" for number in itertools.count(2))
        return next(name for name in itertools.chain([usual_name], numbered) if name not in taken)

    def _names(self) -> set[str]:
        """Lists the folder, once no write is under way in it. A failed listing raises an error."""
        if write := _background_writes.get(self._address):
            concurrent.futures.wait([write])

        def list_folder() -> set[str]:
            if self._is_remote:
                return {path.name for path in self._folder.glob("step_*")}
            try:
                return set(os.listdir(self._folder))  # Path.glob would hide a lack of permission.
            except (FileNotFoundError, NotADirectoryError):
                return set()

        return retrying(list_folder, f"list {self._folder}")

    def _is_committed(self, path: Any) -> bool:
        if not self._is_remote:
            return True  # On a disk, only a whole checkpoint has a checkpoint's name.

        def has_commit_file() -> bool:
            try:
                (path / _COMMIT_FILE).read_bytes()  # `exists` may answer False on any error.
            except FileNotFoundError:
                return False
            return True

        return retrying(has_commit_file, f"read {path / _COMMIT_FILE}")

    def _is_unfinished(self, path: Any) -> bool:
        """Whether a save in a bucket was cut short. Two different requests must agree on that."""
        return not self._is_committed(path) and not (path / _COMMIT_FILE).exists()


def _usual_name(step: int) -> str:
    return f"step_{step:06d}"


def _shapes(arrays: dict[str, Any]) -> dict[str, list[int]]:
    return {name: list(array.shape) for name, array in arrays.items()}


def _finish_in_background(
    address: str, finish: Callable[[], None]
) -> concurrent.futures.Future[None]:
    """Calls `finish` in a thread, and lists the folder in `_background_writes` until it returns."""
    write = concurrent.futures.Future[None]()

    def run() -> None:
        try:
            try:
                finish()
            finally:
                del _background_writes[address]
        except BaseException as error:
            write.set_exception(error)
        else:
            write.set_result(None)

    _background_writes[address] = write
    threading.Thread(target=run, name="rljax-checkpoint", daemon=True).start()
    return write


def _wait_for_background_writes() -> None:
    concurrent.futures.wait(list(_background_writes.values()))


# A program may end in the middle of a trainer's loop. `atexit` would be too late to finish the
# write, because Python has by then shut down the thread pools that Orbax writes with.
threading._register_atexit(_wait_for_background_writes)  # type: ignore[attr-defined]


def _read_and_verify(path: Any, abstract: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Makes one attempt to read a checkpoint, and compares what it got with the checksums."""
    metadata = _read_metadata(path)
    checksums = migration.saved_checksums(metadata.custom_metadata)
    state_text = metadata.custom_metadata["state"]
    if checksums and checksums["state"] != [_checksum_of_text(state_text)]:
        raise _damage_error(path, "the checksum of its state doesn't match.")
    state = json.loads(state_text)
    with _reading(path):
        trees = ocp.load_checkpointables(path, abstract) if abstract else {}
    if migration.is_old_checkpoint(state):
        migration.verify_arrays(path, trees)
        return trees, state
    for name in abstract:
        if checksum_of_tree(trees[name]) == checksums[name]:
            continue
        if metadata.metadata[name] is None:  # Orbax gives None for metadata that it failed to read.
            raise ValueError(f"the metadata of its {name} can't be read")
        if _dtypes(trees[name]) != _dtypes(metadata.metadata[name]):  # Orbax has converted them.
            raise RljaxError(f"{path} holds its {name} in another dtype. Use the same.")
        raise _damage_error(path, f"the checksum of its {name} doesn't match.")
    return trees, state


def _read_metadata(path: Any) -> Any:
    with _reading(path):
        metadata: Any = ocp.checkpointables_metadata(path)
    if "state" not in (metadata.custom_metadata or {}):
        raise ValueError("its _CHECKPOINT_METADATA is empty or missing")
    return metadata


def _dtypes(tree: Any) -> list[str]:
    return [str(leaf.dtype) for leaf in jax.tree.leaves(tree)]


def _damage_error(path: Any, proof: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"The checkpoint {path} is damaged: {proof}")


@contextlib.contextmanager
def _reading(path: Any) -> Iterator[None]:
    """Raises the error that Orbax has wrapped, or DamagedCheckpointError for a failed check."""
    try:
        with _orbax_silenced():
            yield
    except Exception as error:
        # Orbax blames an "incompatible handler" for anything, even a 503 or Ctrl-C.
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        if failed_check := _FAILED_CHECK.search(str(cause)):
            raise _damage_error(path, f"TensorStore reports {failed_check[0]!r}.") from error
        raise cause from None


@contextlib.contextmanager
def _orbax_silenced() -> Iterator[None]:
    """Hides Orbax's logs, which have a traceback for each error that it also raises."""

    # Each use has a filter of its own, since a background write and a read may end in any order.
    def is_critical(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.CRITICAL

    loggers = [logging.getLogger(name) for name in ("absl", "asyncio")]
    for logger in loggers:
        logger.addFilter(is_critical)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(is_critical)


def encode_in_flight(state: SchedulerState) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Returns the groups in flight as a JSON index, and one array for each per-token column.

    An array joins that column of all the responses, and the index gives their lengths.
    """
    pieces: dict[str, list[np.ndarray]] = defaultdict(list)

    def encode_response(response: Response) -> dict[str, Any]:
        columns = response.columns if len(response) else {}  # Orbax refuses an empty array.
        for name, column in columns.items():
            pieces[name].append(column)
        entry = {
            "length": len(response),
            "columns": list(columns),
            "finished": response.finished,
            "truncated": response.truncated,
        }
        if episode := response.episode:  # A tool call may finish while this is being written.
            entry["episode"] = episode._replace(results=episode.results.copy())._asdict()
        return entry

    def encode_group(group: Group) -> dict[str, Any]:
        prompt = group.prompt
        pieces[_PROMPT_IDS].append(np.array(prompt.token_ids, np.int32))
        entry: dict[str, Any] = {
            "task": prompt.task,
            "row": prompt.row,
            "length": len(prompt.token_ids),
        }
        if group.prompt_experts is not None and len(group.prompt_experts):
            pieces[_PROMPT_EXPERTS].append(group.prompt_experts)
            entry["experts"] = len(group.prompt_experts)
        return {
            "number": group.number,
            "prompt": entry,
            "responses": [encode_response(response) for response in group.responses],
        }

    index = {**state._asdict(), "groups": [encode_group(group) for group in state.groups]}
    return index, {name: np.concatenate(arrays) for name, arrays in pieces.items()}


def decode_in_flight(index: dict[str, Any], arrays: dict[str, np.ndarray]) -> SchedulerState:
    """Rebuilds the groups in flight from what `encode_in_flight` returned."""
    offsets: dict[str, int] = defaultdict(int)

    def read_next(name: str, length: int) -> np.ndarray:
        start = offsets[name]
        offsets[name] += length
        return arrays[name][start : start + length].copy()

    def decode_response(entry: dict[str, Any]) -> Response:
        columns = {name: read_next(name, entry["length"]) for name in entry["columns"]}
        return Response(
            columns=Response().columns | columns,
            finished=entry["finished"],
            truncated=entry["truncated"],
            episode=Episode(**entry["episode"]) if "episode" in entry else None,
        )

    def decode_group(entry: dict[str, Any]) -> Group:
        token_ids = read_next(_PROMPT_IDS, entry["prompt"]["length"]).tolist()
        prompt = Prompt(entry["prompt"]["task"], entry["prompt"]["row"], token_ids)
        responses = [decode_response(response) for response in entry["responses"]]
        group = Group(entry["number"], prompt, responses)
        if rows := entry["prompt"].get("experts"):
            group.prompt_experts = read_next(_PROMPT_EXPERTS, rows)
        return group

    groups = [decode_group(entry) for entry in index["groups"]]
    return SchedulerState(**index)._replace(groups=groups)


def checksum_of_tree(tree: Any) -> list[int]:
    """Returns a checksum of each array's values, which Orbax doesn't keep.

    An array on devices is summed there, and has the same checksum under any sharding.
    """
    checksums = []
    for array in jax.tree.leaves(tree):
        if isinstance(array, jax.Array):
            # Each is read at once, since a mesh of CPUs deadlocks with dozens of programs queued.
            checksums.append(int(_checksum_on_devices(array).addressable_data(0)))
        else:
            checksums.append(zlib.crc32(np.ascontiguousarray(array).data))
    return checksums


def checksum_of_json(value: Any) -> int:
    """Returns the CRC-32 of a value's JSON text."""
    return _checksum_of_text(json.dumps(value))


def _checksum_of_text(text: str) -> int:
    return zlib.crc32(text.encode())


@jax.jit
def _checksum_on_devices(array: jax.Array) -> jax.Array:
    """Sums a hash of each value and its index, so that swapped values change the sum too."""
    if array.dtype == bool:
        array = array.astype(jnp.uint8)
    unsigned = jnp.dtype(f"uint{8 * min(array.dtype.itemsize, 4)}")
    bits = jax.lax.bitcast_convert_type(array, unsigned).astype(jnp.uint32)
    for axis in range(bits.ndim):
        indices = jax.lax.broadcasted_iota(jnp.uint32, bits.shape, axis)
        bits += indices * np.uint32(_ODD_MULTIPLIERS[axis % len(_ODD_MULTIPLIERS)])
    return jnp.sum((bits ^ (bits >> 15)) * np.uint32(_ODD_MULTIPLIERS[0]), dtype=jnp.uint32)
