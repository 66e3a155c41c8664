"""Reads a checkpoint's config.json into an `Architecture`, and refuses what isn't supported.

A model family (`model_type`) is an entry in `FAMILIES`, whose function maps transformers' config to
the fields of `Architecture` that differ from Llama's. To add a family:

1. Write that function, and enter it in `FAMILIES`. If transformers reads a config key that our
   decoder ignores, put the key in `fixed`, with the one value that the decoder supports.
2. For a new kind of layer, add a field to `Architecture`, its weights to layout.py, and its
   arithmetic to blocks.py.
3. Add a line to `TEXT` in tests/models/test_families.py, which compares it with transformers.

docs/models.md has an example.
"""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

from rljax.errors import RljaxError
from rljax.models import hub, rope
from rljax.models.rope import Rope

Fields = dict[str, Any]  # Some of the fields of an `Architecture`.

CACHES = ("full", "window", "recurrent")  # The parts that a KV cache may have.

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
    per_layer: tuple[str, ...] = ()  # The config keys that may differ between layers.


class LayerKind(NamedTuple):
    """How a layer mixes tokens: by full attention, by a sliding window, or by recurrence."""

    window: int = 0  # How many tokens a token sees, itself included. 0 means all earlier ones.
    rotates: bool = True  # Whether the layer applies RoPE.
    recurrent: bool = False  # Gated DeltaNet, in place of attention.
    # The layer's own sizes, where they aren't the model's. A size of 0 is the model's.
    head_dim: int = 0
    kv_heads: int = 0
    mlp_width: int = 0  # Of the dense MLP.
    reuses_kv: bool = False  # It reads the keys and values of the last layer that writes its cache.
    values_from_keys: bool = False  # One projection gives both, before their norms and RoPE.

    @property
    def cache(self) -> str:
        """Which of `CACHES` the layer reads when it generates."""
        if self.recurrent:
            return "recurrent"
        return "window" if self.window else "full"


class Experts(NamedTuple):
    """The sizes of a mixture of experts."""

    total: int
    active: int  # How many experts each token runs.
    normalized: bool  # Whether the chosen experts' probabilities are scaled to add up to 1.
    shared_width: int = 0  # Of a dense MLP that every token runs too: the shared expert.
    # Qwen's shared expert has a gate. Gemma's experts have their own norms and scales.
    style: Literal["qwen", "gemma"] = "qwen"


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


