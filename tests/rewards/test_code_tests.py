"""The code reward and its sandbox."""

import base64
import contextlib
import gzip
import json
import os
import pickle
import shutil
import socket
import time
import uuid
import zlib
from pathlib import Path

import pytest

from rljax.errors import RljaxError
from rljax.rewards import sandbox
from rljax.rewards.code_tests import find_solution, parse_tests, python_tests

ADD = "def add(a, b):\n    return a + b\n"
ASSERTS = ["assert add(1, 2) == 3", "assert add(0, 0) == 0"]
CHECK = "def check(candidate):\n    assert candidate(1, 2) == 3\n"


@pytest.fixture(params=["as this user", "in a user namespace"])
def sandboxed(request, monkeypatch):
    """Root switches user inside the sandbox; the second case is everyone else's path."""
    try:
        sandbox.check_sandbox()
    except RljaxError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))
    if request.param == "in a user namespace":
        if sandbox._throwaway_user() is None:
            pytest.skip("the first case has covered it")
        monkeypatch.setattr(sandbox, "_throwaway_user", lambda: None)


as_this_user = pytest.mark.parametrize("sandboxed", ["as this user"], indirect=True)


def fenced(code):
    return f"Here it is:\n```python\n{code}\n```\nDone."


def score(code, tests=ASSERTS, **settings):
    """Returns the reward of a correct solution that first runs `code`."""
    return python_tests([fenced(f"{code}\n{ADD}")], [tests], **settings)[0]


def processes_naming(marker):
    """Returns the running processes whose command line has the marker."""
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            if marker.encode() in path.read_bytes():
                found.append(path)
    return found


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("x = 1", None),
        ("```python\nx = 1\n```\nor\n```\nx = 2\n```", "x = 2\n"),
        ("```py\nx = 1\n```\nRun:\n```bash\npython x.py\n```\nDone", "x = 1\n"),
        ("1. Step\n   ```Python\n   if x:\n       y\n   ```", "if x:\n    y\n"),
        ("````python\ns = '''\n```\n'''\n````", "s = '''\n```\n'''\n"),
        ("```python\ns = '```'\n```", "s = '```'\n"),
        ("Use ```x``` so:\n```python\nx = 1```", "x = 1"),
        ("<answer>```python\nx = 1\n```</answer>", "x = 1\n"),
        ("```python\nx = 1\n```\n```python\nx = ", "x = "),
    ],
)
def test_the_solution_is_the_last_python_block(text, code):
    assert find_solution(text) == code


@pytest.mark.parametrize(
    ("tests", "message"),
    [
        (None, "no tests"),
        ([], "no tests"),
        ("# assert add(1, 2) == 3\nimport math", "no tests"),
        ("add(1, 2) == 3", "no tests"),
        (CHECK, "never call"),
        (CHECK + "# check(add)\ncheck", "never call"),
        (CHECK + "def main():\n    check(add)", "never call"),
        ("assert add\ndef test(candidate):\n    assert candidate(1, 2) == 3", "test but never"),
        ("import unittest\nunittest.main()", "no tests"),
        ("def test_add():\n    add(1, 2)", "no tests"),
        ({"inputs": [], "outputs": []}, "no tests"),
        ({"inputs": ["1"]}, "need .inputs. and .outputs."),
        ("assert add(1, 2", "not valid Python"),
        ([1, 2], "list of lines"),
    ],
)
def test_useless_tests_are_a_data_error(tests, message):
    with pytest.raises(RljaxError, match=message):
        parse_tests(tests)
    with pytest.raises(RljaxError, match=message):
        python_tests([fenced(ADD)], [tests])


@pytest.mark.parametrize(
    "tests", [ASSERTS, CHECK + "check(add)", CHECK + "if __name__ == '__main__':\n    check(add)"]
)
def test_right_and_wrong_solutions(sandboxed, tests):
    right = fenced(ADD)
    wrong = fenced(ADD.replace("+", "-"))
    responses = [right, wrong, [{"role": "assistant", "content": right}], ADD, fenced("def (")]
    assert python_tests(responses, [tests] * 5) == [1, 0, 1, 0, 0]


UNITTEST = "import unittest\nclass Sums(unittest.TestCase):\n    def test_it(self):\n"
UNITTEST += "        self.assertEqual(add(1, 2), 3)\n"


