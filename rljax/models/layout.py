"""The decoder's weights: each one's shape, logical axes and name in a checkpoint."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp

from rljax.devices.sharding import Axes
from rljax.models.architecture import Architecture, Experts

# Gated DeltaNet's projections: those that feed its convolution, and all that read its input.
DELTA_CHANNELS = ("delta_query", "delta_key", "delta_value")
DELTA_INPUTS = (*DELTA_CHANNELS, "delta_gate", "delta_step", "delta_strength")
# The projections, grouped by the input that they read. The engine's copy of the weights has each
# group concatenated into one matrix, like vLLM's qkv_proj and gate_up_proj.
JOINED = (
    ("query", "key", "value"),
    ("output",),
    ("gate", "up"),
    ("down",),
    DELTA_INPUTS,
    ("delta_output",),
    ("per_layer_gate",),
    ("per_layer_output",),
)
PROJECTIONS = tuple(name for names in JOINED for name in names)
# Every other weight is stacked over its layers.
UNSTACKED = (
    *("embedding", "final_norm", "head"),
    *("per_layer_embedding", "per_layer_projection", "per_layer_input_norm"),
)
# The suffixes of the small weights' names.
ALWAYS_FLOAT32 = ("_norm", "_bias", "_filter", "_rate", "_scalar", "_factor")
# Layers that have sizes of their own have stacks of their own, whose names begin with these.
_OWN_HEADS = "global_"
_OWN_MLP = "wide_"


class Weight(NamedTuple):
    """The layout of one of the decoder's arrays.

    Each "{}" in `checkpoint_name` is a leading axis along which the checkpoint's tensors are
    stacked: layers, and then experts. A stacked tensor is transposed, so a matrix is [in, out].
    """

    checkpoint_name: str
    shape: tuple[int, ...]
    axes: Axes
    # If the checkpoint fuses it with others: its first row in that tensor, and the tensor's rows.
    fused_rows: tuple[int, int] | None = None
    layers: tuple[int, ...] = ()  # The layers that its first axis runs over.
    dtype: str = ""  # Only the parts of a quantized matrix have a fixed one.
    bits: int = 0  # Of each code, if the array holds a quantized matrix's codes.

    @property
    def stacked(self) -> int:
        """The number of leading axes that are stacked: 0, 1 (layers) or 2 (layers and experts)."""
        return self.checkpoint_name.count("{}")

    def name_at(self, *indices: int) -> str:
        """Returns the checkpoint's name for the tensor at these indices of the stacked axes."""
        if not indices:
            return self.checkpoint_name
        return self.checkpoint_name.format(self.layers[indices[0]], *indices[1:])


def weight_table(arch: Architecture) -> dict[str, Weight]:
    """Returns the layout of every weight of the model, by the name that it has in `params`."""
    embedding = Weight(
        f"{arch.prefix}embed_tokens.weight", (arch.vocab_size, arch.width), ("vocab", "embed")
    )
    table = {"embedding": embedding, "final_norm": _norm(f"{arch.prefix}norm", arch.width)}
    if arch.scalar_head:
        table["head"] = Weight("score.weight", (1, arch.width), (None, None))
    elif not arch.tied_head:
        # Gemma 3 with vision has the head inside its language model.
        parent = arch.prefix.removesuffix("model.") if arch.prefix.endswith(".model.") else ""
        table["head"] = embedding._replace(checkpoint_name=f"{parent}lm_head.weight")
    if arch.per_layer_width:
        table |= _per_layer_inputs(arch)
    for part in (_norms, _attention, _mlp, _delta_net, _per_layer):
        for name, (weight, layers) in _stacks_of(part, arch).items():
            table[name] = weight._replace(
                checkpoint_name=f"{arch.prefix}layers.{{}}.{weight.checkpoint_name}",
                shape=(len(layers), *weight.shape),
                axes=(None, *weight.axes),
                layers=tuple(layers),
            )
    return table


def name_in_layer(name: str) -> str:
    """Returns the name by which a layer knows its slice of a stack: `query` for `global_query`."""
    return name.removeprefix(_OWN_HEADS).removeprefix(_OWN_MLP)


def index_in_stack(layers: tuple[int, ...], layer: Any) -> Any:
    """Returns `layers.index(layer)`, for a `layer` that may be traced."""
    if layers == tuple(range(len(layers))):
        return layer
    return jnp.sum(jnp.array(layers) < layer)


def joined_name(names: tuple[str, ...]) -> str:
    """Returns the name of the matrix into which a rollout joins these projections."""
    return "_".join([*names, "joined"])


