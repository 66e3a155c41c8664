"""The report on real runs, its warnings, and logging to Weights & Biases."""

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
from rljax.training import alarms, report, report_data
from tests import tiny

# A page that failed to escape this would break its table, and run a script.
MARKUP = (
    '</div></table><img src="x" onerror="document.title=1"><script>document.title=1</script>&amp;'
)


@pytest.fixture(scope="module")
def runs(model, tmp_path_factory):
    """Two runs of three steps, with HTML in their prompts, answers and responses."""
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


def skip_rendering_charts(monkeypatch):
    """Saves most of a report's time, where a test doesn't look at the charts."""
    monkeypatch.setattr(report, "_as_svg", lambda figure: b"")


def warnings_for(history, config=None, is_float32=True):
    run = report_data.RunRecord(
        name="run", config=config or {}, history=history, samples={}, is_float32=is_float32
    )
    return list(alarms.report_warnings(run))


def test_a_run_that_is_still_going_is_reported(runs, tmp_path):
    run = shutil.copytree(runs[1], tmp_path / "run")
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "rew')
    assert cli.main(["report", str(run)]) == 0
    page = (run / "report.html").read_text()
    assert "step 3" in page
    assert page.count("<img") == 13
    assert "<script" not in page
    assert "<figcaption>Held-out reward" in page and "accuracy" not in page

    (run / "metrics.jsonl").unlink()
    assert cli.main(["report", str(run)]) == 0
    assert "not evaluated" in (run / "report.html").read_text()


@pytest.mark.heavy
def test_seeds_are_one_sweep_even_if_each_branches_from_another_run(model, tmp_path, monkeypatch):
    def train(name, seed, changes):
        changes = changes | {
            "seed": seed,
            "checkpoint.keep_every": 1,
            "eval.samples": 4,
            "rollout.max_new_tokens": 4,
            "full_marks": 0.5,
        }
        config = tiny.config(model, tmp_path / f"{name}{seed}", changes=changes)
        trainer = rljax.Trainer(config, data=tiny.ROWS, eval_data=tiny.ROWS, rewards=tiny.low_ids)
        for metrics in trainer:
            trainer.log(mine=seed * metrics["step"])

    for seed in (0, 1):
        train("a", seed, {})
        train("b", seed, {"loss.kl_weight": 0.1, "init_from": f"{tmp_path}/a{seed}@1"})
    folders = sorted(map(str, tmp_path.iterdir()))

    def read_sweeps():
        return report_data.group_into_sweeps([report_data.read_run(folder) for folder in folders])

    def write_page():
        assert cli.main(["report", *folders]) == 0
        return (tmp_path / "a0/report.html").read_text()

    parents, branches = read_sweeps()
    assert parents.name == f"{tmp_path}/a*"
    assert branches.name == f"{tmp_path}/b*"
    assert branches.steps_before == 1
    expected = report_data.Spread(mean=1, std=2**0.5, low=0, high=2)
    assert tuple(branches.series("mine")[2]) == pytest.approx(tuple(expected))
    page = write_page()
    last_lines = [tiny.read_lines(tmp_path / f"b{seed}/metrics.jsonl")[-1] for seed in (0, 1)]
    percents = [100 * line["eval_accuracy"] for line in last_lines]
    assert f"{np.mean(percents):.1f} ± {np.std(percents, ddof=1):.1f}%" in page
    assert page.count("Truncation:") == 1
    for title in ("Reward: low_ids", "KL to the", "Gradient norm", "Final held-out pass@k", "mine"):
        assert f"<figcaption>{title}" in page

    # One parent falls a step behind, and one branch gets other held-out rows.
    lines = tiny.read_lines(tmp_path / "a1/metrics.jsonl")
    tiny.write_rows(tmp_path / "a1/metrics.jsonl", lines[:-1])
    run_json = json.loads((tmp_path / "b1/run.json").read_text())
    (tmp_path / "b1/run.json").write_text(json.dumps(run_json | {"held_out": "other"}))
    assert len(read_sweeps()) == 3
    skip_rendering_charts(monkeypatch)
    page = write_page()
    assert f'leave it out. <span class="note">In {tmp_path}/a1.' in page
    assert "at step 0 and 2" in page and "(held-out rows and sampling)" in page


def test_an_automatic_dtype_is_judged_by_what_it_came_to(runs):
    record = report_data.read_run(str(runs[0]))
    assert record.config["model.dtype"] == "auto" and record.is_float32


def test_mistakes_are_explained(runs, tmp_path, capsys, monkeypatch):
    skip_rendering_charts(monkeypatch)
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
def test_a_run_that_goes_wrong_late_gets_one_warning(late, expected):
    healthy = {"entropy": 1, "flat_fraction": 0.3, "truncated_fraction": 0.1, "logprob_gap": 1e-5}
    history = [{"step": step} | healthy | (late if step > 5 else {}) for step in range(1, 11)]
    warnings = warnings_for(history)
    if expected is None:
        assert not warnings
    else:
        (warning,) = warnings
        assert expected in warning


@pytest.mark.parametrize("history", [[], [{"step": 0}]])
def test_a_run_with_no_step_yet_has_no_warnings(history):
    assert not warnings_for(history, {"rollout.group_size": 1})


