"""The notebooks in colab/ install rljax, and run from top to bottom."""

import contextlib
import json
import os
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import rljax
from rljax.cli import plan
from rljax.config.validation import validate
from rljax.devices import hardware
from tests import processes, tiny
from tests.devices import shapes

ROOT = Path(__file__).parents[2]

NOTEBOOKS = sorted(ROOT.glob("colab/*.ipynb"))
PIP_INSTALL = re.compile(r'^subprocess.run.*"pip".*$', re.M)


@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda notebook: notebook.name)
@pytest.mark.parametrize("extra", ["", "[cuda]", "[tpu]"])
def test_the_install_cell_picks_the_runtimes_extra(notebook, extra, monkeypatch):
    cells = ("".join(cell["source"]) for cell in json.loads(notebook.read_text())["cells"])
    commands = []
    monkeypatch.chdir(notebook.parent)
    monkeypatch.setattr("sys.path", list(sys.path))
    monkeypatch.setattr("subprocess.run", lambda command, check: commands.append(command))
    monkeypatch.setattr("shutil.which", lambda name: extra == "[cuda]")
    monkeypatch.setattr(Path, "glob", lambda *_: ["accel0"] if extra == "[tpu]" else [])
    exec(next(cell for cell in cells if PIP_INSTALL.search(cell)), {})

    # The slow tests really run this command, for two of the notebooks.
    others = ["datasets>=4"] if notebook.stem == "train" else []
    pip_install = [sys.executable, "-m", "pip", "install", "--quiet"]
    assert commands == [[*pip_install, *others, f"{ROOT.resolve()}{extra}"]]


def training_cells(replacements=()):
    """Returns the code of train.ipynb, by cell, without the call to pip."""
    cells = json.loads((ROOT / "colab/train.ipynb").read_text())["cells"]
    sources = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    sources = [PIP_INSTALL.sub("", source) for source in sources]
    for old, new in [*replacements, ('".."', json.dumps(str(ROOT)))]:
        assert any(old in source for source in sources), old
        sources = [source.replace(old, new) for source in sources]
    return sources


def configure_on(accelerator, monkeypatch):
    """Runs the cells before any training as if on that accelerator, and returns their config."""
    stats = {"bytes_limit": hardware.of_accelerator(accelerator).memory_bytes}
    device = SimpleNamespace(device_kind=accelerator, memory_stats=lambda: stats)
    variables = {}
    with monkeypatch.context() as patch:
        patch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.9")
        patch.setattr("jax.devices", lambda: [device])
        for source in training_cells([("rljax.data.load(TEST)[0]", "")])[:4]:
            exec(source, variables)
    return variables["config"]


@pytest.mark.parametrize(
    ("accelerator", "name"),
    [
        *(("t4", "Qwen3-4B"), ("v5e", "Qwen3-4B")),
        *(("l4", "Qwen3-8B"), ("v6e", "Qwen3-8B"), ("a100-40", "Qwen3-8B")),
        ("h100", "Qwen3-32B"),
    ],
)
def test_the_notebook_picks_a_model_that_fits(tmp_path, monkeypatch, accelerator, name):
    monkeypatch.chdir(tmp_path)
    config = configure_on(accelerator, monkeypatch)
    assert config.model.name == f"Qwen/{name}"
    config.model.name = shapes.write_config(name.replace("-4B", "-4B-Base"), tmp_path)
    report = "\n".join(plan.plan(validate(config), accelerator, 1))
    assert "It fits" in report
    assert int(re.search(r"which hold (\d+) responses", report)[1]) >= 16


