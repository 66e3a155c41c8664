"""Run folders written by released versions. They must always open, so never regenerate one.

Each has KL, RDPO, adaptive GFPO and responses in flight, and from format 2 a curriculum with state.
Beside it are its starting model, its rows and reward, and the log-probs that its last checkpoint
gave for the ids 0 to 19.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import rljax
from rljax import cli, plugin_state
from rljax.checkpoints.run_folder import FORMAT_VERSION, default_values
from rljax.checkpoints.saved_config import load_config
from rljax.checkpoints.store import Checkpoints
from rljax.config.conversion import flatten
from rljax.models.weights import write_params
from tests import tiny

STORED = Path(__file__).parent / "stored_runs"


def flags_that_made(run):
    """Returns a flag for each setting that wasn't the default when the run was made."""
    saved = flatten(json.loads(Path(run, "config.json").read_text()))
    old_defaults = {"loss.importance_cap": None, "judge.api_key_env": "OPENAI_API_KEY"}
    defaults = default_values() | old_defaults
    changed = {name: value for name, value in saved.items() if value != defaults.get(name)}
    return ["--config=lite_ppo", *(f"--config.{name}={value}" for name, value in changed.items())]


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_run_exports_and_resumes(tmp_path, monkeypatch, version):
    monkeypatch.chdir(shutil.copytree(STORED / f"format_{version}", tmp_path / "copy"))
    assert cli.main(["export", "run", "exported"]) == 0
    expected = json.loads(Path("logprobs.json").read_text())
    np.testing.assert_allclose(
        rljax.load_model("exported").logprobs(range(20)), expected, atol=1e-4
    )

    logged = tiny.read_lines(Path("run/metrics.jsonl"))
    assert cli.main(["train", *flags_that_made("run"), "--config.steps=4"]) == 0
    *earlier, line = tiny.read_lines(Path("run/metrics.jsonl"))
    assert load_config("run").loss.importance_cap == (2 if version >= 3 else None)
    assert earlier == logged
    assert line["step"] == 4
    # The responses in flight and the KL reference came back.
    assert line["reprefilled_tokens"] and line["max_staleness"] and line["kl"] > 0
    # The optimizer and the estimator went on counting from step 3.
    trees, state = Checkpoints(Path("run/checkpoints")).load(4, {"optimizer": None})
    (updates,) = (array for name, array in trees["optimizer"].items() if name.endswith("count"))
    assert updates == 4
    whitening = state["run"]["loop"]["advantage"]["estimator"]
    assert plugin_state.decode(whitening, rljax.advantages.init_whitening(2)).calls == 4


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_runs_model_may_move_but_not_change(tmp_path, monkeypatch, version):
    monkeypatch.chdir(shutil.copytree(STORED / f"format_{version}", tmp_path / "copy"))
    config = load_config("run")
    config.mesh.data = config.mesh.fsdp = 1
    Path("model").rename("moved")
    spec, params = tiny.load(shutil.copytree("moved", Path("other")))
    write_params(Path("other"), spec.arch, params | {"up": params["up"] * 1.01})
    config.model.name = "other"
    with pytest.raises(rljax.RljaxError, match="weights of the model have changed"):
        rljax.train(config)
    config.model.name = "moved"
    assert rljax.train(config)[-1]["step"] == 3


def test_format_1_comes_back_whole_and_is_saved_as_arrays(tmp_path, monkeypatch):
    monkeypatch.chdir(STORED / "format_1")
    old_trees, old_state = Checkpoints(Path("run/checkpoints")).load(3, {"optimizer": None})
    stored = old_state["loop"]["scheduler"]
    config = load_config("run")
    config.mesh.data = config.mesh.fsdp = 1
    # The second round reads what the first one saved in the present format.
    for source, destination in (("run", tmp_path / "a"), (tmp_path / "a", tmp_path / "b")):
        policy = rljax.Policy(config)
        policy.restore(source)
        policy.save(destination)
    state = policy.sampler.saved_state
    assert (state.version, state.next_number) == (stored["version"], stored["next_number"])
    for group, expected in zip(state.groups, stored["groups"], strict=True):
        assert (group.number, *group.prompt) == (expected["number"], *expected["prompt"].values())
        for response, fields in zip(group.responses, expected["responses"], strict=True):
            fields["token_ids"] = fields.pop("tokens")
            assert {name: np.asarray(getattr(response, name)).tolist() for name in fields} == fields
            assert response.written.all()
    new_checkpoints = Checkpoints(tmp_path / "b/checkpoints")
    new_trees, _ = new_checkpoints.load(3, {"in_flight": None, "optimizer": None})
    tokens_in_flight = sum(group.token_count for group in state.groups)
    assert len(new_trees["in_flight"]["token_ids"]) == tokens_in_flight > 0
    for moment in ("mu", "nu"):
        for name, expected in old_trees["optimizer"][moment].items():
            np.testing.assert_array_equal(new_trees["optimizer"][f"1-0-{moment}-{name}"], expected)
