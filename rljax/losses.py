"""Policy losses: pure functions of [B, T] token log-probs.

A surrogate returns a loss for each token, and `aggregate` reduces it. Below, ρ is
exp(logprobs − old_logprobs), with the exponent held within ±20. A NaN input gives a NaN loss at
its own token only, with a finite gradient, so whatever lies under the mask is harmless. No gradient
flows through old or reference log-probs, or through advantages.

A row holds one response. To pack several into a row, pass `segment_ids`: [B, T] integers in
[0, T], equal within a response.
"""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from rljax.advantages import moments

__all__ = ["aggregate", "cispo", "gspo", "kl", "mastered_tokens", "ppo_clip", "value_clip"]

AGGREGATIONS = ("token", "sequence", "constant")
KL_ESTIMATORS = ("k1", "k2", "k3")
_MAX_LOG_RATIO = 20.0


def ppo_clip(
    logprobs: ArrayLike,
    old_logprobs: ArrayLike,
    advantages: ArrayLike,
    *,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    dual_clip: float | None = None,
) -> jax.Array:
    """Computes PPO's clipped surrogate loss for each token.

    loss = −min(ρ·A, clip(ρ, 1 − clip_low, 1 + clip_high)·A), with ρ = π / π_old.
    Sources: arXiv 1707.06347 (PPO), 2503.14476 (clip-higher), 1912.09729 (dual clip).

    Args:
        logprobs: [B, T], under the policy that is trained.
        old_logprobs: [B, T], under the policy before the update.
        advantages: [B] or [B, T].
        clip_low: how far ρ may fall below 1.
        clip_high: how far ρ may rise above 1.
        dual_clip: if it is c, the loss is at most −c·A where A < 0.

    Returns:
        [B, T], each token's loss.
    """
    log_ratio = _difference(logprobs, old_logprobs)
    advantages = jax.lax.stop_gradient(_per_token(advantages, log_ratio, "advantages"))
    ratio = _ratio(log_ratio)
    gain = jnp.nan_to_num(advantages)
    # Each side is a `where`, since `minimum` would halve the gradient at a tie.
    ratio = jnp.where((gain > 0) & (ratio > 1 + clip_high), 1 + clip_high, ratio)
    ratio = jnp.where((gain < 0) & (ratio < 1 - clip_low), 1 - clip_low, ratio)
    if dual_clip is not None:
        ratio = jnp.where((gain < 0) & (ratio > dual_clip), dual_clip, ratio)
    return _restore_nan(-ratio * gain, log_ratio, advantages)


def gspo(
    logprobs: ArrayLike,
    old_logprobs: ArrayLike,
    advantages: ArrayLike,
    mask: ArrayLike,
    *,
    clip_low: float = 3e-4,
    clip_high: float = 4e-4,
    segment_ids: ArrayLike | None = None,
) -> jax.Array:
    """Computes GSPO's loss for each token: `ppo_clip`, with one ratio for a whole response.

    ρ = exp(the mean of log π − log π_old over the response's tokens). Each token's gradient flows
    through that token's log-prob (the paper's GSPO-token), which gives GSPO's gradient when a
    response has one advantage. Source: arXiv 2507.18071.

    Args:
        logprobs: [B, T], under the policy that is trained.
        old_logprobs: [B, T], under the policy before the update.
        advantages: [B] or [B, T].
        mask: [B, T], the tokens that the mean is over.
        clip_low: how far ρ may fall below 1.
        clip_high: how far ρ may rise above 1.
        segment_ids: [B, T], for packed rows.

    Returns:
        [B, T], each token's loss.
    """
    log_ratio = _difference(logprobs, old_logprobs)
    mask = _as_mask(mask, log_ratio)
    log_ratio = jnp.where(mask, log_ratio, 0.0)
    response_log_ratio = jax.lax.stop_gradient(_response_mean(log_ratio, mask, segment_ids))
    # This has the response's value, and the token's gradient.
    log_ratio = response_log_ratio + (log_ratio - jax.lax.stop_gradient(log_ratio))
    return ppo_clip(
        log_ratio, jnp.zeros_like(log_ratio), advantages, clip_low=clip_low, clip_high=clip_high
    )


