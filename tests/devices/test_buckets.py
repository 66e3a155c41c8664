"""A folder stands in for the bucket, so this tests our side and not Google Cloud Storage."""

import pytest
from etils import epath

import rljax
from rljax.checkpoints import files
from tests import tiny


def test_a_run_in_a_bucket_resumes_and_exports(model, tmp_path, monkeypatch):
    bucket, locate = tmp_path / "bucket", files.locate
    monkeypatch.setattr(
        files, "is_remote", lambda name: str(name).startswith(("gs://", str(bucket)))
    )
    monkeypatch.setattr(
        files,
        "locate",
        lambda name: epath.Path(bucket / name[5:]) if "gs://" in str(name) else locate(name),
    )

    def train(workdir, steps):
        changes = {"steps": steps, "checkpoint.every": 1}
        return rljax.train(
            tiny.config(model, workdir, changes=changes), data=tiny.ROWS, rewards=tiny.low_ids
        )

    train("gs://run", 3)
    (bucket / "run/checkpoints/step_000003/commit_success.txt").unlink()  # As if cut short.
    train("gs://run", 5), train(tmp_path / "local", 5)
    assert tiny.untimed_metrics(bucket / "run") == tiny.untimed_metrics(tmp_path / "local")
    assert sorted(p.name for p in (bucket / "run/checkpoints").iterdir()) == [
        "step_000004",
        "step_000005",
    ]
    assert len(list(bucket.glob("run/samples/*"))) == 5 and list(bucket.glob("run/tensorboard/*"))
    assert rljax.export("gs://run", tmp_path / "a") == rljax.export(
        tmp_path / "local", tmp_path / "b"
    )
    assert (tmp_path / "a/model.safetensors").read_bytes() == (
        tmp_path / "b/model.safetensors"
    ).read_bytes()


def test_another_kind_of_address_is_no_local_folder(model):
    with pytest.raises(rljax.RljaxError, match="gs://BUCKET"):
        rljax.Trainer(tiny.config(model, "ftp://somewhere/run"))
