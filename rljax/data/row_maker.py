"""Turns records into rows, by the rules in `layouts.py` that their columns call for."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rljax.data import layouts, multiple_choice
from rljax.data.layouts import RULES, Rule
from rljax.data.messages import as_messages, is_conversation
from rljax.data.rows import (
    ANSWERS,
    PROMPTS,
    Columns,
    Draft,
    Fault,
    Row,
    check_limits,
    first_filled,
    normalize_name,
    parse_nested,
)
from rljax.errors import RljaxError

# Columns of lists or mappings, which a table can hold only as text.
_STRUCTURED = (
    *("reward_model", "instruction_id_list", "kwargs", "rubrics", "tools"),
    *("test_list", "test_imports", "tests", "template_kwargs", "chat_template_kwargs"),
)
# Rows have these columns under their normalized names. Other columns keep their spelling.
_KNOWN = {*PROMPTS, *ANSWERS, *_STRUCTURED}
_OPENS_AS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")


class _Plan(NamedTuple):
    """How to read the records that have a given set of columns."""

    columns: list[str]  # The row's name for each of the record's columns, in order.
    names: dict[str, str]  # From normalized name to column, for the columns that aren't ignored.
    prompts: list[str]  # Where to look for the prompt, in order.
    answers: list[str]
    structured: list[str]
    rules: list[Rule]
    parts_of_a_question: list[str]


class RowMaker:
    """Makes the rows of one source: call `make_row` for each record, and then `finish`.

    A `place` is a record's location in its source, as messages cite it.
    """

    def __init__(self, settings: Columns) -> None:
        self._settings = settings
        self._plans: dict[tuple, _Plan] = {}
        self._multiple_choice: list[multiple_choice.Question] = []
        # An answer such as 2,5 is read as a "decimal" or as a "list". For each of those two, this
        # has the place and the text of the first answer that was read that way.
        self._comma_places: dict[str, tuple[str, str]] = {}
        self._with_metadata: list[tuple[str, Draft, Row]] = []
        self._unseen_places: dict[str, str] = {}  # The first place of each unseen column.
        # The number of rows for each pair of the prompt's columns and the answer's column.
        self.columns_used: Counter[tuple[tuple[str, ...], str]] = Counter()

    @property
    def source_columns(self) -> list[str]:
        """The columns of the records so far, as the source names them."""
        columns = (column for plan in self._plans.values() for column in plan.columns)
        return list(dict.fromkeys(columns))

    def make_row(self, record: Any, place: str) -> Row | None:
        """Returns the row for a record, or None if all the record's cells are blank."""
        if not isinstance(record, Mapping):
            record = self._as_mapping(record, place)
        record_columns = tuple(record)
        if record_columns not in self._plans:
            self._plans[record_columns] = self._make_plan(record_columns, place)
        plan = self._plans[record_columns]

        cells = dict(zip(plan.columns, map(_as_python, record.values()), strict=True))
        check_limits(cells, place)
        for name in plan.structured:
            cells[name] = parse_nested(cells[name])
        prompt_column, prompt = first_filled(cells, plan.prompts)
        if prompt is None:
            if first_filled(cells, plan.columns)[1] is None:
                return None
            raise self._settings.no_prompt_error(place, plan.columns)
        answer_column, answer = first_filled(cells, plan.answers)

        draft = Draft(
            cells=cells,
            names=plan.names,
            settings=self._settings,
            prompt_column=prompt_column,
            prompt=_read_prompt(prompt, place),
            answer_column=answer_column,
            answer=answer,
        )
        for rule in plan.rules:
            rule.apply(draft)
        _check_no_surrogates(draft.prompt, place)
        row = _row_from_draft(draft)
        self._note_for_finish(draft, row, plan, place)
        return row

    def finish(self, rows: Sequence[Row]) -> tuple[list[Fault], list[str]]:
        """Makes the changes that depend on all the rows, and returns the faults and warnings."""
        faults, warnings = multiple_choice.letter_answers(
            self._multiple_choice, self._settings.option_numbers
        )
        warnings += self._join_short_passages()
        for reading, (place, answer) in self._comma_places.items():
            comma_faults, comma_warnings = layouts.check_comma_reading(reading, answer, place, rows)
            faults += comma_faults
            warnings += comma_warnings
        for column, place in self._unseen_places.items():
            unseen = f"{place}: the model won't see the column {column!r}"
            is_joinable = any(
                rule.joins and normalize_name(column) in rule.columns for rule in RULES
            )
            if is_joinable and not self._settings.join_columns:
                warnings.append(f"{unseen}, since data.join_columns is false.")
                continue
            message = (
                f"{unseen}. If it is part of the question, put both {{prompt}} and {{{column}}} "
                "into data.template, or make it the prompt with data.prompt_column. If it isn't, "
                "name it in data.ignore_columns."
            )
            faults.append(Fault("unseen column", message))
        return faults, warnings

    def _join_short_passages(self) -> list[str]:
        """Adds a label-like text to its row's prompt, if its column has passages in other rows.

        Returns a warning for each column that stays out of the prompt.
        """
        joined = {column for columns, _ in self.columns_used for column in columns[1:]}
        warnings: dict[str, str] = {}
        for place, draft, row in self._with_metadata:
            for column, text in draft.metadata.items():
                if text and column in joined:
                    draft.set_question(f"{text}\n\n{draft.question}", column)
                    row["prompt"] = draft.prompt
                elif text and column not in warnings:
                    warnings[column] = (
                        f"{place}: the model won't see the column {column!r}, since {text!r} looks "
                        f"like a label or a file name. To show it, put {{{column}}} into "
                        "data.template. To end this warning, name it in data.ignore_columns."
                    )
        return list(warnings.values())

    def _note_for_finish(self, draft: Draft, row: Row, plan: _Plan, place: str) -> None:
        prompt_columns = (draft.prompt_column, *draft.joined)
        self.columns_used[prompt_columns, draft.answer_column] += 1
        if draft.options:
            question = multiple_choice.Question(
                place=place, row=row, options=draft.options, answer_column=draft.answer_column
            )
            self._multiple_choice.append(question)
        if draft.comma_reading:
            self._comma_places.setdefault(draft.comma_reading, (place, draft.comma_answer))
        if any(draft.metadata.values()):
            self._with_metadata.append((place, draft, row))
        for column in layouts.unseen_columns(draft, plan.parts_of_a_question):
            self._unseen_places.setdefault(column, place)

    def _as_mapping(self, record: Any, place: str) -> Mapping[str, Any]:
        """Gives column names to a record that is only text, or only a list of messages."""
        if isinstance(record, str):
            return {self._settings.prompt or "prompt": record}
        is_list = isinstance(record, list | tuple) and len(record) > 0
        if not is_list or not all(isinstance(turn, Mapping) for turn in record):
            raise RljaxError(
                f"{place} must be an object with a prompt, not a {type(record).__name__}."
            )
        truth = record[-1].get("ground_truth")  # Open-Reasoner-Zero ends with such a turn.
        if truth is None:
            return {"messages": record}
        answer = truth.get("value") if isinstance(truth, Mapping) else truth
        return {"messages": record[:-1], "ground_truth": answer}

    def _make_plan(self, record_columns: tuple, place: str) -> _Plan:
        settings = self._settings
        columns = [
            normalize_name(name) if normalize_name(name) in _KNOWN else str(name).strip()
            for name in record_columns
        ]
        if len(set(columns)) < len(columns):
            repeated = next(name for name in columns if columns.count(name) > 1)
            raise RljaxError(
                f"{place} has the column {repeated!r} twice, in two spellings. Rename one."
            )
        names = {normalize_name(column): column for column in columns}

        def present(wanted: tuple[str, ...]) -> list[str]:
            return [
                names.get(name, name)
                for name in wanted
                if name in names or name.partition(".")[0] in names
            ]

        prompts = present(settings.prompts)
        answers = []
        for name in present(settings.answers):
            if name in prompts[:1]:
                continue
            answers.append(name)
            # A blank answer stays missing, since the next column might hold, say, a topic. Only a
            # nested name, which the record may turn out not to have, falls through to the next.
            if name in columns:
                break
        rules = [
            rule
            for rule in RULES
            if (not rule.columns or present(rule.columns))
            and (settings.join_columns or not rule.joins)
        ]
        usable = {name: column for name, column in names.items() if name not in settings.ignored}
        return _Plan(
            columns=columns,
            names=usable,
            prompts=prompts,
            answers=answers,
            structured=present(_STRUCTURED),
            rules=rules,
            parts_of_a_question=list(filter(layouts.looks_like_question_part, usable.values())),
        )


