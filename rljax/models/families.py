"""The model families, by `model_type`. Each says only how it differs from Llama."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from rljax.models import rope

# The ways in which layers differ from Llama's, and from each other.


class Kind(NamedTuple):
    """How a layer mixes tokens."""

    window: int = 0  # A token sees this many, itself included. 0 is all.
    rotates: bool = True  # It has RoPE.
    recurrent: bool = False  # Gated DeltaNet, in place of attention.


class Experts(NamedTuple):
    total: int
    active: int  # For each token.
    normalized: bool  # The active ones' shares add up to 1.


class Recurrence(NamedTuple):
    """The sizes of Gated DeltaNet. Each key head serves a group of value heads."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # Of the convolution over tokens.

    @property
    def group(self) -> int:
        return self.value_heads // self.key_heads

    @property
    def channels(self) -> int:
        """A key head's query, key and values together."""
        return 2 * self.key_dim + self.group * self.value_dim


# The model families, by `model_type`. Each says only how it differs from Llama.


Fields = dict[str, Any]  # Of an Architecture.

_ATTENTION = ("query", "key", "value", "output")
_MLP = ("gate", "up", "down")


class Family(NamedTuple):
    fields: Callable[[Any], Fields]  # From transformers' config of the text model.
    fixed: Mapping[str, Any] = MappingProxyType({})  # Keys of it that may have one value only.
    layer_types: tuple[str, ...] = ("full_attention", "sliding_attention")
    partial_rope: bool = False  # transformers reads its `partial_rotary_factor`.
    takes_yarn: bool = True
    prefix: str = "model."  # Of the text model's weights. Any other means that it has more parts.


def _biases(config: Any, *, mlp: bool = False) -> tuple[str, ...]:
    return _ATTENTION * config.attention_bias + _MLP * (mlp and config.mlp_bias)


def _kinds(config: Any) -> tuple[Kind, ...]:
    kinds = {
        "full_attention": Kind(),
        "sliding_attention": Kind(getattr(config, "sliding_window", None) or 0),
        "linear_attention": Kind(recurrent=True),
    }
    return tuple(kinds[name] for name in config.layer_types)


def _one_window(config: Any) -> Fields:
    return {"kinds": (Kind(config.sliding_window or 0),)}


def _llama(config: Any) -> Fields:
    return {"biases": _biases(config, mlp=True)}


def _mistral(config: Any) -> Fields:
    has_types = getattr(config, "layer_types", None)
    return {"kinds": _kinds(config)} if has_types else _one_window(config)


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
            config.linear_num_key_heads,
            config.linear_num_value_heads,
            config.linear_key_head_dim,
            config.linear_value_head_dim,
            config.linear_conv_kernel_dim,
        ),
    }


def _smollm3(config: Any) -> Fields:
    pairs = zip(_kinds(config), config.no_rope_layers, strict=False)  # A 1 there means RoPE.
    return _llama(config) | {"kinds": tuple(kind._replace(rotates=bool(x)) for kind, x in pairs)}


def _gemma3(config: Any) -> Fields:
    return _qwen3(config) | {
        "local_rope": rope.from_config(config, "sliding_attention"),
        "activation": "gelu",
        "norm_offset": 1.0,
        "norms_after": True,
        "embedding_scale": config.hidden_size**0.5,
        "query_scale": (config.head_dim / config.query_pre_attn_scalar) ** 0.5,
    }


_SILU = {"hidden_act": "silu"}
_GEMMA3 = Family(
    _gemma3,
    {
        "hidden_activation": "gelu_pytorch_tanh",
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
        "use_bidirectional_attention": False,
    },
    takes_yarn=False,
)
_QWEN3_5 = Family(
    _qwen3_5,
    _SILU | {"attn_output_gate": True},
    layer_types=("full_attention", "linear_attention"),
    partial_rope=True,
)
FAMILIES = {
    "llama": Family(_llama, _SILU),
    "qwen2": Family(_qwen2, _SILU),
    "qwen3": Family(_qwen3, _SILU),
    "qwen3_moe": Family(_qwen3_moe, _SILU | {"mlp_only_layers": [], "decoder_sparse_step": 1}),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5": _QWEN3_5._replace(prefix="model.language_model."),
    "gemma3_text": _GEMMA3,
    "gemma3": _GEMMA3._replace(prefix="language_model.model."),
    "mistral": Family(_mistral, _SILU),
    "ministral": Family(_mistral, _SILU),
    "phi3": Family(_phi3, _SILU, partial_rope=True, takes_yarn=False),
    "smollm3": Family(_smollm3, _SILU),
}
