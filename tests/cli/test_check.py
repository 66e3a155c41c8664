import getpass
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import rljax
from rljax import cli
from rljax.cli.check import runner, runs, worker
from rljax.cli.check.results import CheckFailed, anonymous

ROOT = Path(rljax.__file__).parents[1]
ALL = ["devices", *(check.name for check in (*runner.CORRECTNESS, *runner.SPEED))]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A folder with the files of the package's wheel."""
    source = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "rljax", source / "rljax")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    target = tmp_path_factory.mktemp("installed")
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", target]
    subprocess.run([*install, source], check=True)
    return target


def check(package, folder, *words):
    """Runs the command outside the checkout. Returns its status, what it printed and its file."""
    environment = os.environ | {"PYTHONPATH": str(package), "JAX_NUM_CPU_DEVICES": "1"}
    command = [sys.executable, "-m", "rljax", "check", "--output=found.json", *words]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    text = (folder / "found.json").read_text()
    assert str(folder.parent) not in text and f'"{getpass.getuser()}' not in text
    return done.returncode, done.stdout, json.loads(text)


@pytest.mark.slow
def test_every_check_passes_from_a_wheel(installed, tmp_path):
    status, printed, found = check(installed, tmp_path)
    assert status == 0 and found["ok"], printed
    assert [each["name"] for each in found["checks"]] == ALL and found["devices"] == ["cpu"]
    assert "WITHOUT" not in printed and "jax" in found["versions"]
    figures = found["figures"]
    assert figures["decode_bandwidth_share"] > 0 and figures["training_arithmetic_share"] > 0
    assert figures["planned_peak_bytes"] > 0 and set(figures["schedule_gains"]) == {
        "segment",
        "sorted",
    }
    for timings in figures["tiles"].values():
        fastest = min(timings["tried"], key=lambda tile: tile["seconds"])
        assert len(timings["tried"]) > 1 and timings["fastest"].items() < fastest.items()


@pytest.mark.slow
def test_a_wrong_kernel_and_a_crash_are_named_and_hide_nothing(installed, tmp_path):
    operations = shutil.copytree(installed, tmp_path / "broken") / "rljax/models/kernels"
    wrong = operations / "paged_gpu.py"
    wrong.write_text(wrong.read_text().replace("(scale * BITS_PER_NAT)", "scale"))
    (operations / "recurrent_gpu.py").write_text(
        "import os\nos.write(2, b'No such opcode\\n')\nos.abort()"
    )
    names = ["paged attention", "delta rule", "dense model"]
    status, printed, found = check(tmp_path / "broken", tmp_path, *(f"--only={x}" for x in names))
    assert status == 1 and not found["ok"] and "Failed: paged attention, delta rule." in printed
    _, paged, recurrent, dense = found["checks"]
    assert "The gpu kernel for paged attention failed" in paged["detail"]
    assert "tpu" not in paged["detail"] and "died (Aborted)" in recurrent["detail"]
    assert "recurrent_gpu.py" in recurrent["detail"] and "No such opcode" in recurrent["detail"]
    assert dense["ok"] and "WITHOUT the kernel for paged attention" in dense["detail"]


class Processes:
    """Stands in for the checks' processes, on a host with one T4."""

    def __init__(self):
        self.started, self.results = [], {}

    def __call__(self, function, argument, variables, timeout=None):
        checks = (runner.DEVICES, *runner.CORRECTNESS, *runner.SPEED)
        name = next(check.name for check in checks if check[1:] == (function, argument))
        self.started.append(name)
        passed = {"ok": True, "detail": "", "seconds": 1.0, "platform": "gpu"}
        if name == "devices":
            passed["figures"] = {"platform": "gpu", "devices": ["Tesla T4"], "kernels": []}
            passed["figures"]["memory_bytes"] = 2**34
        return passed | self.results.pop(name, dict)()


@pytest.fixture
def processes(monkeypatch):
    monkeypatch.setattr(runner, "run", found := Processes())
    return found


