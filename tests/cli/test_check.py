"""`rljax check`: for real from an installed wheel, and with fake workers for the rest."""

import getpass
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest

import rljax
from rljax import cli
from rljax.cli.check import CheckFailed, anonymize, correctness, runner
from tests import processes

ROOT = Path(rljax.__file__).parents[1]
CHECKS = [runner.DEVICES, *runner.CORRECTNESS, *runner.SPEED]
CHECK_NAMES = [check.name for check in CHECKS]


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


def run_command(package, folder, *flags):
    """Runs the command outside the checkout. Returns its status, what it printed and its file."""
    path = f"{package}{os.pathsep}{processes.FAST_STARTUP}"
    environment = os.environ | {"PYTHONPATH": path, "JAX_NUM_CPU_DEVICES": "1"}
    command = [sys.executable, "-m", "rljax", "check", "--output=found.json", *flags]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    text = (folder / "found.json").read_text()
    assert str(folder.parent) not in text and f'"{getpass.getuser()}' not in text
    return done.returncode, done.stdout, json.loads(text)


@pytest.mark.slow
def test_every_check_passes_from_a_wheel(installed, tmp_path):
    status, printed, found = run_command(installed, tmp_path)
    assert status == 0 and found["ok"], printed
    assert [check["name"] for check in found["checks"]] == CHECK_NAMES
    assert found["devices"] == ["cpu"]
    assert "WITHOUT" not in printed and "jax" in found["versions"]
    figures = found["figures"]
    assert figures["decode_bandwidth_share"] > 0 and figures["training_arithmetic_share"] > 0
    assert figures["planned_peak_bytes"] > 0
    assert set(figures["schedule_gains"]) == {"segment", "sorted"}
    for timings in figures["tiles"].values():
        fastest = min(timings["tried"], key=lambda tile: tile["seconds"])
        assert len(timings["tried"]) > 1 and timings["fastest"].items() < fastest.items()


CRASHING_KERNEL = """
def recurrent_step(*arrays, **options):
    import os
    os.write(2, b"No such opcode\\n")
    os.abort()
"""


@pytest.mark.slow
def test_a_wrong_kernel_and_a_crash_are_named_and_hide_nothing(installed, tmp_path):
    broken = shutil.copytree(installed, tmp_path / "broken")
    kernels = broken / "rljax/models/kernels/gpu.py"
    wrong = kernels.read_text().replace("key_scales * scale * BITS_PER_NAT", "key_scales * scale")
    kernels.write_text(wrong + CRASHING_KERNEL)
    flags = ["--only=paged attention", "--only=delta rule", "--only=dense model"]
    status, printed, found = run_command(broken, tmp_path, *flags)
    assert status == 1 and not found["ok"] and "Failed: paged attention, delta rule." in printed
    _, paged, recurrent, dense = found["checks"]
    assert "The gpu kernel for paged attention failed" in paged["detail"]
    assert "tpu" not in paged["detail"]
    assert "died (Aborted)" in recurrent["detail"]
    assert "gpu.py" in recurrent["detail"] and "No such opcode" in recurrent["detail"]
    assert dense["ok"] and "WITHOUT the kernel for paged attention" in dense["detail"]


class FakeWorkers:
    """Stands in for `run_in_subprocess` on a host with one T4. By default, every check passes."""

    def __init__(self):
        self.started = []
        # By a check's name, a function that returns changes to its next result.
        self.overrides = {}

    def __call__(self, function, argument, variables, timeout=None):
        (name,) = (
            check.name
            for check in CHECKS
            if check.function == function and check.argument == argument
        )
        self.started.append(name)
        result = {"ok": True, "detail": "", "seconds": 1.0, "platform": "gpu"}
        if name == "devices":
            result["figures"] = {
                "platform": "gpu",
                "devices": ["Tesla T4"],
                "kernels": [],
                "memory_bytes": 2**34,
            }
        if name in self.overrides:
            result |= self.overrides.pop(name)()
        return result


@pytest.fixture
def workers(monkeypatch):
    workers = FakeWorkers()
    monkeypatch.setattr(runner, "run_in_subprocess", workers)
    return workers


def test_what_does_not_apply_or_runs_out_of_time_is_not_reported_as_passed(
    workers, tmp_path, capsys
):
    workers.overrides["schedule speed"] = lambda: {"ok": False, "timed_out": True}
    assert cli.main(["check", f"--output={tmp_path}/new/found.json"]) == 0
    found = json.loads((tmp_path / "new/found.json").read_text())
    assert {"paged attention", "all devices", "tile sizes"} <= found["skipped"].keys()
    assert "time was up" in found["skipped"]["schedule speed"]
    assert "--seconds=3600 --only='schedule speed'\n" in capsys.readouterr().out
    finished = [check["name"] for check in found["checks"]]
    assert sorted([*found["skipped"], *finished]) == sorted(CHECK_NAMES)