@as_this_user
@pytest.mark.parametrize(
    "tests",
    [
        "from solution import add\ndef test_add():\n    assert add(1, 2) == 3",
        "import pytest\n@pytest.mark.parametrize('n', [0, 2])\n"
        "def test_add(n):\n    assert add(1, n) == pytest.approx(1 + n)",
        UNITTEST + "unittest.main()",
        UNITTEST
        + "unittest.TextTestRunner().run(unittest.TestLoader().loadTestsFromTestCase(Sums))",
        "import numpy as np\nnp.testing.assert_allclose(add(np.ones(2), 2), [3, 3])",
    ],
)
def test_pytest_unittest_and_numpy(sandboxed, tests):
    skipping = "import unittest\ndef add(a, b):\n    raise unittest.SkipTest"
    responses = list(map(fenced, (ADD, ADD.replace("+", "-"), skipping)))
    assert python_tests(responses, [tests] * 3, timeout=60) == [1, 0, 0]


@as_this_user
def test_tests_that_cannot_import_are_an_error(sandboxed):
    with pytest.raises(RljaxError, match=r"import 'jax'.*python_path"):
        python_tests([""], ["import jax\nassert add(1, 2) == 3"])


@pytest.mark.parametrize(
    ("program", "reward"),
    [
        ("print(sum(map(int, input().split())) / 3)", 1),
        ("a, b = map(int, open(0).read().split())\nprint(f' {(a + b) / 3:.7f} \\n')\nexit()", 1),
        (
            "import sys, threading\ndef main():\n"
            "    print(sum(map(int, sys.stdin.buffer.read().split())) / 3)\n"
            "if __name__ == '__main__':\n    threading.Thread(target=main).start()",
            1,
        ),
        ("input()\nprint(1)", 0),
        ("print(round(sum(map(int, input().split())) / 3, 3))", 0),
        ("print(sum(map(int, input().split())) / 3)\nraise SystemExit(1)", 0),
        ("print(sum(map(int, input().split())) / 3, 0)", 0),
    ],
)
def test_stdin_and_stdout(sandboxed, program, reward):
    tests = {"inputs": ["1 2\n", ["2 3"]], "outputs": ["1.0\n", ["1.66666667"]]}
    response = fenced(program) + "\nIt prints:\n```\n1.0\n```"
    assert python_tests([response], [tests], timeout=30) == [reward]


def packed(cases):
    """Packs cases as LiveCodeBench packs its private ones."""
    return base64.b64encode(zlib.compress(pickle.dumps(json.dumps(cases)))).decode()


@as_this_user
@pytest.mark.parametrize(
    "tests",
    [
        {"fn_name": "add", "inputs": [[[1], [0]], [[1], [2]]], "outputs": [[1], [3]]},
        {"fn_name": "add", "inputs": [[[1], [0]], [[1], [2]]], "outputs": [[[1]], [[3]]]},
        {
            "fn_name": "add",
            "cases": [{"input": "[1]\n[0]", "output": "[1]", "testtype": "functional"}],
            "packed_cases": packed([{"input": "[1]\n[2]", "output": "[3]"}]),
        },
    ],
)
def test_calls_of_a_function_or_a_method(sandboxed, tests):
    function = "def add(a, b):\n    print('noise')\n    return (a[0] + b[0],)"
    method = "class Solution:\n    def add(self, a: List[int], b):\n        return [a[0] + b[0]]"
    responses = list(map(fenced, (function, method, method.replace("+", "-"))))
    assert python_tests(responses, [tests] * 3, timeout=30) == [1, 1, 0]


@as_this_user
def test_the_expected_output_never_enters_the_sandbox(sandboxed, monkeypatch):
    sent = []
    run = sandbox._run_process

    def spy(command, job, timeout, streams):
        sent.append(repr([command, job, *(os.pread(stream, 99, 0) for stream in streams)]))
        return run(command, job, timeout, streams)

    monkeypatch.setattr(sandbox, "_run_process", spy)
    tests = [{"input": "27182", "output": "54364"}]
    assert python_tests([fenced("print(2 * int(input()))")], [tests], timeout=30) == [1]
    assert "27182" in sent[0] and "54364" not in sent[0]


def test_a_demonstration_under_a_main_guard_does_not_run(sandboxed):
    assert score("if __name__ == '__main__':\n    input()") == 1


@pytest.mark.parametrize("leave", ["sys.exit(0)", "os._exit(0)"])
def test_exiting_with_status_0_is_no_pass(sandboxed, leave):
    programs = [f"import os, sys\n{ADD}{leave}", f"import os, sys\ndef add(a, b):\n    {leave}"]
    assert python_tests([fenced(code) for code in programs], [ASSERTS] * 2) == [0, 0]