@dataclass(frozen=True)
class Architecture:
    """The decoder's sizes and options. The defaults are Llama's."""

    vocab_size: int
    width: int  # transformers' hidden_size.
    mlp_width: int  # Of one expert, if there are experts.
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int  # The longest sequence, in tokens.
    norm_eps: float
    rope: Rope
    tied_head: bool  # Whether the head is the embedding.
    kinds: tuple[LayerKind, ...] = (LayerKind(),)  # The pattern of the layers, which repeats.
    local_rope: Rope | None = None  # For the layers with a window, if theirs differs from `rope`.
    qk_norm: bool = False
    query_scale: float = 1.0  # A factor on the queries, in addition to 1/√head_dim.
    scales_scores: bool = True  # Whether attention has that 1/√head_dim.
    value_norm: bool = False  # The values are normed, with no weight.
    gated_attention: bool = False  # Each head's query is followed by a gate for its result.
    recurrence: Recurrence | None = None
    experts: Experts | None = None
    activation: Literal["silu", "gelu"] = "silu"
    norm_offset: float = 0.0  # A norm scales by this plus its weight.
    norms_after: bool = False  # The results of attention and the MLP are normed too, as in Gemma.
    layer_scalar: bool = False  # Each layer ends by scaling the residual stream by a constant.
    embedding_scale: float = 1.0
    per_layer_width: int = 0  # Of the embedding that each layer has for itself, if there is one.
    logit_cap: float = 0.0  # If it isn't 0, a logit z becomes cap · tanh(z / cap).
    scalar_head: bool = False  # The head gives one number, as a reward model's or a critic's does.
    biases: tuple[str, ...] = ()  # The projections that have a bias.
    fused: bool = False  # The checkpoint joins query, key and value, and also gate and up.
    prefix: str = "model."  # Of the text model's weights in the checkpoint.

    def kind(self, layer: int) -> LayerKind:
        return self.kinds[layer % len(self.kinds)]

    def layers_that(self, *, recur: bool) -> tuple[int, ...]:
        """Returns the numbers of the recurrent layers, or of the attention layers."""
        return tuple(layer for layer in range(self.layers) if self.kind(layer).recurrent == recur)

    def layers_that_write(self, cache: str) -> tuple[int, ...]:
        """Returns the numbers of the layers that store something in one of `CACHES`."""
        kinds = enumerate(map(self.kind, range(self.layers)))
        return tuple(layer for layer, kind in kinds if kind.cache == cache and not kind.reuses_kv)

    @property
    def caches(self) -> dict[str, "Architecture"]:
        """Those of `CACHES` that the model has, each with the sizes of the layers that use it."""
        layers = {cache: self.layers_that_write(cache) for cache in CACHES}
        return {cache: self.of_kind(self.kind(used[0])) for cache, used in layers.items() if used}

    @property
    def kv_head_groups(self) -> int:
        """The most parts into which every layer's key-value heads can be split."""
        return math.gcd(self.kv_heads, *(kind.kv_heads for kind in self.kinds))

    @property
    def dense_width(self) -> int:
        """The width of the dense MLP, which is 0 if every token runs only its chosen experts."""
        return self.experts.shared_width if self.experts else self.mlp_width

    def of_kind(self, kind: LayerKind) -> "Architecture":
        """Returns the architecture as if every layer were of this kind, and had its sizes."""
        arch = replace(
            self,
            kinds=(kind._replace(head_dim=0, kv_heads=0, mlp_width=0),),
            head_dim=kind.head_dim or self.head_dim,
            kv_heads=kind.kv_heads or self.kv_heads,
        )
        if kind.mlp_width and self.experts:
            return replace(arch, experts=self.experts._replace(shared_width=kind.mlp_width))
        return replace(arch, mlp_width=kind.mlp_width or self.mlp_width)

    @property
    def is_multimodal(self) -> bool:
        """Whether the checkpoint has more than the text model, such as a vision encoder."""
        return self.prefix != "model."

    def for_length(self, length: int) -> "Architecture":
        """Returns the architecture with the LongRoPE factors for sequences of that length."""
        return replace(self, rope=self.rope.for_length(length))

    def with_scalar_head(self) -> "Architecture":
        return replace(self, tied_head=False, scalar_head=True)


def is_classifier(folder: Path) -> bool:
    """Returns whether the checkpoint is a sequence classifier, such as a reward model."""
    classes = hub.read_json(folder / "config.json").get("architectures") or ()
    return any(name.endswith("SequenceClassification") for name in classes)


def read_architecture(
    folder: Path, yarn_factor: float | None = None, yarn_original: int | None = None
) -> Architecture:
    """Returns the architecture of the model in `folder`. The YaRN settings are `read_config`'s."""
    family, full_config = _parse(read_config(folder, yarn_factor, yarn_original), folder)
    config = full_config.get_text_config()
    if feature := next(_unsupported_features(family, full_config, config), None):
        raise RljaxError(f"The model in {folder} has {feature}, which isn't supported.")
    scaling = rope.parameters_of(config)
    context = config.max_position_embeddings
    if scaling["rope_type"] == "yarn":
        context = max(context, int(scaling["factor"] * scaling["original_max_position_embeddings"]))
    first_layer = config.per_layer_config[0] if config.is_heterogeneous else config
    llama = Architecture(
        vocab_size=config.vocab_size,
        width=config.hidden_size,
        mlp_width=getattr(config, "intermediate_size", 0),
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        kv_heads=first_layer.num_key_value_heads,
        head_dim=rope.head_dim_of(first_layer),
        context=context,
        norm_eps=config.rms_norm_eps,
        rope=rope.from_config(config),
        tied_head=full_config.tie_word_embeddings,
        prefix=family.prefix,
    )
    return replace(llama, **family.fields(config))


