"""The built-in tools `calculator` and `python`, and the environment `GuessTheNumber`.

A tool's docstring is its description in the model's prompt, so editing one changes every run that
uses the tool.
"""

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

_MAX_EXPRESSION_CHARACTERS = 500
_MAX_BITS = 10_000  # Of a numerator or a denominator.
_DECIMALS_SHOWN = 12
_OPERATOR_SYMBOLS = str.maketrans({"×": "*", "·": "*", "÷": "/", "−": "-", "^": "**"})
_ARITHMETIC = re.compile(r"(?:[0-9\s.+\-*/%()]|(?<=[0-9.])[eE](?=[-+]?[0-9])|\bsqrt\b)+")
_THOUSANDS_SEPARATOR = re.compile(r"(?<=\d),(?=\d{3}\b)")
_CALCULATOR_HINT = "Use only numbers, brackets, sqrt and + - * / // % **."
_OPERATIONS: dict[type, Callable] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}

_SANDBOX = Sandbox(timeout=10, memory_mb=512, max_processes=16, output_mb=1)
# The model's code comes on stdin. As in a notebook, a last expression's value is printed.
_RUN_CODE = """
import ast, sys, traceback
sys.stdout.reconfigure(line_buffering=True)
sys.stderr = sys.stdout
names = {"__name__": "__main__"}
try:
    body = ast.parse(sys.stdin.read(), "<code>").body
    last = [body.pop()] if body and isinstance(body[-1], ast.Expr) else []
    exec(compile(ast.Module(body, []), "<code>", "exec"), names)
    if last:
        exec(compile(ast.Interactive(last), "<code>", "single"), names)
except Exception as error:
    sys.exit("".join(traceback.format_exception_only(error)).strip())
"""

_GUESS = re.compile(r"(?<!\d)\d{1,9}(?!\d)")


def calculator(expression: str) -> str:
    """Works out an arithmetic expression.

    Args:
        expression: Such as (2 + 3) * 4.
    """
    text = " ".join(_THOUSANDS_SEPARATOR.sub("", expression.translate(_OPERATOR_SYMBOLS)).split())
    if len(text) > _MAX_EXPRESSION_CHARACTERS:
        raise ValueError(f"An expression may have {_MAX_EXPRESSION_CHARACTERS} characters.")
    if not _ARITHMETIC.fullmatch(text):
        raise ValueError(_CALCULATOR_HINT)
    try:
        value = _evaluate(ast.parse(text, mode="eval").body)
    except SyntaxError:
        raise ValueError(_CALCULATOR_HINT) from None
    except ZeroDivisionError:
        raise ValueError("Division by zero.") from None
    except OverflowError:
        raise ValueError("A number is too large.") from None
    if value.denominator == 1:
        return str(value)
    whole_digits = len(str(abs(int(value))))
    return str(Context(whole_digits + _DECIMALS_SHOWN).divide(value.numerator, value.denominator))


def python(code: str) -> str:
    """Runs a Python program, and returns what it prints. Nothing is kept between calls.

    Args:
        code: The program. It may import the standard library and NumPy.
    """
    start_time = time.monotonic()
    succeeded, printed = _SANDBOX.run_program(_RUN_CODE, code, None)
    if succeeded:
        return printed.rstrip("\n")
    timed_out = time.monotonic() - start_time >= _SANDBOX.timeout
    cause = f"It was stopped after {_SANDBOX.timeout:g} s." if timed_out else "The program failed."
    raise RuntimeError(f"{cause}\n{printed[-1000:]}".strip())


class GuessTheNumber:
    """A game: the model guesses a number from 1 to `highest`, and is told "Higher" or "Lower".

    A turn's guess is its last number. The reward is 1 if one of the first `guesses` is right.
    """

    def __init__(self, highest: int = 16, guesses: int = 5) -> None:
        self.highest = highest
        self.guesses_left = guesses
        self.number = 0
        self.is_found = False

    def reset(self, prompt: Any = "", seed: Any = None, number: int | None = None) -> str:
        """Picks the number, and returns the rules of the game.

        The number is the row's `number`, or is drawn from its `seed` or else its prompt. So all the
        episodes of a group look for the same number.
        """
        drawn = random.Random(str(prompt if seed is None else seed)).randint(1, self.highest)
        self.number = drawn if number is None else int(number)
        rules = (
            f"I am thinking of a whole number from 1 to {self.highest}. "
            f"You have {self.guesses_left} guesses. Answer with one number."
        )
        return f"\n\n{rules}" if prompt else rules

    def respond(self, text: str) -> str | None:
        """Returns a hint about the guess in the model's turn, or None when the game is over."""
        numbers = _GUESS.findall(text.rpartition("</think>")[2])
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


def _evaluate(node: ast.expr) -> Fraction:
    """Computes an expression exactly by walking its syntax tree, so that no Python is run."""
    match node:
        case ast.Constant(value=int() | float() as number):
            if number == math.inf:
                raise OverflowError
            value = Fraction(str(number))  # So that 0.1 is a tenth.
        case ast.UnaryOp(op=op, operand=operand):
            value = _OPERATIONS[type(op)](_evaluate(operand))
        case ast.BinOp(left=left, op=ast.Pow(), right=right):
            value = _power(_evaluate(left), _evaluate(right))
        case ast.BinOp(left=left, op=op, right=right):
            value = Fraction(_OPERATIONS[type(op)](_evaluate(left), _evaluate(right)))
        case ast.Call(func=ast.Name(id="sqrt"), args=[operand], keywords=[]):
            value = _power(_evaluate(operand), Fraction(1, 2))
        case _:
            raise ValueError(_CALCULATOR_HINT)
    if _bits(value) > _MAX_BITS:
        raise OverflowError
    return value


def _power(base: Fraction, exponent: Fraction) -> Fraction:
    """Returns base ** exponent, and refuses a result that is too large before computing it."""
    if exponent.denominator > 1:
        if base < 0:
            raise ValueError("A negative number has no root.")
        return Fraction(f"{math.pow(base, exponent):.15g}")
    if (_bits(base) - 1) * abs(exponent) > _MAX_BITS:
        raise OverflowError
    return base ** int(exponent)


def _bits(value: Fraction) -> int:
    return max(value.numerator.bit_length(), value.denominator.bit_length())
