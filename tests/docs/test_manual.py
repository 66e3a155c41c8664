"""The manual's links lead somewhere, and its code blocks run.

The blocks run for one short step, with a small random model in place of any on the Hub.
"""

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
CODE_BLOCK = re.compile(r"^```(sh|python)\n(.*?)^```$", re.M | re.S)
RELATIVE_LINK = re.compile(r"\]\((?!http)([^)#]*)#?([^)]*)\)")


def anchors_in(page):
    """Returns the anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def commands_in(shell_code):
    """Returns each command of a shell block as a list of words."""
    joined = shell_code.replace("\\\n", "").replace("python -m experiments.train", "rljax train")
    return [shlex.split(line, comments=True) for line in joined.splitlines()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in RELATIVE_LINK.findall(page.read_text()):
        file = page.parent / target if target else page
        assert file.exists()
        if anchor:
            assert anchor in anchors_in(file)


def test_every_public_name_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    names = [name for module in tiny.PUBLIC_MODULES for name in module.__all__]
    assert not [name for name in names if not re.search(rf"[`.]{name}[`(.]", manual)]


def test_no_two_commands_share_a_workdir(monkeypatch):
    # A reader who tried both commands would have the second refused, as a resume that differs.
    monkeypatch.chdir(ROOT)
    blocks = [block for page in PAGES for block in CODE_BLOCK.findall(page.read_text())]
    shell_blocks = [code for language, code in blocks if language == "sh"]
    commands = [words for code in shell_blocks for words in commands_in(code)]
    train_flags = [words[2:] for words in commands if words[:2] == ["rljax", "train"]]
    workdirs = [flags.parse(arguments).workdir for arguments in train_flags]
    assert len(set(workdirs)) == len(workdirs) > 10, sorted(workdirs)


@pytest.fixture
def readers_folder(tmp_path, monkeypatch):
    """Works in a folder with the files that the manual names, and shrinks every run."""
    model = tiny.write_model(tmp_path / "model", max_position_embeddings=2**14)
    for name in ("train", "test", "raw"):
        tiny.write_rows(tmp_path / f"{name}.jsonl")
    (tmp_path / "train.csv").write_text("question,answer\n1 + 1,2\n")
    for folder in ("configs", "examples"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hub, "_download", lambda name, patterns, revision: model)

    def validate_and_shrink(values, **plug_ins):
        config = validate(values, **plug_ins)
        sizes = {"prompts": 2, "group_size": 4, "max_new_tokens": 8, "dynamic_rounds": 1}
        return dataclasses.replace(
            config,
            steps=1,
            rollout=dataclasses.replace(config.rollout, **sizes),
            learner=fields.LearnerConfig(micro_batch_tokens=128),
            eval=fields.EvalConfig(prompts=2),
            mesh=fields.MeshConfig(data=1, fsdp=1),
        )

    monkeypatch.setattr(trainer, "validate", validate_and_shrink)


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, readers_folder):
    namespace = {}  # A page's Python blocks build on each other.
    with tiny.judge_server(lambda request: "yes") as (url, _):
        text = page.read_text().replace("http://127.0.0.1:8000/v1", url)
        for language, code in CODE_BLOCK.findall(text):
            if language == "python":
                exec(code, namespace)
            else:
                for words in commands_in(code):
                    run_command(words)


def run_command(words):
    """Runs one of the manual's `rljax` commands, and skips those of other programs."""
    if any("hosts.coordinator" in word for word in words):  # A run would wait for the other hosts.
        validate(flags.parse(words[2:]))
    elif words[:2] == ["rljax", "check"]:  # tests/cli/test_check.py runs every check.
        assert cli.main([*words[1:], "--only=devices"]) == 0
    elif words[:1] == ["rljax"]:
        assert cli.main(words[1:]) == 0
