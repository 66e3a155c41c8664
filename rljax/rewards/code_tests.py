"""The reward for Python code that passes its tests."""

import ast
import base64
import builtins
import dataclasses
import functools
import json
import math
import os
import pickletools
import re
import sys
import textwrap
import time
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from rljax.errors import RljaxError
from rljax.rewards.contract import PromptTexts, answers
from rljax.rewards.sandbox import Sandbox, check_sandbox

# Finds the solution among a response's blocks of code.

_FENCED_BLOCK = re.compile(
    r"""
    ^(?:(?!```)[^\n])*+ (?P<fence>`{3,}+) [ \t]*+ (?P<language>[\w+-]*+) [^`\n]*+ \n
    (?P<code>.*?)
    (?: ^[ \t]*+ (?P=fence) | (?P=fence) [ \t\r]*+ $ | \Z )  # Small models close fences loosely.
    """,
    re.DOTALL | re.MULTILINE | re.VERBOSE,
)
_PYTHON_LABELS = ("", "py", "python", "python3")
_DEFINED = re.compile(r"^[ \t]*+(?:async +)?(?:def|class) +(\w++)|^(\w++) *+= *+lambda\b", re.M)
_ASSIGNED = re.compile(r"^(\w++) *+=(?!=)", re.M)
_READS_INPUT = re.compile(r"\binput\b *+\(|\bstdin\b|\bopen\( *+0\b|\bfileinput\b")


def solution_in(text: str, names: Collection[str] = (), *, reads_input: bool = False) -> str | None:
    """The last block that defines one of `names`, or that reads its input. Failing that, the last.

    So an example of its use, or of its output, isn't run in its place.
    """
    blocks = [
        textwrap.dedent(block["code"])
        for block in _FENCED_BLOCK.finditer(text)
        if block["language"].lower() in _PYTHON_LABELS
        and block["code"].strip()
        and (block["language"] or _is_python(textwrap.dedent(block["code"])))
    ]
    signs = (
        lambda code: reads_input and _READS_INPUT.search(code),
        lambda code: reads_input and re.search(r"\bprint\(|\bstdout\b", code),
        lambda code: any(
            match[1] in names or match[2] in names for match in _DEFINED.finditer(code)
        ),
        lambda code: any(name in names for name in _ASSIGNED.findall(code)),
        bool,
    )
    return next((code for sign in signs for code in reversed(blocks) if sign(code)), None)