def cispo(
    logprobs: ArrayLike,
    old_logprobs: ArrayLike,
    advantages: ArrayLike,
    *,
    clip_low: float = 1.0,
    clip_high: float = 4.0,
) -> jax.Array:
    """Computes CISPO's loss for each token, which clips the ratio but keeps every gradient.

    loss = −stop_gradient(clip(ρ, 1 − clip_low, 1 + clip_high))·A·log π, with ρ = π / π_old.
    Source: arXiv 2506.13585.

    Args:
        logprobs: [B, T], under the policy that is trained.
        old_logprobs: [B, T], under the policy before the update.
        advantages: [B] or [B, T].
        clip_low: how far ρ may fall below 1.
        clip_high: how far ρ may rise above 1.

    Returns:
        [B, T], each token's loss.
    """
    log_ratio = _difference(logprobs, old_logprobs)
    advantages = jax.lax.stop_gradient(_per_token(advantages, log_ratio, "advantages"))
    weight = jax.lax.stop_gradient(jnp.clip(_ratio(log_ratio), 1 - clip_low, 1 + clip_high))
    loss = -weight * jnp.nan_to_num(advantages) * jnp.nan_to_num(_tokens(logprobs, "logprobs"))
    return _restore_nan(loss, log_ratio, advantages)


def value_clip(
    values: ArrayLike, old_values: ArrayLike, returns: ArrayLike, *, clip: float = 0.5
) -> jax.Array:
    """Computes a critic's clipped value loss for each token.

    loss = ½·max((V − R)², (clip(V, V_old − `clip`, V_old + `clip`) − R)²).
    Source: arXiv 2005.12729.

    Args:
        values: [B, T], the critic's values V. Only these have a gradient.
        old_values: [B, T], its values before the update.
        returns: [B, T], the targets R.
        clip: how far V may move from V_old.

    Returns:
        [B, T], each token's loss.
    """
    given = {"values": values, "old_values": old_values, "returns": returns}
    arrays = [moments.as_float32(array, name, "B", "T") for name, array in given.items()]
    if len(shapes := {array.shape for array in arrays}) > 1:
        raise ValueError(f"values, old_values and returns must have one shape, not {shapes}")
    new, *fixed = map(jnp.nan_to_num, arrays)
    old, target = jax.lax.stop_gradient(fixed)
    unclipped = (new - target) ** 2
    clipped = (jnp.clip(new, old - clip, old + clip) - target) ** 2
    return _restore_nan(0.5 * jnp.where(clipped > unclipped, clipped, unclipped), *arrays)


def kl(logprobs: ArrayLike, ref_logprobs: ArrayLike, estimator: str = "k3") -> jax.Array:
    """Estimates KL(π ‖ π_ref) at each token.

    With d = log π − log π_ref: k1 = d, k2 = d²/2, and k3 = exp(−d) + d − 1, for which d is held
    above −20. Source: Schulman, "Approximating KL Divergence" (2020).

    Args:
        logprobs: [B, T], under the policy that is trained.
        ref_logprobs: [B, T], under the reference model.
        estimator: "k1", "k2" or "k3".

    Returns:
        [B, T], each token's estimate.
    """
    if estimator not in KL_ESTIMATORS:
        raise ValueError(f"estimator must be one of {KL_ESTIMATORS}, not {estimator!r}")
    difference = _difference(logprobs, ref_logprobs)
    d = jnp.nan_to_num(difference)
    if estimator == "k2":
        d = d * d / 2
    elif estimator == "k3":
        d = jnp.maximum(d, -_MAX_LOG_RATIO)
        d = jnp.expm1(-d) + d
    return _restore_nan(d, difference)


def mastered_tokens(
    logprobs: ArrayLike,
    entropy: ArrayLike,
    positive: ArrayLike,
    mask: ArrayLike,
    *,
    threshold: float = 0.99,
    target_entropy: float = 0.2,
    segment_ids: ArrayLike | None = None,
) -> jax.Array:
    """Marks the tokens that UloRL's dynamic masking (DMMPT) leaves out of the loss.

    A token is mastered if its response is positive, its probability is at least `threshold`, and
    its response's mean entropy is below `target_entropy`. Source: arXiv 2507.19766.

    Args:
        logprobs: [B, T].
        entropy: [B, T], the policy's entropy at each token.
        positive: [B] or [B, T], true for the positive responses.
        mask: [B, T], the responses' tokens.
        threshold: the probability from which a token counts as mastered.
        target_entropy: the mean entropy below which a response's mastered tokens are left out.
        segment_ids: [B, T], for packed rows.

    Returns:
        [B, T] booleans. Use them as `aggregate(..., weights=~mastered)`.
    """
    logprobs = _tokens(logprobs, "logprobs")
    mask = _as_mask(mask, logprobs)
    settled = _response_mean(_tokens(entropy, "entropy"), mask, segment_ids) < target_entropy
    confident = logprobs >= jnp.log(threshold)
    return mask & confident & settled & (_per_token(positive, logprobs, "positive") > 0)


