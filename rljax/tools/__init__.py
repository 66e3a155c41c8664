"""Tool calls and multi-turn environments. The public names are the built-in ones.

episodes.py       opens episodes, and answers each of the model's turns (start here)
toolbox.py        loads a task's tools and environments, and builds their schemas
call_format.py    finds the chat template's tool-call format, and the tokens between turns
parsing.py        parses tool calls out of a turn's text
arguments.py      converts a call's arguments to the types in the tool's schema
calling.py        runs calls concurrently, with a time-out
workers.py        runs tools that have no state in worker processes
builtin.py        `calculator`, `python` and `GuessTheNumber`
"""

from rljax.tools.builtin import GuessTheNumber, calculator, python

__all__ = ["GuessTheNumber", "calculator", "python"]