def test_another_runtime_keeps_the_model_that_the_run_began_with(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = configure_on("l4", monkeypatch)
    assert configure_on("h100", monkeypatch).model == first.model
    with pytest.raises(AssertionError, match="needs a device with 18 GiB"):
        configure_on("t4", monkeypatch)


@pytest.mark.slow
def test_the_notebook_resumes_from_drive_after_a_disconnect(model, tmp_path):
    """Each runtime is a process in an empty folder, to which a stand-in for Colab links Drive."""
    (tmp_path / "Drive").mkdir()
    rows = tiny.write_rows(tmp_path / "rows.jsonl")
    replacements = [
        ("USE_DRIVE = False", "USE_DRIVE = True"),
        ("from google.colab import drive", "pass"),
        ('drive.mount("drive")', f"Path('drive').symlink_to({str(tmp_path / 'Drive')!r})"),
        ("(0, SMALL_MODEL, None)", f"(0, {str(model)!r}, 'int8')"),
        *((f"openai/gsm8k/main:{split}", str(rows)) for split in ("train", "test")),
        (".enable_thinking = False", " = {}"),  # This model's template has no such argument.
        ("STEPS = 100", "STEPS = 7"),
        ("PROMPTS = 8", "PROMPTS = 2"),
        ("NEW_TOKENS = 512", "NEW_TOKENS = 8"),
        ("bool(re.search(", "len(text) / 99 + bool(re.search("),
    ]
    program = "\n".join(training_cells(replacements))
    disconnect = (
        "for metrics in rljax.Trainer(config, rewards=rewards):\n"
        "    if metrics['step'] == 6:\n"
        "        os.kill(os.getpid(), 9)"
    )
    killed = program.replace("history = rljax.train(config, rewards=rewards)", disconnect)
    for name, source, status in (("first", killed, -9), ("second", program, 0)):
        (tmp_path / name).mkdir()
        environment = {"JAX_NUM_CPU_DEVICES": "1", "MPLBACKEND": "agg"}
        finished = processes.run("-c", source, cwd=tmp_path / name, env=environment)
        assert finished.returncode == status, finished.output
    assert re.search(r"Resum.* step 5", finished.output)
    runs = tmp_path / "Drive/MyDrive/rljax"
    assert [line["step"] for line in tiny.read_lines(runs / "gsm8k_rl/metrics.jsonl")] == [
        *range(8)
    ]
    assert (runs / "gsm8k_adapter_7/adapter_model.safetensors").exists()


def run_notebook(name, folder, replacements=(), *, source=ROOT, install=False, optimize=False):
    """Runs a notebook in `folder`, after replacing parts of its text, and returns its outputs.

    Without `install` it skips the call to pip. With `optimize` XLA optimizes its programs,
    which real weights need.
    """
    import nbclient
    import nbformat

    if not (ROOT / ".git").exists():  # There is nothing to clone.
        source = ROOT
    notebook = nbformat.read(ROOT / "colab" / f"{name}.ipynb", as_version=4)
    nbformat.validate(notebook)
    for old, new in [*replacements, ('".."', json.dumps(str(source)))]:
        (cell,) = (cell for cell in notebook.cells if old in cell.source)
        cell.source = cell.source.replace(old, new)
    if not install:
        for cell in notebook.cells:
            cell.source = PIP_INSTALL.sub("", cell.source)

    environment = os.environ | {
        "JAX_NUM_CPU_DEVICES": "1",
        # pip installs into a separate folder, since other tests are using this environment.
        "PIP_PREFIX": str(folder / "pip"),
        "PIP_IGNORE_INSTALLED": "1",
        "PIP_NO_DEPS": "1",
    }
    if optimize:
        environment["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "0"
    nbclient.NotebookClient(notebook, timeout=900).execute(cwd=str(folder), env=environment)
    if install:
        assert any(folder.glob("pip/**/rljax/training/report.html"))
    return [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ())]


def count_pictures(outputs):
    return sum("image/png" in output for output in outputs)


@pytest.mark.slow
def test_the_pure_functions_notebook(tmp_path):
    assert count_pictures(run_notebook("pure_functions", tmp_path)) == 4


@pytest.mark.slow
def test_the_schedules_notebook_with_rljax_from_a_git_url(tmp_path):
    outputs = run_notebook("schedules", tmp_path, source=ROOT.as_uri(), install=True)
    assert count_pictures(outputs) == 2


@pytest.mark.slow
def test_the_tools_notebook_on_a_small_random_model(model, tmp_path):
    replacements = [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", str(model)),
        ("SFT_STEPS = 24", "SFT_STEPS = 1"),
        ("RL_STEPS = 6", "RL_STEPS = 1"),
        ("HELD_OUT = 32", "HELD_OUT = 2"),
    ]
    run_notebook("tools", tmp_path, replacements)
    sample = tiny.read_lines(tmp_path / "runs/tool_rl/samples/step_000001.jsonl")[0]
    assert '{"name": "multiply"' in sample["prompt_text"]
    assert sample["messages"]


@pytest.mark.slow
def test_gsm8k_on_smollm2_ends_in_an_adapter_that_peft_opens(public_data, tmp_path):
    import peft
    import torch

    replacements = [
        ("openai/gsm8k/main:train", str(public_data / "gsm8k_train.jsonl")),
        ("openai/gsm8k/main:test", str(public_data / "gsm8k_test.jsonl")),
        ("STEPS = 100", "STEPS = 2"),
        ("PROMPTS = 8", "PROMPTS = 1"),
        ("NEW_TOKENS = 512", "NEW_TOKENS = 12"),
        ("HELD_OUT = 64", "HELD_OUT = 1"),
        # No response this short reaches an answer, so add a reward that varies within a group.
        ("bool(re.search(", "len(text) / 99 + bool(re.search("),
    ]
    outputs = run_notebook("train", tmp_path, replacements, install=True, optimize=True)
    assert count_pictures(outputs) == 1
    full_progress_bar = '<progress value="2" max="2">'
    assert sum(full_progress_bar in output.get("text/html", "") for output in outputs) == 2

    ids = np.arange(100, 132)[None]
    with contextlib.chdir(
        tmp_path / "runs/gsm8k_adapter_2"
    ):  # It names its base by a relative path.
        peft_model = peft.AutoPeftModelForCausalLM.from_pretrained(".")
    assert all(weight.any() for name, weight in peft_model.named_parameters() if "lora_B" in name)
    with torch.no_grad():
        all_logprobs = peft_model(torch.tensor(ids)).logits.log_softmax(-1)
    expected = all_logprobs[0, np.arange(31), ids[0, 1:]]
    logprobs = rljax.load_model(tmp_path / "runs/gsm8k_rl").logprobs(ids[0])
    np.testing.assert_allclose(logprobs, expected, atol=1e-4, rtol=0)