def aggregate(
    values: ArrayLike,
    mask: ArrayLike,
    mode: str = "token",
    *,
    weights: ArrayLike | None = None,
    denominator: ArrayLike | None = None,
    max_length: int | None = None,
    segment_ids: ArrayLike | None = None,
    axis_name: moments.AxisName = None,
) -> jax.Array:
    """Reduces [B, T] token losses to a scalar.

    | mode | numerator | denominator | source |
    | --- | --- | --- | --- |
    | token | Σ values | tokens | arXiv 2503.14476 |
    | sequence | Σ each response's token mean | responses | arXiv 2402.03300 |
    | constant | Σ values | responses × `max_length` | arXiv 2503.20783 |

    Args:
        values: [B, T].
        mask: [B, T]. Only its tokens count, and only the responses that have one of them.
        mode: a row of the table.
        weights: [B] or [B, T]. They scale the numerator only.
        denominator: the table's denominator for the whole batch, when this is one micro-batch
            of it. The micro-batches' results then add up to the batch's.
        max_length: needed by "constant", unless `denominator` is given.
        segment_ids: [B, T], for packed rows.
        axis_name: the mapped axis that splits the batch, as under `shard_map`. Every shard then
            gets the whole batch's loss.

    Returns:
        The scalar loss: the numerator over the denominator, or over 1 if the denominator is 0.
    """
    if mode not in AGGREGATIONS:
        raise ValueError(f"mode must be one of {AGGREGATIONS}, not {mode!r}")
    values = _tokens(values, "values")
    mask = _as_mask(mask, values)
    values = jnp.where(mask, values, 0.0)
    if weights is not None:
        values = values * jnp.where(mask, _per_token(weights, values, "weights"), 0.0)
    lengths = jnp.maximum(_response_sum(mask.astype(jnp.float32), segment_ids), 1)
    if denominator is None:
        moments.check_named(axis_name)
        responses = moments.sum_shards(jnp.round(jnp.sum(mask / lengths)), axis_name)
        if mode == "token":
            denominator = moments.sum_shards(jnp.sum(mask), axis_name)
        elif mode == "sequence":
            denominator = responses
        elif max_length is not None:
            denominator = responses * max_length
        else:
            raise ValueError("mode 'constant' needs max_length")
    divisor = jnp.asarray(denominator, jnp.float32)
    numerator = moments.sum_shards(
        jnp.sum(values / lengths if mode == "sequence" else values), axis_name
    )
    return numerator / jnp.where(divisor > 0, divisor, 1.0)


def _response_mean(values: jax.Array, mask: jax.Array, segment_ids: ArrayLike | None) -> jax.Array:
    """Returns, at each token, the masked mean of its response's values."""
    lengths = _response_sum(mask.astype(jnp.float32), segment_ids)
    return _response_sum(jnp.where(mask, values, 0.0), segment_ids) / jnp.maximum(lengths, 1)


def _response_sum(values: jax.Array, segment_ids: ArrayLike | None) -> jax.Array:
    """Returns the sum of each response's values, in a shape that broadcasts to [B, T]."""
    if segment_ids is None:
        return jnp.sum(values, axis=1, keepdims=True)

    def within_row(row: jax.Array, ids: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(row, ids, len(row) + 1)[ids]

    return jax.vmap(within_row)(values, jnp.asarray(segment_ids))


def _tokens(values: ArrayLike, name: str, like: jax.Array | None = None) -> jax.Array:
    array = jnp.asarray(values, jnp.float32)
    if array.ndim != 2 or (like is not None and array.shape != like.shape):
        wanted = "[B, T]" if like is None else list(like.shape)
        raise ValueError(f"{name} must have shape {wanted}, not {list(array.shape)}")
    return array


def _as_mask(mask: ArrayLike, like: jax.Array) -> jax.Array:
    return _tokens(mask, "mask", like) > 0


def _per_token(values: ArrayLike, like: jax.Array, name: str) -> jax.Array:
    array = jnp.asarray(values, jnp.float32)
    if array.shape not in (like.shape[:1], like.shape):
        shapes = f"{list(like.shape[:1])} or {list(like.shape)}"
        raise ValueError(f"{name} must have shape {shapes}, not {list(array.shape)}")
    return array[:, None] if array.ndim == 1 else array


def _difference(logprobs: ArrayLike, others: ArrayLike) -> jax.Array:
    logprobs = _tokens(logprobs, "logprobs")
    others = _tokens(others, "the old or reference log-probs", logprobs)
    return logprobs - jax.lax.stop_gradient(others)


def _ratio(log_ratio: jax.Array) -> jax.Array:
    return jnp.exp(jnp.clip(jnp.nan_to_num(log_ratio), -_MAX_LOG_RATIO, _MAX_LOG_RATIO))


def _restore_nan(loss: jax.Array, *inputs: jax.Array) -> jax.Array:
    """Sets the loss to NaN wherever an input was, which leaves the gradient finite."""
    for values in inputs:
        loss = jnp.where(jnp.isnan(values), jnp.nan, loss)
    return loss
