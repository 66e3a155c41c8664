"""Checks each kernel against its portable version, at the sizes of published models."""

from dataclasses import replace

from rljax.cli.check import synthetic
from rljax.cli.check.results import CheckFailed, Finding
from rljax.devices import hardware
from rljax.models.architecture import Architecture
from rljax.models.families import Experts, LayerKind, Recurrence
from rljax.models.kernels import checks
from rljax.models.kernels.dispatch import Kernels

_LONG_CONTEXT = 2**17
_LONG_CONTEXT_ON_CPU = 2**12


def check_kernel(operation: str) -> Finding:
    devices = hardware.detect()
    versions = [devices.kernels]
    if devices.is_cpu:
        versions = ["gpu"] if operation == "recurrent" else ["gpu", "tpu"]
    faults = []
    for version in versions:
        kernels = Kernels(on_cpu=devices.is_cpu, generation=devices.generation)
        kernels = replace(kernels, **{operation: version})  # type: ignore[arg-type]
        cases = _cases(operation, devices.is_cpu)
        found = {
            label: checks.find_fault(operation, kernels, arch, dtype)
            for label, (arch, dtype) in cases.items()
        }
        if operation == "paged":
            tokens = _LONG_CONTEXT_ON_CPU if devices.is_cpu else _LONG_CONTEXT
            found[f"{tokens:,} tokens"] = checks.find_long_context_fault(kernels, tokens)
        kernel = f"The {version} kernel for {checks.OPERATION_NAMES[operation]}"
        faults += [f"{kernel} failed with {label}: {x}" for label, x in found.items() if x]
    if faults:
        raise CheckFailed("\n".join(faults))
    return Finding(f"Tried the {' and the '.join(versions)} kernel, with {'; '.join(found)}")


def _cases(operation: str, is_cpu: bool) -> dict[str, tuple[Architecture, str]]:
    """Returns an architecture and a dtype for each trial, by its description."""
    qwen = replace(
        synthetic.architecture(width=2048, mlp=768, heads=32, kv_heads=4, head_dim=128),
        experts=Experts(total=128, active=8, normalized=True),
        recurrence=Recurrence(key_heads=16, value_heads=32, key_dim=128, value_dim=128, taps=4),
    )
    if is_cpu:
        tiny = replace(qwen, width=32, mlp_width=48, heads=4, kv_heads=2, head_dim=16)
        return {"tiny sizes": (replace(tiny, recurrence=Recurrence(2, 4, 8, 4, 4)), "bfloat16")}
    if operation == "recurrent":  # Its state is float32 in every precision.
        return {"Qwen3.5's sizes": (qwen, "float32")}
    cases = {
        "Qwen3's sizes in bfloat16": (qwen, "bfloat16"),
        "Qwen3's sizes in float32": (qwen, "float32"),
    }
    if operation != "grouped":
        gemma = replace(qwen, heads=8, head_dim=256, kinds=(LayerKind(window=512),))
        cases["Gemma 3's sizes"] = gemma, "bfloat16"
        cases["SmolLM2's sizes"] = replace(qwen, heads=9, kv_heads=3, head_dim=64), "bfloat16"
    return cases
