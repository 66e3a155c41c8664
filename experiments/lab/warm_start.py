"""The lab's model: a small Llama, trained from scratch on the teacher's demonstrations."""

import contextlib
import io
import itertools
import json
import random
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
import safetensors.numpy
import tokenizers

import rljax
from experiments.lab import task

MAX_NEW_TOKENS = 112
MICRO_BATCH_TOKENS = 128

_UNKNOWN = "<unk>"
_END = "</s>"
_VOCABULARY = {word: index for index, word in enumerate([_UNKNOWN, _END, *task.WORDS])}
_HEADS = 4
_KEY_VALUE_HEADS = 2
_BATCH_SIZE = 32
_PEAK_LEARNING_RATE = 5e-3
_WARMUP_SHARE = 0.05
_DEMONSTRATION_SEED = 10**6  # Far from the seeds of the runs.


def model_folder(parent: Path, width: int, steps: int) -> Path:
    """Returns the model's folder, after training the model if the folder doesn't exist.

    An interrupted training leaves no folder behind.
    """
    folder = parent / f"model_{len(_VOCABULARY)}_words_{width}_wide_{steps}_steps"
    if not folder.exists():
        parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=parent, prefix=".draft-") as scratch:
            untrained = Path(scratch) / "model"
            untrained.mkdir()
            _write_tokenizer(untrained)
            _write_config(untrained, width)
            safetensors.numpy.save_file(_random_weights(width), untrained / "model.safetensors")
            _train(untrained, Path(scratch) / "run", steps)
            rljax.export(Path(scratch) / "run", folder)
    return folder


def _write_tokenizer(folder: Path) -> None:
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(_VOCABULARY, _UNKNOWN))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _END}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _write_config(folder: Path, width: int) -> None:
    config = {
        "model_type": "llama",
        "vocab_size": len(_VOCABULARY),
        "hidden_size": width,
        "intermediate_size": 3 * width,
        "num_hidden_layers": _layers(width),
        "num_attention_heads": _HEADS,
        "num_key_value_heads": _KEY_VALUE_HEADS,
        "tie_word_embeddings": False,
        "rope_theta": 1000.0,
        "bos_token_id": None,
        "eos_token_id": _VOCABULARY[_END],
    }
    (folder / "config.json").write_text(json.dumps(config))


def _layers(width: int) -> int:
    return max(width // 32, 1)


def _random_weights(width: int) -> dict[str, np.ndarray]:
    """Returns initial weights under Hugging Face's names."""
    rng = np.random.default_rng(0)
    std = 0.5 * width**-0.5
    kv_width = width * _KEY_VALUE_HEADS // _HEADS
    weights = {
        "model.embed_tokens": rng.normal(0, 1, (len(_VOCABULARY), width)),
        "lm_head": rng.normal(0, std, (len(_VOCABULARY), width)),
        "model.norm": np.ones(width),
    }
    matrix_shapes = {  # (inputs, outputs). The file holds the transposes.
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (width, kv_width),
        "self_attn.v_proj": (width, kv_width),
        "self_attn.o_proj": (width, width),
        "mlp.gate_proj": (width, 3 * width),
        "mlp.up_proj": (width, 3 * width),
        "mlp.down_proj": (3 * width, width),
    }
    layers = [f"model.layers.{layer}" for layer in range(_layers(width))]
    for (name, shape), layer in itertools.product(matrix_shapes.items(), layers):
        weights[f"{layer}.{name}"] = rng.normal(0, std, shape).T
    for name, layer in itertools.product(("input_layernorm", "post_attention_layernorm"), layers):
        weights[f"{layer}.{name}"] = np.ones(width)
    return {
        f"{name}.weight": np.ascontiguousarray(array, np.float32) for name, array in weights.items()
    }


def _train(model: Path, workdir: Path, steps: int) -> None:
    """Fine-tunes the model on the teacher's demonstrations, each of which it sees once."""
    config = rljax.recipe("sft")
    config.model.name = model
    config.workdir = workdir
    config.steps = steps
    config.rollout.prompts = _BATCH_SIZE
    config.rollout.max_new_tokens = MAX_NEW_TOKENS
    config.learner.micro_batch_tokens = MICRO_BATCH_TOKENS
    config.data.shuffle = False
    config.checkpoint.every = 0
    config.mesh.data = config.mesh.fsdp = 1

    generator = random.Random(0)
    problems = itertools.islice(task.problems(_DEMONSTRATION_SEED), _BATCH_SIZE * steps)
    rows = [_sft_row(problem, generator) for problem in problems]

    def rate(step: Any) -> jnp.ndarray:
        """Returns a learning rate that warms up, holds until half way, and falls to 0."""
        rising = (step + 1) / (_WARMUP_SHARE * steps)
        falling = 2 * (steps - step) / steps
        return _PEAK_LEARNING_RATE * jnp.minimum(jnp.minimum(rising, falling), 1)

    terminal = sys.stdout
    with contextlib.redirect_stdout(io.StringIO()):  # The trainer would print thousands of lines.
        for line in rljax.Trainer(config, data=rows, optimizer=optax.adam(rate, b2=0.98)):
            if line["step"] % 100 == 0 or line["step"] == steps:
                progress = f"warm start {line['step']}/{steps}: cross-entropy {line['loss']:.3f}"
                print(progress, file=terminal, flush=True)


def _sft_row(problem: task.Row, generator: random.Random) -> task.Row:
    words = task.demonstration(problem["prompt"], generator).split()[: MAX_NEW_TOKENS - 1]
    return {"prompt": problem["prompt"], "completion": " " + " ".join(words)}