def read_config(
    folder: Path, yarn_factor: float | None = None, yarn_original: int | None = None
) -> dict[str, Any]:
    """Returns config.json, with its context stretched by YaRN if `yarn_factor` is given.

    `yarn_original` is the length that is stretched. By default the config gives it.
    """
    settings = hub.read_json(folder / "config.json")
    if not yarn_factor:
        return settings
    family, full_config = _parse(settings, folder)
    config = full_config.get_text_config()
    current = config.rope_parameters
    if not family.takes_yarn or current["rope_type"] not in ("default", "yarn"):
        raise RljaxError("This model has its own way to scale RoPE. Set model.yarn_factor to None.")
    original = yarn_original or current.get(
        "original_max_position_embeddings", config.max_position_embeddings
    )
    yarn = {
        "rope_type": "yarn",
        "factor": yarn_factor,
        "original_max_position_embeddings": original,
    }
    text_settings = settings.get("text_config", settings)
    text_settings["max_position_embeddings"] = int(original * yarn_factor)
    if family.partial_rope:
        text_settings["rope_parameters"] = current | yarn
    else:  # In the older spelling, which every version of transformers reads.
        text_settings.pop("rope_parameters", None)
        text_settings |= {"rope_theta": current["rope_theta"], "rope_scaling": yarn}
    return settings


def _unsupported_features(family: Family, full_config: Any, config: Any) -> Iterator[str]:
    """Yields each setting that changes the arithmetic in a way that the decoder doesn't follow."""
    if hasattr(full_config, "quantization_config") or hasattr(config, "quantization_config"):
        yield "quantized weights (quantization_config)"
    if getattr(config, "use_bidirectional_attention", None) == "all":
        yield "use_bidirectional_attention = 'all'"
    yield from _unsupported_layer_differences(family, config)
    for key, allowed in {"is_causal": True, **family.fixed}.items():
        value = getattr(config, key, allowed)
        if (value or None) != (allowed or None):  # None, False and [] all mean "off".
            yield f"{key} = {value!r}"
    layer_types = getattr(config, "layer_types", None) or ["full_attention"]
    for name in layer_types:
        if name not in family.layer_types:
            yield f"{name!r} in layer_types"
    if "sliding_attention" in layer_types and not getattr(config, "sliding_window", None):
        yield "'sliding_attention' in layer_types but no sliding_window in use"
    if set(layer_types) == {"linear_attention"}:
        yield "only 'linear_attention' in layer_types"
    per_layer_vocab = getattr(config, "vocab_size_per_layer_input", config.vocab_size)
    if getattr(config, "hidden_size_per_layer_input", 0) and per_layer_vocab != config.vocab_size:
        yield "a vocab_size_per_layer_input other than its vocab_size"
    for layer_type in dict.fromkeys(["full_attention", *layer_types]):
        scaling = rope.parameters_of(config, layer_type)
        fraction = scaling.get("partial_rotary_factor", 1.0)
        if fraction != 1 and not family.partial_rope and scaling["rope_type"] != "proportional":
            yield f"partial_rotary_factor = {fraction}"
    if getattr(config, "enable_moe_block", False):
        for key in ("num_experts", "top_k_experts", "moe_intermediate_size"):
            if not getattr(config, key, None):
                yield f"enable_moe_block but no {key}"


def _unsupported_layer_differences(family: Family, config: Any) -> Iterator[str]:
    if not config.is_heterogeneous:
        return
    for key in sorted(config.per_layer_attributes - set(family.per_layer)):
        yield f"a per_layer_config that sets {key}"
    sizes_by_type: dict[str, list] = {}
    for layer_type, layer in zip(config.layer_types, config.per_layer_config, strict=True):
        sizes = [getattr(layer, key) for key in family.per_layer]
        if sizes_by_type.setdefault(layer_type, sizes) != sizes:
            yield f"a per_layer_config in which its {layer_type!r} layers differ"
    if getattr(config, "num_kv_shared_layers", 0):
        writers = config.layer_types[: -config.num_kv_shared_layers]
        if set(writers) != set(config.layer_types):
            yield "a num_kv_shared_layers that leaves some layers no keys to share"


def _parse(settings: dict[str, Any], folder: Path) -> tuple[Family, Any]:
    """Returns the family, and transformers' config, which knows defaults and older spellings."""
    family = FAMILIES.get(str(settings.get("model_type")))
    if not family:
        raise RljaxError(
            f"The model in {folder} is of type {settings.get('model_type')!r}, which isn't "
            f"supported. Use a model of type {', '.join(FAMILIES)}."
        )
    text_settings = settings.get("text_config") or {}
    differs_by_layer = settings.get("per_layer_config") or text_settings.get("per_layer_config")
    if differs_by_layer and not family.per_layer:
        raise RljaxError(f"The model in {folder} has a per_layer_config, which isn't supported.")
    try:
        return family, hub.transformers().AutoConfig.for_model(**copy.deepcopy(settings))
    except Exception as error:
        raise RljaxError(f"{folder / 'config.json'} isn't a valid config: {error}") from error


