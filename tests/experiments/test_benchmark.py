"""Each part of the benchmark runs at a tiny size, and the meter counts work correctly."""

import re
import runpy
import subprocess
import sys
import time
from pathlib import Path

import jax
import pytest
from ml_collections import ConfigDict

from experiments import benchmark
from experiments.reference_step import comparison, workload
from experiments.speed import episodes, overlap, phases, start_up
from experiments.speed.meter import Meter
from rljax import RljaxError
from rljax.cli.check import runner, speed, synthetic
from rljax.config.fields import RolloutConfig
from tests import tiny

SIZES = {"vocab": 256, "width": 32, "mlp": 64, "layers": 1, "heads": 2, "kv_heads": 1}
# The weights in the layer's matrices, and in the output head.
LAYER = 32 * (32 + 16 + 16 + 32 + 3 * 64)
HEAD = 256 * 32


def run_experiment(monkeypatch, name, *flags):
    """Does what `python -m experiments.NAME` does, without the cost of starting a process."""
    monkeypatch.setattr(sys, "argv", [name, *(f"--config.{flag}" for flag in flags)])
    # runpy warns of a module that another test has imported.
    monkeypatch.delitem(sys.modules, f"experiments.{name}", raising=False)
    runpy.run_module(f"experiments.{name}", run_name="__main__", alter_sys=True)


@pytest.fixture
def spec():
    return synthetic.spec_for(**SIZES, head_dim=16, qk_norm=True)


@pytest.fixture
def meter(spec):
    return Meter(speed.Costs(spec.arch, "float32"))


@pytest.mark.slow
def test_the_meter_counts_the_work_of_a_step(spec, meter):
    rollouts = synthetic.Rollouts(spec, RolloutConfig(2, 4, 48), 8, lambda _: 5)
    learner = synthetic.learner_for(spec, synthetic.random_params(spec), 8, 48)
    with meter.running():
        synthetic.update_with_random_advantages(learner, rollouts.next_batch(learner.params))
    # A prompt's 7 shared tokens see 28 keys in all, and a response's 5 see 8 + ... + 12.
    prompt = 2 * 7 * LAYER + 128 * 28
    response = 2 * 5 * (LAYER + HEAD) + 128 * 50
    assert meter.total("prefill").flops == 2 * prompt
    assert meter.total("decode") == (8 * response, 4 * (5 * (LAYER + HEAD) + 8 * 50 * 32))
    assert meter.total("training").flops == 3 * (2 * prompt + 8 * response)


def test_the_meters_clock_subtracts_overlapping_compile_times_once(meter, monkeypatch):
    monkeypatch.setattr(time, "perf_counter", iter([0, 100]).__next__)
    meter.reset()
    with meter.running():
        for event, start, end in (("trace", 12, 15), ("trace", 10, 20), ("backend", 20, 50)):
            jax.monitoring.record_event_time_span(f"/jax/core/compile/{event}", start, end)
    assert meter.elapsed == 60


def test_the_accelerator_part_runs_the_speed_checks_and_reports_a_failure(monkeypatch):
    calls = []
    monkeypatch.setattr(runner, "run", lambda **options: calls.append(options))
    with pytest.raises(RljaxError, match="failed"):
        benchmark.PARTS["accelerator"](ConfigDict({"seconds": 7}))
    assert calls == [{"only": [check.name for check in runner.SPEED], "seconds": 7}]


@pytest.mark.slow
def test_the_comparison_times_each_round_and_refuses_an_unknown_commit(model, monkeypatch, capsys):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    comparison.compare("reference", model, ["rljax"], rounds=2)
    printed = capsys.readouterr().out
    assert "round 2, rljax" in printed
    assert re.search(r"\| rljax (\| [\d.]+ ){3}\| 1.00", printed)
    with pytest.raises(RljaxError, match="Can't read rljax at nowhere"):
        comparison.compare("reference", model, ["rljax@nowhere"], rounds=1)


def test_the_comparison_unpacks_another_commit(tmp_path, monkeypatch):
    repository = tmp_path / "repository"
    (repository / "rljax").mkdir(parents=True)
    (repository / "rljax/__init__.py").write_text("committed = True")
    for command in (["init"], ["add", "."], ["commit", "-m", "First"]):
        identity = "-c", "user.name=Test", "-c", "user.email=test@example.com"
        subprocess.run(["git", *identity, *command], cwd=repository, check=True)
    (repository / "rljax/__init__.py").write_text("committed = False")
    monkeypatch.setattr(comparison, "_ROOT", repository)
    variables = comparison._environment_variables("rljax@HEAD", tmp_path / "scratch")
    assert variables["PYTHONPATH"].startswith(str(tmp_path / "scratch"))
    assert (tmp_path / "scratch/rljax/__init__.py").read_text() == "committed = True"


