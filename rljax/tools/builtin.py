"""A calculator. It walks an expression's syntax tree, and runs no Python."""

import ast
import math
import operator
import random
import re
import time
from collections.abc import Callable
from decimal import Context
from fractions import Fraction
from typing import Any

from rljax.rewards.sandbox import Sandbox

# A calculator. It walks an expression's syntax tree, and runs no Python.

_MOST_CHARACTERS, _MOST_BITS, _DIGITS_SHOWN = 500, 10_000, 12
_SIGNS = str.maketrans({"×": "*", "·": "*", "÷": "/", "−": "-", "^": "**"})
_ALLOWED = re.compile(r"(?:[0-9\s.+\-*/%()]|(?<=[0-9.])[eE](?=[-+]?[0-9])|\bsqrt\b)+")
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}\b)")
_HINT = "Use only numbers, brackets, sqrt and + - * / // % **."


def calculator(expression: str) -> str:
    """Works out an arithmetic expression.

    Args:
        expression: Such as (2 + 3) * 4.
    """
    text = " ".join(_THOUSANDS.sub("", expression.translate(_SIGNS)).split())
    if len(text) > _MOST_CHARACTERS:
        raise ValueError(f"An expression may have {_MOST_CHARACTERS} characters.")
    if not _ALLOWED.fullmatch(text):
        raise ValueError(_HINT)
    try:
        value = _value(ast.parse(text, mode="eval").body)
    except SyntaxError:
        raise ValueError(_HINT) from None
    except ZeroDivisionError:
        raise ValueError("Division by zero.") from None
    except OverflowError:
        raise ValueError("A number is too large.") from None
    if value.denominator == 1:
        return str(value)
    whole_digits = len(str(abs(int(value))))
    return str(Context(whole_digits + _DIGITS_SHOWN).divide(value.numerator, value.denominator))


def _power(base: Fraction, exponent: Fraction) -> Fraction:
    if exponent.denominator > 1:
        if base < 0:
            raise ValueError("A negative number has no root.")
        return Fraction(f"{math.pow(base, exponent):.15g}")
    if (_bits(base) - 1) * abs(exponent) > _MOST_BITS:
        raise OverflowError
    return base ** int(exponent)


_OPERATIONS: dict[type, Callable] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}


def _value(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(value=int() | float() as number):
            if number == math.inf:
                raise OverflowError
            value = Fraction(str(number))  # So that 0.1 is a tenth.
        case ast.UnaryOp(op=sign, operand=operand):
            value = _OPERATIONS[type(sign)](_value(operand))
        case ast.BinOp(left=left, op=sign, right=right):
            value = Fraction(_OPERATIONS[type(sign)](_value(left), _value(right)))
        case ast.Call(func=ast.Name(id="sqrt"), args=[operand], keywords=[]):
            value = _power(_value(operand), Fraction(1, 2))
        case _:
            raise ValueError(_HINT)
    if _bits(value) > _MOST_BITS:
        raise OverflowError
    return value


def _bits(value: Fraction) -> int:
    return max(value.numerator.bit_length(), value.denominator.bit_length())


# An environment that answers in turns.

_NUMBER = re.compile(r"(?<!\d)\d{1,9}(?!\d)")


class GuessTheNumber:
    """The model looks for a number from 1 to `highest`, and hears "higher" or "lower".

    A turn's guess is its last number. The reward is 1 if one of the first `guesses` is right.
    """

    def __init__(self, highest: int = 16, guesses: int = 5) -> None:
        self.highest, self.guesses_left = highest, guesses
        self.number, self.is_found = 0, False

    def reset(self, prompt: Any = "", seed: Any = None, number: int | None = None) -> str:
        """A row gives the `number`, or else its `seed` or prompt does, the same for a group."""
        drawn = random.Random(str(prompt if seed is None else seed)).randint(1, self.highest)
        self.number = drawn if number is None else int(number)
        return "\n\n" * bool(prompt) + (
            f"I am thinking of a whole number from 1 to {self.highest}. "
            f"You have {self.guesses_left} guesses. Answer with one number."
        )

    def respond(self, text: str) -> str | None:
        numbers = _NUMBER.findall(text.rpartition("</think>")[2])
        self.is_found = bool(numbers) and int(numbers[-1]) == self.number
        self.guesses_left -= 1
        if self.is_found or self.guesses_left <= 0:
            return None
        if not numbers:
            return "Answer with one number."
        return "Higher." if int(numbers[-1]) < self.number else "Lower."

    def get_reward(self) -> float:
        return float(self.is_found)

    def __getstate__(self) -> dict[str, Any]:
        return dict(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


# Python as a tool, in the sandbox of the code reward.

_SANDBOX = Sandbox(timeout=10, memory_mb=512, max_processes=16, output_mb=1)
# The model's code comes on stdin. As in a notebook, a last expression's value is printed.
_RUNNER = """
import ast, sys, traceback
sys.stdout.reconfigure(line_buffering=True)
sys.stderr, names = sys.stdout, {"__name__": "__main__"}
try:
    body = ast.parse(sys.stdin.read(), "<code>").body
    last = [body.pop()] if body and isinstance(body[-1], ast.Expr) else []
    exec(compile(ast.Module(body, []), "<code>", "exec"), names)
    if last:
        exec(compile(ast.Interactive(last), "<code>", "single"), names)
except Exception as error:
    sys.exit("".join(traceback.format_exception_only(error)).strip())
"""


def python(code: str) -> str:
    """Runs a Python program, and returns what it prints. Nothing is kept between calls.

    Args:
        code: The program. It may import the standard library and NumPy.
    """
    begun = time.monotonic()
    succeeded, printed = _SANDBOX.output(_RUNNER, code, None)
    if succeeded:
        return printed.rstrip("\n")
    is_late = time.monotonic() - begun >= _SANDBOX.timeout
    cause = f"It was stopped after {_SANDBOX.timeout:g} s." if is_late else "The program failed."
    raise RuntimeError(f"{cause}\n{printed[-1000:]}".strip())
