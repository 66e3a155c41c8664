"""How much of each device's memory a run needs, from shapes alone, and what lowers it."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from rljax import buckets, sharding
from rljax.config import Config
from rljax.errors import RljaxError
from rljax.models import attention, logprobs
from rljax.models.decoder import ModelSpec
from rljax.models.layout import weight_table
from rljax.models.weights import abstract_params
from rljax.rollout.engine import Engine
from rljax.rollout.sampling import Sampling
from rljax.training.learner import objective_for, row_lengths

REMEDIES = {
    "weights": "use more devices, or set lora.rank, which keeps the base in the compute dtype",
    "optimizer": "set lora.rank, or use more devices with mesh.data at 1",
    "gradients": "set lora.rank",
    "activations": "lower learner.micro_batch_tokens or max_new_tokens, or raise mesh.tensor",
    "cache": "lower rollout.cache_tokens or rollout.slots",
}


class Needs(NamedTuple):
    """Bytes on each device, by part. The two phases take turns."""

    rollout: dict[str, int]
    update: dict[str, int]

    @property
    def peak(self) -> dict[str, int]:
        return max(self, key=lambda parts: sum(parts.values()))


def exhausted(error: Exception) -> RljaxError:
    lines = [f"A device ran out of memory: {str(error).splitlines()[0][:200]}"]
    lines += [f"  For the {part}: {remedy}." for part, remedy in REMEDIES.items()]
    return RljaxError(
        "\n".join([*lines, "`rljax plan`, with the same flags, shows which is largest."])
    )


def estimate(spec: ModelSpec, config: Config, longest_prompt: int) -> Needs:
    """The worst case: a full cache, and a response that reaches the length limit."""
    rollout, longest = config.rollout, longest_prompt + config.rollout.max_new_tokens
    trained = _bytes(abstract_params(spec.trained, spec.mesh))
    for_compute = _bytes(abstract_params(weight_table(spec.arch), spec.mesh, spec.dtype))
    weights = trained + for_compute * bool(spec.lora.rank or config.loss.kl_weight)
    copies = (spec.dtype != "float32" and not spec.lora.rank) + spec.unrolls_decode
    sampled = max(longest, longest_prompt + (config.eval.max_new_tokens or 0))
    pool, prefill = _cache(
        spec, config, sampled, longest_prompt if rollout.schedule == "sync" else longest
    )
    layer, head = _gathered(spec)
    gathered = layer + head * (spec.mesh.shape["fsdp"] > 1)
    row = row_lengths(spec, config, longest)[-1]
    objective = objective_for(spec, config, row)
    return Needs(
        rollout={
            "weights": weights + copies * for_compute + np.dtype(spec.dtype).itemsize * gathered,
            "optimizer": 2 * trained,
            "cache": pool,
            "activations": prefill,
        },
        update={
            "weights": weights,
            "optimizer": 2 * trained,
            "gradients": trained,
            "cache": pool * rollout.keep_cache,
            "activations": _training(spec, row, objective.remat, objective.kernel),
        },
    )


def _bytes(abstract: Mapping[str, Any]) -> int:
    return sum(
        math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in abstract.values()
    )


def _gathered(spec: ModelSpec) -> tuple[int, int]:
    """The entries of one layer and of the head on a device, once FSDP has gathered them."""
    arch, tensor = spec.arch, spec.mesh.shape["tensor"]
    layer = sum(math.prod(w.shape[1:]) for w in weight_table(arch).values() if w.stacked)
    return layer // tensor, arch.vocab_size * arch.width // tensor


def _cache(spec: ModelSpec, config: Config, longest: int, longest_prefill: int) -> tuple[int, int]:
    """The largest pool, and what the engine needs beside it."""
    arch, page, tensor = spec.arch, spec.hardware.page_tokens, spec.mesh.shape["tensor"]
    slots = config.rollout.slots or config.rollout.prompts * config.rollout.group_size
    engine = Engine(
        spec,
        Sampling(),
        (),
        slots=slots,
        max_length=longest,
        cache_tokens=config.rollout.cache_tokens,
    )
    size, shards = np.dtype(spec.dtype).itemsize, sharding.shard_count(spec.mesh, "batch")
    per_token = 2 * arch.layers * arch.kv_heads * arch.head_dim * size // tensor
    pool = engine.most_pages * page * per_token // shards
    # Every device prefills the whole sequence, whose pages are there before, during and after.
    capacity = buckets.doubled_to(2 * page, longest_prefill)
    prefill = (
        3 * capacity * per_token + 2 * 4 * attention.QUERY_BLOCK * capacity * arch.heads // tensor
    )
    logits = 3 * 4 * slots * arch.vocab_size // spec.mesh.size
    return pool, max(pool // 2, prefill, logits)  # A pool grows by a copy.


def _training(spec: ModelSpec, tokens: int, remat: bool, kernel: str) -> int:
    """The working memory of one row. The factors are fitted to XLA's own analysis."""
    arch, tensor, size = spec.arch, spec.mesh.shape["tensor"], np.dtype(spec.dtype).itemsize
    queries, keys = (heads * arch.head_dim / tensor for heads in (arch.heads, arch.kv_heads))
    mlp = 0 if arch.experts else arch.mlp_width / tensor
    stream = 4 * arch.width / tensor
    inside = size * (
        6 * arch.width + 2 * queries + 2 * keys + 3 * mlp
    )  # A layer saves this per token.
    kept = arch.layers * tokens * (stream if remat else inside)
    scores = 0.0 if kernel else 4 * min(tokens, attention.QUERY_BLOCK) * arch.heads / tensor
    layer, head = _gathered(spec)
    one_layer = tokens * (1.2 * inside + 5 * scores) + 3 * size * layer
    tile = min(tokens, logprobs.TILE_TOKENS) * arch.vocab_size / tensor / logprobs.VOCAB_TILES
    tile *= logprobs.VOCAB_TILES / 3 if tokens <= arch.width else 1
    heads = 4 * (not spec.lora.rank) + size * (
        spec.mesh.shape["fsdp"] > 1
    )  # Its gradient, and itself.
    return int(kept + one_layer + 3 * 4 * tile + heads * head)
