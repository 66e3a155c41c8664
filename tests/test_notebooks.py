import json
import os
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize(
    ("name", "source", "pictures"),
    [("train", ROOT, 1), ("pure_functions", ROOT, 4), ("schedules", ROOT.as_uri(), 2)],
)
def test_it_runs_top_to_bottom(name, source, pictures, model, tmp_path):
    import nbclient
    import nbformat

    if source != ROOT and not (ROOT / ".git").exists():
        source = ROOT
    text = (ROOT / "colab" / f"{name}.ipynb").read_text()
    text = text.replace(r"\"..\"", json.dumps(json.dumps(str(source)))[1:-1])
    text = text.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(model))
    notebook = nbformat.reads(text, as_version=4)
    nbformat.validate(notebook)
    # pip installs into a folder of its own, since other tests are using this environment.
    aside = {"PIP_PREFIX": str(tmp_path / "pip"), "PIP_IGNORE_INSTALLED": "1", "PIP_NO_DEPS": "1"}
    environment = os.environ | aside | {"JAX_NUM_CPU_DEVICES": "1"}
    nbclient.NotebookClient(notebook, timeout=600).execute(cwd=str(tmp_path), env=environment)
    assert any(tmp_path.glob("pip/**/rljax/reporting/page.html"))
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum("image/png" in output.get("data", ()) for output in outputs) == pictures
