import contextlib
import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest

import rljax
from tests import tiny

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("notebook", sorted(ROOT.glob("colab/*.ipynb")), ids=lambda x: x.name)
@pytest.mark.parametrize("runtime", ["", "[cuda]", "[tpu]"])
def test_the_install_cell_picks_the_runtimes_extra(notebook, runtime, monkeypatch):
    cells = ("".join(cell["source"]) for cell in json.loads(notebook.read_text())["cells"])
    commands = []
    monkeypatch.chdir(notebook.parent)
    monkeypatch.setattr("sys.path", list(sys.path))
    monkeypatch.setattr("subprocess.run", lambda command, check: commands.append(command))
    monkeypatch.setattr("shutil.which", lambda name: runtime == "[cuda]")
    monkeypatch.setattr(Path, "glob", lambda *_: ["accel0"] * (runtime == "[tpu]"))
    exec(next(cell for cell in cells if '"pip"' in cell), {})
    assert commands[-1][-1] == f"{ROOT.resolve()}{runtime}"


def executed(name, source, changes, folder):
    """The outputs of the notebook, after those changes to its text."""
    import nbclient
    import nbformat

    source = source if (ROOT / ".git").exists() else ROOT
    notebook = nbformat.read(ROOT / "colab" / f"{name}.ipynb", as_version=4)
    nbformat.validate(notebook)
    for old, new in (changes | {'".."': json.dumps(str(source))}).items():
        (cell,) = (cell for cell in notebook.cells if old in cell.source)
        cell.source = cell.source.replace(old, new)
    # pip installs into a folder of its own, since other tests are using this environment.
    aside = {"PIP_PREFIX": str(folder / "pip"), "PIP_IGNORE_INSTALLED": "1", "PIP_NO_DEPS": "1"}
    environment = os.environ | aside | {"JAX_NUM_CPU_DEVICES": "1", "XLA_FLAGS": ""}
    nbclient.NotebookClient(notebook, timeout=900).execute(cwd=str(folder), env=environment)
    assert any(folder.glob("pip/**/rljax/training/report.html"))
    return [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ())]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "source", "pictures"), [("pure_functions", ROOT, 4), ("schedules", ROOT.as_uri(), 2)]
)
def test_it_runs_top_to_bottom(name, source, pictures, tmp_path):
    assert sum("image/png" in output for output in executed(name, source, {}, tmp_path)) == pictures


@pytest.mark.slow
def test_the_tools_notebook_on_a_small_random_model(model, tmp_path):
    changes = {"HuggingFaceTB/SmolLM2-135M-Instruct": str(model), "24, 6, 32": "1, 1, 2"}
    executed("tools", ROOT, changes, tmp_path)
    (sample, *_) = tiny.read_lines(tmp_path / "runs/tool_rl/samples/step_000001.jsonl")
    assert '{"name": "multiply"' in sample["prompt_text"] and sample["messages"]


@pytest.mark.slow
def test_gsm8k_on_smollm2_ends_in_an_adapter_that_peft_opens(public_data, tmp_path):
    import peft
    import torch

    changes = {
        f"openai/gsm8k/main:{x}": str(public_data / f"gsm8k_{x}.jsonl") for x in ("train", "test")
    }
    # So few tokens reach no answer, so the format's place is taken by something that varies.
    changes |= {
        "100, 8, 256, 64": "2, 1, 12, 1",
        "bool(re.search(": "len(text) / 99 + bool(re.search(",
    }
    outputs = executed("train", ROOT, changes, tmp_path)
    assert sum("image/png" in output for output in outputs) == 1
    assert (
        sum('<progress value="2" max="2">' in output.get("text/html", "") for output in outputs)
        == 2
    )

    ids = np.arange(100, 132)[None]
    with contextlib.chdir(tmp_path / "gsm8k-adapter"):  # It names its base by a relative path.
        theirs = peft.AutoPeftModelForCausalLM.from_pretrained(".")
    assert all(x.any() for name, x in theirs.named_parameters() if "lora_B" in name)
    with torch.no_grad():
        expected = theirs(torch.tensor(ids)).logits.log_softmax(-1)[0, np.arange(31), ids[0, 1:]]
    ours = rljax.load_model(tmp_path / "runs/gsm8k_rl").logprobs(ids[0])
    print(np.abs(ours - expected.numpy()).max())
    np.testing.assert_allclose(ours, expected, atol=1e-4, rtol=0)