def _is_python(code: str) -> bool:
    """A block with no label may be a shell's command, or sample output."""
    try:
        ast.parse(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return True


# Tests that are inputs with their outputs, as TACO, APPS and LiveCodeBench publish them.

_TOLERANCE = 1e-6
_MOST_UNPACKED_BYTES = 2**30
_DECIMAL = re.compile(r"[-+]?\d*\.\d+(?:[eE][-+]?\d+)?")


class Pairs(NamedTuple):
    """Without a function, inputs and outputs are text. With one, arguments and its result."""

    inputs: list[Any]
    outputs: list[Any]
    function: str | None
    may_be_wrapped: bool = False  # APPS keeps some results in a list of one, and doesn't say so.


def are_pairs(tests: Any) -> bool:
    is_list = isinstance(tests, list | tuple) and bool(tests)
    return isinstance(tests, Mapping) or (is_list and isinstance(tests[0], Mapping))


def read_pairs(tests: Any) -> Pairs:
    """From {"inputs", "outputs", "fn_name"}, [{"input", "output"}], or {"cases", "fn_name"}."""
    fields = tests if isinstance(tests, Mapping) else {"cases": tests}
    function = fields.get("fn_name") or None
    try:
        if "inputs" in fields:
            pairs = _of_lists(list(fields["inputs"]), list(fields["outputs"]), function)
        else:
            pairs = _of_cases([*fields["cases"], *_unpacked(fields.get("packed_cases"))], function)
    except (KeyError, TypeError, ValueError, zlib.error) as error:
        raise RljaxError(
            f'Tests as pairs need "inputs" and "outputs", or a list of "input" and "output". '
            f"Got {tests!r:.200} ({type(error).__name__}: {error!s:.80})."
        ) from None
    if not pairs.inputs or len(pairs.inputs) != len(pairs.outputs):
        raise RljaxError(
            f"There are {len(pairs.inputs)} inputs and {len(pairs.outputs)} outputs. "
            "With no tests any code would pass, and each input needs its output."
        )
    return pairs


def same_text(printed: str, expected: str) -> bool:
    """Line by line, whatever the spacing. A decimal may be off by a millionth."""
    ours, theirs = (
        [x.split() for x in text.splitlines() if x.strip()] for text in (printed, expected)
    )
    return list(map(len, ours)) == list(map(len, theirs)) and all(
        a == b or _same_decimal(a, b)
        for lines in zip(ours, theirs, strict=True)
        for a, b in zip(*lines, strict=True)
    )


def same_value(result: Any, expected: Any) -> bool:
    """Of two values from JSON."""
    if isinstance(result, list) and isinstance(expected, list):
        return len(result) == len(expected) and all(map(same_value, result, expected))
    if isinstance(result, dict) and isinstance(expected, dict):
        return result.keys() == expected.keys() and all(
            same_value(result[k], expected[k]) for k in result
        )
    if isinstance(expected, float) and isinstance(result, int | float):
        return _same_decimal(str(result), f"{expected:.17e}")
    return result == expected


def _same_decimal(printed: str, expected: str) -> bool:
    try:
        limits = {"rel_tol": _TOLERANCE, "abs_tol": _TOLERANCE}
        return bool(_DECIMAL.fullmatch(expected)) and math.isclose(
            float(printed), float(expected), **limits
        )
    except ValueError:
        return False


def _of_lists(inputs: list[Any], outputs: list[Any], function: str | None) -> Pairs:
    if not function:
        return Pairs(list(map(_as_text, inputs)), list(map(_as_text, outputs)), None)
    if all(
        isinstance(each, str) for each in (*inputs, *outputs)
    ):  # LiveCodeBench's, in APPS's keys.
        return _of_cases(
            [{"input": i, "output": o} for i, o in zip(inputs, outputs, strict=True)], function
        )
    wrapped = all(isinstance(output, list) and len(output) == 1 for output in outputs)
    return Pairs([list(each) for each in inputs], outputs, function, wrapped)


def _of_cases(cases: Sequence[Mapping[str, Any]], function: str | None) -> Pairs:
    inputs, outputs = ([case[name] for case in cases] for name in ("input", "output"))
    function = function or (cases[0].get("fn_name") if cases else None)
    if not function and any(case.get("testtype") == "functional" for case in cases):
        raise ValueError("functional cases need fn_name")
    if not function or not all(isinstance(each, str) for each in inputs):
        return _of_lists(inputs, outputs, function)
    arguments = [
        [json.loads(line) for line in text.splitlines() if line.strip()] for text in inputs
    ]
    return Pairs(arguments, list(map(json.loads, outputs)), function)


def _as_text(value: Any) -> str:
    return "\n".join(map(str, value)) + "\n" if isinstance(value, list | tuple) else str(value)


def _unpacked(packed: str | None) -> list[Any]:
    """LiveCodeBench's private cases are JSON in a pickle, which is read here and never loaded."""
    if not packed:
        return []
    pickled = zlib.decompressobj().decompress(base64.b64decode(packed), _MOST_UNPACKED_BYTES)
    (text,) = (
        argument for _, argument, _ in pickletools.genops(pickled) if isinstance(argument, str)
    )
    return json.loads(text)


# Tests that are Python source: a script of asserts, or a file for pytest or unittest.

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class Suite(NamedTuple):
    source: str
    needs_pytest: bool  # It has tests that nothing in it calls.
    names: frozenset[str]  # What it expects of the solution.
    imports: frozenset[str]


@functools.lru_cache(maxsize=64)  # A group's responses have the same.
def read_suite(source: str) -> Suite:
    """Raises RljaxError if every solution would pass, or none could."""
    try:
        module = ast.parse(source)
    except (SyntaxError, ValueError) as error:
        raise RljaxError(f"The tests are not valid Python: {error}.") from None
    reached = list(_reachable(module))
    unused = [
        node for node in module.body if isinstance(node, _DEFINITIONS) and node not in reached
    ]
    collected = [node for node in unused if _is_collected(node)]
    names = [node.name for node in collected]
    for node in collected:
        if names.count(node.name) > 1 or isinstance(node, ast.AsyncFunctionDef):
            fault = "is defined twice" if names.count(node.name) > 1 else "is async"
            raise RljaxError(f"The test {node.name} {fault}, so pytest wouldn't run it as meant.")
    for node in unused:
        if not collected and re.match(r"check$|[Tt]est", node.name):
            raise RljaxError(
                f"The tests define {node.name} but never call it, so any code would pass. "
                f"End them with a call to {node.name}(...)."
            )
    if not any(map(_can_fail, ast.walk(module) if collected else reached)):
        raise RljaxError("There are no tests, so any code would pass. Add an assert that runs.")
    imports = frozenset([*_imports(module), *["pytest"] * bool(collected)]) - {"solution"}
    return Suite(source, bool(collected), _expected_names(module), imports)


def _is_collected(node: ast.AST) -> bool:
    """By pytest's own rules. A function with arguments needs fixtures or marks to give them."""
    if isinstance(node, ast.ClassDef):
        is_case = any("TestCase" in ast.unparse(base) for base in node.bases)
        return is_case or node.name.startswith("Test")
    assert isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    takes_the_solution = [argument.arg for argument in node.args.args] == ["candidate"]
    return node.name.startswith("test") and not takes_the_solution


def _reachable(module: ast.Module) -> Iterator[ast.AST]:
    """The nodes of the top-level statements, and of the functions that they lead to."""
    unused = {
        node.name: node
        for node in module.body
        # To name a class of tests, as in a call of unittest's loader, asserts nothing.
        if isinstance(node, _DEFINITIONS)
        and not (isinstance(node, ast.ClassDef) and node.bases and _is_collected(node))
    }
    pending: list[ast.AST] = [node for node in module.body if not isinstance(node, _DEFINITIONS)]
    while pending:
        statement = pending.pop()
        if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Name):
            continue  # A bare `check` calls nothing.
        for node in ast.walk(statement):
            yield node
            if isinstance(node, ast.Name) and node.id in unused:
                pending.append(unused.pop(node.id))


