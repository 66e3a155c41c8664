"""Multi-host runs through jax.distributed: joining the other hosts, and exchanging values.

Every host runs the same code and makes the same decisions. What only one of them knows, such as a
reward or a signal, is exchanged through this module, so each host must call these functions in the
same order.
"""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rljax import buckets
from rljax.config.fields import HostsConfig
from rljax.devices import process, sharding
from rljax.errors import RljaxError

_JOINING_SECONDS = 300  # The default wait for the other hosts, which start at different times.

_message_mesh: ContextVar[Mesh | None] = ContextVar("message_mesh", default=None)


def connect(config: HostsConfig) -> None:
    """Sets JAX up, and joins the other hosts if there are any. Call it before using a device."""
    joins = bool(config.coordinator or config.detect)
    # JAX writes its cache from the first host alone, which would then run ahead of the others.
    process.set_up_jax(keeps_programs=not (joins or jax.distributed.is_initialized()))
    if jax.distributed.is_initialized():
        return
    if not joins:
        if jax.process_count() > 1:
            raise RljaxError(
                f"These devices belong to {jax.process_count()} hosts, as on a TPU pod. "
                "Run the same command on each, with --config.hosts.detect."
            )
        return
    options: dict[str, Any] = {"local_device_ids": _slurm_task_gpus()}
    if config.coordinator:
        options = {
            "coordinator_address": config.coordinator,
            "coordinator_bind_address": config.coordinator,  # JAX's default is every interface.
            "num_processes": config.count,
            "process_id": config.index,
            "cluster_detection_method": "deactivate",  # Detection asks cloud metadata servers.
        }
    is_default_timeout = config.timeout == HostsConfig.timeout
    jax.config.update("jax_enable_preemption_service", False)  # The run handles SIGTERM itself.
    try:
        jax.distributed.initialize(
            initialization_timeout=_JOINING_SECONDS if is_default_timeout else config.timeout,
            heartbeat_timeout_seconds=config.timeout,
            shutdown_timeout_seconds=config.timeout,
            **options,
        )
    except (RuntimeError, ValueError) as error:
        raise RljaxError(f"Can't join the other hosts: {error} Check the hosts.* flags.") from error


def is_first() -> bool:
    """Returns whether this is the first host, which writes the run's files."""
    return jax.process_index() == 0


def owns(number: int) -> bool:
    """Returns whether piece `number` of some work falls to this host, by round robin."""
    return number % jax.process_count() == jax.process_index()


def all_gather(value: Any) -> list[Any]:
    """Returns every host's `value`, in the hosts' order. A value must be JSON-serializable."""
    if jax.process_count() == 1:
        return [value]
    text = json.dumps(value).encode()
    padded = text.ljust(buckets.round_up_by_doubling(4096, max_over_hosts(len(text))))
    gathered = _gather_array(np.frombuffer(padded, np.uint8))
    return [json.loads(row.tobytes()) for row in gathered]


def max_over_hosts(number: int) -> int:
    """Returns the largest of the hosts' numbers."""
    if jax.process_count() == 1:
        return number
    return int(_gather_array(np.array(number, np.int32)).max())


def is_true_on_any(condition: bool) -> bool:
    """Returns whether the condition holds on some host."""
    return bool(max_over_hosts(condition))


@contextlib.contextmanager
def messages_over(mesh: Mesh) -> Iterator[None]:
    """Sends this thread's messages to other hosts over these devices, and not over all.

    Two threads that shared a device could reach it in another order on each host, and deadlock.
    """
    token = _message_mesh.set(mesh)
    try:
        yield
    finally:
        _message_mesh.reset(token)


def run_on_all(work: Callable[[], Any]) -> list[Any]:
    """Calls `work` on every host, and returns all the results.

    If it raises RljaxError on one host, every host raises, so that none is left waiting.
    """
    try:
        result = work()
    except RljaxError as error:
        all_gather([None, f"Host {jax.process_index()}: {error}"])
        raise
    results, messages = zip(*all_gather([result, None]), strict=True)
    for message in messages:
        if message:
            raise RljaxError(message)
    return list(results)


def fetch(arrays: Any) -> Any:
    """Returns a tree of arrays as whole NumPy arrays on every host, however they are sharded."""
    return jax.tree.map(_fetch_array, arrays)


def _gather_array(array: np.ndarray) -> np.ndarray:
    """Returns every host's array, stacked in the hosts' order."""
    mesh = _message_mesh.get()
    devices = list(mesh.devices.flat) if mesh is not None else jax.devices()
    devices = sorted(devices, key=lambda device: device.process_index)
    by_host = Mesh(np.array(devices).reshape(jax.process_count(), -1), ("hosts", "local"))
    stacked = jax.make_array_from_callback(
        (jax.process_count(), *array.shape),
        NamedSharding(by_host, PartitionSpec("hosts")),
        lambda index: array[None],
    )
    return _fetch_array(stacked)


def _fetch_array(array: jax.Array) -> np.ndarray:
    if not array.is_fully_addressable:
        assert isinstance(array.sharding, NamedSharding)
        on_every_device = array.sharding.update(spec=PartitionSpec())
        array = sharding.converter(array.dtype, on_every_device)(array)
    # JAX's `process_allgather` waits for one local device only. On a CPU, the next program of
    # another device could then overtake the gather, and be paired with the other hosts' gather.
    return np.asarray(jax.block_until_ready(array))


def _slurm_task_gpus() -> list[int] | None:
    """Returns this Slurm task's share of its node's GPUs, or None to leave the choice to JAX.

    Left to itself, JAX gives each of Slurm's tasks one GPU, however many the node has.
    """
    variables = os.environ
    if "SLURM_LOCALID" not in variables or "JAX_LOCAL_DEVICE_IDS" in variables:
        return None
    visible = variables.get("CUDA_VISIBLE_DEVICES")
    gpus = len(visible.split(",")) if visible else int(variables.get("SLURM_GPUS_ON_NODE", 0))
    nodes = variables.get("SLURM_STEP_NUM_NODES") or variables.get("SLURM_NNODES", "1")
    tasks = int(variables.get("SLURM_NTASKS", "1")) // int(nodes)
    if tasks <= 1 or gpus < tasks or "SLURM_GPUS_PER_TASK" in variables:
        return []  # The task takes every GPU that it can see.
    if gpus % tasks:
        raise RljaxError(
            f"A node's {gpus} GPUs can't be shared by {tasks} tasks. Run one task on each."
        )
    first = int(variables["SLURM_LOCALID"]) * (gpus // tasks)
    return list(range(first, first + gpus // tasks))