def test_a_gpu_that_takes_one_process_is_tried_again_alone(workers, monkeypatch):
    monkeypatch.setattr(runner.process, "usable_cores", lambda: 4)
    refusal = {"ok": False, "detail": "Unable to initialize backend 'cuda'"}
    workers.overrides["LoRA"] = lambda: refusal
    workers.overrides["dense model"] = lambda: {"platform": "cpu"}  # JAX fell back to it.
    assert cli.main(["check"]) == 0
    assert workers.started.count("LoRA") == workers.started.count("dense model") == 2


def test_an_interrupted_check_leaves_a_file_that_is_not_ok(workers, tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    workers.overrides["decode speed"] = interrupt
    assert cli.main(["check", f"--output={tmp_path}/found.json"]) == 130
    found = json.loads((tmp_path / "found.json").read_text())
    assert not found["ok"] and len(found["checks"]) > 5 and "decode speed" in found["unfinished"]
    assert cli.main(["check", f"--output={tmp_path}/found.json"]) == 0  # Its own file is replaced.


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--only=paged atention", "Did you mean 'paged attention'"),
        ("--seconds=0", "above 0"),
        ("--output=notes.json", "isn't from `rljax check`"),
        ("--output=.", "isn't from `rljax check`"),
        ("--output=notes.json/found.json", "Can't write"),
    ],
)
def test_bad_flags_are_refused_before_any_check(
    workers, tmp_path, monkeypatch, capsys, flag, message
):
    monkeypatch.chdir(tmp_path)
    Path("notes.json").write_text('{"ok": 1}')
    assert cli.main(["check", flag]) == 1 and message in capsys.readouterr().err
    assert not workers.started and Path("notes.json").read_text() == '{"ok": 1}'


def test_a_host_whose_gpu_jax_cannot_use_fails(monkeypatch, tmp_path):
    monkeypatch.setattr(runner, "_ACCELERATOR_FILES", [tmp_path])
    assert runner.run_check("runner:describe_devices", "")["ok"]  # The CPU was asked for.
    monkeypatch.delenv("JAX_PLATFORMS")
    assert "JAX runs on the CPU" in runner.run_check("runner:describe_devices", "")["detail"]


def test_a_check_that_hangs_is_stopped():
    result = runner.run_in_subprocess("correctness:check_resume", "", {}, timeout=0.1)
    assert not result["ok"] and result["timed_out"] and "was stopped" in result["detail"]


def test_details_lose_paths_and_names(monkeypatch):
    monkeypatch.setenv("HOME", "/home/A Name")
    monkeypatch.setattr(getpass, "getuser", lambda: "login")
    monkeypatch.setattr(socket, "gethostname", lambda: "node-7")
    text = "'/home/A Name/lab/x.py' in /data/login, at node-7:5: 3 GB/s, a / b, /home/A Name"
    assert anonymize(text) == "'x.py' in USER, at HOST:5: 3 GB/s, a / b, folder"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"logprob_gap": 0.02}, "differ by 0.02"),
        ({"logprob_gap": None}, "has no logprob_gap"),
        ({"updates": 0}, "made no update"),
    ],
)
def test_a_run_fails_its_check_on_a_gap_or_without_an_update(
    tmp_path, monkeypatch, change, message
):
    monkeypatch.setattr(correctness, "check_kernels", lambda spec, warn: spec)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    config = rljax.recipe("lite_ppo")
    config.model.name = str(correctness._write_model("qwen3"))
    metrics = {"step": 1, "updates": 1, "grad_norm": 1.0, "logprob_gap": 1e-6, "max_staleness": 0}
    all_stale = metrics | {"step": 2, "logprob_gap": None, "max_staleness": 1}
    assert "1.0e-06" in correctness._check_history(config, [metrics, all_stale]).detail
    with pytest.raises(CheckFailed, match=message):
        correctness._check_history(config, [metrics, metrics | change])


def test_the_resume_check_fails_if_the_kill_left_no_checkpoint(tmp_path, monkeypatch):
    """The run would start over, and so equal an unbroken run without having resumed."""
    killed = mock.Mock(exitcode=-signal.SIGKILL)
    context = mock.Mock(Process=lambda **_: killed)
    monkeypatch.setattr(correctness.multiprocessing, "get_context", lambda _: context)
    monkeypatch.setattr(correctness, "_kernels_setting", lambda _: "portable")
    monkeypatch.setattr(correctness, "_train", lambda _: [{"step": 1}])
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(CheckFailed, match="left no checkpoint of step 2"):
        correctness.check_resume()
