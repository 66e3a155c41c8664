"""The reward for Python code that passes its tests, `python_tests`.

It finds the solution among a response's fenced blocks, and runs it in the sandbox against a row's
tests. Those are a `Suite` of Python source, or `Pairs` of inputs and expected outputs.
"""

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
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from rljax.errors import RljaxError
from rljax.rewards.response_text import PromptTexts, texts_after_thinking
from rljax.rewards.sandbox import Sandbox, check_sandbox

Tests = str | Sequence[str] | Mapping[str, Any] | Sequence[Mapping[str, Any]]

_SECONDS_PER_PAIR = 0.25  # Each pair starts a new Python.
_TOLERANCE = 1e-6  # For decimals, absolute or relative.
_MAX_UNPACKED_BYTES = 2**30
_DECIMAL = re.compile(r"[-+]?\d*\.\d+(?:[eE][-+]?\d+)?")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_FENCED_BLOCK = re.compile(
    r"""
    ^(?>(?:[^`\n]++|(?!```)`)*) (?P<fence>`{3,}+) [ \t]*+ (?P<language>[\w+-]*+) [^`\n]*+ \n
    (?P<code>.*?)
    (?: ^[ \t]*+ (?P=fence) | (?P=fence) [ \t\r]*+ $ | \Z )  # Small models close fences loosely.
    """,
    re.DOTALL | re.MULTILINE | re.VERBOSE,
)
_PYTHON_LABELS = ("", "py", "python", "python3")
_DEFINED_NAME = re.compile(
    r"^[ \t]*+(?:async +)?(?:def|class) +(\w++)|^(\w++) *+= *+lambda\b", re.M
)
_ASSIGNED_NAME = re.compile(r"^(\w++) *+=(?!=)", re.M)
_READS_INPUT = re.compile(r"\binput\b *+\(|\bstdin\b|\bopen\( *+0\b|\bfileinput\b")
_WRITES_OUTPUT = re.compile(r"\bprint\(|\bstdout\b")


class Suite(NamedTuple):
    """Tests that are Python source: a script of asserts, or a file for pytest or unittest."""

    source: str
    needs_pytest: bool  # It has tests that nothing in it calls.
    names: frozenset[str]  # The names that the solution must define.
    imports: frozenset[str]  # The packages that the sandbox must have.


class Pairs(NamedTuple):
    """Tests that are inputs with their outputs, as TACO, APPS and LiveCodeBench publish them.

    Without a `function`, they are the text of stdin and stdout. With one, they are its arguments
    and its results.
    """

    inputs: list[Any]
    outputs: list[Any]
    function: str | None
    may_be_wrapped: bool = False  # APPS keeps some results in a list of one, and doesn't say so.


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
    """Scores 1 if the program in a response's fenced blocks passes its tests, and 0 otherwise.

    It runs under bubblewrap, with no network and none of the user's files or environment.

    Args:
        completions: The responses.
        tests: For each, Python source or a list of its lines: asserts, or tests for pytest or
            unittest. Or {"inputs": [...], "outputs": [...]}, for stdin and stdout, and with
            "fn_name" for a function's arguments and results.
        prompt_texts: The prompts as the model saw them, in case they open the thinking.
        timeout: Seconds on the clock for one response, plus 0.25 for each input and output.
        memory_mb: Address space for each of its processes.
        max_processes: Its processes and threads at any one time.
        output_mb: The size of the files that it may write. What it prints is discarded.
        python_path: Folders of packages that it may import, besides the standard library and NumPy.
        concurrency: Responses that run at once.
        unsafe_no_sandbox: Run without bubblewrap, with the user's files and network in reach.
    """
    if min(timeout, memory_mb, max_processes, output_mb, concurrency) <= 0:
        raise RljaxError("The limits and the concurrency of python_tests must be positive.")
    if isinstance(python_path, str) or not all(map(os.path.isdir, python_path)):
        raise RljaxError(f"python_path must be a list of existing folders. Got {python_path!r}.")
    # A group's responses share one row's tests, which may be large, so they are parsed once.
    distinct_tests = {id(row_tests): row_tests for row_tests in tests}
    parsed = {key: parse_tests(row_tests) for key, row_tests in distinct_tests.items()}
    if not unsafe_no_sandbox:
        try:
            check_sandbox()
        except RljaxError as error:
            raise RljaxError(
                f"{error} Or give python_tests unsafe_no_sandbox=True, which runs the model's code "
                "with your files and network in its reach."
            ) from error
    sandbox = Sandbox(
        timeout=timeout,
        memory_mb=memory_mb,
        max_processes=max_processes,
        output_mb=output_mb,
        python_path=tuple(map(os.path.abspath, python_path)),
        isolated=not unsafe_no_sandbox,
    )
    suites = [suite for suite in parsed.values() if isinstance(suite, Suite)]
    imports = {package for suite in suites for package in suite.imports}
    for package in sorted(imports - sys.stdlib_module_names):
        _check_import(sandbox, package)

    def score(text: str, row_tests: Tests) -> float | None:
        parsed_tests = parsed[id(row_tests)]
        if isinstance(parsed_tests, Suite):
            passed = _passes_suite(sandbox, text, parsed_tests)
        else:
            passed = _passes_pairs(sandbox, text, parsed_tests)
        return None if passed is None else float(passed)

    rows = list(zip(texts_after_thinking(completions, prompt_texts), tests, strict=True))
    with ThreadPoolExecutor(concurrency) as threads:
        return list(threads.map(lambda row: score(*row), rows))


