"""How a step's cost grows with the batch and with the responses' length."""

from functools import partial

from experiments import tables
from experiments.reference_step import workload
from experiments.speed.meter import Meter
from rljax.cli.check import speed, synthetic
from rljax.config.fields import RolloutConfig
from rljax.devices import process
from rljax.rollout.interfaces import RequestId

_PROMPTS = workload.WORKLOADS["reference"].prompts
_PROMPT_TOKENS = 48


def report(max_new_tokens: int, factor: int = 10) -> None:
    """Prints a step's times at the reference sizes, and with `factor` times the batch or length.

    The model is a fifteenth of SmolLM2-135M: 2 of its layers, and a head cut in proportion.
    """
    spec = synthetic.spec_for(
        vocab=3328, layers=2, width=576, mlp=1536, heads=9, kv_heads=3, head_dim=64
    )
    meter = Meter(speed.Costs(spec.arch, spec.dtype))
    process.reuse_freed_memory()
    rows = []
    baseline: list[float] = []
    for name, prompts, limit in (
        ("the reference step's sizes", _PROMPTS, max_new_tokens),
        (f"{factor} times the batch", factor * _PROMPTS, max_new_tokens),
        (f"{factor} times the length", _PROMPTS, factor * max_new_tokens),
    ):
        config = RolloutConfig(prompts, workload.GROUP_SIZE, limit)
        rollouts = synthetic.Rollouts(spec, config, _PROMPT_TOKENS, partial(_spread_length, limit))
        learner = synthetic.learner_for(spec, synthetic.random_params(spec), _PROMPT_TOKENS, limit)
        with meter.running():
            for _ in range(1 if baseline else 2):  # The first step of all also pages its memory in.
                meter.reset()
                groups = rollouts.next_batch(learner.params)
                rollout_seconds = meter.elapsed
                synthetic.update_with_random_advantages(learner, groups)
            step_seconds = meter.elapsed
        gigaflops = meter.total().flops / 1e9
        figures = [rollout_seconds, step_seconds - rollout_seconds, step_seconds, gigaflops]
        baseline = baseline or figures
        pairs = zip(figures, baseline, strict=True)
        rows.append([name, *(f"{figure:.1f} ({figure / base:.1f}×)" for figure, base in pairs)])
    header = ["sizes", "rollout, s", "update, s", "step, s", "necessary GFLOP"]
    print(tables.markdown(header, rows), flush=True)


def _spread_length(limit: int, request: RequestId) -> int:
    """Spreads a group's lengths evenly, from under half the limit to all of it."""
    _, index = request
    return limit * (index + 5) // (workload.GROUP_SIZE + 4)