def test_what_does_not_apply_or_runs_out_of_time_is_not_reported_as_passed(
    processes, tmp_path, capsys
):
    processes.results["schedule speed"] = lambda: {"ok": False, "timed_out": True}
    assert cli.main(["check", f"--output={tmp_path}/new/found.json"]) == 0
    found = json.loads((tmp_path / "new/found.json").read_text())
    assert {"paged attention", "all devices", "tile sizes"} <= found["skipped"].keys()
    assert "time was up" in found["skipped"]["schedule speed"]
    assert "--seconds=3600 --only='schedule speed'\n" in capsys.readouterr().out
    assert sorted([*found["skipped"], *(x["name"] for x in found["checks"])]) == sorted(ALL)


def test_a_gpu_that_takes_one_process_is_tried_again_alone(processes, monkeypatch):
    monkeypatch.setattr(runner.process, "usable_cores", lambda: 4)
    refusal = {"ok": False, "detail": "Unable to initialize backend 'cuda'"}
    processes.results["LoRA"] = lambda: refusal
    processes.results["dense model"] = lambda: {"platform": "cpu"}  # JAX fell back to it.
    assert cli.main(["check"]) == 0
    assert processes.started.count("LoRA") == processes.started.count("dense model") == 2


def test_an_interrupted_check_leaves_a_file_that_is_not_ok(processes, tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    processes.results["decode speed"] = interrupt
    assert cli.main(["check", f"--output={tmp_path}/found.json"]) == 130
    found = json.loads((tmp_path / "found.json").read_text())
    assert not found["ok"] and len(found["checks"]) > 5 and "decode speed" in found["unfinished"]
    assert cli.main(["check", f"--output={tmp_path}/found.json"]) == 0  # Its own file is replaced.


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("--only=paged atention", "Did you mean 'paged attention'"),
        ("--seconds=0", "above 0"),
        ("--output=notes.json", "isn't from `rljax check`"),
        ("--output=.", "isn't from `rljax check`"),
        ("--output=notes.json/found.json", "Can't write"),
    ],
)
def test_bad_flags_are_refused_before_any_check(
    processes, tmp_path, monkeypatch, capsys, word, message
):
    monkeypatch.chdir(tmp_path)
    Path("notes.json").write_text('{"ok": 1}')
    assert cli.main(["check", word]) == 1 and message in capsys.readouterr().err
    assert not processes.started and Path("notes.json").read_text() == '{"ok": 1}'


def test_a_host_whose_gpu_jax_cannot_use_fails(monkeypatch, tmp_path):
    monkeypatch.setattr(worker, "_ACCELERATOR_FILES", [tmp_path])
    assert worker.run("worker:describe_devices", "")["ok"]  # The CPU was asked for.
    monkeypatch.delenv("JAX_PLATFORMS")
    assert "JAX runs on the CPU" in worker.run("worker:describe_devices", "")["detail"]


def test_a_check_that_hangs_is_stopped():
    result = runner.run_in_subprocess("runs:check_resume", "", {}, timeout=0.1)
    assert not result["ok"] and result["timed_out"] and "was stopped" in result["detail"]


def test_details_lose_paths_and_names(monkeypatch):
    monkeypatch.setenv("HOME", "/home/A Name")
    monkeypatch.setattr(getpass, "getuser", lambda: "login")
    monkeypatch.setattr(socket, "gethostname", lambda: "node-7")
    text = "'/home/A Name/lab/x.py' in /data/login, at node-7:5: 3 GB/s, a / b, /home/A Name"
    assert anonymous(text) == "'x.py' in USER, at HOST:5: 3 GB/s, a / b, folder"


@pytest.mark.parametrize(
    ("change", "message"),
    [({"logprob_gap": 0.02}, "differ by 0.02"), ({"updates": 0}, "made no update")],
)
def test_a_run_fails_its_check_on_a_gap_or_without_an_update(
    tmp_path, monkeypatch, change, message
):
    monkeypatch.setattr(runs, "checked", lambda spec, warn: spec)
    config = rljax.recipe("lite_ppo")
    config.model.name = str(runs.write(tmp_path / "model", "qwen3"))
    line = {"step": 1, "updates": 1, "grad_norm": 1.0, "logprob_gap": 1e-6}
    assert "1.0e-06" in runs._check_history(config, [line]).detail
    with pytest.raises(CheckFailed, match=message):
        runs._check_history(config, [line, line | change])