def for_saving(row: Row) -> Row:
    """Renames the columns that the next load would prefer to "prompt" and "answer"."""
    preferred = (*PROMPTS[: PROMPTS.index("prompt")], *ANSWERS[: ANSWERS.index("answer")])
    return {f"original_{name}" if name in preferred else name: value for name, value in row.items()}


def _as_python(value: Any) -> Any:
    """Converts NumPy's values to Python's, and NaN, which pandas writes for a gap, to None."""
    if type(value) is str:  # Most cells are, so this saves time.
        return value
    if hasattr(value, "tolist"):
        value = value.tolist()
    return None if isinstance(value, float) and math.isnan(value) else value


def _read_prompt(value: Any, place: str) -> Any:
    """Returns a cell as text, or as messages if it is a list of them, even one written as JSON."""
    is_text = isinstance(value, str) and not _OPENS_AS_MESSAGES.match(value)
    if is_text and not is_conversation(value):
        return value
    messages = as_messages(parse_nested(value))
    if messages is None:
        raise RljaxError(
            f"{place}: the prompt is {str(value)[:60]!r}. "
            'It must be text, or a whole list of messages with "role" and text "content".'
        )
    return messages


def _check_no_surrogates(prompt: Any, place: str) -> None:
    texts = [prompt] if isinstance(prompt, str) else [message["content"] for message in prompt]
    for text in texts:
        if not text.isascii() and re.search("[\ud800-\udfff]", text):
            raise RljaxError(
                f"{place}: the prompt has half of a Unicode surrogate pair. Remove it."
            )


def _row_from_draft(draft: Draft) -> Row:
    """Returns the finished row. A prompt or answer cell that it replaces stays as `original_…`."""
    cells = dict(draft.cells)  # The search for unseen columns still needs the draft's cells.
    row = {"prompt": draft.prompt}
    if draft.answer is not None:
        row["answer"] = draft.answer
    row |= {name: value for name, value in draft.added.items() if cells.get(name) is None}
    # A prompt that has only been converted to the usual form of messages needs no copy.
    is_same_prompt = draft.prompt_column == "prompt" and not draft.joined
    replaceable = ("answer",) if is_same_prompt else ("prompt", "answer")
    for name in replaceable:
        if cells.get(name) not in (None, row.get(name)):
            original = cells.pop(name)
            cells.setdefault(f"original_{name}", original)
    return row | {name: value for name, value in cells.items() if name not in row}