def parse_tests(tests: Tests | None) -> Suite | Pairs:
    """Parses one row's tests. Raises RljaxError if every solution would pass, or none could."""
    if _are_pairs(tests):
        return _parse_pairs(tests)
    if tests is None or isinstance(tests, str):
        return _parse_suite(tests or "")
    if not isinstance(tests, Sequence) or not all(isinstance(line, str) for line in tests):
        raise RljaxError(
            f"Tests must be Python source, a list of lines or pairs. Got {tests!r:.200}."
        )
    return _parse_suite("\n".join(map(str, tests)))


@functools.cache
def _check_import(sandbox: Sandbox, package: str) -> None:
    """Raises RljaxError if a package that the tests need can't be imported in the sandbox."""
    with_long_timeout = dataclasses.replace(sandbox, timeout=max(sandbox.timeout, 60))
    if not with_long_timeout.passes("", f"import {package}"):
        raise RljaxError(
            f"The tests import {package!r}, which the sandbox can't, so every solution would fail. "
            "Name the folder that has it in the reward's setting python_path, or raise memory_mb."
        )


def _passes_suite(sandbox: Sandbox, text: str, suite: Suite) -> bool | None:
    """Returns whether a response's solution passes, or None if Python didn't start in time."""
    code = find_solution(text, suite.names)
    return sandbox.passes(code, suite.source, with_pytest=suite.needs_pytest) if code else False


def _passes_pairs(sandbox: Sandbox, text: str, pairs: Pairs) -> bool | None:
    """Returns whether a response's solution gives every output, or None as `_passes_suite` does.

    The expected outputs stay in this process, out of the solution's reach.
    """
    if pairs.function:
        code = find_solution(text, [pairs.function])
    else:
        code = find_solution(text, reads_input=True)
    if not code:
        return False
    deadline = time.monotonic() + sandbox.timeout + _SECONDS_PER_PAIR * len(pairs.inputs)
    # The results must all match the outputs as they are, or all match them unwrapped.
    all_match = True
    all_match_unwrapped = pairs.may_be_wrapped
    for test_input, expected in zip(pairs.inputs, pairs.outputs, strict=True):
        stdin = json.dumps(test_input) if pairs.function else test_input
        succeeded, printed = sandbox.run_program(code, stdin, pairs.function)
        if succeeded is None:
            return None
        if not succeeded or time.monotonic() > deadline:
            return False
        if pairs.function:
            all_match = all_match and _is_expected_result(printed, expected)
            all_match_unwrapped = all_match_unwrapped and _is_expected_result(printed, expected[0])
        else:
            all_match = _same_text(printed, expected)
        if not (all_match or all_match_unwrapped):
            return False
    return True


def _is_expected_result(printed: str, expected: Any) -> bool:
    """Returns whether a function's result, printed as JSON, equals the expected value."""
    try:
        return _same_value(json.loads(printed), json.loads(json.dumps(expected)))
    except (ValueError, RecursionError):
        return False


