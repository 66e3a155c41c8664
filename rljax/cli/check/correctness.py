"""The checks of correctness: each kernel against its portable version, and short training runs.

The kernels are tried at the sizes of published models. The runs train small random models, which
are written as transformers would save them, so that nothing is downloaded.
"""

import functools
import json
import math
import multiprocessing
import os
import signal
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import rljax
from rljax.checkpoints.store import Checkpoints
from rljax.cli.check import CheckFailed, Finding, synthetic
from rljax.devices import hardware, process, sharding
from rljax.models.architecture import (
    Architecture,
    Experts,
    LayerKind,
    Recurrence,
    read_architecture,
)
from rljax.models.kernels import checks
from rljax.models.kernels.dispatch import Kernels
from rljax.models.layout import weight_table
from rljax.models.spec import ModelSpec, check_kernels, make_spec
from rljax.models.weights import write_params
from rljax.training.metrics import Metrics

_LONG_CONTEXT = 2**17
_LONG_CONTEXT_ON_CPU = 2**12
# A random model's log-probs lie close together, so a fault moves them less than a real model's.
_MAX_LOGPROB_GAP = {"float32": 0.001, "bfloat16": 0.1, "float16": 0.02, "int8": 0.1}
_MAX_GRADIENT_DIFFERENCE = 0.05  # Of the norm. bfloat16's rounding stays well below it.
_SAVED_STEP = 2  # The run that is killed gets one step further than this checkpoint.

# For each run of `check_training`, the model's family and the changes to the config.
_TRAINING_RUNS: dict[str, tuple[str, dict[str, Any]]] = {
    "dense": ("qwen3", {}),
    "lora": ("qwen3", {"lora.rank": 4}),
    "quantized": (
        "qwen3",
        {"lora.rank": 4, "model.quantize": "int4", "rollout.cache_dtype": "int8"},
    ),
    "experts": ("qwen3_moe", {}),
    "recurrent": ("qwen3_5_text", {}),
}
# What each family adds to the small model's config.json.
_FAMILY_SETTINGS: dict[str, dict[str, Any]] = {
    "qwen3": {},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
    "qwen3_5_text": {
        "full_attention_interval": 2,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
    },
}
_EOS = "</s>"
_END_TOKEN_COUNT = 16  # With so many, the responses end at many different lengths.
# The first prompt's responses cross from one page of the KV cache into the next.
_ROWS = [{"prompt": "Count on: " + "1 2 3 4 5 " * count} for count in (11, 1, 4, 2)]


def check_kernel(operation: str) -> Finding:
    """Compares an operation's kernel with its portable version. A CPU interprets every kernel."""
    devices = hardware.detect()
    versions = [devices.kernels]
    if devices.is_cpu:
        versions = ["gpu"] if operation in ("recurrent", "quantized") else ["gpu", "tpu"]
    failures = []
    for version in versions:
        kernels = Kernels(on_cpu=devices.is_cpu, generation=devices.generation)
        kernels = replace(kernels, **{operation: version})  # type: ignore[arg-type]
        cases = _kernel_cases(operation, devices.is_cpu)
        fault_by_case = {
            case: checks.find_fault(operation, kernels, arch, dtype)
            for case, (arch, dtype) in cases.items()
        }
        if operation == "paged":
            fault_by_case["an int8 cache"] = checks.find_fault(
                operation, replace(kernels, int8_cache=True), *next(iter(cases.values()))
            )
            tokens = _LONG_CONTEXT_ON_CPU if devices.is_cpu else _LONG_CONTEXT
            fault_by_case[f"{tokens:,} tokens"] = checks.find_long_context_fault(kernels, tokens)
        kernel = f"The {version} kernel for {checks.OPERATION_NAMES[operation]}"
        for case, fault in fault_by_case.items():
            if fault:
                failures.append(f"{kernel} failed with {case}: {fault}")
    if failures:
        raise CheckFailed("\n".join(failures))
    tried = "; ".join(fault_by_case)
    return Finding(f"Tried the {' and the '.join(versions)} kernel, with {tried}")


def check_training(run: str) -> Finding:
    """Checks two synchronous steps of one of `_TRAINING_RUNS`."""
    family, changes = _TRAINING_RUNS[run]
    config = _make_config(_write_model(family), changes)
    return _check_history(config, _train(config))


def check_schedule(schedule: str) -> Finding:
    """Checks four steps of a schedule that carries unfinished responses between steps."""
    config = _make_config(_write_model("qwen3"), {"rollout.schedule": schedule, "steps": 4})
    history = _train(config)
    if not any(metrics["max_staleness"] for metrics in history):
        raise CheckFailed("No response was carried from one step into the next.")
    return _check_history(config, history)


