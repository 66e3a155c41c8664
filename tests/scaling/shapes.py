"""The published models' sizes, and a run's programs traced on shapes alone."""

import json

import jax
import numpy as np

from rljax import sharding
from rljax.models.layout import weight_table
from rljax.models.weights import abstract_params
from rljax.rollout import cache, programs
from rljax.rollout.engine import Engine
from rljax.rollout.sampling import Sampling
from rljax.training import learner, optimizer, packing
from rljax.training.objective import Context, Stats

SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
SIZES += ("num_key_value_heads", "vocab_size", "max_position_embeddings")
TIED, WIDE_HEADS = {"tie_word_embeddings": True}, {"head_dim": 128}
LLAMA_ROPE = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 8192}
LLAMA_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
MODELS = {
    "Qwen3-4B-Base": ("qwen3", (2560, 9728, 36, 32, 8, 151936, 32768), TIED | WIDE_HEADS),
    "Qwen3-8B": ("qwen3", (4096, 12288, 36, 32, 8, 151936, 40960), WIDE_HEADS),
    "Qwen3-30B-A3B": ("qwen3_moe", (2048, 6144, 48, 32, 4, 151936, 40960), EXPERTS | WIDE_HEADS),
    "Qwen2.5-1.5B-Instruct": ("qwen2", (1536, 8960, 28, 12, 2, 151936, 32768), TIED),
    "Phi-4-reasoning": ("phi3", (5120, 17920, 40, 40, 10, 100352, 32768), {}),
    "Llama-3.1-8B-Instruct": (
        "llama",
        (4096, 14336, 32, 32, 8, 128256, 131072),
        {"rope_scaling": LLAMA_ROPE},
    ),
    "SmolLM2-135M-Instruct": ("llama", (576, 1536, 30, 9, 3, 49152, 8192), TIED),
}


def describe(name, folder):
    """Writes the model's config.json alone."""
    family, sizes, others = MODELS[name.rpartition("/")[2]]
    stated = {"model_type": family, **dict(zip(SIZES, sizes, strict=True)), **others}
    (folder / "config.json").write_text(json.dumps(stated))
    return folder


def array(spec, shape=(), dtype="int32", axes=None):
    placed = sharding.named(spec.mesh, shape, axes or (None,) * len(shape))
    return jax.ShapeDtypeStruct(shape, np.dtype(dtype), sharding=placed)


def gradient_step(spec, config, row):
    trained = abstract_params(spec.trained, spec.mesh)
    start = abstract_params(weight_table(spec.arch), spec.mesh, spec.dtype)
    context = Context(
        1.0, 0, start if config.loss.kl_weight else None, start if spec.lora.rank else {}
    )
    shape = (packing.STACK_DEPTH, sharding.shard_count(spec.mesh, "batch"), row)
    columns = [
        array(spec, shape, t, (None, "batch", None)) for t in ["int32"] * 6 + ["float32"] * 3
    ]
    totals = trained, Stats(*[array(spec, dtype="float32")] * 6)
    objective = learner.objective_for(spec, config, row)
    return learner._accumulate.trace(
        objective, totals, trained, context, packing.Batch(*columns), None, 1
    )


def optimizer_step(spec, config):
    trained, state = abstract_params(spec.trained, spec.mesh), optimizer.abstract_state(spec)
    return optimizer.apply.trace(spec, config.optimizer, trained, state, trained, 0.0, 1e-6)


def engine_steps(spec, config, longest):
    """Prefill and decode, at their largest."""
    slots, page = config.rollout.prompts * config.rollout.group_size, spec.hardware.page_tokens
    engine = Engine(
        spec,
        Sampling(),
        (2,),
        slots=slots,
        max_length=longest,
        cache_tokens=config.rollout.cache_tokens,
    )
    params = abstract_params(weight_table(spec.arch) | spec.adapters, spec.mesh, spec.dtype)

    def pages(count, axes):
        shapes = jax.eval_shape(lambda: cache.empty(spec, count, page, axes))
        return jax.tree.map(lambda x: array(spec, x.shape, x.dtype, axes), shapes)

    capacity = 1 << (longest - 1).bit_length()
    prefix, pool = (
        pages(capacity // page, programs.PREFIX_AXES),
        pages(engine.most_pages, cache.POOL_AXES),
    )
    rows = programs.Rows(
        *[array(spec, (slots,))] * 3, array(spec, (slots, 2), "uint32"), array(spec, (slots, 2))
    )
    layout = (array(spec, (engine.most_pages,)),) * 2
    return (
        programs.prefill.trace(spec, params, prefix, array(spec, (capacity,)), 0, 1),
        programs.decode.trace(
            spec, Sampling(), (2,), programs.Weights(params), (pool,), layout, rows, 16, 1
        ),
    )