def is_joined(name: str) -> bool:
    return name.endswith("_joined")


def _stacks_of(
    part: Callable[[Architecture], dict[str, Weight]], arch: Architecture
) -> dict[str, tuple[Weight, list[int]]]:
    """Returns each weight of one part of a layer by its stack's name, with the layers it is in."""
    by_kind = {kind: part(arch.of_kind(kind)) for kind in set(arch.kinds)}
    stacks: dict[str, tuple[Weight, list[int]]] = {}
    for layer in range(arch.layers):
        kind = arch.kind(layer)
        for name, weight in by_kind[kind].items():
            if part is _attention and kind.head_dim:
                name = _OWN_HEADS + name
            elif name.removesuffix("_bias") in ("gate", "up", "down") and kind.mlp_width:
                name = _OWN_MLP + name
            stacks.setdefault(name, (weight, []))[1].append(layer)
    return stacks


def _norms(arch: Architecture) -> dict[str, Weight]:
    modules = {"attention_norm": "input", "mlp_norm": "post_attention"}
    if arch.norms_after:
        modules |= {
            "attended_norm": "post_attention",
            "mlp_norm": "pre_feedforward",
            "mlp_result_norm": "post_feedforward",
        }
    table = {name: _norm(f"{module}_layernorm", arch.width) for name, module in modules.items()}
    if arch.layer_scalar:
        table["layer_scalar"] = Weight("layer_scalar", (1,), (None,))
    return table


def _attention(arch: Architecture) -> dict[str, Weight]:
    (kind,) = arch.kinds
    if kind.recurrent:
        return {}
    width = arch.width
    queries = arch.heads * arch.head_dim
    keys = arch.kv_heads * arch.head_dim
    queries_and_gates = 2 * queries if arch.gated_attention else queries
    norms = {}
    if arch.qk_norm:
        norms["query_norm"] = _norm("self_attn.q_norm", arch.head_dim)
        norms["key_norm"] = _norm("self_attn.k_norm", arch.head_dim)
    table = {
        "query": _column_parallel("self_attn.q_proj", width, queries_and_gates),
        "key": _column_parallel("self_attn.k_proj", width, keys),
        "value": _column_parallel("self_attn.v_proj", width, keys),
        "output": _row_parallel("self_attn.o_proj", queries, width),
    }
    if arch.fused:
        table |= _fused(table, "self_attn.qkv_proj", "query", "key", "value")
    if kind.reuses_kv or kind.values_from_keys:
        del table["value"]
    if kind.reuses_kv:
        del table["key"], norms["key_norm"]
    return norms | _with_biases(arch, table)


def _mlp(arch: Architecture) -> dict[str, Weight]:
    if arch.experts:
        return _mixture_of_experts(arch, arch.experts)
    table = _gated_mlp("mlp", arch.width, arch.mlp_width)
    if arch.fused:
        table |= _fused(table, "mlp.gate_up_proj", "gate", "up")
    return _with_biases(arch, table)


def _gated_mlp(module: str, width: int, mlp_width: int) -> dict[str, Weight]:
    return {
        "gate": _column_parallel(f"{module}.gate_proj", width, mlp_width, "mlp"),
        "up": _column_parallel(f"{module}.up_proj", width, mlp_width, "mlp"),
        "down": _row_parallel(f"{module}.down_proj", mlp_width, width),
    }


def _mixture_of_experts(arch: Architecture, experts: Experts) -> dict[str, Weight]:
    width = arch.width
    is_gemma = experts.style == "gemma"
    one_expert = _gated_mlp("experts.{}" if is_gemma else "mlp.experts.{}", width, arch.mlp_width)
    table = {
        # "embed" is sharded only if `mesh.fsdp` doesn't divide the experts.
        f"expert_{name}": weight._replace(
            shape=(experts.total, *weight.shape), axes=("experts", "embed", None)
        )
        for name, weight in one_expert.items()
    }
    router = "router.proj" if is_gemma else "mlp.gate"
    table["router"] = Weight(f"{router}.weight", (width, experts.total), ("embed", None))
    if is_gemma:
        table |= _gated_mlp("mlp", width, experts.shared_width)
        table["router_norm"] = Weight("router.scale", (width,), (None,))
        table["expert_factor"] = Weight("router.per_expert_scale", (experts.total,), (None,))
        table["expert_norm"] = _norm("pre_feedforward_layernorm_2", width)
        table["expert_result_norm"] = _norm("post_feedforward_layernorm_2", width)
        table["shared_result_norm"] = _norm("post_feedforward_layernorm_1", width)
    elif experts.shared_width:
        table |= _gated_mlp("mlp.shared_expert", width, experts.shared_width)
        table["shared_gate"] = Weight("mlp.shared_expert_gate.weight", (width, 1), ("embed", None))
    return table