@pytest.mark.parametrize(("ending", "reward"), [("while True: pass", 0), ("", 1)])
def test_no_child_outlives_its_solution(sandboxed, ending, reward):
    marker = uuid.uuid4().hex
    child = f"[sys.executable, '-S', '-c', 'import time; time.sleep(60)', '{marker}']"
    code = f"import subprocess, sys\nsubprocess.Popen({child}, start_new_session=True)\n{ending}"
    assert score(code, timeout=1.5 if ending else 30) == reward
    for _ in range(200):
        if not processes_naming(marker):
            break
        time.sleep(0.05)
    assert not processes_naming(marker)


def test_network_files_and_environment_are_out_of_reach(sandboxed, tmp_path, monkeypatch):
    monkeypatch.setenv("RLJAX_TEST_SECRET", "secret")
    private = tmp_path / "private.txt"
    private.write_text("secret")
    with socket.create_server(("127.0.0.1", 0)) as server:
        attempts = [
            f"import socket; socket.create_connection({server.getsockname()}, 2)",
            f"open({str(private)!r}).read()",
            f"open({__file__!r}).read()",
            f"open({str(tmp_path / 'new.txt')!r}, 'w')",
        ]
        assert [score(code) for code in attempts] == [0, 0, 0, 0]
        assert not (tmp_path / "new.txt").exists()
        assert [score(code, unsafe_no_sandbox=True) for code in attempts] == [1, 1, 1, 1]
    assert score("import os; assert 'RLJAX_TEST_SECRET' not in os.environ") == 1


def test_memory_is_limited(sandboxed):
    code = "block = bytes(300 * 2**20)"
    assert [score(code, memory_mb=limit) for limit in (128, 512)] == [0, 1]


@as_this_user
def test_processes_are_limited(sandboxed):
    code = "import os, time\nfor _ in range(8):\n    if not os.fork(): time.sleep(30); os._exit(0)"
    assert [score(code, max_processes=limit) for limit in (4, 16)] == [0, 1]


def test_output_is_limited(sandboxed):
    assert score("print('x' * 2**23)", output_mb=1) == 1
    write = (
        "from pathlib import Path\nfor i in range(4): Path(f'{}/{{i}}').write_bytes(bytes(2**19))"
    )
    for folder in ("/", "/dev", "/dev/shm", "."):
        assert score(write.format(folder), output_mb=1) == 0
    if "--size" in sandbox._supported_options(shutil.which("bwrap")):
        assert score(write.format("."), output_mb=4) == 1


def test_python_path_adds_packages(sandboxed, tmp_path):
    (tmp_path / "helper.py").write_text("")
    tmp_path.chmod(0o755)
    assert score("import helper") == 0
    assert score("import helper", python_path=[str(tmp_path)]) == 1


def test_runs_repeat_exactly(sandboxed):
    code = "import random, sys\nassert not sys.flags.hash_randomization"
    assert score(code, ["assert random.random() == random.Random(0).random()"]) == 1


@pytest.mark.parametrize("broken", [False, True])
def test_without_a_working_bubblewrap_it_refuses_unless_told(tmp_path, monkeypatch, broken):
    if broken:
        (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'no namespaces' >&2\nexit 1")
        (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    cause = "no namespaces" if broken else "found no bwrap"
    with pytest.raises(RljaxError, match=f"(?s){cause}.*unsafe_no_sandbox"):
        python_tests(["no code"], [ASSERTS])
    assert score("", unsafe_no_sandbox=True) == 1
    assert score("raise SystemExit(0)", unsafe_no_sandbox=True) == 0


@pytest.mark.parametrize("settings", [{"timeout": 0}, {"python_path": "/no/such/folder"}])
def test_bad_settings_are_refused(settings):
    with pytest.raises(RljaxError, match="must be"):
        score("", **settings)


@pytest.mark.slow
@as_this_user
def test_humaneval(sandboxed, public_data):
    with gzip.open(public_data / "HumanEval.jsonl.gz", "rt") as lines:
        tasks = [json.loads(line) for line in lines]
    tests = [f"{task['test']}\ncheck({task['entry_point']})" for task in tasks]
    canonical = [fenced(task["prompt"] + task["canonical_solution"]) for task in tasks]
    emptied = [fenced(task["prompt"] + "    pass") for task in tasks]
    assert python_tests(canonical, tests, timeout=30) == [1] * 164
    assert python_tests(emptied, tests, timeout=30) == [0] * 164
