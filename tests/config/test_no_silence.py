"""Settings that were ignored, warnings that were false, and text that a terminal would obey."""

import io
import json
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import tokenizers
from rich.console import Console

import rljax
from rljax import cli
from rljax.checkpoints import files
from rljax.cli import flags, main
from rljax.config.fields import HostsConfig
from rljax.config.validation import validate
from rljax.devices import hosts
from rljax.models.architecture import read_architecture
from rljax.training import progress, report, report_data
from tests import tiny
from tests.devices import shapes

LONG_ROPE = {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [1.0, 9.0, 9.0, 9.0]}


def long_rope_model(folder, **changes):
    return tiny.write_model(
        folder, "phi3", rope_scaling=LONG_ROPE, original_max_position_embeddings=64, **changes
    )


def train(model, workdir, changes=None, **options):
    options = {"data": tiny.ROWS, "rewards": tiny.low_ids} | options
    return rljax.train(
        tiny.config(model, workdir, changes={"steps": 1} | (changes or {})), **options
    )


def test_evaluation_settings_never_change_training(tmp_path):
    model = long_rope_model(tmp_path / "model")
    for name, limit, prompt in (("short", 8, "a"), ("long", 80, "a" * 70)):
        train(model, tmp_path / name, {"eval.max_new_tokens": limit}, eval_data=[prompt])
    np.testing.assert_equal(*(tiny.saved_params(tmp_path / name) for name in ("short", "long")))


def test_a_local_judge_picks_long_ropes_factors(tmp_path):
    model, text = long_rope_model(tmp_path, end_tokens=[2]), "What is this? " * 6
    (reply,) = rljax.LocalJudge(model, max_tokens=8)([[{"role": "user", "content": text}]])
    assert [reply] == rljax.load_model(model).generate([text], 8, temperature=0)


def test_yarns_original_length_can_be_given(tmp_path):
    config = validate(
        flags.parse([f"--config={Path(__file__).parents[2]}/configs/ulorl_qwen3_30b.py"])
    )
    folder, chosen = shapes.describe(config.model.name, tmp_path), config.model
    arch = read_architecture(folder, chosen.yarn_factor, chosen.yarn_original)
    assert (
        arch.context == 4 * 32768 == config.data.max_prompt_tokens + config.rollout.max_new_tokens
    )
    assert arch.rope != read_architecture(folder, chosen.yarn_factor).rope


def test_the_export_stops_where_training_did_and_names_no_missing_code(tmp_path):
    model = tiny.write_model(
        tmp_path / "model", end_tokens=range(241, 261), auto_map={"AutoModel": "x.Y"}
    )
    train(model, tmp_path / "run")
    rljax.export(tmp_path / "run", tmp_path / "out")
    generation, config = (
        json.loads((tmp_path / f"out/{n}config.json").read_text()) for n in ("generation_", "")
    )
    assert generation["eos_token_id"] == list(tiny.END_TOKENS) and "auto_map" not in config


def test_an_evaluation_keeps_a_runs_plain_prompts(model, tmp_path, capsys):
    train(model, tmp_path, {"model.chat_template": False})
    rows = [{"prompt": [{"role": "user", "content": "Plain."}]}]
    for config in (None, tiny.config(model, tmp_path)):
        rljax.evaluate(tmp_path, config, data=rows, rewards=tiny.low_ids)
        assert "tokens:\n<s>Plain.\n" in capsys.readouterr().err


def test_a_tokenizer_that_loses_spaces_is_refused(tmp_path):
    model = tiny.write_model(tmp_path / "model")
    tokenizer = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer.save(str(model / "tokenizer.json"))
    with pytest.raises(rljax.RljaxError, match="loses the prompt's spaces"):
        rljax.Trainer(tiny.config(model, tmp_path / "run"), data=tiny.ROWS)


