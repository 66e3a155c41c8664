import itertools
import json
import os
import shutil
import struct
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import rljax
from rljax import cli
from rljax.training import report, report_charts, report_data
from tests import tiny

MARKUP = (
    '</div></table><img src="x" onerror="document.title=1"><script>document.title=1</script>&amp;'
)


@pytest.fixture(scope="module")
def runs(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    rows = [
        {"prompt": MARKUP[:16], "answer": MARKUP},
        {"prompt": [{"role": "user", "content": "b"}]},
    ]
    for recipe in ("lite_ppo", "rloo"):
        config = tiny.config(model, folder / recipe, recipe, {"steps": 3})
        rljax.train(config, data=rows, eval_data=rows, rewards={"<b>low</b>": tiny.low_ids})
    last = folder / "rloo/samples/step_000003.jsonl"
    tiny.write_rows(last, [sample | {"response": MARKUP} for sample in tiny.read_lines(last)])
    return folder / "lite_ppo", folder / "rloo"


def test_a_run_that_is_still_going_is_reported(runs, tmp_path):
    run = shutil.copytree(runs[1], tmp_path / "run")
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "rew')
    assert cli.main(["report", str(run)]) == 0
    page = (run / "report.html").read_text()
    assert "step 3" in page and page.count("<img") == 13 and "<script" not in page
    assert "<figcaption>Held-out reward" in page and "accuracy" not in page
    (run / "metrics.jsonl").unlink()
    assert cli.main(["report", str(run)]) == 0
    assert "not evaluated" in (run / "report.html").read_text()


def test_seeds_are_one_line_also_where_each_branches_from_its_own_parent(model, tmp_path):
    for seed, (name, own) in itertools.product(
        (0, 1), {"a": {}, "b": {"loss.kl_weight": 0.1}}.items()
    ):
        changes = own | {
            "seed": seed,
            "checkpoint.keep_every": 1,
            "eval.samples": 4,
            "rollout.max_new_tokens": 4,
        }
        changes |= {"init_from": f"{tmp_path}/a{seed}@1"} if own else {}
        config = tiny.config(
            model, tmp_path / f"{name}{seed}", changes=changes | {"full_marks": 0.5}
        )
        for metrics in (
            trainer := rljax.Trainer(
                config, data=tiny.ROWS, eval_data=tiny.ROWS, rewards=tiny.low_ids
            )
        ):
            trainer.log(mine=seed * metrics["step"])
    folders = sorted(map(str, tmp_path.iterdir()))
    first, second = report_data.group_into_sweeps(list(map(report_data.read, folders)))
    assert (first.name, second.name, second.steps_before) == (f"{tmp_path}/a*", f"{tmp_path}/b*", 1)
    assert second.series("mine")[2] == pytest.approx((1, 2**0.5, 0, 2))
    assert cli.main(["report", *folders]) == 0
    page = (tmp_path / "a0/report.html").read_text()
    final = [
        100 * tiny.read_lines(tmp_path / f"b{seed}/metrics.jsonl")[-1]["eval_accuracy"]
        for seed in (0, 1)
    ]
    assert (
        f"{np.mean(final):.1f} ± {np.std(final, ddof=1):.1f}%" in page
        and page.count("Truncation:") == 1
    )
    for title in ("Reward: low_ids", "KL to the", "Gradient norm", "Final held-out pass@k", "mine"):
        assert f"<figcaption>{title}" in page

    lines = tiny.read_lines(tmp_path / "a1/metrics.jsonl")
    tiny.write_rows(tmp_path / "a1/metrics.jsonl", lines[:-1])
    record = json.loads((tmp_path / "b1/run.json").read_text())
    (tmp_path / "b1/run.json").write_text(json.dumps(record | {"held_out": "other"}))
    assert len(report_data.group_into_sweeps(list(map(report_data.read, folders)))) == 3
    assert cli.main(["report", *folders]) == 0
    page = (tmp_path / "a0/report.html").read_text()
    assert f'leave it out. <span class="note">In {tmp_path}/a1.' in page
    assert "at step 0 and 2" in page and "(held-out rows and sampling)" in page


def test_an_automatic_dtype_is_judged_by_what_it_came_to(runs):
    record = report_data.read(str(runs[0]))
    assert record.config["model.dtype"] == "auto" and record.is_float32


def test_mistakes_are_explained(runs, tmp_path, capsys):
    damaged = shutil.copytree(runs[0], tmp_path / "damaged")
    (damaged / "metrics.jsonl").write_text("oops\n")
    stepless = shutil.copytree(runs[0], tmp_path / "stepless")
    (stepless / "metrics.jsonl").write_bytes(b'{"\xff": 1}\n')
    for message, arguments in {
        "a line with no step": [stepless],
        "isn't a run's folder": [tmp_path],
        "damaged line, 'oops'": [damaged],
        "doesn't end in .html": [runs[0], f"--output={runs[0]}/metrics.jsonl"],
        "Can't write": [runs[0], f"--output={tmp_path}/no/page.html"],
    }.items():
        assert cli.main(["report", *map(str, arguments)]) == 1
        assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("late", "expected"),
    [
        ({}, None),
        ({"entropy": 0.1}, "fell from 1.00 to 0.10"),
        ({"flat_fraction": 0.8}, "80% of recent groups"),
        ({"flat_fraction": 1, "accuracy": 1}, "all responses are right"),
        ({"truncated_fraction": 0.5}, "50% of recent responses"),
        ({"logprob_gap": 0.05}, "Sampler mismatch"),
    ],
)
def test_warnings(late, expected):
    healthy = {"entropy": 1, "flat_fraction": 0.3, "truncated_fraction": 0.1, "logprob_gap": 1e-5}
    history = [{"step": step} | healthy | (late if step > 5 else {}) for step in range(1, 11)]
    found = list(report.warnings_about(report_data.Record("run", {}, history, {}, is_float32=True)))
    assert [expected in text for text in found] == [True] * bool(expected)


