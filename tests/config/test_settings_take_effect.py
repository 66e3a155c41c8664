"""A setting either takes effect or gets a warning, and the warnings and errors are accurate."""

import copy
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
from rljax.cli import commands, flags
from rljax.config.fields import HostsConfig
from rljax.config.validation import validate
from rljax.devices import hosts
from rljax.models.architecture import read_architecture
from rljax.training import alarms, progress, report_data
from tests import tiny
from tests.devices import shapes

ROOT = Path(__file__).parents[2]
LONG_ROPE = {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [1.0, 9.0, 9.0, 9.0]}


def long_rope_model(folder, **changes):
    """Writes a model that switches to its long RoPE factors beyond 64 positions."""
    return tiny.write_model(
        folder, "phi3", rope_scaling=LONG_ROPE, original_max_position_embeddings=64, **changes
    )


def train(model, workdir, changes=None, eval_data=None):
    """Trains for one step, unless `changes` sets another number."""
    config = tiny.config(model, workdir, changes={"steps": 1} | (changes or {}))
    rljax.train(config, data=tiny.ROWS, rewards=tiny.low_ids, eval_data=eval_data)


def unwrapped_output(capsys):
    """Returns what was printed, without the line breaks that the console adds."""
    return " ".join(capsys.readouterr().out.split())


def test_evaluation_settings_never_change_training(tmp_path):
    # Only the second evaluation is long enough to need the long RoPE factors.
    model = long_rope_model(tmp_path / "model")
    for name, limit, prompt in (("short", 8, "a"), ("long", 80, "a" * 70)):
        train(model, tmp_path / name, {"eval.max_new_tokens": limit}, eval_data=[prompt])
    np.testing.assert_equal(
        tiny.saved_params(tmp_path / "short"), tiny.saved_params(tmp_path / "long")
    )


def test_a_local_judge_uses_the_same_rope_factors_as_generate(tmp_path):
    model = long_rope_model(tmp_path, end_tokens=[2])
    text = "What is this? " * 6
    (reply,) = rljax.LocalJudge(model, max_tokens=8)([[{"role": "user", "content": text}]])
    assert [reply] == rljax.load_model(model).generate([text], 8, temperature=0)


def test_yarns_original_length_can_be_given(tmp_path):
    config = validate(flags.parse([f"--config={ROOT}/configs/ulorl_qwen3_30b.py"]))
    folder = shapes.write_config(config.model.name, tmp_path)
    arch = read_architecture(folder, config.model.yarn_factor, config.model.yarn_original)
    assert arch.context == 4 * 32768
    assert arch.context == config.data.max_prompt_tokens + config.rollout.max_new_tokens
    assert arch.rope != read_architecture(folder, config.model.yarn_factor).rope


def test_an_export_has_the_runs_end_tokens_and_no_auto_map(tmp_path):
    model = tiny.write_model(
        tmp_path / "model", end_tokens=range(241, 261), auto_map={"AutoModel": "x.Y"}
    )
    train(model, tmp_path / "run")
    rljax.export(tmp_path / "run", tmp_path / "out")
    generation_config = json.loads((tmp_path / "out/generation_config.json").read_text())
    assert generation_config["eos_token_id"] == list(tiny.END_TOKENS)
    # auto_map would name Python files that the export doesn't have.
    assert "auto_map" not in json.loads((tmp_path / "out/config.json").read_text())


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
    ("changes", "fix", "warning"),
    [
        ({"eval.samples": 4}, {"data.eval": "arithmetic:eval"}, "without held-out rows"),
        ({"eval.samples": 2, "eval.temperature": 0}, {"eval.samples": 1}, "all alike"),
        ({"loss.clip_high": 0.3}, {"optimizer.epochs": 2}, "without a second update"),
        # The next two values are also those of other recipes.
        ({"loss.clip_high": 0.28}, {"optimizer.epochs": 2}, "without a second update"),
        ({"eval.every": 8}, {"data.eval": "arithmetic:eval"}, "without held-out rows"),
        ({"loss.clip_low": 0.3}, {"loss.old_logprobs": "sampler"}, "without a second update"),
        ({"judge.model": "any"}, {"judge.model": ""}, "no reward uses it"),
        ({"reward_model.name": "any"}, {"reward_model.name": ""}, "no reward uses it"),
    ],
)
def test_a_setting_is_warned_of_until_it_can_act(model, tmp_path, capsys, changes, fix, warning):
    rljax.Trainer(tiny.config(model, tmp_path, changes=changes), data=tiny.ROWS)
    assert warning in unwrapped_output(capsys)
    rljax.Trainer(tiny.config(model, tmp_path, changes=changes | fix), data=tiny.ROWS)
    assert warning not in unwrapped_output(capsys)


