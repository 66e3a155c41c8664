"""Built-in tools and environments. A tool's docstring is what the model reads of it."""

from rljax.tools.builtin import GuessTheNumber, calculator, python

__all__ = ["GuessTheNumber", "calculator", "python"]