@pytest.mark.parametrize("history", [[], [{"step": 0}]])
def test_a_run_with_no_step_yet_has_no_warnings(history):
    assert not list(
        report.warnings_about(report_data.Record("", {"rollout.group_size": 1}, history, {}, True))
    )


@pytest.mark.parametrize(("rewards", "is_paid"), [("math*0,cosine_length", True), ("math", False)])
def test_a_run_that_is_paid_to_reach_the_limit_says_so(tmp_path, capsys, rewards, is_paid):
    """A random model is always wrong, so a length-scaled reward is highest where it is cut off."""
    model = tiny.write_model(tmp_path / "model", end_tokens=tiny.END_TOKENS[:8])
    config = tiny.config(model, tmp_path / "run", changes={"steps": 3, "rewards": rewards})
    lines = rljax.train(config, data=tiny.ROWS)
    assert any(line["truncated_advantage"] for line in lines) == is_paid
    assert "".join(capsys.readouterr()).count("paid to run to the limit") == is_paid
    assert (
        "paid to run" in " ".join(report.warnings_about(report_data.read(config.workdir)))
    ) == is_paid


@pytest.mark.parametrize("is_on", [False, True])
def test_warnings_advise_no_setting_that_is_already_on(is_on):
    fields = ("loss.mask_mastered", "rollout.dynamic_sampling", "loss.importance_cap")
    ill = {"flat_fraction": 0.9, "logprob_gap": 1}
    history = [{"step": step, "entropy": 0.5**step} | ill for step in range(1, 11)]
    record = report_data.Record("run", dict.fromkeys(fields, is_on), history, {}, is_float32=is_on)
    text = " ".join(report.warnings_about(record))
    assert [field in text for field in (*fields, "model.dtype")] == [not is_on] * 4


