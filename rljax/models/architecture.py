"""What a checkpoint's config.json says of the decoder."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from rljax.errors import RljaxError
from rljax.models import hub, rope
from rljax.models.families import FAMILIES, Experts, Family, Kind, Recurrence
from rljax.models.rope import Rope


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    width: int
    mlp_width: int  # Of one expert, if there are experts.
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    norm_eps: float
    rope: Rope
    tied_head: bool
    kinds: tuple[Kind, ...] = (Kind(),)  # The layers take them in turn.
    local_rope: Rope | None = None  # For the layers with a window, if they have their own.
    qk_norm: bool = False
    query_scale: float = 1.0  # Beside 1/√head_dim.
    gated_attention: bool = False  # Each head's query is followed by a gate for its result.
    recurrence: Recurrence | None = None
    experts: Experts | None = None
    activation: Literal["silu", "gelu"] = "silu"
    norm_offset: float = 0.0  # A norm scales by this plus its weight.
    norms_after: bool = False  # A block's result is normed too, before it joins the stream.
    embedding_scale: float = 1.0
    scalar_head: bool = False  # A reward model's or a critic's, in place of the vocabulary's.
    biases: tuple[str, ...] = ()  # The projections that have one.
    fused: bool = False  # The checkpoint joins query, key and value, and also gate and up.
    prefix: str = "model."  # Of the names in the checkpoint.

    def kind(self, layer: int) -> Kind:
        return self.kinds[layer % len(self.kinds)]

    def layers_that(self, *, recur: bool) -> tuple[int, ...]:
        return tuple(n for n in range(self.layers) if self.kind(n).recurrent == recur)

    @property
    def has_other_parts(self) -> bool:
        """Whether the checkpoint has more than the text model, such as a vision encoder."""
        return self.prefix != "model."

    def for_length(self, length: int) -> "Architecture":
        return replace(self, rope=self.rope.for_length(length))

    def with_scalar_head(self) -> "Architecture":
        return replace(self, tied_head=False, scalar_head=True)


def is_classifier(folder: Path) -> bool:
    stated = hub.read_json(folder / "config.json").get("architectures") or ()
    return any(name.endswith("SequenceClassification") for name in stated)


def read_architecture(
    folder: Path, yarn_factor: float | None = None, yarn_original: int | None = None
) -> Architecture:
    family, whole = _parse(read_config(folder, yarn_factor, yarn_original), folder)
    config = whole.get_text_config()
    if feature := next(_unsupported(family, whole, config), None):
        raise RljaxError(f"The model in {folder} has {feature}, which isn't supported.")
    scaling, context = rope.parameters_of(config), config.max_position_embeddings
    if scaling["rope_type"] == "yarn":
        context = max(context, int(scaling["factor"] * scaling["original_max_position_embeddings"]))
    plain = Architecture(
        vocab_size=config.vocab_size,
        width=config.hidden_size,
        mlp_width=config.intermediate_size,
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=rope.head_dim_of(config),
        context=context,
        norm_eps=config.rms_norm_eps,
        rope=rope.from_config(config),
        tied_head=whole.tie_word_embeddings,
        prefix=family.prefix,
    )
    return replace(plain, **family.fields(config))


def read_config(
    folder: Path, yarn_factor: float | None = None, yarn_original: int | None = None
) -> dict[str, Any]:
    """config.json, with its original context stretched by YaRN if a factor is given."""
    stated = hub.read_json(folder / "config.json")
    if not yarn_factor:
        return stated
    family, whole = _parse(stated, folder)
    config, text = whole.get_text_config(), stated.get("text_config", stated)
    own = config.rope_parameters
    if not family.takes_yarn or own["rope_type"] not in ("default", "yarn"):
        raise RljaxError("This model has its own way to scale RoPE. Set model.yarn_factor to None.")
    original = yarn_original or own.get(
        "original_max_position_embeddings", config.max_position_embeddings
    )
    yarn = {
        "rope_type": "yarn",
        "factor": yarn_factor,
        "original_max_position_embeddings": original,
    }
    text["max_position_embeddings"] = int(original * yarn_factor)
    if family.partial_rope:
        text["rope_parameters"] = own | yarn
    else:  # In the older spelling, which every version of transformers reads.
        text.pop("rope_parameters", None)
        text |= {"rope_theta": own["rope_theta"], "rope_scaling": yarn}
    return stated


def _unsupported(family: Family, whole: Any, config: Any) -> Iterator[str]:
    """What would change the arithmetic in a way that the decoder doesn't follow."""
    if hasattr(whole, "quantization_config") or hasattr(config, "quantization_config"):
        yield "quantized weights (quantization_config)"
    for key, allowed in {"is_causal": True, **family.fixed}.items():
        if ((value := getattr(config, key, allowed)) or None) != (allowed or None):
            yield f"{key} = {value!r}"
    types = getattr(config, "layer_types", None) or ["full_attention"]
    yield from (f"{name!r} in layer_types" for name in types if name not in family.layer_types)
    if "sliding_attention" in types and not getattr(config, "sliding_window", None):
        yield "'sliding_attention' in layer_types but no sliding_window in use"
    if set(types) == {"linear_attention"}:
        yield "only 'linear_attention' in layer_types"
    share = rope.parameters_of(config).get("partial_rotary_factor", 1.0)
    if share != 1 and not family.partial_rope:
        yield f"partial_rotary_factor = {share}"


def _parse(stated: dict[str, Any], folder: Path) -> tuple[Family, Any]:
    """transformers knows each family's defaults, and the older spellings of its fields."""
    if not (family := FAMILIES.get(str(stated.get("model_type")))):
        raise RljaxError(
            f"The model in {folder} is of type {stated.get('model_type')!r}, which isn't "
            f"supported. Use a model of type {', '.join(FAMILIES)}."
        )
    if stated.get("per_layer_config") or (stated.get("text_config") or {}).get("per_layer_config"):
        raise RljaxError(f"The model in {folder} has a per_layer_config, which isn't supported.")
    try:
        return family, hub.transformers().AutoConfig.for_model(**copy.deepcopy(stated))
    except Exception as error:
        raise RljaxError(f"{folder / 'config.json'} isn't a valid config: {error}") from error