def _per_layer_inputs(arch: Architecture) -> dict[str, Weight]:
    """Returns the weights that give every layer an embedding of its own."""
    prefix = arch.prefix
    all_layers = arch.layers * arch.per_layer_width
    return {
        "per_layer_embedding": Weight(
            f"{prefix}embed_tokens_per_layer.weight",
            (arch.vocab_size, all_layers),
            ("vocab", "embed"),
        ),
        "per_layer_projection": Weight(
            f"{prefix}per_layer_model_projection.weight", (all_layers, arch.width), (None, "embed")
        ),
        "per_layer_input_norm": _norm(f"{prefix}per_layer_projection_norm", arch.per_layer_width),
    }


def _per_layer(arch: Architecture) -> dict[str, Weight]:
    """Returns the weights with which a layer mixes its own embedding in."""
    size = arch.per_layer_width
    if not size:
        return {}
    return {
        "per_layer_gate": _column_parallel("per_layer_input_gate", arch.width, size, "mlp"),
        "per_layer_output": _row_parallel("per_layer_projection", size, arch.width),
        "per_layer_result_norm": _norm("post_per_layer_input_norm", arch.width),
    }


def _delta_net(arch: Architecture) -> dict[str, Weight]:
    if not arch.kinds[0].recurrent:
        return {}
    sizes = arch.recurrence
    assert sizes
    heads = sizes.value_heads
    keys = sizes.key_heads * sizes.key_dim
    values = heads * sizes.value_dim
    channels = dict(zip(DELTA_CHANNELS, (keys, keys, values), strict=True))
    inputs = {name: _column_parallel("", arch.width, size) for name, size in channels.items()}
    filters = {
        f"{name}_filter": Weight("", (sizes.taps, 1, size), (None, None, "heads"))
        for name, size in channels.items()
    }
    return {
        **_fused(inputs, "linear_attn.in_proj_qkv", *inputs),
        **_fused(filters, "linear_attn.conv1d", *filters),
        "delta_gate": _column_parallel("linear_attn.in_proj_z", arch.width, values),
        # The time step, dt, which sets how much the state decays at a token.
        "delta_step": _column_parallel("linear_attn.in_proj_a", arch.width, heads),
        # The delta rule's beta, which sets how strongly a token writes to the state.
        "delta_strength": _column_parallel("linear_attn.in_proj_b", arch.width, heads),
        "delta_step_bias": Weight("linear_attn.dt_bias", (heads,), ("heads",)),
        "delta_log_rate": Weight("linear_attn.A_log", (heads,), ("heads",)),
        "delta_norm": _norm("linear_attn.norm", sizes.value_dim),
        "delta_output": _row_parallel("linear_attn.out_proj", values, arch.width),
    }


def _norm(module: str, size: int) -> Weight:
    return Weight(f"{module}.weight", (size,), (None,))


def _column_parallel(module: str, inputs: int, outputs: int, axis: str = "heads") -> Weight:
    """Describes a projection from the residual stream, whose outputs the tensor axis shards."""
    return Weight(f"{module}.weight", (inputs, outputs), ("embed", axis))


def _row_parallel(module: str, inputs: int, outputs: int) -> Weight:
    """Describes a projection back to the residual stream, whose inputs the tensor axis shards."""
    return Weight(f"{module}.weight", (inputs, outputs), ("inputs", None))


def _with_biases(arch: Architecture, projections: dict[str, Weight]) -> dict[str, Weight]:
    table = {}
    for name, weight in projections.items():
        table[name] = weight
        if name in arch.biases:
            module = weight.checkpoint_name.removesuffix(".weight")
            table[f"{name}_bias"] = Weight(f"{module}.bias", weight.shape[1:], weight.axes[1:])
    return table


def _fused(table: dict[str, Weight], module: str, *names: str) -> dict[str, Weight]:
    """Returns these weights as consecutive rows of the checkpoint's one tensor for `module`."""
    rows = [table[name].shape[-1] for name in names]
    return {
        name: table[name]._replace(
            checkpoint_name=f"{module}.weight", fused_rows=(sum(rows[:index]), sum(rows))
        )
        for index, name in enumerate(names)
    }
