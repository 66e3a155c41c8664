"""The decoder's weights: each one's shape, logical axes and name in a checkpoint."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from rljax.devices.sharding import Axes
from rljax.models.architecture import Architecture

DELTA_CHANNELS = ("delta_query", "delta_key", "delta_value")
DELTA_INPUTS = (*DELTA_CHANNELS, "delta_gate", "delta_step", "delta_strength")
# The projections that read one input, which a rollout joins into one matrix.
JOINED = (
    *(("query", "key", "value"), ("output",), ("gate", "up"), ("down",)),
    *(DELTA_INPUTS, ("delta_output",)),
)
PROJECTIONS = tuple(name for names in JOINED for name in names)
UNSTACKED = ("embedding", "final_norm", "head")  # The others have a part for each of their layers.
ALWAYS_FLOAT32 = ("_norm", "_bias", "_filter", "_rate")  # By the end of the name.


class Weight(NamedTuple):
    """One array of the decoder.

    Each "{}" in its checkpoint name is a leading axis of stacked parts: layers, and then experts.
    Those parts are the transpose of the checkpoint's, so a matrix is [in, out].
    """

    checkpoint_name: str
    shape: tuple[int, ...]
    axes: Axes
    within: tuple[int, int] | None = None  # In a joined tensor: its first row, and all the rows.
    layers: tuple[int, ...] = ()  # Those that its first axis runs over.

    @property
    def stacked(self) -> int:
        return self.checkpoint_name.count("{}")

    def name_at(self, *place: int) -> str:
        """In the checkpoint, of the part at those indices."""
        return self.checkpoint_name.format(*(self.layers[i] for i in place[:1]), *place[1:])


def place_among(layers: tuple[int, ...], layer: Any) -> Any:
    """`layers.index(layer)`, for a layer whose number is traced."""
    return layer if layers == tuple(range(len(layers))) else jnp.sum(jnp.array(layers) < layer)


def joined_name(names: tuple[str, ...]) -> str:
    return "_".join([*names, "joined"])


def is_joined(name: str) -> bool:
    return name in map(joined_name, JOINED)


def weight_table(arch: Architecture) -> dict[str, Weight]:
    embedding = (arch.vocab_size, arch.width), ("vocab", "embed")
    table = {
        "embedding": Weight(f"{arch.prefix}embed_tokens.weight", *embedding),
        "final_norm": Weight(f"{arch.prefix}norm.weight", (arch.width,), (None,)),
    }
    if arch.scalar_head:
        table["head"] = Weight("score.weight", (1, arch.width), (None, None))
    elif not arch.tied_head:
        owner = arch.prefix.removesuffix("model.") if arch.prefix.endswith(".model.") else ""
        table["head"] = Weight(f"{owner}lm_head.weight", *embedding)
    every = tuple(range(arch.layers))
    for part, layers in (
        (_norms, every),
        (_attention, arch.layers_that(recur=False)),
        (_mlp, every),
        (_delta_net, arch.layers_that(recur=True)),
    ):
        for name, own in part(arch).items() if layers else ():
            path, shape = f"{arch.prefix}layers.{{}}.{own.checkpoint_name}", own.shape
            table[name] = Weight(path, (len(layers), *shape), (None, *own.axes), own.within, layers)
    return table


def _norms(arch: Architecture) -> dict[str, Weight]:
    modules = {"attention_norm": "input", "mlp_norm": "post_attention"}
    if arch.norms_after:
        modules |= {"attended_norm": "post_attention", "mlp_norm": "pre_feedforward"}
        modules |= {"mlp_result_norm": "post_feedforward"}
    return {name: _scale(f"{module}_layernorm", arch.width) for name, module in modules.items()}


def _attention(arch: Architecture) -> dict[str, Weight]:
    width, queries, keys = arch.width, arch.heads * arch.head_dim, arch.kv_heads * arch.head_dim
    norms = {f"{x}_norm": _scale(f"self_attn.{x[0]}_norm", arch.head_dim) for x in ("query", "key")}
    table = {
        "query": _widening("self_attn.q_proj", width, queries * (1 + arch.gated_attention)),
        "key": _widening("self_attn.k_proj", width, keys),
        "value": _widening("self_attn.v_proj", width, keys),
        "output": _narrowing("self_attn.o_proj", queries, width),
    }
    if arch.fused:
        table |= _joined(table, "self_attn.qkv_proj", "query", "key", "value")
    return (norms if arch.qk_norm else {}) | _with_biases(arch, table)


def _mlp(arch: Architecture) -> dict[str, Weight]:
    table = {
        "gate": _widening("mlp.gate_proj", arch.width, arch.mlp_width, "mlp"),
        "up": _widening("mlp.up_proj", arch.width, arch.mlp_width, "mlp"),
        "down": _narrowing("mlp.down_proj", arch.mlp_width, arch.width),
    }
    if arch.fused:
        table |= _joined(table, "mlp.gate_up_proj", "gate", "up")
    if not arch.experts:
        return _with_biases(arch, table)
    return {
        f"expert_{name}": Weight(
            weight.checkpoint_name.replace("mlp.", "mlp.experts.{}."),
            (arch.experts.total, *weight.shape),
            (
                "experts",
                "embed",
                None,
            ),  # "embed" cuts only if the experts don't divide `mesh.fsdp`.
        )
        for name, weight in table.items()
    } | {"router": Weight("mlp.gate.weight", (arch.width, arch.experts.total), ("embed", None))}


def _delta_net(arch: Architecture) -> dict[str, Weight]:
    sizes = arch.recurrence
    assert sizes
    heads, keys = sizes.value_heads, sizes.key_heads * sizes.key_dim
    values = heads * sizes.value_dim
    channels = dict(zip(DELTA_CHANNELS, (keys, keys, values), strict=True))
    inputs = {name: _widening("", arch.width, size) for name, size in channels.items()}
    filters = {
        f"{name}_filter": Weight("", (sizes.taps, 1, size), (None, None, "heads"))
        for name, size in channels.items()
    }
    return {
        **_joined(inputs, "linear_attn.in_proj_qkv", *inputs),
        **_joined(filters, "linear_attn.conv1d", *filters),
        "delta_gate": _widening("linear_attn.in_proj_z", arch.width, values),
        "delta_step": _widening("linear_attn.in_proj_a", arch.width, heads),
        "delta_strength": _widening("linear_attn.in_proj_b", arch.width, heads),
        "delta_step_bias": Weight("linear_attn.dt_bias", (heads,), ("heads",)),
        "delta_log_rate": Weight("linear_attn.A_log", (heads,), ("heads",)),
        "delta_norm": _scale("linear_attn.norm", sizes.value_dim),
        "delta_output": _narrowing("linear_attn.out_proj", values, arch.width),
    }


def _scale(module: str, size: int) -> Weight:
    return Weight(f"{module}.weight", (size,), (None,))


def _widening(module: str, inputs: int, outputs: int, axis: str = "heads") -> Weight:
    return Weight(f"{module}.weight", (inputs, outputs), ("embed", axis))


def _narrowing(module: str, inputs: int, outputs: int) -> Weight:
    return Weight(f"{module}.weight", (inputs, outputs), ("inputs", None))


def _with_biases(arch: Architecture, projections: dict[str, Weight]) -> dict[str, Weight]:
    table = {}
    for name, weight in projections.items():
        table[name] = weight
        if name in arch.biases:
            module = weight.checkpoint_name.removesuffix(".weight")
            table[f"{name}_bias"] = Weight(f"{module}.bias", weight.shape[1:], weight.axes[1:])
    return table


def _joined(table: dict[str, Weight], module: str, *names: str) -> dict[str, Weight]:
    rows, joined = [table[name].shape[-1] for name in names], f"{module}.weight"
    return {
        name: table[name]._replace(checkpoint_name=joined, within=(sum(rows[:index]), sum(rows)))
        for index, name in enumerate(names)
    }
