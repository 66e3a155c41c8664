"""Whatever goes wrong, no finished step that could be kept is lost, and the cause is named."""

import json
import os
import shutil
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import rljax
from rljax.checkpoints import store
from rljax.checkpoints.run_folder import FORMAT_VERSION
from rljax.checkpoints.saved_config import config_of
from rljax.checkpoints.store import Checkpoints
from rljax.devices import sharding
from rljax.learner.learner import Learner
from rljax.rewards import in_process
from tests import tiny

FORMAT_1 = Path(__file__).with_name("stored_runs") / "format_1"


@pytest.fixture
def trainer(model, tmp_path):
    def make(name, changes=None, recipe="lite_ppo", **options):
        options = {"data": tiny.ROWS, "rewards": {"mine": tiny.low_ids}} | options
        return rljax.Trainer(tiny.config(model, tmp_path / name, recipe, changes), **options)

    return make


def saved_steps(run):
    return Checkpoints(run / "checkpoints").steps()


def faulty(switch, fault):
    def reward(completion_ids):
        if switch.exists():
            fault()
        return [float(np.mean(np.array(ids) < 100)) for ids in completion_ids]

    return reward


def until_it_stops(run, switch):
    for line in run:
        if line["step"] == 5:
            switch.touch()


def test_a_reward_that_starts_to_raise(trainer, tmp_path):
    reward = in_process(faulty(tmp_path / "on", lambda: 1 / 0))
    with pytest.raises(rljax.RljaxError, match="ZeroDivisionError"):
        until_it_stops(trainer("run", {"steps": 9}, rewards={"mine": reward}), tmp_path / "on")
    assert saved_steps(tmp_path / "run") == [7]  # Two steps with no score are put up with.
    assert [line["step"] for line in trainer("run", {"steps": 9})] == [8, 9]


def test_a_plug_in_that_starts_to_raise(trainer, tmp_path):
    def advantage(rewards, step, groups):
        assert step < 6 or (tmp_path / "mended").exists()
        return rljax.advantages.grpo(rewards)

    with pytest.raises(rljax.RljaxError, match="'advantage' raised AssertionError"):
        list(trainer("run", {"steps": 7}, "sorted_rl", advantage=advantage))
    assert saved_steps(tmp_path / "run") == [5]
    (tmp_path / "mended").touch()
    for name in ("run", "whole"):
        list(trainer(name, {"steps": 7}, "sorted_rl", advantage=advantage))
    tiny.assert_same_run(tmp_path / "whole", tmp_path / "run")


def test_weights_from_the_middle_of_a_step_are_never_saved(trainer, tmp_path, monkeypatch, capsys):
    run = iter(trainer("run", {"optimizer.epochs": 2}))
    next(run)
    apply = Learner.apply
    monkeypatch.setattr(Learner, "apply", lambda *arguments: (apply(*arguments), 1 / 0))
    with pytest.raises(ZeroDivisionError):
        next(run)
    assert not saved_steps(tmp_path / "run") and "couldn't be saved" in capsys.readouterr().out


def test_a_reward_that_starts_to_hang(trainer, tmp_path):
    reward, changes = faulty(tmp_path / "on", lambda: time.sleep(600)), {"scoring.timeout": 0.5}
    with pytest.raises(rljax.RljaxError, match="'mine' timed out"):
        until_it_stops(
            trainer("run", {"steps": 9} | changes, rewards={"mine": reward}), tmp_path / "on"
        )
    assert saved_steps(tmp_path / "run") == [5]


@pytest.mark.parametrize("mark", [in_process, lambda function: function])
def test_sigterm_while_a_reward_hangs(trainer, tmp_path, mark):
    """The hang outlasts any test's patience, so passing shows that it wasn't waited for."""
    hanging, main = tmp_path / "hanging", threading.get_ident()
    reward = mark(faulty(tmp_path / "on", lambda: (hanging.touch(), time.sleep(3600))))

    def terminate():
        while not hanging.exists():
            time.sleep(0.05)
        signal.pthread_kill(main, signal.SIGTERM)

    threading.Thread(target=terminate, daemon=True).start()
    run = trainer("run", {"steps": 9, "scoring.timeout": 3600.0}, rewards={"mine": reward})
    with pytest.raises(SystemExit):
        until_it_stops(run, tmp_path / "on")
    assert saved_steps(tmp_path / "run") == [5]