# The families.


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


def _qwen3_5_moe(config: Any) -> Fields:
    experts = Experts(
        total=config.num_experts,
        active=config.num_experts_per_tok,
        normalized=True,
        shared_width=config.shared_expert_intermediate_size,
    )
    return _qwen3_5(config) | {"mlp_width": config.moe_intermediate_size, "experts": experts}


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


def _gemma4(config: Any) -> Fields:
    fields = {
        "kinds": _gemma4_kinds(config),
        "biases": _biases(config),
        "local_rope": rope.from_config(config, "sliding_attention"),
        "qk_norm": True,
        "value_norm": True,
        "scales_scores": False,
        "activation": "gelu",
        "norms_after": True,
        "layer_scalar": True,
        "embedding_scale": config.hidden_size**0.5,
        "per_layer_width": getattr(config, "hidden_size_per_layer_input", 0) or 0,
        "logit_cap": config.final_logit_softcapping or 0.0,
    }
    if getattr(config, "enable_moe_block", False):
        fields["mlp_width"] = config.moe_intermediate_size
        fields["experts"] = Experts(
            total=config.num_experts,
            active=config.top_k_experts,
            normalized=True,
            shared_width=config.intermediate_size,
            style="gemma",
        )
    return fields


def _gemma4_kinds(config: Any) -> tuple[LayerKind, ...]:
    first = config.per_layer_config[0]
    kinds = []
    for index, kind in enumerate(_kinds(config)):
        layer = config.per_layer_config[index]
        if (layer.head_dim, layer.num_key_value_heads) != (
            first.head_dim,
            first.num_key_value_heads,
        ):
            kind = kind._replace(head_dim=layer.head_dim, kv_heads=layer.num_key_value_heads)
        if index >= config.num_hidden_layers - config.num_kv_shared_layers:
            wide = 2 * config.intermediate_size if config.use_double_wide_mlp else 0
            kind = kind._replace(reuses_kv=True, mlp_width=wide)
        kinds.append(kind._replace(values_from_keys=config.attention_k_eq_v and not kind.window))
    return tuple(kinds)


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
_ALL_SPARSE = {"mlp_only_layers": [], "decoder_sparse_step": 1}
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
_QWEN3_5_MOE = _QWEN3_5._replace(fields=_qwen3_5_moe, fixed={**_QWEN3_5.fixed, **_ALL_SPARSE})
_GEMMA4 = Family(
    _gemma4,
    fixed={"hidden_activation": "gelu_pytorch_tanh", "attn_logit_softcapping": None},
    takes_yarn=False,
    per_layer=("head_dim", "num_key_value_heads"),
)
FAMILIES = {
    "llama": Family(_llama, fixed=_SILU),
    "qwen2": Family(_qwen2, fixed=_SILU),
    "qwen3": Family(_qwen3, fixed=_SILU),
    "qwen3_moe": Family(_qwen3_moe, fixed=_SILU | _ALL_SPARSE),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5": _QWEN3_5._replace(prefix="model.language_model."),
    "qwen3_5_moe_text": _QWEN3_5_MOE,
    "qwen3_5_moe": _QWEN3_5_MOE._replace(prefix="model.language_model."),
    "gemma3_text": _GEMMA3,
    "gemma3": _GEMMA3._replace(prefix="language_model.model."),
    "gemma4_text": _GEMMA4,
    "gemma4": _GEMMA4._replace(prefix="model.language_model."),
    "gemma4_unified_text": _GEMMA4,
    "gemma4_unified": _GEMMA4._replace(prefix="model.language_model."),
    "mistral": Family(_mistral, fixed=_SILU),
    "ministral": Family(_mistral, fixed=_SILU),
    "phi3": Family(_phi3, fixed=_SILU, partial_rope=True, takes_yarn=False),
    "smollm3": Family(_smollm3, fixed=_SILU),
}
