"""GFPO's filter: which of a group's responses the advantage function reads."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from fastdigest import TDigest

from rljax import advantages
from rljax.config import SelectionConfig
from rljax.training.shaping import Shaped

Digest = dict[str, Any] | None  # A t-digest of every group's mean reward so far, as JSON.

METRICS: dict[str, Callable[[Shaped], np.ndarray]] = {
    "shortest": lambda shaped: -shaped.lengths,
    "token_efficiency": lambda shaped: shaped.total / shaped.lengths,
}
_KEPT_BY_QUARTILE = np.array([1, 1, 0.75, 0.5])  # From the hardest: 8, 8, 6 and 4 for k = 8.
_ROUNDING = 1e-6

_select = jax.jit(advantages.select)


def apply(
    groups: Sequence[Shaped], config: SelectionConfig, digest: Digest, steps_done: int
) -> tuple[list[Shaped], Digest]:
    if not config.metric:
        return list(groups), digest
    counts = np.full(len(groups), config.keep)
    if config.adaptive:
        means = np.array(
            [g.total[g.selected].mean() if g.selected.any() else np.nan for g in groups]
        )
        adapted, digest = adaptive_counts(means, config.keep, digest)
        counts = adapted if steps_done >= config.warmup_steps else counts
    filtered = []
    for shaped, count in zip(groups, counts, strict=True):
        scores = METRICS.get(config.metric, _users_metric)(shaped)
        keep = _select(np.where(shaped.selected, scores, np.nan)[None], count)
        filtered.append(shaped._replace(selected=np.asarray(keep)[0]))
    return filtered, digest


def _users_metric(shaped: Shaped) -> np.ndarray:
    return shaped.scored.metric


def adaptive_counts(means: np.ndarray, keep: int, digest: Digest) -> tuple[np.ndarray, Digest]:
    """Adds the groups' mean rewards to the digest, and then gives each group its k.

    The digest is rebuilt from JSON each time, so a resumed run has the very same one.
    """
    sketch = TDigest.from_dict(digest) if digest else TDigest()
    sketch.batch_update(means[~np.isnan(means)].tolist())
    if sketch.is_empty():
        return np.full(len(means), keep), None
    quartiles = np.array(sketch.quantile_vec([0.25, 0.5, 0.75]))
    # A mean equal to a quartile goes to the harder bucket.
    buckets = np.sum(means[:, None] > quartiles + _ROUNDING * np.abs(quartiles), axis=1)
    return np.maximum(np.ceil(keep * _KEPT_BY_QUARTILE[buckets]), 2).astype(int), sketch.to_dict()
