"""Compares answers with math-verify. Only the grader's own process may import this module."""

import contextlib
import logging
import re
import resource
from typing import Any

import sympy
import sympy.physics.units  # `simplify` needs it, and it cannot load once strings are refused.
from latex2sympy2_extended.latex2sympy2 import NormalizationConfig, latex2sympy, normalize_latex
from math_verify import grader
from sympy.parsing import sympy_parser

from rljax.rewards.math_text import rounds_to

MEMORY_BYTES = 2**30

# The library's list of units includes "c", "t" and "ab", which would make 2t equal to 2.
_NORMALIZATION = NormalizationConfig(units=False, malformed_operators=True, nits=True, boxed="none")
_E_NOTATION = re.compile(r"(?<![\w.])(\d+(?:\.\d+)?|\.\d+)\.?[eE]([-+]?\d+)(?![\d.])")
# In 2e-1, unlike in 7e5, 1.5e-7 and 1e-07, the e may also be Euler's number.
_MAY_BE_EULERS = re.compile(r"\d+[eE][-+]\d")
_MARKS_A_SET = re.compile(r"\\(?:\{|lbrace|pm|mp)|^\{|\bor\b|^[^=]*\band\b")
_library_compare_sets = grader.sympy_compare_sets


def prepare_process() -> None:
    """Patches sympy and math-verify for grading, and limits this process's memory."""
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    # sympy hands any string that it meets to this function, which would `eval` it.
    sympy_parser.parse_expr = _parse_number
    # math-verify's function has an absolute tolerance, under which all tiny numbers are equal.
    grader.sympy_numeric_eq = _equal_numerically
    # math-verify's function takes a set of two numbers for a pair, or for an open interval.
    grader.sympy_compare_sets = _equal_as_sets
    # This triggers the lazy imports, which should not use up a comparison's time limit.
    equal_symbolically(r"\frac{\sqrt{2}}{2} + x", r"\sin(1)")
    with contextlib.suppress(ValueError, OSError):  # macOS may refuse.
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))


def equal_symbolically(given: str, reference: str) -> bool:
    """Returns whether two normalized answers are equal. Raises if either cannot be parsed."""
    if re.sub(r"\s", "", given) == re.sub(r"\s", "", reference) and not re.search(r"\d \d", given):
        return True
    readings = dict.fromkeys(
        (_with_powers_of_ten(given, keeps_euler), _with_powers_of_ten(reference, keeps_euler))
        for keeps_euler in (True, False)
    )
    return any(_equal_latex(*reading) for reading in readings)


def _with_powers_of_ten(latex: str, keeps_euler: bool) -> str:
    """Rewrites 7e5 as 7 × 10^5. With `keeps_euler`, an e that may be Euler's number stays."""

    def rewrite(number: re.Match[str]) -> str:
        if keeps_euler and _MAY_BE_EULERS.fullmatch(number[0]):
            return number[0]
        return rf"({number[1]} \times 10^{{{int(number[2])}}})"

    return _E_NOTATION.sub(rewrite, latex)


def _equal_latex(given: str, reference: str) -> bool:
    """Parses two answers and compares them with math-verify, reading 3, 8 as (3, 8) if need be."""
    is_real = not grader.should_treat_as_complex(re.sub(r"(?<=\d)i", " i", f"{given} {reference}"))
    actual = _parse(given, is_real)
    expected = _parse(reference, is_real)
    if _is_plain_list(given, actual) and (pair := _as_tuple(reference, expected)):
        actual = sympy.Tuple(*actual._unsorted_args)
        expected = pair
    elif _is_plain_list(reference, expected) and (pair := _as_tuple(given, actual)):
        actual = pair
        expected = sympy.Tuple(*expected._unsorted_args)
    return grader.verify(expected, actual, allow_set_relation_comp=True, timeout_seconds=None)


def _is_plain_list(latex: str, parsed: Any) -> bool:
    """Returns whether an answer is a list such as "3, 8", which may be a tuple with no brackets."""
    if not isinstance(parsed, sympy.FiniteSet) or _MARKS_A_SET.search(latex):
        return False
    unknowns = [item.lhs for item in parsed.args if isinstance(item, sympy.Eq)]
    return len(set(unknowns)) == len(unknowns)  # "x = 3, x = 8" is a set of solutions.


def _as_tuple(latex: str, parsed: Any) -> sympy.Tuple | None:
    """Returns the tuple that an answer in round brackets may be. The parser prefers an interval."""
    if r"\in" in latex.replace(r"\infty", ""):
        return None
    value = parsed.rhs if isinstance(parsed, sympy.Eq) else parsed
    if isinstance(value, sympy.Interval) and value.is_open:
        return sympy.Tuple(value.start, value.end)
    return value if isinstance(value, sympy.Tuple) else None


def _equal_as_sets(expected: Any, actual: Any, *precisions: int) -> bool:
    """Compares two collections as math-verify does, except that a set is no tuple or interval."""
    for first, second in ((expected, actual), (actual, expected)):
        if isinstance(first, sympy.FiniteSet) and isinstance(second, sympy.Tuple | sympy.Interval):
            return False
    return _library_compare_sets(expected, actual, *precisions)


def _parse(latex: str, is_real: bool) -> Any:
    # Not `math_verify.parse`, which settles for a part of an answer that it cannot read whole.
    latex = re.sub(r"\\(?:mathrm|text)\{([ei])\}", r" \1", latex)
    latex = normalize_latex(latex, _NORMALIZATION)
    return latex2sympy(latex, is_real=is_real, normalization_config=None)


def _parse_number(text: str, *args: Any, **kwargs: Any) -> sympy.Number:
    """Stands in for sympy's `parse_expr`, and raises for any text but a number."""
    return sympy.Integer(int(text)) if text.lstrip("+-").isdigit() else sympy.Float(text)


def _equal_numerically(first: Any, second: Any, *precisions: int) -> bool:
    """Compares two numbers or matrices: exactly, or by `rounds_to` if either has a decimal."""
    if isinstance(first, sympy.MatrixBase) and isinstance(second, sympy.MatrixBase):
        if first.shape != second.shape:
            return False
        return all(map(_equal_numerically, first.flat(), second.flat()))
    first = grader.safe_sympy_doit(first)
    second = grader.safe_sympy_doit(second)
    if not all(isinstance(value, sympy.Expr) and value.is_number for value in (first, second)):
        return False
    if first.has(sympy.Float) or second.has(sympy.Float):
        return rounds_to(first.evalf(30), second.evalf(30))
    return first.equals(second) is True
