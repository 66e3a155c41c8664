"""How much of each device's memory a run needs, from shapes alone, and what lowers it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rljax.devices import sharding
from rljax.errors import RljaxError
from rljax.learner import packing
from rljax.learner.companions import Companion
from rljax.learner.settings import Settings
from rljax.models import blocks, logprobs
from rljax.models.kernels import delta_rule
from rljax.models.layout import weight_table
from rljax.models.spec import ModelSpec
from rljax.models.weights import abstract_params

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


def of_update(
    spec: ModelSpec,
    settings: Settings,
    longest_prompt: int,
    companions: Sequence[Companion] = (),
) -> dict[str, int]:
    """All the models stay on the devices, but they work one at a time."""
    has_base = bool(spec.lora.rank or settings.needs_reference)
    models = [_of_model(spec, settings, longest_prompt, has_base, learns=True)] + [
        _of_model(x.spec, x.settings, longest_prompt, x.has_own_base, x.learns) for x in companions
    ]
    busiest = max(models, key=lambda own: own["gradients"] + own["activations"])
    return busiest | {part: sum(own[part] for own in models) for part in ("weights", "optimizer")}


def _of_model(
    spec: ModelSpec, settings: Settings, longest_prompt: int, has_base: bool, learns: bool
) -> dict[str, int]:
    trained = sharding.device_bytes(abstract_params(spec.trained, spec.mesh)) * learns
    base = sharding.device_bytes(abstract_params(weight_table(spec.arch), spec.mesh, spec.dtype))
    row = settings.row_shapes(spec, longest_prompt + settings.max_new_tokens).lengths[-1]
    return {
        "weights": trained + base * has_base,
        "optimizer": sharding.device_bytes(settings.optimizer.abstract_state(spec)) * learns,
        "gradients": trained,
        "activations": _working(spec, row, settings.remats(spec, row), learns),
    }


def _working(spec: ModelSpec, tokens: int, remat: bool, learns: bool) -> int:
    """The working memory of one row. The factors are fitted to XLA's own analysis."""
    arch, size = spec.arch, np.dtype(spec.dtype).itemsize
    tensor, is_gathered = spec.mesh.shape["tensor"], spec.mesh.shape["fsdp"] > 1
    queries, keys = (heads * arch.head_dim / tensor for heads in (arch.heads, arch.kv_heads))
    mlp = arch.mlp_width * (arch.experts.active if arch.experts else 1 / tensor)
    kept = size * arch.width / tensor
    if not remat:
        kept += 4 * (queries + 2 * keys + arch.width + 2 * mlp) + size * queries

    stacked = [w for w in weight_table(arch).values() if w.stacked == 1]
    entries = sum(math.prod(weight.shape) for weight in stacked) / arch.layers
    in_layer = 1.5 * tokens * size * (6 * arch.width + 2 * queries + 2 * keys)
    in_layer += 2 * size * entries / tensor
    if sizes := arch.recurrence:
        per_head = 15 * (sizes.key_dim + sizes.value_dim) + 8 * delta_rule.CHUNK_TOKENS
        in_layer += 4 * tokens * per_head * sizes.value_heads / math.gcd(sizes.key_heads, tensor)
    if spec.kernels.packed == "portable":  # A block's scores, and their gradient.
        block = min(spec.kernels.tiles_of("packed").packed.block, tokens)
        in_layer += 4 * 4 * block**2 * arch.heads / tensor
    if arch.experts:
        held = arch.experts.total / tensor
        rows = tokens * arch.experts.active + held * blocks.LARGEST_BLOCK
        in_layer += rows * size * (arch.width + 5 * arch.mlp_width)
        in_layer += size * held * arch.width * arch.mlp_width
    else:
        in_layer += 1.5 * tokens * size * 3 * mlp

    # The head is cast or gathered. Its gradient is float32.
    copies = is_gathered or (spec.dtype != "float32" and not spec.lora.rank)
    per_entry = copies * size + 4 * (learns and not spec.lora.rank) / spec.mesh.shape["fsdp"]
    tiles = 3 + logprobs.VOCAB_TILES * logprobs.keeps_logits(spec, tokens)
    logits = 4 * min(tokens, logprobs.TILE_TOKENS) * tiles / logprobs.VOCAB_TILES
    outputs = 1 if arch.scalar_head else arch.vocab_size
    in_head = (per_entry * arch.width + logits) * outputs / tensor + 12 * tokens * arch.width
    in_loss = 40 * packing.PLACES_PER_TOKEN * tokens  # Some ten columns.
    return int(arch.layers * tokens * kept * learns + max(in_layer, in_head) + in_loss)
