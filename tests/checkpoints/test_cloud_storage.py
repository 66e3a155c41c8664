"""Runs in a cloud bucket. A folder stands in for it, so this tests our side and not Google's."""

import os

import pytest
from etils import epath

import rljax
from rljax.checkpoints import files
from tests import tiny


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """A folder whose subfolder NAME is treated as the bucket gs://NAME."""
    folder = tmp_path / "bucket"
    real_locate = files.locate

    def is_remote(name):
        return str(name).startswith(("gs://", str(folder)))

    def locate(name):
        if str(name).startswith("gs://"):
            return epath.Path(folder / name.removeprefix("gs://"))
        return real_locate(name)

    monkeypatch.setattr(files, "is_remote", is_remote)
    monkeypatch.setattr(files, "locate", locate)
    return folder


def test_a_run_in_a_bucket_resumes_and_exports(model, tmp_path, bucket):
    def train(workdir, steps):
        config = tiny.config(model, workdir, changes={"steps": steps, "checkpoint.every": 1})
        rljax.train(config, data=tiny.ROWS, rewards=tiny.low_ids)

    train("gs://run", 3)
    (bucket / "run/checkpoints/step_000003/commit_success.txt").unlink()  # As if cut short.
    train("gs://run", 5)
    train(tmp_path / "local", 5)
    assert tiny.untimed_metrics(bucket / "run") == tiny.untimed_metrics(tmp_path / "local")
    assert sorted(os.listdir(bucket / "run/checkpoints")) == ["step_000004", "step_000005"]
    assert len(list(bucket.glob("run/samples/*"))) == 5
    assert list(bucket.glob("run/tensorboard/*"))

    assert rljax.export("gs://run", tmp_path / "from_bucket") == 5
    assert rljax.export(tmp_path / "local", tmp_path / "from_disk") == 5
    expected = (tmp_path / "from_disk/model.safetensors").read_bytes()
    assert (tmp_path / "from_bucket/model.safetensors").read_bytes() == expected


def test_an_unknown_kind_of_address_is_not_taken_for_a_local_folder(model):
    with pytest.raises(rljax.RljaxError, match="gs://BUCKET"):
        rljax.Trainer(tiny.config(model, "ftp://somewhere/run"))
