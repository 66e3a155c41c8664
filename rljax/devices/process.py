"""Settings of the whole process: JAX's flags, its compilation cache, GPU memory and malloc.

A run changes them when it starts. Importing rljax changes none.
"""

import contextlib
import ctypes
import mmap
import os
import platform
import re
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax

from rljax.errors import RljaxError

# The numbers of two of `mallopt`'s options, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4

_WORTH_CACHING_SECONDS = 0.1
_CACHE_BYTES = 4 * 2**30
_HEAP_AHEAD_BYTES = 2**31
_KEPT_BETWEEN_PHASES_BYTES = 2**29  # About what a small model's update needs beyond its rollout.
_MAX_COMPILING_THREADS = 8  # Each may take a GiB of the host's memory.
_GPU_SHARE_VARIABLES = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")
_GPU_SHARE = 0.9  # JAX would take 0.75. The rest is for CUDA's libraries and for NCCL.


def set_up_jax(*, keeps_programs: bool = True) -> None:
    """Sets JAX's flags for a run. Call it before JAX first uses a device.

    With `keeps_programs`, it turns on the compilation cache, unless the user has configured that.
    """
    ask_for_gpu_share()
    # A CPU then runs programs one at a time, from the calling thread. That keeps several hosts'
    # messages from crossing, and lets `reuse_freed_memory` work. Other devices aren't affected.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    flags = jax.config.values
    if (
        keeps_programs
        and flags["jax_enable_compilation_cache"]
        and flags["jax_compilation_cache_dir"] is None
    ):
        _enable_compilation_cache()


def gpu_share() -> float:
    """Returns the share of a GPU's memory that a run takes: the user's, or 0.9.

    A value that isn't a number is refused here, since JAX would fall back to the CPU.
    """
    for variable in _GPU_SHARE_VARIABLES:
        if text := os.environ.get(variable):
            if not (re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*", text) and float(text) > 0):
                raise RljaxError(f"{variable} must be a share above 0, such as 0.9, not {text!r}.")
            return float(text)
    return _GPU_SHARE


def ask_for_gpu_share() -> None:
    """Sets the share of GPU memory that JAX takes when it starts, unless the user has set one."""
    share = gpu_share()
    if not any(map(os.environ.get, _GPU_SHARE_VARIABLES)):
        os.environ[_GPU_SHARE_VARIABLES[0]] = str(share)


def usable_cores() -> int:
    """Returns the cores that this process may use, which on a cluster may not be all the node's."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def compile_in_parallel(programs: Iterable[jax.stages.Lowered]) -> None:
    """Compiles on several cores, since XLA mostly uses one. A later call finds its program ready.

    Several hosts compile one program at a time, because they tune each program together.
    """
    threads = min(usable_cores(), _MAX_COMPILING_THREADS) if jax.process_count() == 1 else 1
    return_freed_memory()  # The compiler's threads can't use what this one has freed.
    pool = ThreadPoolExecutor(threads)
    try:
        futures = [pool.submit(program.compile) for program in programs]
        for future in futures:
            future.result()
    finally:
        pool.shutdown(cancel_futures=True)
    return_freed_memory()


def reuse_freed_memory() -> None:
    """On a CPU, stops glibc mapping each large array afresh. Page faults took a tenth of a step.

    Each call also returns the free memory, so that one phase's holes don't add to the next one's
    peak. It keeps up to half a GiB at the heap's end, where the next large arrays will lie.

    Call it as a phase begins, and not as one ends. A virtual machine's host may take back pages
    that stay free for a few seconds, and they then cost several times as much to touch again.
    """
    if not _computes_in_glibcs_heap():
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    return_freed_memory(keep_bytes=_KEPT_BETWEEN_PHASES_BYTES)


def return_freed_memory(keep_bytes: int = 0) -> None:
    """On a CPU, gives the heap's free memory back to the system. It changes no setting of malloc.

    It then asks for huge pages ahead of the heap, which are cheap to take again. That is needed
    each time, since the request is lost with the addresses that the heap gives back.

    Args:
        keep_bytes: how much to keep of the free memory at the heap's end.
    """
    if not _computes_in_glibcs_heap():
        return
    libc = ctypes.CDLL(None)
    libc.malloc_trim(ctypes.c_size_t(keep_bytes))
    libc.malloc.restype = ctypes.c_void_p
    size = ctypes.c_size_t(_HEAP_AHEAD_BYTES)
    if block := libc.malloc(size):  # It is never touched, so it takes addresses but no memory.
        libc.madvise(ctypes.c_void_p(block - block % mmap.PAGESIZE), size, mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(block))


def _enable_compilation_cache() -> None:
    """Keeps compiled programs in the user's cache folder, with a bound on their total size."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = os.path.join(home, "rljax", "compiled")
    with contextlib.suppress(OSError):  # With a read-only home, every run compiles.
        os.makedirs(folder, mode=0o700, exist_ok=True)  # What is in it gets executed.
        if os.access(folder, os.W_OK):
            # A bounded cache fails on an entry from before it had a bound, which has no time.
            for entry in Path(folder).glob("*-cache"):
                entry.with_name(entry.name.removesuffix("cache") + "atime").touch()
            jax.config.update("jax_compilation_cache_dir", folder)
            if jax.config.values["jax_compilation_cache_max_size"] == -1:
                jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
            jax.config.update("jax_persistent_cache_min_compile_time_secs", _WORTH_CACHING_SECONDS)


def _computes_in_glibcs_heap() -> bool:
    return jax.default_backend() == "cpu" and platform.libc_ver()[0] == "glibc"
