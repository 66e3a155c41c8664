"""The manual's links lead somewhere, the code that it cites exists, and its code blocks run.

The blocks run for one short step, with a small random model in place of any on the Hub.
"""

import ast
import dataclasses
import functools
import operator
import re
import shlex
from pathlib import Path

import pytest

import rljax
from rljax import cli
from rljax.cli import flags
from rljax.config import fields
from rljax.config.validation import validate
from rljax.models import hub
from rljax.training import trainer
from tests import tiny

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "rljax"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
PAGES_ABOUT_THE_CODE = ["docs/tour.md", "docs/architecture.md", "CONTRIBUTING.md"]
CODE_BLOCK = re.compile(r"^```(sh|python)\n(.*?)^```$", re.M | re.S)
CITED_PATH = re.compile(r"`([\w./]+(?:/|\.py|\.md|\.toml|\.txt|\.yml))`")
CITED_NAME = re.compile(r"`(\w+(?:\.\w+)*)`")
NOT_PYTHON_NAMES = {"RLJAX_TEST_DATA", "followed", "pytest"}
RELATIVE_LINK = re.compile(r"\]\((?!http)([^)#]*)#?([^)]*)\)")


def anchors_in(page):
    """Returns the anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", CODE_BLOCK.sub("", page.read_text()), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def commands_in(shell_code):
    """Returns each command of a shell block as a list of words."""
    joined = shell_code.replace("\\\n", "").replace("python -m experiments.train", "rljax train")
    return [shlex.split(line, comments=True) for line in joined.splitlines()]


@functools.cache
def names_defined_in(file):
    """Returns a Python file's top-level names, and each member as `name` and `Class.name`."""
    names = set()
    for node in ast.parse(file.read_text()).body:
        names |= names_bound_by(node)
        if isinstance(node, ast.ClassDef):
            members = {name for member in node.body for name in names_bound_by(member)}
            members |= set(re.findall(r"\bself\.(\w+)", ast.unparse(node)))
            names |= members | {f"{node.name}.{member}" for member in members}
    return names


def names_bound_by(statement):
    match statement:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return {name}
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return {name}
    return set()


def is_public_name_or_field(name):
    """Returns whether `name` is one such as `rljax.train` or `rollout.prompts`."""
    owner = rljax if name.startswith("rljax.") else fields.Config()
    try:
        operator.attrgetter(name.removeprefix("rljax."))(owner)
    except AttributeError:
        return False
    return True


def undefined_names(text, files):
    """Returns the names in the text's code spans that none of the files defines."""
    cited = set(CITED_NAME.findall(CITED_PATH.sub("", text))) - NOT_PYTHON_NAMES
    cited = {name for name in cited if not name.endswith((".jsonl", ".gz"))}
    defined = {name for file in files for name in names_defined_in(file)}
    return sorted(name for name in cited - defined if not is_public_name_or_field(name))


@pytest.mark.parametrize("page", PAGES_ABOUT_THE_CODE)
def test_cited_files_and_names_exist(page):
    text = (ROOT / page).read_text()
    paths = CITED_PATH.findall(text)
    assert len(paths) > 20
    for path in paths:
        assert (ROOT / path).exists() or (PACKAGE / path).exists(), path
    assert not undefined_names(text, PACKAGE.rglob("*.py"))


def test_the_tour_gives_the_file_of_each_name():
    introduction, *sections = (ROOT / "docs/tour.md").read_text().split("\n## ")
    for section in sections:
        files = [ROOT / path for path in CITED_PATH.findall(section)]
        assert not undefined_names(section, files), section.splitlines()[0]

    # The call tree at the top has no code spans.
    methods = re.findall(r"\b[A-Z]\w+\.\w+", introduction)
    defined = {name for file in PACKAGE.rglob("*.py") for name in names_defined_in(file)}
    assert len(methods) > 10
    assert set(methods) <= defined


def test_the_readme_lists_every_page():
    linked = {target for target, _ in RELATIVE_LINK.findall((ROOT / "README.md").read_text())}
    assert {str(page.relative_to(ROOT)) for page in PAGES} - linked == {"README.md"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in RELATIVE_LINK.findall(page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            assert anchor in anchors_in(file), target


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

    monkeypatch.setattr(trainer.validation, "validate", validate_and_shrink)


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