def _same_text(printed: str, expected: str) -> bool:
    """Compares two outputs line by line, ignoring spacing and tiny differences in decimals."""
    printed_lines = [line.split() for line in printed.splitlines() if line.strip()]
    expected_lines = [line.split() for line in expected.splitlines() if line.strip()]
    if list(map(len, printed_lines)) != list(map(len, expected_lines)):
        return False
    return all(
        word == expected_word or _same_decimal(word, expected_word)
        for line, expected_line in zip(printed_lines, expected_lines, strict=True)
        for word, expected_word in zip(line, expected_line, strict=True)
    )


def _same_value(result: Any, expected: Any) -> bool:
    """Compares two values from JSON, ignoring tiny differences in floats."""
    if isinstance(result, list) and isinstance(expected, list):
        return len(result) == len(expected) and all(map(_same_value, result, expected))
    if isinstance(result, dict) and isinstance(expected, dict):
        return result.keys() == expected.keys() and all(
            _same_value(result[key], expected[key]) for key in result
        )
    if isinstance(expected, float) and isinstance(result, int | float):
        return _same_decimal(str(result), f"{expected:.17e}")
    return result == expected


def _same_decimal(printed: str, expected: str) -> bool:
    """Returns whether `expected` is a decimal, and `printed` is a number within the tolerance."""
    if not _DECIMAL.fullmatch(expected):
        return False
    try:
        return math.isclose(float(printed), float(expected), rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)
    except ValueError:
        return False


def find_solution(
    text: str, names: Collection[str] = (), *, reads_input: bool = False
) -> str | None:
    """Returns the code of the fenced block that holds a response's solution, or None.

    That is the last block that reads its input (with `reads_input`) or defines one of `names`, so
    that an example of its use isn't run in its place. Failing that, it is the last Python block.
    """
    blocks = []
    for block in _FENCED_BLOCK.finditer(text):
        language = block["language"].lower()
        if language in _PYTHON_LABELS and block["code"].strip():
            code = textwrap.dedent(block["code"])
            if language or _is_python(code):  # With no label, it may be a command or its output.
                blocks.append(code)

    def defines_a_name(code: str) -> bool:
        return any(match[1] in names or match[2] in names for match in _DEFINED_NAME.finditer(code))

    def assigns_a_name(code: str) -> bool:
        return any(name in names for name in _ASSIGNED_NAME.findall(code))

    # The signs of a solution, from the strongest.
    signs: list[Callable[[str], object]] = [defines_a_name, assigns_a_name]
    if reads_input:
        signs = [_READS_INPUT.search, _WRITES_OUTPUT.search, *signs]
    for sign in signs:
        for code in reversed(blocks):
            if sign(code):
                return code
    return blocks[-1] if blocks else None


