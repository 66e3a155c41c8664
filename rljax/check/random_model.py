"""Writes a small model with random weights, as transformers would save it."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from rljax.models.architecture import read_architecture
from rljax.models.weight_shapes import weight_table
from rljax.models.weights import write_params

_END = "</s>"
_END_TOKENS = 16  # Of the 256 bytes, so that the responses end at many different lengths.
_LINEAR_SIZES = {"num_key_heads": 2, "num_value_heads": 4, "key_head_dim": 32, "value_head_dim": 32}
FAMILIES: dict[str, dict[str, Any]] = {
    "qwen3": {},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
    "qwen3_5_text": {
        "full_attention_interval": 2,
        **{f"linear_{name}": size for name, size in _LINEAR_SIZES.items()},
    },
}


def write(folder: Path, family: str) -> Path:
    """Writes a model of two layers with a tokenizer of bytes. It uses no device."""
    folder.mkdir(parents=True)
    vocabulary = [_END, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    config = {
        "model_type": family,
        "vocab_size": 384,
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "tie_word_embeddings": True,
        "eos_token_id": list(range(_END_TOKENS)),
        **FAMILIES[family],
    }
    (folder / "config.json").write_text(json.dumps(config))

    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(vocabulary)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _END}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))

    arch = read_architecture(folder)
    rng = np.random.default_rng(0)
    params: dict[str, Any] = {}
    for name, weight in weight_table(arch).items():
        mean = 0.0
        if name.endswith("_norm"):
            mean = 1.0 if name == "delta_norm" else 1.0 - arch.norm_offset
        params[name] = rng.normal(mean, 0.05, weight.shape)
    write_params(folder, arch, params)
    return folder
