"""How a step's cost grows with the batch and with the responses' length."""

from experiments import tables
from experiments.reference_step import workload
from experiments.speed.meter import Meter
from rljax.cli.check import speed, synthetic
from rljax.config.fields import RolloutConfig
from rljax.devices import process

_PROMPTS, _PROMPT_TOKENS = workload.WORKLOADS["reference"].prompts, 48


def report(max_new_tokens: int, factor: int = 10) -> None:
    """On a fifteenth of SmolLM2-135M: its layers, but 2 of them, and a head cut in proportion."""
    spec = synthetic.spec_for(
        vocab=3328, layers=2, width=576, mlp=1536, heads=9, kv_heads=3, head_dim=64
    )
    meter, rows, base = Meter(speed.Costs(spec.arch, spec.dtype)), [], None
    process.reuse_freed_memory()
    for name, prompts, limit in (
        ("the reference step's sizes", _PROMPTS, max_new_tokens),
        (f"{factor} times the batch", factor * _PROMPTS, max_new_tokens),
        (f"{factor} times the length", _PROMPTS, factor * max_new_tokens),
    ):

        def length_of(identity: tuple[int, int], limit: int = limit) -> int:
            """Evenly spread, from under half the limit to all of it."""
            return limit * (identity[1] + 5) // (workload.GROUP_SIZE + 4)

        config = RolloutConfig(prompts, workload.GROUP_SIZE, limit)
        rollouts = synthetic.Rollouts(spec, config, _PROMPT_TOKENS, length_of)
        learner = synthetic.learner_for(spec, synthetic.random_params(spec), _PROMPT_TOKENS, limit)
        with meter.running():
            for _ in range(1 if base else 2):  # The first step of all also pages its memory in.
                meter.reset()
                groups = rollouts.take(learner.params)
                sampling = meter.elapsed
                synthetic.update(learner, groups)
            found = sampling, meter.elapsed - sampling, meter.elapsed, meter.total().flops / 1e9
        base = base or found
        rows.append([name, *(f"{x:.1f} ({x / b:.1f}×)" for x, b in zip(found, base, strict=True))])
    header = ["sizes", "rollout, s", "update, s", "step, s", "necessary GFLOP"]
    print(tables.markdown(header, rows), flush=True)
