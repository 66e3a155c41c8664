"""The compilation cache, the share of GPU memory and malloc, which are set for a whole process."""

import os
import platform
import re
import subprocess
import sys

import pytest
from jaxlib import xla_client

from rljax.devices import process

PROGRAM = """
import jax, rljax.devices.process
rljax.devices.process._WORTH_CACHING_SECONDS = 0
rljax.devices.process.set_up_jax()
jax.monitoring.register_event_listener(lambda event, **_: print(event))
print("bound", jax.config.values["jax_compilation_cache_max_size"])
print(jax.jit(lambda x: x * 3)(2.0))
"""


def run_program(home, **variables):
    """Runs PROGRAM with `home` as the cache home, and returns JAX's events as it printed them."""
    inherited = {name: value for name, value in os.environ.items() if "CACHE" not in name}
    environment = inherited | {"XDG_CACHE_HOME": str(home)} | variables
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment, text=True)
    assert printed.endswith("6.0\n")
    return printed


@pytest.mark.heavy
def test_a_second_process_reuses_compiled_programs_from_a_bounded_private_cache(tmp_path):
    first = run_program(tmp_path)
    assert "cache_hits" not in first
    assert "bound 4294967296" in first
    cache = tmp_path / "rljax/compiled"
    assert cache.stat().st_mode & 0o077 == 0
    assert "cache_hits" in run_program(tmp_path)

    # An entry that was written while the cache had no bound has no access time.
    (stamp,) = cache.glob("*lambda*-atime")
    stamp.unlink()
    assert "cache_hits" in run_program(tmp_path)
    assert stamp.exists()


@pytest.mark.parametrize("name", ["JAX_COMPILATION_CACHE_DIR", "JAX_ENABLE_COMPILATION_CACHE"])
def test_the_users_cache_settings_are_kept(tmp_path, name):
    value = str(tmp_path / "custom") if name.endswith("DIR") else "false"
    run_program(tmp_path, **{name: value})
    assert not (tmp_path / "rljax").exists()


def test_a_home_that_cannot_be_written_is_no_error(tmp_path):
    (tmp_path / "file").touch()
    assert "cache_misses" not in run_program(tmp_path / "file")


@pytest.mark.parametrize(
    ("variables", "share"),
    [
        ({}, 0.9),
        ({"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.5"}, 0.5),
        ({"XLA_CLIENT_MEM_FRACTION": "0.6"}, 0.6),  # JAX refuses to have both set.
    ],
)
def test_jax_is_asked_for_most_of_a_gpu_unless_the_user_has_set_a_share(
    monkeypatch, variables, share
):
    inherited = {name: value for name, value in os.environ.items() if "MEM_FRACTION" not in name}
    monkeypatch.setattr(os, "environ", inherited | variables)
    process.set_up_jax()
    assert xla_client.generate_pjrt_gpu_plugin_options()["memory_fraction"] == share
    assert process.gpu_share() == share


HEAP_PROGRAM = """
import ctypes, pathlib
from rljax.devices import process
process.reuse_freed_memory()
process.return_freed_memory()
malloc = ctypes.CDLL(None).malloc
malloc.restype = ctypes.c_void_p
print(malloc(2**30) + 2**29)
print(pathlib.Path("/proc/self/smaps").read_text())
"""


@pytest.mark.heavy
@pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or not os.path.exists("/sys/kernel/mm/transparent_hugepage"),
    reason="It needs glibc and Linux's huge pages.",
)
def test_large_arrays_still_get_huge_pages_after_memory_is_returned():
    printed = subprocess.check_output([sys.executable, "-c", HEAP_PROGRAM], text=True)
    address = int(printed.split()[0])
    mappings = re.findall(r"(?ms)^([0-9a-f]+)-([0-9a-f]+) .*?^VmFlags:(.*?)$", printed)
    (flags,) = (flags for start, end, flags in mappings if int(start, 16) <= address < int(end, 16))
    assert "hg" in flags.split()