def check_resume() -> Finding:
    """Checks that a run which is killed between two checkpoints ends as an unbroken run does."""
    model = _write_model("qwen3")
    killed_workdir = tempfile.mkdtemp()
    # This process hasn't started JAX yet, so the child can have the device.
    child = multiprocessing.get_context("spawn").Process(
        target=_train_until_killed, args=(model, killed_workdir)
    )
    child.start()
    child.join()
    saved_steps = _saved_steps(killed_workdir)
    # The resume comes first: an error that stopped the child is raised here too, with its message.
    resumed = _train(_resumable_config(model, killed_workdir))
    if child.exitcode != -signal.SIGKILL:
        raise CheckFailed(f"The run that was to be killed ended with status {child.exitcode}.")
    if _SAVED_STEP not in saved_steps:  # A run that started over would pass the comparison.
        raise CheckFailed(f"The run that was killed left no checkpoint of step {_SAVED_STEP}.")

    unbroken = _train(_resumable_config(model, tempfile.mkdtemp()))
    for found, expected in zip(resumed, unbroken, strict=True):
        for name in expected:
            if not name.endswith("seconds") and found[name] != expected[name]:
                raise CheckFailed(
                    f"At step {found['step']}, the resumed run's {name} is {found[name]}, "
                    f"and an unbroken run's is {expected[name]}."
                )
    return Finding(f"Its {len(resumed)} steps equal an unbroken run's, bit for bit.")


def check_all_devices() -> Finding:
    """Checks that the gradient's norm on a mesh of every device is the same as on one device."""
    model = _write_model("qwen3")
    count = jax.device_count()
    tensor = math.gcd(count, 2) if count > 2 else 1
    config = _make_config(model, {"mesh.data": 0, "mesh.fsdp": 0, "mesh.tensor": tensor})
    sharded_policy = rljax.Policy(config)
    groups = sharded_policy.sample(_ROWS)
    advantages = np.random.default_rng(0).normal(size=(len(groups), config.rollout.group_size))
    found = sharded_policy.update(groups, advantages)
    expected = rljax.Policy(_make_config(model, {})).update(groups, advantages)
    difference = abs(found["grad_norm"] / expected["grad_norm"] - 1)
    if not difference < _MAX_GRADIENT_DIFFERENCE:
        raise CheckFailed(
            f"The gradient's norm is {found['grad_norm']:.4g} on {count} devices, "
            f"and {expected['grad_norm']:.4g} on one."
        )
    agreement = _check_history(config, [found]).detail
    return Finding(
        f"{count} devices; the gradient's norm is {difference:.2%} from one device's; {agreement}"
    )


def _kernel_cases(operation: str, is_cpu: bool) -> dict[str, tuple[Architecture, str]]:
    """Returns the architectures and dtypes at which to try a kernel, by their descriptions."""
    qwen = replace(
        synthetic.architecture(width=2048, mlp=768, heads=32, kv_heads=4, head_dim=128),
        experts=Experts(total=128, active=8, normalized=True),
        recurrence=Recurrence(key_heads=16, value_heads=32, key_dim=128, value_dim=128, taps=4),
    )
    if is_cpu:
        tiny = replace(qwen, width=32, mlp_width=48, heads=4, kv_heads=2, head_dim=16)
        recurrence = Recurrence(key_heads=2, value_heads=4, key_dim=8, value_dim=4, taps=4)
        return {"tiny sizes": (replace(tiny, recurrence=recurrence), "bfloat16")}
    if operation == "recurrent":  # Its state is float32 in every precision.
        return {"Qwen3.5's sizes": (qwen, "float32")}
    cases = {
        "Qwen3's sizes in bfloat16": (qwen, "bfloat16"),
        "Qwen3's sizes in float32": (qwen, "float32"),
    }
    if operation in ("packed", "paged"):
        gemma = replace(qwen, heads=8, head_dim=256, kinds=(LayerKind(window=512),))
        cases["Gemma 3's sizes"] = gemma, "bfloat16"
        cases["SmolLM2's sizes"] = replace(qwen, heads=9, kv_heads=3, head_dim=64), "bfloat16"
    return cases


