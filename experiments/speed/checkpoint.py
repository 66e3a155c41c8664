"""Times a checkpoint's checksums, beside the saving and loading that they are part of."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from experiments import tables
from rljax.checkpoints import store
from rljax.checkpoints.store import Checkpoints
from rljax.cli.check import synthetic
from rljax.errors import unknown_name_error
from rljax.models.weights import abstract_params

_SIZES = {
    "full": {"vocab": 49152, "width": 576, "mlp": 1536, "layers": 30},  # SmolLM2-135M's.
    "tiny": {"vocab": 64, "width": 16, "mlp": 16, "layers": 1},
}


def report(size: str) -> None:
    if size not in _SIZES:
        raise unknown_name_error("size", size, _SIZES)
    spec = synthetic.spec_for(**_SIZES[size], heads=9, kv_heads=3, head_dim=64, qk_norm=False)
    trees = dict.fromkeys(("params", "mu", "nu"), synthetic.random_params(spec))
    abstract = dict.fromkeys(trees, abstract_params(spec.trained, spec.mesh))
    store.checksum_of_tree(trees)  # It compiles once for each shape.
    with tempfile.TemporaryDirectory() as folder:
        checkpoints = Checkpoints(Path(folder))
        total = _seconds(lambda: checkpoints.save(1, trees, {}))
        total += _seconds(lambda: checkpoints.load(1, abstract))
    checksums = 2 * _seconds(lambda: store.checksum_of_tree(trees))  # One to save, one to load.
    transfers = total - checksums
    row = [f"{transfers:.2f} s", f"{checksums:.2f} s", f"{checksums / transfers:.0%}"]
    print(tables.markdown(["saving and loading", "both checksums", "which add"], [row]), flush=True)


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started