@pytest.mark.parametrize(
    ("changes", "needed", "warning"),
    [
        ({"eval.samples": 4}, {"data.eval": "arithmetic:eval"}, "without held-out rows"),
        ({"eval.samples": 2, "eval.temperature": 0}, {"eval.samples": 1}, "all alike"),
        ({"loss.clip_high": 0.3}, {"optimizer.epochs": 2}, "without a second update"),
        ({"loss.clip_low": 0.3}, {"loss.old_logprobs": "sampler"}, "without a second update"),
        ({"judge.model": "any"}, {"judge.model": ""}, "no reward uses it"),
        ({"reward_model.name": "any"}, {"reward_model.name": ""}, "no reward uses it"),
    ],
)
def test_a_setting_is_warned_of_until_it_can_act(model, tmp_path, capsys, changes, needed, warning):
    for own, is_warned in ((changes, True), (changes | needed, False)):
        rljax.Trainer(tiny.config(model, tmp_path, changes=own), data=tiny.ROWS)
        assert (warning in " ".join(capsys.readouterr().out.split())) == is_warned


@pytest.mark.parametrize("recipe", ["quickstart", "dapo"])
def test_a_recipes_own_values_are_not_warned_of(model, tmp_path, capsys, recipe):
    config = tiny.config(model, tmp_path, recipe, {"selection.keep": 8})
    rljax.Trainer(config, data=tiny.ROWS)
    assert "no effect" not in " ".join(capsys.readouterr().out.split())


def test_unused_settings_and_layers_are_warned_of(tmp_path, capsys):
    model = tiny.write_model(tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 1}))
    train(model, tmp_path / "run", {"steps": 0})
    printed = capsys.readouterr().out
    assert "selection.keep has no effect without selection.metric" in printed
    assert "more layers than the 1" in printed
    with pytest.warns(UserWarning, match="more layers"):
        rljax.load_model(model)


def test_profiling_keeps_a_config_files_samples_and_takes_every_row(tmp_path, capsys):
    (tmp_path / "mine.py").write_text(
        "import rljax\ndef get_config():\n    config = rljax.recipe('grpo')\n"
        "    config.eval.samples, config.eval.prompts = 3, 2\n    return config"
    )
    chosen = main._curation_config([f"--config={tmp_path}/mine.py"]).eval
    assert (chosen.samples, chosen.prompts, main._curation_config([]).eval.samples) == (3, 0, 8)
    assert "eval.prompts doesn't apply" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("config", "gaps", "expected"),
    [
        ({}, [0.2] * 6, ["Flat groups", "Sampler mismatch"]),
        ({"rollout.group_size": 1}, [1e-6] * 6, []),
        ({"rollout.group_size": 1, "rollout.keep_cache": True}, [1e-6, *[0.2] * 5], []),
        ({"rollout.group_size": 1, "rollout.keep_cache": True}, [0.2] * 6, ["Sampler mismatch"]),
    ],
)
def test_the_reports_warnings_are_true(config, gaps, expected):
    line = {"flat_fraction": 0.9, "signal_fraction": 1, "entropy": 1, "truncated_fraction": 0}
    history = [line | {"step": step, "logprob_gap": gap} for step, gap in enumerate(gaps, 1)]
    found = report.warnings_about(report_data.Record("run", config, history, {}, is_float32=True))
    assert [text.partition(":")[0] for text in found] == expected


def test_auto_on_a_cpu_has_float32s_threshold(model, tmp_path):
    train(model, tmp_path)
    assert report_data.read(str(tmp_path)).is_float32
    (tmp_path / "run.json").write_text('{"format_version": 1, "data": {}}')
    assert report_data.read(str(tmp_path)).is_float32


def test_users_text_stays_text(tmp_path, capsys, monkeypatch):
    (tmp_path / "a.csv").write_text("\x1b[2Jtitle,kind\na,b\n")
    (tmp_path / "b.csv").write_text("prompt\n\x9b2J\u202e\n", encoding="utf-8")
    assert [cli.main(["data", "show", str(tmp_path / name)]) for name in ("a.csv", "b.csv")] == [
        1,
        0,
    ]
    printed = capsys.readouterr()
    assert "\\u001b[2J" in printed.err and not set("\x1b\x9b\u202e") & set("".join(printed))
    terminal = Console(file=io.StringIO(), force_terminal=True, width=200)
    monkeypatch.setattr(progress, "Console", lambda **_: terminal)
    with (display := progress.Display()).live():
        display.wait("Resuming a[/b]c\x1b]0;title")
        display._bar.refresh()
    assert "a[/b]c\\u001b]0;title" in terminal.file.getvalue()


