import collections
import functools
import gc
import importlib.metadata
import os
import sys
import tempfile
import time
from pathlib import Path

import pytest

# Set before JAX is imported, and inherited by the processes that tests start.
os.environ.update(JAX_PLATFORMS="cpu", HF_HUB_DISABLE_TELEMETRY="1")
os.environ["JAX_NUM_CPU_DEVICES"] = os.environ.get("RLJAX_TEST_DEVICES", "4")
# Small models spend their time compiling, not running. `tiny.optimized` is for the other cases.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
_flags = "--xla_backend_optimization_level=1"
if importlib.metadata.version("jaxlib").startswith("0.10."):
    _flags += " --xla_cpu_use_fusion_emitters=false"  # Later versions have only the slower kind.
    _flags += " --xla_llvm_disable_expensive_passes=true --xla_cpu_parallel_codegen_split_count=1"
    # Programs for GPUs are never run, and what the tests read of them is decided before ptxas.
    _flags += " --xla_gpu_disable_gpuasm_optimizations=true"
os.environ.setdefault("XLA_FLAGS", _flags)
# The tests' processes reuse each other's compiled programs, and leave the user's cache alone.
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    _compiled = tempfile.TemporaryDirectory(prefix="rljax-tests-")
    os.environ["JAX_COMPILATION_CACHE_DIR"] = _compiled.name
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
# Lowering would otherwise record a Python stack for each operation, for profilers to show.
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
# The other test processes need the cores on which these libraries' idle threads would spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Tracing makes objects by the million, and Python would search them for cycles every 700.
gc.set_threshold(200_000)

from tests import processes  # noqa: E402  It copies the environment as it is imported.

# Each worker takes whole files. Starting with the longest lets the workers end together.
LONG_FILES = [
    "devices/test_h100.py",
    "training/test_endurance.py",  # It collects garbage, which is quick while a worker is new.
    "models/test_families.py",
    "cli/test_check.py",
    "docs/test_notebooks.py",
    "devices/test_full_size.py",
    "models/test_kernels.py",
    "experiments/test_benchmark.py",
    "devices/test_one_device.py",
    "experiments/test_lab.py",
    "training/test_asynchronous.py",
    "docs/test_method_examples.py",
    "models/test_quantization.py",
    "devices/test_asynchronous_hosts.py",
    "devices/test_split_on_h100s.py",
    "devices/test_long_sequences.py",
    "rollout/test_jetstream.py",
    "checkpoints/test_resume.py",
    "docs/test_manual.py",
    "training/test_trainer.py",
    "tools/test_training.py",
    "devices/test_hosts.py",
    "models/test_against_transformers.py",
    "devices/test_meshes.py",
    "training/test_report.py",
    "docs/test_examples.py",
    "checkpoints/test_faults.py",
    "devices/test_gpu_kernels.py",
    "learner/test_float16.py",
    "learner/test_router_replay.py",
]


@pytest.hookimpl(tryfirst=True)  # Before -m selects tests by their marks.
def pytest_collection_modifyitems(items):
    """Marks the cases after a test's `quick_cases` as heavy, and puts the long files first."""
    cases_so_far = collections.Counter()
    for item in items:
        if quick_cases := item.get_closest_marker("quick_cases"):
            cases_so_far[item.function] += 1
            if cases_so_far[item.function] > quick_cases.args[0]:
                item.add_marker(pytest.mark.heavy)

    places = {Path(__file__).parent / name: place for place, name in enumerate(LONG_FILES)}
    items.sort(key=lambda item: places.get(item.path, len(places)))


def pytest_itemcollected(item):
    item.runtest = functools.partial(processes.call_with_stack_room, item.runtest)


def pytest_sessionfinish():
    gc.freeze()  # Or pytest and then Python would search every traced program for cycles.


@pytest.fixture(autouse=True)
def room_for_programs():
    """Each compiled program maps memory, and XLA crashes at Linux's limit of 65,530 mappings."""
    began = time.monotonic()
    yield
    if time.monotonic() - began < 1:  # It compiled little, and reading the list takes 0.1 s.
        return
    maps = Path("/proc/self/maps")
    if "jax" in sys.modules and maps.exists() and maps.read_bytes().count(b"\n") > 45_000:
        sys.modules["jax"].clear_caches()
        gc.collect()


@pytest.fixture(autouse=True)
def untrimmed_heap(request, monkeypatch):
    """A run trims the heap at each phase, which in a worker's old heap outlasts a tiny step."""
    if not request.node.get_closest_marker("measures_memory"):
        monkeypatch.setattr("rljax.devices.process.return_freed_memory", lambda **_: None)


@pytest.fixture(autouse=True)
def fast_startup(request, monkeypatch):
    """The Python processes that a slow test starts can't import torch, which takes seconds."""
    if request.node.get_closest_marker("slow"):
        folder = Path(__file__).with_name("fast_startup")
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


@pytest.fixture(scope="session")
def public_data():
    """The folder of public data sets (GSM8K, MATH, ...) named by RLJAX_TEST_DATA."""
    folder = os.environ.get("RLJAX_TEST_DATA")
    if not folder:
        pytest.skip("RLJAX_TEST_DATA does not name a folder of public data sets")
    return Path(folder)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """The folder of a small random Llama."""
    from tests import tiny

    return tiny.write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def hybrid(tmp_path_factory):
    """The folder of a small random Qwen3.5, with two recurrent layers and one of attention."""
    from tests import tiny

    return tiny.write_hybrid(tmp_path_factory.mktemp("hybrid"))
