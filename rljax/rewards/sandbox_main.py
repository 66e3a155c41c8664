"""The program that runs inside the sandbox. It can import only the standard library.

It reads a job from stdin. It writes "ready" once the limits hold, and the job's token once any
tests have run to their end. The token is the proof of a pass: any code can exit with status 0.
"""

import json
import os
import random
import resource
import site
import sys
import types
from typing import Any

# The imports that LeetCode's starter code takes for granted.
_SOLUTION_PRELUDE = (
    "import bisect, collections, functools, heapq, itertools, math, re, string\n"
    + "".join(
        f"from {name} import *\n"
        for name in ("typing", "bisect", "collections", "functools", "heapq", "itertools")
    )
    + "from math import ceil, comb, floor, gcd, inf, isqrt, lcm, log, log2, sqrt"
)
# A file of tests may use the solution's names without importing them. Tests that the solution
# defines are left out, so that pytest doesn't collect them.
_TESTS_PRELUDE = (
    "globals().update({k: v for k, v in vars(__import__('solution')).items() "
    "if not k.lower().startswith(('__', 'test'))})\n"
)


def main() -> None:
    """Drops privileges, sets the resource limits, and runs the job."""
    job = json.load(sys.stdin)
    if job["user"] is not None:
        os.setgroups([])
        os.setgid(job["user"])
        os.setuid(job["user"])
    for name, limit in job["limits"].items():
        kind = getattr(resource, name)
        _, ceiling = resource.getrlimit(kind)
        if ceiling != resource.RLIM_INFINITY:
            limit = min(limit, ceiling)
        resource.setrlimit(kind, (limit, limit))
    # An installation that the new user cannot read must fail here, and not as a wrong solution.
    os.listdir(os.path.dirname(os.__file__))

    report = os.dup(1)
    null_device = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1, 2):
        os.dup2(null_device, stream)
    os.write(report, b"ready\n")

    sys.path.extend(job["python_path"])
    site.setquit()
    random.seed(0)
    if job["kind"] == "program":  # It ends as any program does, with its threads and its status.
        _run_program(job)
        return
    status = 1
    try:
        runners = {"script": _run_script, "pytest": _run_pytest, "call": _call_function}
        runners[job["kind"]](job)
        os.write(report, job.get("token", "").encode())
        status = 0
    finally:
        os._exit(status)  # Without waiting for the solution's threads and exit handlers.


def _load_solution(code: str, name: str = "solution", prelude: str = "") -> types.ModuleType:
    """Runs code as a module. As "solution", its `if __name__ == "__main__"` part is skipped."""
    module = sys.modules[name] = types.ModuleType(name)
    exec(prelude, vars(module))
    exec(compile(code, "solution.py", "exec"), vars(module))
    return module


def _run_script(job: dict[str, Any]) -> None:
    """Runs a script of asserts in the solution's namespace."""
    module = sys.modules["__main__"] = _load_solution(job["code"])
    module.__name__ = "__main__"  # Tests under such a guard must run.
    exec(compile(job["tests"], "tests.py", "exec"), vars(module))


def _run_pytest(job: dict[str, Any]) -> None:
    """Runs the tests with pytest, and raises unless they pass."""
    import unittest

    import pytest

    outcomes = []

    class Recorder:
        def pytest_runtest_logreport(self, report: Any) -> None:
            outcomes.append(report.outcome if report.when == "call" else "")

    for name, value in vars(_load_solution(job["code"])).items():
        if name.startswith("test") and hasattr(value, "__code__"):
            value.__test__ = False  # It is part of the solution, and the tests may import it.
    unittest.main = lambda *_, **__: None  # type: ignore[assignment,misc]
    with open("test_solution.py", "w", encoding="utf-8") as file:
        file.write(_TESTS_PRELUDE + job["tests"].replace("from __future__ import annotations", ""))
    options = [
        "-x",
        "-s",
        "--assert=plain",
        "-pno:terminal",
        "-pno:cacheprovider",
        "-c",
        os.devnull,
    ]
    status = pytest.main([*options, "--rootdir=.", "test_solution.py"], plugins=[Recorder()])
    # A solution could raise the exception that skips a test.
    may_skip = any(word in job["tests"] for word in ("skip", "xfail", "expectedFailure"))
    assert status == 0 and "passed" in outcomes and (may_skip or "skipped" not in outcomes)


def _call_function(job: dict[str, Any]) -> None:
    """Calls the solution's function, or a method of its `Solution`, with JSON in and out."""
    input_descriptor, output_descriptor = job["streams"]
    module = _load_solution(job["code"], prelude=_SOLUTION_PRELUDE)
    name = job["function"]
    has_method = hasattr(getattr(module, "Solution", None), name)
    with (
        open(input_descriptor, encoding="utf-8") as arguments_file,
        open(output_descriptor, "w", encoding="utf-8") as result_file,
    ):
        function = getattr(module.Solution() if has_method else module, name)
        result = function(*json.load(arguments_file))
        json.dump(result, result_file, default=_as_list)


def _as_list(value: Any) -> Any:
    """Converts an array, a set or another iterable to something that JSON can hold."""
    return value.tolist() if hasattr(value, "tolist") else list(value)


def _run_program(job: dict[str, Any]) -> None:
    """Runs the solution as a main program, on the job's stdin and stdout."""
    for stream, descriptor in enumerate(job["streams"]):
        os.dup2(descriptor, stream)
    sys.stdin = sys.__stdin__ = open(0, encoding="utf-8", closefd=False)  # type: ignore[misc]  # noqa: SIM115
    _load_solution(job["code"], "__main__")


if __name__ == "__main__":
    main()