def _can_fail(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):  # Such as numpy.testing.assert_allclose.
        return bool(re.search("assert|raises", ast.unparse(node.func), re.IGNORECASE))
    return isinstance(node, ast.Assert | ast.Raise)


def _imports(node: ast.AST) -> Iterator[str]:
    """The packages that it can't do without."""
    if isinstance(node, ast.Import):
        yield from (alias.name.partition(".")[0] for alias in node.names)
    elif isinstance(node, ast.ImportFrom) and node.module:
        yield node.module.partition(".")[0]
    elif not isinstance(node, ast.Try):
        for child in ast.iter_child_nodes(node):
            yield from _imports(child)


def _expected_names(module: ast.Module) -> frozenset[str]:
    used, bound = set[str](), set(vars(builtins))
    for node in ast.walk(module):
        if isinstance(node, ast.Name):
            (used if isinstance(node.ctx, ast.Load) else bound).add(node.id)
        elif isinstance(node, _DEFINITIONS):
            bound.add(node.name)
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "solution":
            used.add(node.attr)
        elif isinstance(node, ast.ImportFrom) and node.module == "solution":
            used.update(alias.name for alias in node.names)
    return frozenset(used - bound)


# The reward for Python code that passes its tests.

Tests = str | Sequence[str] | Mapping[str, Any] | Sequence[Mapping[str, Any]]

_SECONDS_PER_PAIR = 0.25  # Each starts a Python of its own.