@pytest.mark.parametrize("recipe", ["quickstart", "dapo"])
def test_values_from_a_recipe_are_not_warned_of(model, tmp_path, capsys, recipe):
    config = tiny.config(model, tmp_path, recipe, {"selection.keep": 8})
    rljax.Trainer(config, data=tiny.ROWS)
    assert "no effect" not in unwrapped_output(capsys)


@pytest.mark.parametrize(
    ("recipe", "changes", "is_warned"),
    [("gdpo", {}, False), ("lite_ppo", {"rewards": "math,repetition"}, True)],
)
def test_rewards_beside_tasks_are_warned_of_unless_the_recipe_set_them(
    model, tmp_path, capsys, recipe, changes, is_warned
):
    config = tiny.config(model, tmp_path, recipe, changes)
    config.tasks = [{"name": "sums", "train": "arithmetic", "rewards": "math,repetition"}]
    rljax.Trainer(copy.deepcopy(config))
    assert ("rewards has no effect" in unwrapped_output(capsys)) == is_warned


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
    config = commands._curation_config([f"--config={tmp_path}/mine.py"])
    assert config.eval.samples == 3
    assert config.eval.prompts == 0
    assert "eval.prompts doesn't apply" in capsys.readouterr().err
    assert commands._curation_config([]).eval.samples == 8


@pytest.mark.parametrize(
    ("config", "logprob_gaps", "expected"),
    [
        ({}, [0.2] * 6, ["Flat groups", "Sampler mismatch"]),
        ({"rollout.group_size": 1}, [1e-6] * 6, []),
        ({"rollout.group_size": 1, "rollout.keep_cache": True}, [1e-6, *[0.2] * 5], []),
        ({"rollout.group_size": 1, "rollout.keep_cache": True}, [0.2] * 6, ["Sampler mismatch"]),
    ],
)
def test_the_reports_warnings_are_true(config, logprob_gaps, expected):
    metrics = {"flat_fraction": 0.9, "signal_fraction": 1, "entropy": 1, "truncated_fraction": 0}
    history = [
        metrics | {"step": step, "logprob_gap": gap} for step, gap in enumerate(logprob_gaps, 1)
    ]
    record = report_data.RunRecord("run", config, history, {}, is_float32=True)
    titles = [warning.partition(":")[0] for warning in alarms.report_warnings(record)]
    assert titles == expected


def test_the_report_knows_that_dtype_auto_is_float32_on_a_cpu(model, tmp_path):
    train(model, tmp_path)
    assert report_data.read_run(str(tmp_path)).is_float32
    # The same holds for a run that didn't record its dtype.
    (tmp_path / "run.json").write_text('{"format_version": 1, "data": {}}')
    assert report_data.read_run(str(tmp_path)).is_float32


def test_control_characters_and_markup_in_users_text_are_printed_literally(
    tmp_path, capsys, monkeypatch
):
    (tmp_path / "a.csv").write_text("\x1b[2Jtitle,kind\na,b\n")
    (tmp_path / "b.csv").write_text("prompt\n\x9b2J\u202e\n", encoding="utf-8")
    assert cli.main(["data", "show", str(tmp_path / "a.csv")]) == 1
    assert cli.main(["data", "show", str(tmp_path / "b.csv")]) == 0
    printed = capsys.readouterr()
    assert "\\u001b[2J" in printed.err
    assert not set("\x1b\x9b\u202e") & set(printed.out + printed.err)

    terminal = Console(file=io.StringIO(), force_terminal=True, width=200)
    monkeypatch.setattr(progress, "Console", lambda **_: terminal)
    display = progress.Display()
    with display.live():
        display.long_phase("Resuming a[/b]c\x1b]0;title")
        display._bar.refresh()
    assert "a[/b]c\\u001b]0;title" in terminal.file.getvalue()


