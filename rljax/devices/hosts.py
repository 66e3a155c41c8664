"""Several hosts, through jax.distributed.

Every host runs the same code and makes the same decisions. What only one of them knows, such as a
reward or a signal, goes through here. Each host must call these functions in the same order.
"""

import contextlib
import json
import os
import signal
import threading
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from rljax import buckets
from rljax.config.fields import HostsConfig
from rljax.devices import process
from rljax.errors import RljaxError

# Several hosts, through jax.distributed.
#
# Every host runs the same code and makes the same decisions. What only one of them knows, such as a
# reward or a signal, goes through here. Each host must call these functions in the same order.

_JOINING_SECONDS = 300  # Hosts start at their own pace.


def connect(config: HostsConfig) -> None:
    """Waits for the other hosts. It must come before JAX first uses a device."""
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
    options: dict[str, Any] = {"local_device_ids": _own_gpus_under_slurm()}
    if config.coordinator:
        options = {
            "coordinator_address": config.coordinator,
            "coordinator_bind_address": config.coordinator,  # JAX's default is every interface.
            "num_processes": config.count,
            "process_id": config.index,
            "cluster_detection_method": "deactivate",  # Or it asks cloud metadata servers.
        }
    jax.config.update("jax_enable_preemption_service", False)  # The run handles SIGTERM itself.
    try:
        jax.distributed.initialize(
            initialization_timeout=_JOINING_SECONDS
            if config.timeout == HostsConfig.timeout
            else config.timeout,
            heartbeat_timeout_seconds=config.timeout,
            shutdown_timeout_seconds=config.timeout,
            **options,
        )
    except (RuntimeError, ValueError) as error:
        raise RljaxError(f"Can't join the other hosts: {error} Check the hosts.* flags.") from error


def _own_gpus_under_slurm() -> list[int] | None:
    """Left to itself, JAX gives each of Slurm's tasks one GPU, however many the node has."""
    variables, visible = os.environ, os.environ.get("CUDA_VISIBLE_DEVICES")
    if "SLURM_LOCALID" not in variables or "JAX_LOCAL_DEVICE_IDS" in variables:
        return None
    gpus = len(visible.split(",")) if visible else int(variables.get("SLURM_GPUS_ON_NODE", 0))
    nodes = variables.get("SLURM_STEP_NUM_NODES") or variables.get("SLURM_NNODES", "1")
    tasks = int(variables.get("SLURM_NTASKS", "1")) // int(nodes)
    if tasks <= 1 or gpus < tasks or "SLURM_GPUS_PER_TASK" in variables:
        return []  # All that it can see are its own.
    if gpus % tasks:
        raise RljaxError(
            f"A node's {gpus} GPUs can't be shared by {tasks} tasks. Run one task on each."
        )
    first = int(variables["SLURM_LOCALID"]) * (gpus // tasks)
    return list(range(first, first + gpus // tasks))


def is_first() -> bool:
    return jax.process_index() == 0


def owns(number: int) -> bool:
    """Whether this host does a numbered piece of the work that is shared out."""
    return number % jax.process_count() == jax.process_index()


def largest(number: int) -> int:
    if jax.process_count() == 1:
        return number
    return int(multihost_utils.process_allgather(np.int32(number)).max())


def share(value: Any) -> list[Any]:
    """Each host's value, which must suit JSON."""
    if jax.process_count() == 1:
        return [value]
    text = json.dumps(value).encode()
    padded = text.ljust(buckets.round_up_by_doubling(4096, largest(len(text))))
    gathered = multihost_utils.process_allgather(np.frombuffer(padded, np.uint8))
    return [json.loads(row.tobytes()) for row in gathered]


def together(work: Callable[[], Any]) -> list[Any]:
    """Each host's result of `work`. If it raises RljaxError on one, it does on all."""
    try:
        result = work()
    except RljaxError as error:
        share([None, f"Host {jax.process_index()}: {error}"])
        raise
    results, faults = zip(*share([result, None]), strict=True)
    if any(faults):
        raise RljaxError(next(filter(None, faults)))
    return list(results)


def fetch(arrays: Any) -> Any:
    """Whole NumPy arrays on every host, however they are sharded."""
    return multihost_utils.process_allgather(arrays, tiled=True)


# Turns Ctrl-C and SIGTERM into a request to stop at the next point where the run can be saved.


_POLL_SECONDS = 0.2


class Interrupted(BaseException):
    """No `except Exception` in a reward function can catch it."""


class StopRequest:
    def __init__(self) -> None:
        self._signal, self._raises = 0, False

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        previous = {s: signal.signal(s, self._receive) for s in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def check(self) -> None:
        """A signal to one host stops them all."""
        if number := largest(self._signal):
            self._signal = number
            raise Interrupted

    def wait_for(self, futures: Collection[Future]) -> None:
        """Returns once they are done on every host, or one has raised on each."""

        def is_waiting() -> bool:
            done, others = wait(futures, _POLL_SECONDS, FIRST_EXCEPTION)
            return bool(others) and not any(future.exception() for future in done)

        while largest(is_waiting()):
            self.check()

    @contextlib.contextmanager
    def at_once(self) -> Iterator[None]:
        """A signal raises wherever the code is, unless other hosts would be left waiting."""
        self._raises = jax.process_count() == 1
        try:
            if self._raises:
                self.check()
            yield
        finally:
            self._raises = False

    def exception(self) -> BaseException:
        """What the signal would have raised, or meant, without us."""
        return KeyboardInterrupt() if self._signal == signal.SIGINT else SystemExit(143)

    def _receive(self, number: int, frame: Any) -> None:
        if self._signal == number == signal.SIGINT:  # A second Ctrl-C doesn't wait.
            raise KeyboardInterrupt
        self._signal = number
        if self._raises:
            raise Interrupted