def python_tests(
    completions: Sequence[Any],
    tests: Sequence[Tests],
    prompt_texts: PromptTexts = None,
    *,
    timeout: float = 5.0,
    memory_mb: int = 512,
    max_processes: int = 16,
    output_mb: int = 16,
    python_path: Sequence[str] = (),
    concurrency: int = 4,
    unsafe_no_sandbox: bool = False,
) -> list[float | None]:
    """1 if the program in a response's fenced blocks passes its tests, and 0 otherwise.

    It runs under bubblewrap, with no network and none of the user's files or environment.

    Args:
        completions: The responses.
        tests: For each, Python source or a list of its lines: asserts, or tests for pytest or
            unittest. Or {"inputs": [...], "outputs": [...]}, for stdin and stdout, and with
            "fn_name" for a function's arguments and results.
        prompt_texts: They tell whether the prompt opened the thinking, which isn't read.
        timeout: Seconds on the clock for one response, which gets a quarter more for each pair.
        memory_mb: Address space for each of its processes.
        max_processes: Its processes and threads at any one time.
        output_mb: The files that it may write. What it prints is discarded.
        python_path: Folders of packages that it may import, besides the standard library and NumPy.
        concurrency: Responses that run at once.
        unsafe_no_sandbox: Run without bubblewrap, with the user's files and network in reach.
    """
    if min(timeout, memory_mb, max_processes, output_mb, concurrency) <= 0:
        raise RljaxError("The limits and the concurrency of python_tests must be positive.")
    if isinstance(python_path, str) or not all(map(os.path.isdir, python_path)):
        raise RljaxError(f"python_path must be a list of existing folders. Got {python_path!r}.")
    distinct = {key: read_tests(own) for key, own in {id(x): x for x in tests}.items()}
    if not unsafe_no_sandbox:
        try:
            check_sandbox()
        except RljaxError as error:
            raise RljaxError(
                f"{error} Or give python_tests unsafe_no_sandbox=True, which runs the model's code "
                "with your files and network in its reach."
            ) from error
    folders = tuple(map(os.path.abspath, python_path))
    sandbox = Sandbox(timeout, memory_mb, max_processes, output_mb, folders, not unsafe_no_sandbox)

    def score(text: str, own: Tests) -> float | None:
        read = distinct[id(own)]
        if isinstance(read, Suite):
            passed = _passes_suite(sandbox, text, read)
        else:
            passed = _passes_pairs(sandbox, text, read)
        return None if passed is None else float(passed)

    imports = {name for x in distinct.values() if isinstance(x, Suite) for name in x.imports}
    for package in sorted(imports - sys.stdlib_module_names):
        _check_import(sandbox, package)
    rows = list(zip(answers(completions, prompt_texts), tests, strict=True))
    with ThreadPoolExecutor(concurrency) as threads:
        return list(threads.map(lambda row: score(*row), rows))


def read_tests(tests: Tests | None) -> Suite | Pairs:
    """Raises RljaxError for one row's tests if every solution would pass them, or none could."""
    if are_pairs(tests):
        return read_pairs(tests)
    if tests is None or isinstance(tests, str):
        return read_suite(tests or "")
    if not isinstance(tests, Sequence) or not all(isinstance(line, str) for line in tests):
        raise RljaxError(
            f"Tests must be Python source, a list of lines or pairs. Got {tests!r:.200}."
        )
    return read_suite("\n".join(map(str, tests)))


@functools.cache
def _check_import(sandbox: Sandbox, package: str) -> None:
    patient = dataclasses.replace(sandbox, timeout=max(sandbox.timeout, 60))
    if not patient.passes("", f"import {package}"):
        raise RljaxError(
            f"The tests import {package!r}, which the sandbox can't, so every solution would fail. "
            "Name the folder that has it in the reward's setting python_path, or raise memory_mb."
        )


def _passes_suite(sandbox: Sandbox, text: str, suite: Suite) -> bool | None:
    code = solution_in(text, suite.names)
    return sandbox.passes(code, suite.source, with_pytest=suite.needs_pytest) if code else False


def _passes_pairs(sandbox: Sandbox, text: str, pairs: Pairs) -> bool | None:
    """The expected outputs stay in this process, out of the solution's reach."""
    names = [pairs.function] if pairs.function else []
    if not (code := solution_in(text, names, reads_input=not names)):
        return False
    deadline = time.monotonic() + sandbox.timeout + _SECONDS_PER_PAIR * len(pairs.inputs)
    is_wrapped = {False, pairs.may_be_wrapped}  # The readings that every result so far allows.
    for given, expected in zip(pairs.inputs, pairs.outputs, strict=True):
        stdin = json.dumps(given) if pairs.function else given
        succeeded, printed = sandbox.output(code, stdin, pairs.function)
        if not succeeded or time.monotonic() > deadline:
            return None if succeeded is None else False
        if pairs.function:
            is_wrapped = {
                x for x in is_wrapped if _returned(printed, expected[0] if x else expected)
            }
        if not (is_wrapped if pairs.function else same_text(printed, expected)):
            return False
    return True


def _returned(printed: str, expected: Any) -> bool:
    try:
        return same_value(json.loads(printed), json.loads(json.dumps(expected)))
    except (ValueError, RecursionError):
        return False
