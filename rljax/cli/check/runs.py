"""Checks short training runs of small random models."""

import functools
import json
import math
import multiprocessing
import os
import signal
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import rljax
from rljax.cli.check import synthetic
from rljax.cli.check.results import CheckFailed, Finding
from rljax.devices import hardware, process, sharding
from rljax.models.architecture import read_architecture
from rljax.models.layout import weight_table
from rljax.models.spec import ModelSpec, check_kernels, make_spec
from rljax.models.weights import write_params
from rljax.training.metrics import Metrics

# Writes a small model with random weights, as transformers would save it.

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


# Checks short training runs of small random models.

_MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "dense model": ("qwen3", {}),
    "LoRA": ("qwen3", {"lora.rank": 4}),
    "mixture of experts": ("qwen3_moe", {}),
    "recurrent model": ("qwen3_5_text", {}),
}
# The first prompt's responses cross from one page of the cache into the next.
_ROWS = [{"prompt": "Count on: " + "1 2 3 4 5 " * count} for count in (11, 1, 4, 2)]
# A random model's log-probs lie close together, so a fault moves them less than a real model's.
_MOST_GAP = {"float32": 0.001, "bfloat16": 0.1}
_MOST_GRADIENT_DIFFERENCE = 0.05  # Of the norm. bfloat16's rounding stays well below it.


@rljax.rewards.in_process
def _share_of_even_ids(completion_ids: list[list[int]]) -> list[float]:
    return [float(np.mean(np.array(ids) % 2 == 0)) for ids in completion_ids]


def check_run(name: str) -> Finding:
    family, changes = _MODELS[name]
    config = _config(_write_model(family), changes)
    return _check_history(config, _train(config))


def check_schedule(schedule: str) -> Finding:
    config = _config(_write_model("qwen3"), {"rollout.schedule": schedule, "steps": 4})
    history = _train(config)
    if not any(line["max_staleness"] for line in history):
        raise CheckFailed("No response was carried from one step into the next.")
    return _check_history(config, history)


def check_resume() -> Finding:
    """A run that is killed between two checkpoints must end as an unbroken one does."""
    model = _write_model("qwen3")
    killed_workdir = tempfile.mkdtemp()
    # This process hasn't started JAX yet, so that one can have the device.
    child = multiprocessing.get_context("spawn").Process(
        target=_train_until_killed, args=(model, killed_workdir)
    )
    child.start()
    child.join()
    # First, since an error that stopped the child would be raised here too, with its message.
    resumed = _train(_resumable_config(model, killed_workdir))
    if child.exitcode != -signal.SIGKILL:
        raise CheckFailed(f"The run that was to be killed ended with status {child.exitcode}.")
    unbroken = _train(_resumable_config(model, tempfile.mkdtemp()))
    for found, expected in zip(resumed, unbroken, strict=True):
        for name in (name for name in expected if not name.endswith("seconds")):
            if found[name] != expected[name]:
                raise CheckFailed(
                    f"At step {found['step']}, the resumed run's {name} is {found[name]}, "
                    f"and an unbroken run's is {expected[name]}."
                )
    return Finding(f"Its {len(resumed)} steps equal an unbroken run's, bit for bit.")


def check_all_devices() -> Finding:
    """The gradient on a mesh of every device must be that of one device."""
    model = _write_model("qwen3")
    count = jax.device_count()
    tensor = math.gcd(count, 2) if count > 2 else 1
    config = _config(model, {"mesh.data": 0, "mesh.fsdp": 0, "mesh.tensor": tensor})
    together = rljax.Policy(config)
    groups = together.sample(_ROWS)
    advantages = np.random.default_rng(0).normal(size=(len(groups), config.rollout.group_size))
    found = together.update(groups, advantages)
    expected = rljax.Policy(_config(model, {})).update(groups, advantages)
    difference = abs(found["grad_norm"] / expected["grad_norm"] - 1)
    if not difference < _MOST_GRADIENT_DIFFERENCE:
        raise CheckFailed(
            f"The gradient's norm is {found['grad_norm']:.4g} on {count} devices, "
            f"and {expected['grad_norm']:.4g} on one."
        )
    agreement = _check_history(config, [found]).detail
    return Finding(
        f"{count} devices; the gradient's norm is {difference:.2%} from one device's; {agreement}"
    )


def _write_model(family: str) -> Path:
    return write(Path(tempfile.mkdtemp(), "model"), family)


def _config(model: Path, changes: dict[str, Any]) -> ConfigDict:
    config = rljax.recipe("lite_ppo")
    settings = {
        "workdir": tempfile.mkdtemp(),
        "steps": 2,
        "model.name": str(model),
        "model.kernels": _working_kernels(model),
        "rollout.prompts": 2,
        "rollout.group_size": 4,
        "rollout.max_new_tokens": 32,
        "optimizer.learning_rate": 1e-3,
        "optimizer.warmup_steps": 0,
        "learner.micro_batch_tokens": 256,
        "mesh.data": 1,
        "mesh.fsdp": 1,
    }
    config.update_from_flattened_dict(settings | changes)
    return config


@functools.cache
def _checked_spec(model: Path) -> ModelSpec:
    """Returns the model's spec with the kernels that work. A CPU interprets a GPU's."""
    devices = hardware.detect()
    if devices.is_cpu:
        devices = hardware.with_kernels(devices, "gpu")
    arch = read_architecture(model)
    return check_kernels(
        make_spec(arch, arch.vocab_size, sharding.make_mesh(1, 1), devices=devices), print
    )


def _working_kernels(model: Path) -> str:
    """Returns `model.kernels`. A broken kernel has its own check, and mustn't hide other faults."""
    spec = _checked_spec(model)
    if not spec.hardware.is_cpu:
        return "auto"
    return "portable" if synthetic.failed_kernels(spec) else "gpu"


def _resumable_config(model: Path, workdir: str) -> ConfigDict:
    """Its checkpoints hold responses in flight."""
    changes = {"workdir": workdir, "steps": 4, "checkpoint.every": 2, "rollout.schedule": "segment"}
    return _config(model, changes)


def _train(config: ConfigDict) -> list[Metrics]:
    return rljax.train(config, data=_ROWS, rewards=_share_of_even_ids)


def _train_until_killed(model: Path, workdir: str) -> None:
    process.set_up_jax()
    config = _resumable_config(model, workdir)
    for line in rljax.Trainer(config, data=_ROWS, rewards=_share_of_even_ids):
        if line["step"] == 3:
            os.kill(os.getpid(), signal.SIGKILL)


def _check_history(config: ConfigDict, history: list[Metrics]) -> Finding:
    """Every step must update the weights, and the learner must score tokens as the sampler did."""
    for line in history:
        if line["updates"] != 1 or not line["grad_norm"] > 0:
            raise CheckFailed(
                f"Step {line['step']} made no update. Its gradient's norm is {line['grad_norm']}."
            )
    spec = _checked_spec(Path(config.model.name))
    limit = _MOST_GAP[spec.dtype]
    gap = max(line["logprob_gap"] for line in history)
    if not gap <= limit:
        raise CheckFailed(
            f"The sampler's and the learner's log-probs differ by {gap:.3g}, "
            f"where {limit} is the most for {spec.dtype}."
        )
    return Finding(f"logprob_gap {gap:.1e}, {synthetic.describe_kernels(spec)}")