def zeroed(content):
    middle = max(len(content) // 2 - 256, 0)
    return content[:middle] + bytes(len(content[middle : middle + 512])) + content[middle + 512 :]


@pytest.mark.parametrize(
    "damage", [zeroed, pytest.param(lambda content: content[:-9], marks=pytest.mark.slow)]
)
def test_a_checkpoint_that_is_damaged_in_any_file(trainer, tmp_path, capfd, monkeypatch, damage):
    """A failed checksum sets it aside. A file that can't be read stops the run, and stays."""
    monkeypatch.setattr("rljax.checkpoints.files.WAITS_IN_SECONDS", ())
    changes = {"checkpoint.every": 1}
    set_aside = stopped = 0
    list(trainer("start", changes, "sorted_rl"))
    list(trainer("whole", changes | {"steps": 3}, "sorted_rl"))
    newest = tmp_path / "start/checkpoints/step_000002"
    for file in sorted(file for file in newest.rglob("*") if file.is_file()):
        run = shutil.copytree(tmp_path / "start", tmp_path / "run")
        (run / file.relative_to(tmp_path / "start")).write_bytes(damage(file.read_bytes()))
        try:
            list(trainer("run", changes | {"steps": 3}, "sorted_rl"))
        except rljax.RljaxError as error:
            assert "move it out of" in str(error) and saved_steps(run) == [1, 2], file
            (run / "checkpoints/step_000002").rename(run / "unreadable")
            list(trainer("run", changes | {"steps": 3}, "sorted_rl"))
            stopped += 1
        printed = "".join(capfd.readouterr())
        is_found = "step_000002 is damaged" in printed
        assert is_found == (run / "checkpoints/step_000002.damaged").exists(), file
        assert "Traceback" not in printed and saved_steps(run) == [2, 3]
        tiny.assert_same_run(tmp_path / "whole", run)
        shutil.rmtree(run)
        set_aside += is_found
    assert set_aside + stopped >= 7
    assert set_aside or damage is not zeroed


def test_with_no_whole_checkpoint_nothing_is_touched_or_exported(trainer, tmp_path):
    list(trainer("run"))
    file = max(tmp_path.glob("run/checkpoints/*/params/*/d/*"), key=os.path.getsize)
    file.write_bytes(zeroed(file.read_bytes()))
    with pytest.raises(rljax.RljaxError, match="No checkpoint is whole"):
        list(trainer("run", {"steps": 3}))
    with pytest.raises(rljax.RljaxError, match="is damaged"):
        rljax.export(tmp_path / "run", tmp_path / "out")
    assert saved_steps(tmp_path / "run") == [2] and not (tmp_path / "out").exists()


def test_a_checksum_is_the_same_on_any_mesh_and_sees_values_swapped():
    values = np.arange(32, dtype=np.float32).reshape(4, 8)
    whole, split = (sharding.put(values, sharding.make_mesh(1, n), ("embed", None)) for n in (1, 4))
    assert (
        store.checksum_of_tree(whole)
        == store.checksum_of_tree(split)
        != store.checksum_of_tree(whole[::-1])
    )


@pytest.mark.parametrize("change", ["nothing", "comment", "helper", "held-out rows"])
def test_the_best_starts_afresh_when_evaluations_no_longer_compare(model, tmp_path, capsys, change):
    def train(steps, source, held_out):
        (tmp_path / "mine.py").write_text(source)
        changes = {"steps": steps, "eval.every": 1, "checkpoint.keep": 1, "checkpoint.every": 0}
        config = tiny.config(model, tmp_path / "run", changes=changes)
        rljax.train(config, data=tiny.ROWS, eval_data=held_out, rewards=f"{tmp_path}/mine.py:mine")

    source = "import rljax\ndef score(): return 1\n@rljax.rewards.in_process\n"
    source += "def mine(prompts): return [score()] * len(prompts)\n"
    train(2, source, tiny.ROWS[:1])
    edited = {"comment": f"# Mine.\n{source}", "helper": source.replace("1", "0")}
    train(4, edited.get(change, source), tiny.ROWS[: 2 if change == "held-out rows" else 1])
    afresh = change in ("helper", "held-out rows")
    assert ("is chosen afresh" in capsys.readouterr().out) == afresh
    assert saved_steps(tmp_path / "run") == ([1, 3, 4] if afresh else [1, 4])


def test_a_file_that_now_reads_differently_resumes_with_a_warning(trainer, capsys, monkeypatch):
    rows = [row | {"body": "So."} for row in tiny.ROWS]
    with monkeypatch.context() as patch:
        patch.setattr("rljax.data.row_maker.RULES", ())
        patch.setattr("rljax.data.layouts.looks_like_a_part", lambda name: False)
        list(trainer("run", data=rows))
    assert [line["step"] for line in trainer("run", {"steps": 3}, data=rows)] == [3]
    assert "doesn't give the same rows" in capsys.readouterr().out


def test_groups_in_flight_start_over_if_their_rows_now_read_differently(trainer, monkeypatch):
    rows = [row | {"body": "So."} for row in tiny.ROWS]
    with monkeypatch.context() as patch:
        patch.setattr("rljax.data.row_maker.RULES", ())
        patch.setattr("rljax.data.sources.LoadedRows.refusing", lambda loaded, faults: loaded)
        list(trainer("run", {"steps": 1}, "sorted_rl", data=rows))
    resumed = trainer("run", {"steps": 2}, "sorted_rl", data=rows)
    list(resumed)
    for group in resumed.groups:
        assert "So." in group.responses[0].detokenize(list(group.prompt.token_ids))


@pytest.mark.parametrize("same_number", [True, False])
def test_in_format_1_only_the_number_of_rows_decides(tmp_path, monkeypatch, capsys, same_number):
    monkeypatch.chdir(shutil.copytree(FORMAT_1, tmp_path / "copy"))
    rows = [row | {"body": "So."} for row in tiny.read_lines(Path("rows.jsonl"))]
    tiny.write_rows(
        Path("rows.jsonl"), rows if same_number else [*rows, {"prompt": "x", "answer": 1}]
    )
    config = config_of("run")
    config.steps, config.mesh.data, config.mesh.fsdp = 4, 1, 1
    if same_number:
        assert rljax.train(config)[-1]["step"] == 4
        assert "doesn't give the same rows" in capsys.readouterr().out
    else:
        with pytest.raises(rljax.RljaxError, match="rows of the training data"):
            rljax.train(config)
    version = json.loads(Path("run/run.json").read_text())["format_version"]
    assert version == (FORMAT_VERSION if same_number else 1)
