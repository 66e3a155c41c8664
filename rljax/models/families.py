"""The supported model families, by `model_type`, and how each one differs from Llama.

A family is an entry in `FAMILIES`, whose function maps transformers' config to the fields of
`Architecture` that differ. To add a family:

1. Write that function, and enter it in `FAMILIES`. If transformers reads a config key that our
   decoder ignores, put the key in `fixed`, with the one value that the decoder supports.
2. For a new kind of layer, add a field to `Architecture`, its weights to layout.py, and its
   arithmetic to blocks.py.
3. Add a line to `TEXT` in tests/models/test_families.py, which compares it with transformers.

docs/models.md has an example.
"""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from rljax.models import rope

Fields = dict[str, Any]  # Some of the fields of an `Architecture`.

_ATTENTION = ("query", "key", "value", "output")
_MLP = ("gate", "up", "down")


class Family(NamedTuple):
    """How to read the config of one `model_type`."""

    fields: Callable[[Any], Fields]  # It takes transformers' config of the text model.
    # Config keys for which the decoder supports only one value, and that value.
    fixed: Mapping[str, Any] = MappingProxyType({})
    layer_types: tuple[str, ...] = ("full_attention", "sliding_attention")  # The supported ones.
    partial_rope: bool = False  # Whether transformers applies its `partial_rotary_factor`.
    takes_yarn: bool = True  # Whether model.yarn_factor may be set.
    prefix: str = "model."  # Of the text model's weights. A multimodal checkpoint has another.


class LayerKind(NamedTuple):
    """How a layer mixes tokens: by full attention, by a sliding window, or by recurrence."""

    window: int = 0  # How many tokens a token sees, itself included. 0 means all earlier ones.
    rotates: bool = True  # Whether the layer applies RoPE.
    recurrent: bool = False  # Gated DeltaNet, in place of attention.


class Experts(NamedTuple):
    """The sizes of a mixture of experts."""

    total: int
    active: int  # How many experts each token runs.
    normalized: bool  # Whether the chosen experts' probabilities are scaled to add up to 1.


class Recurrence(NamedTuple):
    """The sizes of Gated DeltaNet. Each key head serves a group of value heads."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # The kernel size of the convolution over tokens.

    @property
    def group(self) -> int:
        """The number of value heads for each key head."""
        return self.value_heads // self.key_heads

    @property
    def channels(self) -> int:
        """The size of one key head's query, key and values together."""
        return 2 * self.key_dim + self.group * self.value_dim


def _llama(config: Any) -> Fields:
    mlp_biases = _MLP if config.mlp_bias else ()
    return {"biases": _biases(config) + mlp_biases}


def _mistral(config: Any) -> Fields:
    if getattr(config, "layer_types", None):
        return {"kinds": _kinds(config)}
    return _one_window(config)


def _phi3(config: Any) -> Fields:
    return _one_window(config) | {"fused": True}


def _qwen2(config: Any) -> Fields:
    return {"kinds": _kinds(config), "biases": ("query", "key", "value")}


def _qwen3(config: Any) -> Fields:
    return {"kinds": _kinds(config), "biases": _biases(config), "qk_norm": True}


def _qwen3_moe(config: Any) -> Fields:
    return _one_window(config) | {
        "biases": _biases(config),
        "qk_norm": True,
        "mlp_width": config.moe_intermediate_size,
        "experts": Experts(config.num_experts, config.num_experts_per_tok, config.norm_topk_prob),
    }


def _qwen3_5(config: Any) -> Fields:
    return _qwen3(config) | {
        "norm_offset": 1.0,
        "gated_attention": True,
        "recurrence": Recurrence(
            key_heads=config.linear_num_key_heads,
            value_heads=config.linear_num_value_heads,
            key_dim=config.linear_key_head_dim,
            value_dim=config.linear_value_head_dim,
            taps=config.linear_conv_kernel_dim,
        ),
    }


def _smollm3(config: Any) -> Fields:
    layers = zip(_kinds(config), config.no_rope_layers, strict=False)  # A 1 there means RoPE.
    kinds = tuple(kind._replace(rotates=bool(has_rope)) for kind, has_rope in layers)
    return _llama(config) | {"kinds": kinds}


def _gemma3(config: Any) -> Fields:
    return _qwen3(config) | {
        "local_rope": rope.from_config(config, "sliding_attention"),
        "activation": "gelu",
        "norm_offset": 1.0,
        "norms_after": True,
        "embedding_scale": config.hidden_size**0.5,
        "query_scale": (config.head_dim / config.query_pre_attn_scalar) ** 0.5,
    }


def _biases(config: Any) -> tuple[str, ...]:
    """Returns the attention's projections if they have biases."""
    return _ATTENTION if config.attention_bias else ()


def _kinds(config: Any) -> tuple[LayerKind, ...]:
    """Returns each layer's kind, from the config's `layer_types`."""
    kinds = {
        "full_attention": LayerKind(),
        "sliding_attention": LayerKind(window=getattr(config, "sliding_window", None) or 0),
        "linear_attention": LayerKind(recurrent=True),
    }
    return tuple(kinds[name] for name in config.layer_types)


def _one_window(config: Any) -> Fields:
    """Gives every layer the config's `sliding_window`, if it has one."""
    return {"kinds": (LayerKind(window=config.sliding_window or 0),)}


_SILU = {"hidden_act": "silu"}
_GEMMA3 = Family(
    _gemma3,
    fixed={
        "hidden_activation": "gelu_pytorch_tanh",
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
        "use_bidirectional_attention": False,
    },
    takes_yarn=False,
)
_QWEN3_5 = Family(
    _qwen3_5,
    fixed=_SILU | {"attn_output_gate": True},
    layer_types=("full_attention", "linear_attention"),
    partial_rope=True,
)
FAMILIES = {
    "llama": Family(_llama, fixed=_SILU),
    "qwen2": Family(_qwen2, fixed=_SILU),
    "qwen3": Family(_qwen3, fixed=_SILU),
    "qwen3_moe": Family(
        _qwen3_moe, fixed=_SILU | {"mlp_only_layers": [], "decoder_sparse_step": 1}
    ),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5": _QWEN3_5._replace(prefix="model.language_model."),
    "gemma3_text": _GEMMA3,
    "gemma3": _GEMMA3._replace(prefix="language_model.model."),
    "mistral": Family(_mistral, fixed=_SILU),
    "ministral": Family(_mistral, fixed=_SILU),
    "phi3": Family(_phi3, fixed=_SILU, partial_rope=True, takes_yarn=False),
    "smollm3": Family(_smollm3, fixed=_SILU),
}