@pytest.mark.parametrize(("rewards", "warns"), [("math*0,cosine_length", True), ("math", False)])
def test_a_reward_that_favours_truncation_gives_a_warning(tmp_path, capsys, rewards, warns):
    """A random model is always wrong, so a length-scaled reward is highest where it is cut off."""
    model = tiny.write_model(tmp_path / "model", end_tokens=tiny.END_TOKENS[:8])
    config = tiny.config(model, tmp_path / "run", changes={"steps": 3, "rewards": rewards})
    lines = rljax.train(config, data=tiny.ROWS)
    assert any(line["truncated_advantage"] for line in lines) == warns
    assert "".join(capsys.readouterr()).count("favours truncated responses") == warns
    in_report = " ".join(alarms.report_warnings(report_data.read_run(config.workdir)))
    assert ("favours truncated responses" in in_report) == warns


@pytest.mark.parametrize("is_on", [False, True])
def test_warnings_advise_no_setting_that_is_already_on(is_on):
    fields = ("loss.mask_mastered", "rollout.dynamic_sampling", "loss.importance_cap")
    unhealthy = {"flat_fraction": 0.9, "logprob_gap": 1}
    history = [{"step": step, "entropy": 0.5**step} | unhealthy for step in range(1, 11)]
    text = " ".join(warnings_for(history, dict.fromkeys(fields, is_on), is_float32=is_on))
    assert [field in text for field in (*fields, "model.dtype")] == [not is_on] * 4


def test_24_sweeps_have_different_colours():
    assert len({report.colour(index) for index in range(24)}) == 24


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_the_page_in_a_browser(runs, tmp_path):
    from playwright.sync_api import sync_playwright

    file = tmp_path / "page.html"
    requests = []
    assert cli.main(["report", *map(str, runs), f"--output={file}"]) == 0
    with sync_playwright() as playwright:
        offline = ["--host-resolver-rules=MAP * ~NOTFOUND"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=offline)
        page = browser.new_page(viewport={"width": 420, "height": 800})
        page.on("request", lambda request: requests.append(request.url))
        page.goto(file.as_uri())
        assert page.title().startswith("rljax")
        assert [url for url in requests if not url.startswith("data:")] == [file.as_uri()]
        are_drawn = page.evaluate("[...document.images].map(image => image.naturalWidth > 0)")
        assert are_drawn == [True] * 13
        assert page.evaluate("document.documentElement.scrollWidth") <= 420
        last = page.locator("details").last
        assert last.locator(".response").all_inner_texts() == [MARKUP] * 8
        assert "<b>low</b>" in last.inner_text() and "user: b" in last.inner_text()
        first_difference = page.locator("#differences tr").nth(1).inner_text()
        assert first_difference.split() == ["advantage.estimator", "lite_ppo", "rloo"]


def read_offline_history(file):
    """Yields the logged lines in an offline W&B run's file, which is a LevelDB log.

    Such a log is in blocks, and holds each record as one or more fragments with a header each.
    """
    from wandb.proto.wandb_internal_pb2 import Record

    header_bytes = 7
    block_bytes = 2**15
    content = file.read_bytes()
    offset = header_bytes  # The file has a header too.
    fragments = b""
    while offset < len(content):
        size, kind = struct.unpack_from("<4xHB", content, offset)
        offset += header_bytes
        fragments += content[offset : offset + size]
        offset += size
        left_in_block = -offset % block_bytes
        if left_in_block < header_bytes:  # The rest of the block is padding.
            offset += left_in_block
        if kind in (1, 4):  # A whole record, or the last fragment of one.
            items = Record.FromString(fragments).history.item
            fragments = b""
            if items:
                yield {
                    item.key or item.nested_key[0]: json.loads(item.value_json) for item in items
                }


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
    assert first.name == second.name  # The name has the W&B run's id.
    sent = [*read_offline_history(first), *read_offline_history(second)]
    expected = tiny.read_lines(tmp_path / "run/metrics.jsonl")
    assert [line["_step"] for line in sent] == [line["step"] for line in expected]
    assert [line["reward"] for line in sent] == [line["reward"] for line in expected]


def test_a_resume_sends_what_the_server_lacks(model, tmp_path, monkeypatch):
    """A stand-in for W&B online, which loses the second step."""
    init_arguments = set()
    sent = []

    def init(id, resume, **_):
        init_arguments.add((id, resume))
        del sent[1:]
        return SimpleNamespace(
            offline=False,
            step=max(sent, default=-1) + 1,
            log=lambda _, step, commit: sent.append(step),
            finish=lambda: None,
        )

    wandb = SimpleNamespace(init=init, Settings=dict)
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    for steps in (2, 3):
        config = tiny.config(model, tmp_path, changes={"steps": steps, "wandb.project": "test"})
        rljax.train(config, data=tiny.ROWS, rewards=tiny.low_ids)
    assert sent == [1, 2, 3]
    assert [resume for _, resume in init_arguments] == ["allow"]  # Both had the same id.


def test_a_missing_extra_names_its_install_command(model, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(rljax.RljaxError, match=r"\.\[wandb\]"):
        rljax.Trainer(tiny.config(model, tmp_path, changes={"wandb.project": "test"}))