def test_a_studys_runs_each_have_a_colour():
    assert len({report_charts.colour(index) for index in range(24)}) == 24


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_the_page_in_a_browser(runs, tmp_path):
    from playwright.sync_api import sync_playwright

    file, requests = tmp_path / "page.html", []
    assert cli.main(["report", *map(str, runs), f"--output={file}"]) == 0
    with sync_playwright() as playwright:
        offline = ["--host-resolver-rules=MAP * ~NOTFOUND"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=offline)
        page = browser.new_page(viewport={"width": 420, "height": 800})
        page.on("request", lambda request: requests.append(request.url))
        page.goto(file.as_uri())
        assert page.title().startswith("rljax")
        assert [url for url in requests if not url.startswith("data:")] == [file.as_uri()]
        assert page.evaluate("[...document.images].map(x => x.naturalWidth > 0)") == [True] * 13
        assert page.evaluate("document.documentElement.scrollWidth") <= 420
        last = page.locator("details").last
        assert last.locator(".response").all_inner_texts() == [MARKUP] * 8
        assert "<b>low</b>" in last.inner_text() and "user: b" in last.inner_text()
        assert page.locator("#differences tr").nth(1).inner_text().split() == [
            *("advantage.estimator", "lite_ppo", "rloo")
        ]


def offline_history(file):
    """The file is a LevelDB log: records in fragments, each with a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, place, parts = file.read_bytes(), 7, b""
    while place < len(content):
        size, kind = struct.unpack_from("<4xHB", content, place)
        parts, place = parts + content[place + 7 : place + 7 + size], place + 7 + size
        place += padding if (padding := -place % 2**15) < 7 else 0
        if kind in (1, 4):  # A whole record, or the last fragment of one.
            items, parts = Record.FromString(parts).history.item, b""
            if items:
                yield {x.key or x.nested_key[0]: json.loads(x.value_json) for x in items}


@pytest.mark.slow
def test_weights_and_biases_gets_every_line_once_across_a_resume(model, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def odd(completion_ids): return [sum(i) % 2 for i in completion_ids]"
    )
    changes = {"data.train": tiny.write_rows(tmp_path / "rows.jsonl"), "rewards": "mine.py:odd"}
    command = [sys.executable, "-m", "rljax", "train", "--config=lite_ppo"]
    command += tiny.flags(model, tmp_path / "run", changes)
    command.append("--config.extra.api_key=k7Qmade0up4test")
    offline = os.environ | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    for steps, project in ((1, ""), (2, "test"), (4, "test")):
        flags = [f"--config.steps={steps}", f"--config.wandb.project={project}"]
        subprocess.run([*command, *flags], check=True, cwd=tmp_path, env=offline)
    first, second = sorted(tmp_path.glob("wandb/offline-*/*.wandb"))
    files = [file for file in tmp_path.glob("wandb/**/*") if file.is_file()]
    assert not [file for file in files if b"k7Qmade0up4test" in file.read_bytes()]
    assert first.name == second.name  # It has the run's id.
    sent = [*offline_history(first), *offline_history(second)]
    expected = tiny.read_lines(tmp_path / "run/metrics.jsonl")
    assert [(x["_step"], x["reward"]) for x in sent] == [(x["step"], x["reward"]) for x in expected]


def test_a_resume_sends_what_the_server_lacks(model, tmp_path, monkeypatch):
    """A stand-in for W&B online, which loses the second step."""
    ids, sent = set(), []

    def init(id, resume, **_):
        ids.add((id, resume))
        del sent[1:]
        own = {"offline": False, "step": max(sent, default=-1) + 1, "finish": lambda: None}
        return SimpleNamespace(log=lambda _, step, commit: sent.append(step), **own)

    wandb = SimpleNamespace(init=init, Settings=dict)
    monkeypatch.setattr("rljax.training.logs.import_wandb", lambda: wandb)
    for steps in (2, 3):
        config = tiny.config(model, tmp_path, changes={"steps": steps, "wandb.project": "test"})
        rljax.train(config, data=tiny.ROWS, rewards=tiny.low_ids)
    assert sent == [1, 2, 3] and [resume for _, resume in ids] == ["allow"]


def test_a_missing_extra_names_its_install_command(model, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(rljax.RljaxError, match=r"\.\[wandb\]"):
        rljax.Trainer(tiny.config(model, tmp_path, changes={"wandb.project": "test"}))
