"""Finds the prompt and the reference answer in the layouts that data sets use."""

import json
import re
from collections.abc import Mapping
from typing import Any

from rljax.errors import RljaxError

Row = dict[str, Any]

# In order of preference: messages before plain text, a short answer before a worked solution.
PROMPT_COLUMNS = ("messages", "prompt", "question", "problem", "text")
ANSWER_COLUMNS = ("answer", "ground_truth", "expected_answer", "solution")


def to_row(record: Any, place: str) -> Row:
    """A row with "prompt", "answer" if there is one, and every other column."""
    if not isinstance(record, Mapping):
        raise RljaxError(f"{place} must be an object with a prompt, not {str(record)[:60]!r}.")
    columns = {str(name).strip().lower(): name for name in record if record[name] is not None}
    prompt_column = next((columns[name] for name in PROMPT_COLUMNS if name in columns), None)
    if prompt_column is None:
        raise RljaxError(
            f"{place} has no prompt. Its columns are {', '.join(map(str, record)) or 'none'}; "
            f"give it one of {', '.join(PROMPT_COLUMNS)}."
        )
    row = {"prompt": _prompt(record[prompt_column], place)}
    answer_column = next((columns[name] for name in ANSWER_COLUMNS if name in columns), None)
    if answer_column is not None:
        row["answer"] = _answer(record[answer_column])
    elif isinstance(record.get("reward_model"), Mapping):
        row["answer"] = _answer(record["reward_model"].get("ground_truth"))
    if "tests" not in record and (tests := _tests(record)):
        row["tests"] = tests
    # The original columns stay under their own names too, for reward functions that ask for them.
    return {**row, **{name: value for name, value in record.items() if name not in row}}


def _prompt(value: Any, place: str) -> Any:
    if isinstance(value, str) and re.match(r'\s*\[\s*\{\s*"(role|content)"', value):
        try:
            value = json.loads(value)
        except ValueError:
            return value
    if isinstance(value, str) and value.strip():
        return value
    if isinstance(value, list | tuple) and value and all(map(_is_message, value)):
        return [dict(message) for message in value]
    raise RljaxError(
        f"{place}: the prompt is {str(value)[:60]!r}. "
        'It must be text, or a list of messages with "role" and "content".'
    )


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and "role" in value and isinstance(value.get("content"), str)


def _tests(record: Mapping[str, Any]) -> str | None:
    """Source that runs the checks of a HumanEval or MBPP row."""
    if isinstance(record.get("test"), str) and record.get("entry_point"):
        return f"{record['test']}\ncheck({record['entry_point']})\n"
    if not isinstance(record.get("test_list"), list):
        return None
    setup = [*(record.get("test_imports") or ()), record.get("test_setup_code") or ""]
    return "\n".join(map(str, filter(None, [*setup, *record["test_list"]])))


def _answer(value: Any) -> Any:
    """GSM8K ends its worked solutions with a line such as "#### 1,250"."""
    final = isinstance(value, str) and re.search(r"(?:^|\s)#### *([^\n]*)\s*\Z", value)
    if not final:
        return value
    answer = final[1].strip()
    return (
        answer.replace(",", "") if re.fullmatch(r"-?\d{1,3}(,\d{3})+(\.\d+)?", answer) else answer
    )
