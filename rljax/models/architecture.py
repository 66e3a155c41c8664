"""What a checkpoint's config.json says: the decoder's options, and the weights that follow."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rljax.errors import RljaxError
from rljax.models import hub, rope
from rljax.sharding import Axes

FAMILIES = ("llama", "qwen2", "qwen3")


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    norm_eps: float
    rope: rope.Rope
    tied_head: bool
    qk_norm: bool = False
    scalar_head: bool = False  # A reward model's, in place of one over the vocabulary.
    biases: tuple[str, ...] = ()  # The projections that have one.


class Weight(NamedTuple):
    """One array of the decoder.

    With "{}" in its checkpoint name it has one part per layer, stacked on a first axis. Those
    matrices are [in, out], the transpose of the checkpoint's.
    """

    checkpoint_name: str
    shape: tuple[int, ...]
    axes: Axes

    @property
    def stacked(self) -> bool:
        return "{}" in self.checkpoint_name


def weight_table(arch: Architecture) -> dict[str, Weight]:
    width, queries, keys = arch.width, arch.heads * arch.head_dim, arch.kv_heads * arch.head_dim
    table = {
        "embedding": Weight(
            "model.embed_tokens.weight", (arch.vocab_size, width), ("vocab", "embed")
        ),
        "final_norm": Weight("model.norm.weight", (width,), (None,)),
    }
    if arch.scalar_head:
        table["head"] = Weight("score.weight", (1, width), (None, None))
    elif not arch.tied_head:
        table["head"] = table["embedding"]._replace(checkpoint_name="lm_head.weight")

    def per_layer(name: str, suffix: str, shape: tuple[int, ...], axes: Axes) -> None:
        table[name] = Weight("model.layers.{}." + suffix, (arch.layers, *shape), (None, *axes))

    per_layer("attention_norm", "input_layernorm.weight", (width,), (None,))
    per_layer("mlp_norm", "post_attention_layernorm.weight", (width,), (None,))
    if arch.qk_norm:
        per_layer("query_norm", "self_attn.q_norm.weight", (arch.head_dim,), (None,))
        per_layer("key_norm", "self_attn.k_norm.weight", (arch.head_dim,), (None,))
    for name, module, shape, axes in (
        ("query", "self_attn.q_proj", (width, queries), ("embed", "heads")),
        ("key", "self_attn.k_proj", (width, keys), ("embed", "heads")),
        ("value", "self_attn.v_proj", (width, keys), ("embed", "heads")),
        ("output", "self_attn.o_proj", (queries, width), ("heads", "embed")),
        ("gate", "mlp.gate_proj", (width, arch.mlp_width), ("embed", "mlp")),
        ("up", "mlp.up_proj", (width, arch.mlp_width), ("embed", "mlp")),
        ("down", "mlp.down_proj", (arch.mlp_width, width), ("mlp", "embed")),
    ):
        per_layer(name, f"{module}.weight", shape, axes)
        if name in arch.biases:
            per_layer(f"{name}_bias", f"{module}.bias", shape[1:], axes[1:])
    return table


def read_architecture(folder: Path) -> Architecture:
    stated = hub.read_json(folder / "config.json")
    family = stated.get("model_type")
    if family not in FAMILIES:
        raise RljaxError(
            f"The model in {folder} is of type {family!r}, which isn't supported. "
            f"Use a model of type {', '.join(FAMILIES)}."
        )
    try:
        # transformers knows each family's defaults, and the older spellings of its fields.
        config = hub.transformers().AutoConfig.for_model(**stated)
    except Exception as error:
        raise RljaxError(f"{folder / 'config.json'} isn't a valid config: {error}") from error
    for unsupported, feature in (
        (config.hidden_act != "silu", f"the activation {config.hidden_act!r}"),
        ("sliding_attention" in (getattr(config, "layer_types", None) or ()), "sliding windows"),
        ("quantization_config" in stated, "quantized weights"),
    ):
        if unsupported:
            raise RljaxError(f"The model in {folder} has {feature}; use a model without.")

    biases = ["query", "key", "value"] if family == "qwen2" else []
    if family != "qwen2" and config.attention_bias:
        biases += ["query", "key", "value", "output"]
    if family == "llama" and config.mlp_bias:
        biases += ["gate", "up", "down"]
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    scaling, context = config.rope_parameters, config.max_position_embeddings
    if scaling.get("rope_type") == "yarn":
        context = max(context, int(scaling["factor"] * scaling["original_max_position_embeddings"]))
    return Architecture(
        vocab_size=config.vocab_size,
        width=config.hidden_size,
        mlp_width=config.intermediate_size,
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        context=context,
        norm_eps=config.rms_norm_eps,
        rope=rope.from_parameters(scaling, head_dim),
        tied_head=config.tie_word_embeddings,
        qk_norm=family == "qwen3",
        biases=tuple(biases),
    )
