"""The gradient of one packed micro-batch: the surrogate, and the terms that the config adds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rljax import losses
from rljax.config.fields import LossConfig
from rljax.learner import packing
from rljax.learner.packing import Batch
from rljax.learner.surrogate import ARRAYS, Surrogate
from rljax.models.decoder import Decoder
from rljax.models.logprobs import token_logprobs
from rljax.models.spec import ModelSpec
from rljax.models.weights import Params

# The gradient of one packed micro-batch: the surrogate, and the terms that the config adds.

Arrays = dict[str, jax.Array]


class Context(NamedTuple):
    """What all the micro-batches of an update share."""

    denominator: Any
    step: Any  # It counts from 1.
    reference: Params | None
    frozen: Params  # The base model, under LoRA.


class Stats(NamedTuple):
    loss: Any
    logprob_gap: Any  # The largest.
    sums: dict[str, Any]  # Of each metric, over the tokens that the model wrote.

    @classmethod
    def filled(cls, metrics: Sequence[str], value: Any) -> "Stats":
        return cls(value, value, dict.fromkeys(metrics, value))

    def merge(self, other: "Stats") -> "Stats":
        total = jax.tree.map(lambda mine, theirs: mine + theirs, self, other)
        return total._replace(logprob_gap=jnp.maximum(self.logprob_gap, other.logprob_gap))


@dataclass(frozen=True)
class Objective:
    spec: ModelSpec
    loss: LossConfig
    surrogate: Surrogate
    temperature: float
    width: int  # Of the rows that the surrogate sees.
    remat: bool
    scores = ("logprobs", "entropy")

    @property
    def columns(self) -> dict[str, Any]:
        """The dtypes of what a batch must carry."""
        named = ("mask", "sampler_logprobs", "versions", "advantages", "positive")
        return {name: ARRAYS[name] for name in named} | self.surrogate.columns

    @property
    def metrics(self) -> list[str]:
        added = {
            "kl": self.loss.kl_weight,
            "mastered_fraction": self.loss.mask_mastered,
            "importance_capped_fraction": self.loss.importance_cap,
        }
        return [*self.surrogate.metrics, *(name for name, is_on in added.items() if is_on)]

    def score(
        self,
        params: Params,
        batch: Batch,
        totals: Params | None = None,
        *,
        with_entropy: bool = True,
    ) -> Arrays:
        """The [rows, T] log-probs of the targets, and the entropy."""
        decoder = Decoder(self.spec, params, totals=totals)
        states = decoder.packed(batch.tokens, batch.positions, batch.ends, remat=self.remat)
        logprobs, entropy = token_logprobs(
            decoder, states, batch.targets, self.temperature, with_entropy=with_entropy
        )
        return {"logprobs": logprobs, "entropy": entropy}

    def gradient(
        self,
        params: Params,
        context: Context,
        batch: Batch,
        start: jax.Array | None,
        totals: Params | None = None,
    ) -> tuple[Params, Stats]:
        """`start` has the log-probs before the step's first update, or is None if these are they.

        `totals` is as for `Decoder`.
        """
        config, fixed = self.loss, batch.columns | {"token_ids": batch.targets}
        reads_entropy = config.entropy_weight or config.mask_mastered
        with_entropy = bool(reads_entropy) or "entropy" in self.surrogate.names
        if context.reference is not None:
            reference = self.score(context.reference, batch, with_entropy=False)
            fixed["ref_logprobs"] = reference["logprobs"]
        scores, to_params = jax.vjp(
            lambda own: self.score(context.frozen | own, batch, totals, with_entropy=with_entropy),
            params,
        )
        start, sampled = scores["logprobs"] if start is None else start, fixed["sampler_logprobs"]
        fixed["old_logprobs"] = sampled if config.old_logprobs == "sampler" else start

        # The number of turns is known only as it runs, so each takes its own gradient.
        def add_turn(turn: jax.Array, sums: tuple[Arrays, Stats]) -> tuple[Arrays, Stats]:
            def loss(scores: Arrays) -> tuple[jax.Array, Stats]:
                arrays = packing.unpack_responses(batch, fixed | scores, turn, self.width)
                return self._loss(context, arrays)

            return jax.tree.map(jnp.add, sums, jax.grad(loss, has_aux=True)(scores))

        zeros = jax.tree.map(jnp.zeros_like, scores), Stats.filled(self.metrics, jnp.float32(0))
        turns = packing.response_chunks(batch, self.width)
        to_scores, stats = jax.lax.fori_loop(0, turns, add_turn, zeros)
        fresh = fixed["mask"] & (fixed["versions"] == context.step - 1)
        gap = jnp.max(jnp.abs(start - sampled), where=fresh, initial=0.0)
        return to_params(to_scores)[0], stats._replace(logprob_gap=gap)

    def _loss(self, context: Context, arrays: Arrays) -> tuple[jax.Array, Stats]:
        """Each of `arrays` is [B, T], with one response in a row."""
        config = self.loss
        logprobs, entropy, mask = arrays["logprobs"], arrays["entropy"], arrays["mask"]

        def aggregate(values: jax.Array, weights: jax.Array | None = None) -> jax.Array:
            shared = {"weights": weights, "denominator": context.denominator}
            return losses.aggregate(values, mask, config.aggregation, **shared)

        per_token, metrics = self.surrogate(arrays, context.step)
        weights = jnp.ones_like(logprobs)
        if config.importance_cap is not None:
            ratio = jnp.exp(arrays["old_logprobs"] - arrays["sampler_logprobs"])
            ratio = jnp.where(arrays["versions"] < 0, 1.0, ratio)  # No sampler drew these tokens.
            weights = jnp.minimum(ratio, config.importance_cap)
            metrics["importance_capped_fraction"] = ratio >= config.importance_cap
        if config.mask_mastered:
            limits = {
                "threshold": config.mastered_threshold,
                "target_entropy": config.target_entropy,
            }
            mastered = losses.mastered_tokens(logprobs, entropy, arrays["positive"], mask, **limits)
            weights, metrics["mastered_fraction"] = weights * ~mastered, mastered
        loss = aggregate(per_token, weights)
        if config.kl_weight:
            metrics["kl"] = losses.kl(logprobs, arrays["ref_logprobs"], config.kl_estimator)
            loss += config.kl_weight * aggregate(metrics["kl"])
        if config.entropy_weight:
            loss -= config.entropy_weight * aggregate(entropy)
        sums = {name: jnp.sum(x, where=mask, dtype=jnp.float32) for name, x in metrics.items()}
        return loss, Stats(loss, jnp.float32(0), sums)


# A critic's values for one packed micro-batch, and the gradient of their loss.


@dataclass(frozen=True)
class ValueObjective:
    spec: ModelSpec
    clip: float | None
    remat: bool
    scores = ("values",)

    @property
    def columns(self) -> dict[str, Any]:
        return {"mask": np.bool_, "values": np.float32, "returns": np.float32}

    @property
    def metrics(self) -> list[str]:
        return []

    def score(self, params: Params, batch: Batch, totals: Params | None = None) -> Arrays:
        """A place's value belongs to its target, so it is read before that token is seen."""
        decoder = Decoder(self.spec, params, totals=totals)
        states = decoder.packed(batch.tokens, batch.positions, batch.ends, remat=self.remat)
        return {"values": jnp.sum(states * params["head"][0], axis=-1, dtype=jnp.float32)}

    def gradient(
        self, params: Params, context: Context, batch: Batch, start: object, totals: Params
    ) -> tuple[Params, Stats]:
        mask, old, returns = (batch.columns[name] for name in ("mask", "values", "returns"))
        clip = jnp.inf if self.clip is None else self.clip

        def loss(own: Params) -> jax.Array:
            values = self.score(context.frozen | own, batch, totals)["values"]
            per_token = losses.value_clip(values, old, returns, clip=clip)
            return losses.aggregate(per_token, mask, "token", denominator=context.denominator)

        value, grads = jax.value_and_grad(loss)(params)
        return grads, Stats(value, jnp.float32(0), {})
