"""The time of the costliest advantage function."""

import statistics
import timeit
from functools import partial

import jax
import numpy as np

from rljax import advantages


def rdpo_milliseconds() -> float:
    """Returns RDPO's median time once compiled, on four tasks that each lack some rewards."""
    rng = np.random.default_rng(0)
    is_missing_by_task = rng.random((4, 1, 6)) < 0.4
    is_missing = is_missing_by_task[rng.integers(0, 4, 512)]
    rewards = np.where(is_missing, np.nan, rng.random((512, 16, 6), np.float32))
    rdpo = jax.jit(partial(advantages.rdpo, warmup=0))
    state = advantages.init_whitening(6)
    seconds = timeit.repeat(
        lambda: jax.block_until_ready(rdpo(state, rewards)), number=1, repeat=21
    )
    return 1000 * statistics.median(seconds[1:])  # The first call compiles.