def _is_python(code: str) -> bool:
    try:
        ast.parse(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return True


@functools.lru_cache(maxsize=64)  # A group's responses share their tests.
def _parse_suite(source: str) -> Suite:
    """Parses tests that are source. Raises RljaxError if every solution would pass, or none."""
    try:
        module = ast.parse(source)
    except (SyntaxError, ValueError) as error:
        raise RljaxError(f"The tests are not valid Python: {error}.") from None
    reached = list(_reachable_nodes(module))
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
    imports = set(_required_imports(module)) - {"solution"}
    if collected:
        imports.add("pytest")
    return Suite(
        source=source,
        needs_pytest=bool(collected),
        names=_expected_names(module),
        imports=frozenset(imports),
    )


def _is_collected(node: ast.AST) -> bool:
    """Returns whether pytest would collect a class or a function as a test."""
    if isinstance(node, ast.ClassDef):
        is_case = any("TestCase" in ast.unparse(base) for base in node.bases)
        return is_case or node.name.startswith("Test")
    assert isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    # HumanEval's tests take the solution as an argument, which pytest couldn't give them.
    takes_the_solution = [argument.arg for argument in node.args.args] == ["candidate"]
    return node.name.startswith("test") and not takes_the_solution


def _reachable_nodes(module: ast.Module) -> Iterator[ast.AST]:
    """Yields the nodes of the top-level statements, and of the definitions that they use."""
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
    """Returns whether a node is an assert, a raise, or a call of something that asserts."""
    if isinstance(node, ast.Call):  # Such as numpy.testing.assert_allclose.
        return bool(re.search("assert|raises", ast.unparse(node.func), re.IGNORECASE))
    return isinstance(node, ast.Assert | ast.Raise)


def _required_imports(node: ast.AST) -> Iterator[str]:
    """Yields the packages that are imported outside any `try` statement."""
    if isinstance(node, ast.Import):
        yield from (alias.name.partition(".")[0] for alias in node.names)
    elif isinstance(node, ast.ImportFrom) and node.module:
        yield node.module.partition(".")[0]
    elif not isinstance(node, ast.Try):
        for child in ast.iter_child_nodes(node):
            yield from _required_imports(child)


def _expected_names(module: ast.Module) -> frozenset[str]:
    """Returns the names that the tests use without defining them, or take from `solution`."""
    used: set[str] = set()
    defined = set(vars(builtins))
    for node in ast.walk(module):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            used.add(node.id)
        elif isinstance(node, ast.Name):
            defined.add(node.id)
        elif isinstance(node, _DEFINITIONS):
            defined.add(node.name)
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "solution":
            used.add(node.attr)
        elif isinstance(node, ast.ImportFrom) and node.module == "solution":
            used.update(alias.name for alias in node.names)
    return frozenset(used - defined)


def _are_pairs(tests: Any) -> bool:
    is_list = isinstance(tests, list | tuple) and bool(tests)
    return isinstance(tests, Mapping) or (is_list and isinstance(tests[0], Mapping))


def _parse_pairs(tests: Any) -> Pairs:
    """Parses {"inputs", "outputs", "fn_name"}, [{"input", "output"}] or {"cases", "fn_name"}."""
    fields = tests if isinstance(tests, Mapping) else {"cases": tests}
    function = fields.get("fn_name") or None
    try:
        if "inputs" in fields:
            pairs = _pairs_from_lists(list(fields["inputs"]), list(fields["outputs"]), function)
        else:
            cases = [*fields["cases"], *_unpack_cases(fields.get("packed_cases"))]
            pairs = _pairs_from_cases(cases, function)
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


def _pairs_from_lists(inputs: list[Any], outputs: list[Any], function: str | None) -> Pairs:
    """Builds pairs from a list of inputs and a list of outputs, as APPS and TACO have them."""
    if not function:
        return Pairs(list(map(_as_text, inputs)), list(map(_as_text, outputs)), None)
    if all(isinstance(value, str) for value in (*inputs, *outputs)):
        # These are LiveCodeBench's cases under APPS's keys.
        cases = [
            {"input": test_input, "output": output}
            for test_input, output in zip(inputs, outputs, strict=True)
        ]
        return _pairs_from_cases(cases, function)
    return Pairs(
        inputs=[list(arguments) for arguments in inputs],
        outputs=outputs,
        function=function,
        may_be_wrapped=all(isinstance(output, list) and len(output) == 1 for output in outputs),
    )


def _pairs_from_cases(cases: Sequence[Mapping[str, Any]], function: str | None) -> Pairs:
    """Builds pairs from LiveCodeBench's cases, where each argument is a line of JSON."""
    inputs = [case["input"] for case in cases]
    outputs = [case["output"] for case in cases]
    if not function and cases:
        function = cases[0].get("fn_name")
    if not function and any(case.get("testtype") == "functional" for case in cases):
        raise ValueError("functional cases need fn_name")
    if not function or not all(isinstance(test_input, str) for test_input in inputs):
        return _pairs_from_lists(inputs, outputs, function)
    arguments = [
        [json.loads(line) for line in text.splitlines() if line.strip()] for text in inputs
    ]
    return Pairs(arguments, list(map(json.loads, outputs)), function)


def _as_text(value: Any) -> str:
    """Returns an input or an output as text. A list holds its lines."""
    return "\n".join(map(str, value)) + "\n" if isinstance(value, list | tuple) else str(value)


def _unpack_cases(packed: str | None) -> list[Any]:
    """Returns LiveCodeBench's private cases, which are JSON inside a compressed pickle.

    Loading a pickle could run code, so the string is read from its opcodes.
    """
    if not packed:
        return []
    pickled = zlib.decompressobj().decompress(base64.b64decode(packed), _MAX_UNPACKED_BYTES)
    (text,) = (
        argument for _, argument, _ in pickletools.genops(pickled) if isinstance(argument, str)
    )
    return json.loads(text)