def test_an_update_has_the_rope_factors_that_sampled_its_groups(tmp_path):
    changes = {"rollout.max_new_tokens": 4}
    policy = rljax.Policy(tiny.config(long_rope_model(tmp_path), "unused", changes=changes))
    (short,) = policy.sample(["a"])
    long, _ = policy.sample(["a", "a" * 60])  # The other prompt forces the long factors.
    for group in (short, long):
        for response, logprobs in zip(group.responses, *policy.logprobs([group]), strict=True):
            np.testing.assert_allclose(logprobs, response.logprobs, atol=1e-4)
    with pytest.raises(rljax.RljaxError, match="short factors, and some with its long"):
        policy.update([short, long], np.ones((2, 4)))
    # A prompt of 60 tokens makes room for 64, but only one of 64 switches to the long factors.
    capacity = policy.sampler.capacity(60, 4)
    assert capacity.max_length >= 64 + 4
    assert capacity.spec.arch.rope.long_rope
    assert not policy.sampler.capacity(64, 4).spec.arch.rope.long_rope


def test_a_failing_engine_and_a_full_disk_give_messages_not_tracebacks(
    model, tmp_path, capsys, monkeypatch
):
    (tmp_path / "mine.py").write_text("def make(settings):\n    raise KeyError('gone')")
    changes = {"rollout.engine": f"{tmp_path}/mine.py:make"}
    assert cli.main(["train", *tiny.flags(model, tmp_path / "run", changes)]) == 1
    assert "mine.py, line 2): 'gone'" in capsys.readouterr().err

    def fill_the_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("rljax.checkpoints.files.replace_file", fill_the_disk)
    rows = tiny.write_rows(tmp_path / "rows")
    assert cli.main(["data", "clean", str(rows), str(tmp_path / "cleaned")]) == 1
    assert "No space left" in capsys.readouterr().err


@pytest.fixture
def jax_options(monkeypatch):
    """Replaces JAX's initialisation, so nothing looks for a cluster, and records its options."""
    recorded = SimpleNamespace()

    def record(**options):
        vars(recorded).update(options)

    monkeypatch.setattr(jax.distributed, "initialize", record)
    monkeypatch.setattr(hosts.process, "set_up_jax", record)
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    return recorded


def test_a_pod_with_no_flag_is_refused(jax_options, monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 4)
    with pytest.raises(rljax.RljaxError, match=r"4 hosts.*hosts\.detect"):
        hosts.connect(HostsConfig())


@pytest.mark.parametrize(("tasks", "task", "gpus"), [(2, 0, []), (4, 1, [2, 3]), (8, 3, [3])])
def test_slurms_tasks_share_all_of_a_nodes_gpus(jax_options, monkeypatch, tasks, task, gpus):
    variables = {"SLURM_NTASKS": tasks, "SLURM_NNODES": 2, "SLURM_LOCALID": task}
    for name, value in (variables | {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}).items():
        monkeypatch.setenv(name, str(value))
    hosts.connect(HostsConfig(detect=True, timeout=900))
    assert jax_options.local_device_ids == gpus
    assert jax_options.initialization_timeout == 900
    assert not jax_options.keeps_programs


def test_a_buckets_folder_marker_is_no_file(tmp_path):
    class BucketPath(type(tmp_path)):
        def iterdir(self):  # As etils joins the names that gcsfs gives: a marker's is empty.
            return [self / "", *super().iterdir()]

    (tmp_path / "model").mkdir()
    for name in ("run.json", "model/config.json", "model_$folder$"):
        (tmp_path / name).touch()
    mirror = files.Mirror(BucketPath(tmp_path))
    mirror.pull(skip=())
    names = sorted(path.name for path in mirror.path.rglob("*"))
    assert names == ["config.json", "model", "run.json"]
