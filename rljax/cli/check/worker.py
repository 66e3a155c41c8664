"""The process of one check: python -m rljax.cli.check.worker MODULE:FUNCTION ARGUMENT FILE."""

import dataclasses
import faulthandler
import importlib
import io
import json
import logging
import os
import signal
import sys
import traceback
from pathlib import Path
from typing import Any

import jax

from rljax.cli.check.results import CheckFailed, Finding
from rljax.devices import hardware, process
from rljax.errors import RljaxError

_SHOWN_FRAMES = 4
_ACCELERATOR_FILES = ("/dev/nvidiactl", "/dev/accel0")


def describe_devices() -> Finding:
    """Its figures tell the runner which checks apply."""
    _start_jax()
    devices = hardware.detect()
    kinds = [device.device_kind for device in jax.local_devices()]
    if jax.process_count() > 1:
        raise CheckFailed(f"These devices belong to {jax.process_count()} hosts. It checks one.")
    operations = {"gpu": ["packed", "paged", "grouped", "recurrent"], "portable": []}
    operations["tpu"] = operations["gpu"][:-1]
    host = {
        "platform": devices.platform,
        "devices": kinds,
        "memory_bytes": devices.memory_bytes,
        "kernels": operations["gpu" if devices.is_cpu else devices.kernels],
    }
    detail = f"{len(kinds)} × {kinds[0]}, in {devices.compute_dtype}"
    if devices.is_cpu:
        detail += ". JAX sees no GPU or TPU, so the models are tiny and the kernels interpreted."
    else:
        detail += f", with {devices.memory_bytes / 2**30:.1f} GiB each for JAX"
    return Finding(detail, host)


def _start_jax() -> None:
    """Fails if JAX doesn't find the host's accelerator. JAX itself only logs why."""
    log = io.StringIO()
    logging.getLogger("jax").addHandler(logging.StreamHandler(log))
    asked = os.environ.get("JAX_PLATFORMS")
    try:
        is_cpu = jax.default_backend() == "cpu"
    except AssertionError:
        raise CheckFailed(f"JAX finds no device for JAX_PLATFORMS={asked}.") from None
    if is_cpu and not asked and any(map(os.path.exists, _ACCELERATOR_FILES)):
        raise CheckFailed(
            "This host has a GPU or a TPU, but JAX runs on the CPU. Install rljax with its cuda or "
            f"tpu extra, or set JAX_PLATFORMS=cpu to check the CPU.\n{log.getvalue()[-1200:]}"
        )


def run(function: str, argument: str) -> dict[str, Any]:
    module, _, name = function.partition(":")
    try:
        process.set_up_jax()
        check = getattr(importlib.import_module(f"rljax.cli.check.{module}"), name)
        finding = check(argument) if argument else check()
    except (CheckFailed, RljaxError) as failure:
        return {"ok": False, "detail": str(failure)}
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)[-_SHOWN_FRAMES:]
        places = ", ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames)
        return {"ok": False, "detail": f"{type(error).__name__} at {places}: {error}"}
    return {"ok": True, "platform": jax.default_backend(), **dataclasses.asdict(finding)}


if __name__ == "__main__":
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)
    Path(sys.argv[3]).write_text(json.dumps(run(sys.argv[1], sys.argv[2])))
