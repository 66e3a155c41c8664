"""How a config's reward entry becomes a function."""

import sys

import pytest

from rljax.errors import RljaxError
from rljax.rewards import math_answer
from rljax.rewards.contract import runs_in_process
from rljax.rewards.registry import resolve_reward
from rljax.rewards.workers import RewardPool

SOURCE = """
import threading
from {sibling} import SCALE
from rljax.rewards import in_process

LOCK = threading.Lock()

def length(completions):
    with LOCK:
        return [SCALE * len(text) for text in completions]

local = in_process(length)
"""


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_a_built_in_name_gives_its_function():
    assert resolve_reward("math") == ("math", math_answer)


@pytest.mark.parametrize(
    ("file", "source", "sibling"),
    [
        ("sub/math.py", "sub/math.py", "file_scale"),
        ("user_module.py", "user_module", "module_scale"),
    ],
)
def test_a_users_functions_and_their_siblings_load_in_workers(tmp_path, file, source, sibling):
    path = tmp_path / file
    path.parent.mkdir(exist_ok=True)
    path.write_text(SOURCE.format(sibling=sibling))
    path.with_stem(sibling).write_text("SCALE = 2")
    name, function = resolve_reward(f"{source}:length")
    assert name == "length" and not runs_in_process(function)
    assert runs_in_process(resolve_reward(f"{source}:local")[1])
    pool = RewardPool({name: function}, workers=1, timeout=30)
    try:
        assert pool.submit(name, {"completions": ["abc"], "prompts": [""]}).result().values == [6]
    finally:
        pool.close()


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("maths", "Did you mean 'math'"),
        ("fine.py", "file.py:function"),
        ("absent.py:length", "no Python file .*absent.py"),
        ("absent_module:length", "No module named 'absent_module'"),
        ("fine.py:lenght", "Did you mean 'length'"),
        ("broken.py:length", r"ZeroDivisionError.*broken.py, line 2"),
    ],
)
def test_mistakes_are_explained(tmp_path, entry, message):
    (tmp_path / "fine.py").write_text("def length(completions): ...")
    (tmp_path / "broken.py").write_text("\n1 / 0")
    with pytest.raises(RljaxError, match=message):
        resolve_reward(entry)