def _check_history(config: ConfigDict, history: list[Metrics]) -> Finding:
    """Checks that each step updated the weights, and that the sampler and the learner agree."""
    for metrics in history:
        if metrics["updates"] != 1 or not metrics["grad_norm"] > 0:
            raise CheckFailed(
                f"Step {metrics['step']} made no update. "
                f"Its gradient's norm is {metrics['grad_norm']}."
            )
    spec = _spec_with_working_kernels(Path(config.model.name))
    precision = config.rollout.cache_dtype or spec.dtype
    limit = _MAX_LOGPROB_GAP[precision]
    gap = _largest_gap(history)
    if not gap <= limit:
        raise CheckFailed(
            f"The sampler's and the learner's log-probs differ by {gap:.3g}, "
            f"where {limit} is the most for {precision}."
        )
    return Finding(f"logprob_gap {gap:.1e}, {synthetic.describe_kernels(spec)}")


def _largest_gap(history: list[Metrics]) -> float:
    """Returns the largest `logprob_gap`. Only a step with stale tokens may have none."""
    gaps = []
    for metrics in history:
        if metrics["logprob_gap"] is not None:
            gaps.append(metrics["logprob_gap"])
        elif not metrics["max_staleness"]:
            raise CheckFailed(
                f"Step {metrics['step']} has no logprob_gap, although none of its tokens is stale."
            )
    return max(gaps)  # The first step's tokens are never stale.


def _train(config: ConfigDict) -> list[Metrics]:
    return rljax.train(config, data=_ROWS, rewards=_share_of_even_ids)


def _train_until_killed(model: Path, workdir: str) -> None:
    """Trains one step past the first checkpoint, and then sends this process SIGKILL."""
    process.set_up_jax()
    config = _resumable_config(model, workdir)
    for metrics in rljax.Trainer(config, data=_ROWS, rewards=_share_of_even_ids):
        # The trainer logs a step only once the checkpoint before it is whole.
        if metrics["step"] == _SAVED_STEP + 1:
            os.kill(os.getpid(), signal.SIGKILL)


def _saved_steps(workdir: str) -> list[int]:
    return Checkpoints(Path(workdir, "checkpoints")).steps()


@rljax.rewards.in_process
def _share_of_even_ids(completion_ids: list[list[int]]) -> list[float]:
    return [float(np.mean(np.array(ids) % 2 == 0)) for ids in completion_ids]


def _make_config(model: Path, changes: dict[str, Any]) -> ConfigDict:
    """Returns the config of a two-step run on one device, with these changes."""
    config = rljax.recipe("lite_ppo")
    settings = {
        "workdir": tempfile.mkdtemp(),
        "steps": 2,
        "model.name": str(model),
        "model.kernels": _kernels_setting(model),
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
def _spec_with_working_kernels(model: Path) -> ModelSpec:
    """Returns the model's spec without any kernel that fails. A CPU interprets the GPU kernels."""
    devices = hardware.detect()
    if devices.is_cpu:
        devices = hardware.with_kernels(devices, "gpu")
    arch = read_architecture(model)
    spec = make_spec(arch, arch.vocab_size, sharding.make_mesh(1, 1), devices=devices)
    return check_kernels(spec, print)


def _kernels_setting(model: Path) -> str:
    """Returns a `model.kernels` that avoids a broken kernel, so that it hides no other fault."""
    spec = _spec_with_working_kernels(model)
    if not spec.hardware.is_cpu:
        return "auto"
    return "portable" if synthetic.failed_kernels(spec) else "gpu"


def _resumable_config(model: Path, workdir: str) -> ConfigDict:
    """Returns the config of a run whose checkpoints hold responses in flight."""
    changes = {
        "workdir": workdir,
        "steps": 2 * _SAVED_STEP,
        "checkpoint.every": _SAVED_STEP,
        "rollout.schedule": "segment",
    }
    return _make_config(model, changes)


def _write_model(family: str) -> Path:
    """Writes a random two-layer model with a byte tokenizer, and returns its temporary folder.

    It doesn't start JAX.
    """
    folder = Path(tempfile.mkdtemp(), "model")
    folder.mkdir()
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
        "eos_token_id": list(range(_END_TOKEN_COUNT)),
        **_FAMILY_SETTINGS[family],
    }
    (folder / "config.json").write_text(json.dumps(config))

    tokens = [_EOS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _EOS}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))

    arch = read_architecture(folder)
    rng = np.random.default_rng(0)
    params: dict[str, Any] = {}
    for name, weight in weight_table(arch).items():
        if name == "delta_norm":  # This norm alone adds no offset to its weight.
            mean = 1.0
        elif name.endswith("_norm"):
            mean = 1.0 - arch.norm_offset
        else:
            mean = 0.0
        params[name] = rng.normal(mean, 0.05, weight.shape)
    write_params(folder, arch, params)
    return folder