@pytest.mark.slow
def test_the_overlap_part(model, monkeypatch, capsys):
    monkeypatch.setattr(workload.Workload, "rows", lambda *_: [{"prompt": "1 + 1", "answer": "2"}])
    work = workload.Workload(
        model=str(model), prompts=1, max_new_tokens=8, is_chat=True, trl_micro_batch=1
    )
    overlap.report(work, steps=2, rounds=1)
    rows = re.findall(r"\| (a?synchronous) \|( [\d.]+ \|){4}", capsys.readouterr().out)
    assert [name for name, _ in rows] == ["asynchronous", "synchronous"]


@pytest.mark.slow
def test_the_precision_table(model, tmp_path, monkeypatch, capsys):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"question": "1 + 1?", "answer": "It's 2."}])
    flags = f"model={model}", f"data={rows}", "new_tokens=4", "options=int4"
    run_experiment(monkeypatch, "precision", *flags)
    kl, gap = re.search(r"\| int4 \| (\S+) \| (\S+) \|", capsys.readouterr().out).groups()
    assert 1e-3 < float(kl) < 1 and float(gap) < 1e-4


@pytest.mark.slow
def test_the_phases_and_skipping_parts(model, monkeypatch, capsys):
    monkeypatch.setattr(workload.Workload, "rows", lambda *_: [{"prompt": "1 + 1", "answer": "2"}])
    work = workload.Workload(
        model=str(model), prompts=1, max_new_tokens=8, is_chat=True, trl_micro_batch=1
    )
    phases.report_phases(work, 2)
    phases.report_skipping(work, 2)
    printed = capsys.readouterr().out
    shares = re.findall(r"\| (\d+\.\d)% \|", printed)
    assert sum(map(float, shares)) == pytest.approx(100, abs=0.5)
    assert "| host |" in printed
    assert "| GFPO 4/16 |" in printed


@pytest.mark.slow
def test_the_parts_that_need_no_model_run_from_the_command_line(monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    flags = [
        "parts=small,growth,host,rewards,checkpoint",
        "rows=100",
        "growth_tokens=4",
        "size=tiny",
    ]
    command = [
        sys.executable,
        "-m",
        "experiments.benchmark",
        *(f"--config.{flag}" for flag in flags),
    ]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    assert "| repetition |" in printed
    assert "| both checksums |" in printed
    assert "| parquet | 100 |" in printed
    assert "RDPO" in printed
    assert "| 10 times the length |" in printed
    assert "| filling 64 slots |" in printed


@pytest.mark.slow
def test_the_time_to_the_first_step(model, monkeypatch, capsys):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    start_up.report(str(model))
    assert re.search(r"warm compilation cache: \d+ s", capsys.readouterr().out)


@pytest.mark.slow
def test_the_scheduling_study(tmp_path, monkeypatch, capsys):
    sizes = ("updates=2", "engine_updates=1", "width=16")
    with tiny.optimized():
        run_experiment(monkeypatch, "scheduling", f"workdir={tmp_path}", *sizes)
    printed = capsys.readouterr().out
    assert printed.count("| sorted, overlapping |") == 2
    assert "Simulation" in printed
    assert (tmp_path / "occupancy.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_episodes_at_a_tiny_size(model, monkeypatch, capsys):
    monkeypatch.setattr(episodes, "_EPISODES", 8)  # The engine then has fewer sizes to compile.
    episodes.report(str(model), "tiny", rounds=1)
    assert re.search(r"(?s)alone \| \S+ \| 1.00.*all 8 \| \d.*lockstep", capsys.readouterr().out)


@pytest.mark.slow
def test_the_calculator_study_at_its_smallest(model, tmp_path, monkeypatch, capsys):
    sizes = ("seeds=1", "sft_steps=1", "steps=1", "eval_prompts=2")
    run_experiment(monkeypatch, "calculator", f"model={model}", f"workdir={tmp_path}", *sizes)
    printed = capsys.readouterr().out
    assert re.search(r"\| with the calculator \| 0 \| \d+% → .*\n\| without \| 0 ", printed)