def test_an_update_has_the_rope_factors_that_sampled_its_groups(tmp_path):
    changes = {"rollout.max_new_tokens": 4}
    policy = rljax.Policy(tiny.config(long_rope_model(tmp_path), "unused", changes=changes))
    (short,) = policy.sample(["a"])
    long, _ = policy.sample(["a", "a" * 60])  # Only the group that is left out needs the factors.
    for group in (short, long):
        for response, logprobs in zip(group.responses, *policy.logprobs([group]), strict=True):
            np.testing.assert_allclose(logprobs, response.logprobs, atol=1e-4)
    with pytest.raises(rljax.RljaxError, match="short factors, and some with its long"):
        policy.update([short, long], np.ones((2, 4)))
    # Room for a longer prompt is made at once, but the other factors wait for one.
    roomy = policy.generation.job.holding(60, 4)
    assert roomy.longest_prompt >= 64 and roomy.spec.arch.rope.beyond
    assert not roomy.holding(64, 4).spec.arch.rope.beyond


def test_errors_are_short(model, tmp_path, capsys, monkeypatch):
    (tmp_path / "mine.py").write_text("def make(settings):\n    raise KeyError('gone')")
    changes = {"rollout.engine": f"{tmp_path}/mine.py:make"}
    assert cli.main(["train", *tiny.flags(model, tmp_path / "run", changes)]) == 1
    assert "mine.py, line 2): 'gone'" in capsys.readouterr().err

    def fill_the_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("rljax.checkpoints.files.replace_file", fill_the_disk)
    assert (
        cli.main(["data", "clean", str(tiny.write_rows(tmp_path / "a")), str(tmp_path / "b")]) == 1
    )
    assert "No space left" in capsys.readouterr().err


@pytest.fixture
def joined(monkeypatch):
    """A stand-in for JAX's initialisation, so that nothing looks for a cluster."""
    calls = SimpleNamespace()
    monkeypatch.setattr(
        jax.distributed, "initialize", lambda **options: vars(calls).update(options)
    )
    monkeypatch.setattr(hosts.process, "set_up_jax", lambda **options: vars(calls).update(options))
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    return calls


def test_a_pod_with_no_flag_is_refused(joined, monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 4)
    with pytest.raises(rljax.RljaxError, match=r"4 hosts.*hosts\.detect"):
        hosts.connect(HostsConfig())


@pytest.mark.parametrize(("tasks", "task", "gpus"), [(2, 0, []), (4, 1, [2, 3]), (8, 3, [3])])
def test_slurms_tasks_share_all_of_a_nodes_gpus(joined, monkeypatch, tasks, task, gpus):
    variables = {"SLURM_NTASKS": tasks, "SLURM_NNODES": 2, "SLURM_LOCALID": task}
    for name, value in (variables | {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}).items():
        monkeypatch.setenv(name, str(value))
    hosts.connect(HostsConfig(detect=True, timeout=900))
    assert (joined.local_device_ids, joined.initialization_timeout) == (gpus, 900)
    assert not joined.keeps_programs


def test_a_buckets_folder_marker_is_no_file(tmp_path):
    class Listed(type(tmp_path)):
        def iterdir(self):  # As etils joins the names that gcsfs gives: a marker's is empty.
            return [self / "", *super().iterdir()]

    (tmp_path / "model").mkdir()
    for name in ("run.json", "model/config.json", "model_$folder$"):
        (tmp_path / name).touch()
    (mirror := files.Mirror(Listed(tmp_path))).pull(skip=())
    assert sorted(x.name for x in mirror.path.rglob("*")) == ["config.json", "model", "run.json"]
