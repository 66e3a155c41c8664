"""The manual's examples run, with a small random model for any on the Hub, and for one step."""

import dataclasses
import re
import shlex
from pathlib import Path

import pytest

from rljax import cli
from rljax.cli import flags
from rljax.config import fields
from rljax.config.validation import validate
from rljax.models import hub
from rljax.training import trainer
from tests import tiny

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(sh|python)\n(.*?)^```$", re.M | re.S)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_every_public_name_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    names = [name for module in tiny.PUBLIC_MODULES for name in module.__all__]
    assert not [name for name in names if not re.search(rf"[`.]{name}[`(.]", manual)]


def commands_of(code):
    code = code.replace("\\\n", "").replace("python -m experiments.train", "rljax train")
    return [shlex.split(line, comments=True) for line in code.splitlines()]


def test_no_two_commands_share_a_workdir(monkeypatch):
    monkeypatch.chdir(ROOT)
    blocks = [code for page in PAGES for x, code in BLOCK.findall(page.read_text()) if x == "sh"]
    commands = [words for code in blocks for words in commands_of(code)]
    workdirs = [flags.parse(x[2:]).workdir for x in commands if x[:2] == ["rljax", "train"]]
    assert len(set(workdirs)) == len(workdirs) > 10, sorted(workdirs)


@pytest.fixture
def newcomers_folder(tmp_path, monkeypatch):
    model = tiny.write_model(tmp_path / "model", max_position_embeddings=2**14)
    for name in ("train", "test", "raw"):
        tiny.write_rows(tmp_path / f"{name}.jsonl")
    (tmp_path / "train.csv").write_text("question,answer\n1 + 1,2\n")
    for folder in ("configs", "examples"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hub, "_download", lambda name, patterns, revision: model)

    def one_short_step(values, **plug_ins):
        full = validate(values, **plug_ins)
        sizes = {"prompts": 2, "group_size": 4, "max_new_tokens": 8, "dynamic_rounds": 1}
        return dataclasses.replace(
            full,
            steps=1,
            rollout=dataclasses.replace(full.rollout, **sizes),
            learner=fields.LearnerConfig(micro_batch_tokens=128),
            eval=fields.EvalConfig(prompts=2),
            mesh=fields.MeshConfig(1, 1),
        )

    monkeypatch.setattr(trainer, "validate", one_short_step)


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, newcomers_folder):
    names = {}
    with tiny.judge_server(lambda request: "yes") as (url, _):
        text = page.read_text().replace("http://127.0.0.1:8000/v1", url)
        for language, code in BLOCK.findall(text):
            if language == "python":
                exec(code, names)
                continue
            for words in commands_of(code):
                if any("hosts.coordinator" in word for word in words):  # It would wait for them.
                    validate(flags.parse(words[2:]))
                elif words[:2] == ["rljax", "check"]:  # tests/cli/test_check.py runs every check.
                    assert cli.main([*words[1:], "--only=devices"]) == 0
                elif words[:1] == ["rljax"]:
                    assert cli.main(words[1:]) == 0
