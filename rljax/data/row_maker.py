"""Turns records into rows, by the rules that their columns call for."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rljax.data import layouts, multiple_choice, tables
from rljax.data import rows as limits
from rljax.data import rows as values
from rljax.data.layouts import RULES, Rule
from rljax.data.messages import as_messages, is_conversation
from rljax.data.rows import ANSWERS, PROMPTS, Columns, Draft, Fault, Row, key
from rljax.errors import RljaxError

# A table can hold these only as text.
_STRUCTURED = (
    *("reward_model", "instruction_id_list", "kwargs", "rubrics", "tools"),
    *("test_list", "test_imports", "tests", "template_kwargs", "chat_template_kwargs"),
)
_KNOWN = {*PROMPTS, *ANSWERS, *_STRUCTURED}
_OPENS_AS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")


class _Plan(NamedTuple):
    """How to read the records that have a given set of columns."""

    names: dict[str, str]  # Under their plain spellings.
    in_order: list[str]
    prompts: list[str]
    answers: list[str]
    structured: list[str]
    rules: list[Rule]
    parts_of_a_question: list[str]


class RowMaker:
    """Makes rows, and counts the columns that their prompts and answers came from."""

    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        self._plans: dict[tuple, _Plan] = {}
        self._multiple_choice: list[multiple_choice.Question] = []
        # The first place and answer for each reading of a comma.
        self._comma_places: dict[str, tuple[str, str]] = {}
        self._with_metadata: list[tuple[str, Draft, Row]] = []
        self._unseen_places: dict[str, str] = {}  # The first place of each unseen column.
        self.used: Counter[tuple[tuple[str, ...], str]] = Counter()

    def row(self, record: Any, place: str) -> Row | None:
        """A row with "prompt", "answer" if there is one, and every other column. None if blank."""
        record = record if isinstance(record, Mapping) else self._as_mapping(record, place)
        given = tuple(record)
        plan = self._plans.get(given) or self._plans.setdefault(given, self._plan(given, place))
        cells = dict(zip(plan.in_order, map(values.plain, record.values()), strict=True))
        limits.check(cells, place)
        for name in plan.structured:
            cells[name] = values.structure(cells[name])

        prompt_column, prompt = values.first(cells, plan.prompts)
        if prompt is None:
            if values.first(cells, plan.in_order)[1] is None:
                return None
            raise self._columns.no_prompt(place, plan.in_order)
        answer = values.first(cells, plan.answers)
        draft = Draft(
            cells, plan.names, self._columns, prompt_column, _prompt(prompt, place), *answer
        )
        for rule in plan.rules:
            rule.apply(draft)
        _check_text(draft.prompt, place)
        row = _finished(draft)
        self._note(draft, row, plan, place)
        return row

    def finish(self, rows: Sequence[Row]) -> tuple[list[Fault], list[str]]:
        """Settles what only the whole of the data can. Returns the faults and the warnings."""
        faults, warnings = multiple_choice.letter_answers(
            self._multiple_choice, self._columns.option_numbers
        )
        warnings += self._settle_metadata()
        for reading, (place, answer) in self._comma_places.items():
            if tables.is_settled(reading, rows):
                warnings.append(tables.warning(place, answer, reading))
            else:
                faults.append(tables.doubt(place, answer))
        for column, place in self._unseen_places.items():
            unseen = f"{place}: the model won't see the column {column!r}"
            is_joinable = any(rule.joins and key(column) in rule.columns for rule in RULES)
            if is_joinable and not self._columns.join_columns:
                warnings.append(f"{unseen}, since data.join_columns is false.")
                continue
            message = (
                f"{unseen}. If it is part of the question, put both {{prompt}} and {{{column}}} "
                "into data.template, or make it the prompt with data.prompt_column. If it isn't, "
                "name it in data.ignore_columns."
            )
            faults.append(Fault("unseen column", message))
        return faults, warnings

    def _settle_metadata(self) -> list[str]:
        """Places a label-like text if its column has passages in other rows, and else warns."""
        joined = {column for columns, _ in self.used for column in columns[1:]}
        warnings: dict[str, str] = {}
        for place, draft, row in self._with_metadata:
            for column, text in draft.metadata.items():
                if text and column in joined:
                    draft.ask(f"{text}\n\n{draft.question}", column)
                    row["prompt"] = draft.prompt
                elif text and column not in warnings:
                    warnings[column] = (
                        f"{place}: the model won't see the column {column!r}, since {text!r} looks "
                        f"like a label or a file name. To show it, put {{{column}}} into "
                        "data.template. To end this warning, name it in data.ignore_columns."
                    )
        return list(warnings.values())

    def _note(self, draft: Draft, row: Row, plan: _Plan, place: str) -> None:
        self.used[(draft.prompt_column, *draft.joined), draft.answer_column] += 1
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
        """A prompt alone, or Open-Reasoner-Zero's question and the turn that has its answer."""
        if isinstance(record, str):
            return {self._columns.prompt or "prompt": record}
        if (
            isinstance(record, list | tuple)
            and record
            and all(isinstance(x, Mapping) for x in record)
        ):
            if (truth := record[-1].get("ground_truth")) is None:
                return {"messages": record}
            answer = truth.get("value") if isinstance(truth, Mapping) else truth
            return {"messages": record[:-1], "ground_truth": answer}
        raise RljaxError(f"{place} must be an object with a prompt, not a {type(record).__name__}.")

    def _plan(self, given: tuple, place: str) -> _Plan:
        names = [key(name) if key(name) in _KNOWN else str(name).strip() for name in given]
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise RljaxError(
                f"{place} has the column {twice!r} twice, in two spellings. Rename one."
            )
        by_key, settings = {key(name): name for name in names}, self._columns

        def present(wanted: tuple[str, ...]) -> list[str]:
            return [
                by_key.get(name, name)
                for name in wanted
                if name in by_key or name.partition(".")[0] in by_key
            ]

        prompts = present(settings.prompts)
        answers = [name for name in present(settings.answers) if name not in prompts[:1]]
        # A blank answer is missing. The next column might hold something else, such as a topic.
        own = next((index for index, name in enumerate(answers) if name in names), len(answers))
        rules = [
            rule
            for rule in RULES
            if (not rule.columns or present(rule.columns))
            and (settings.join_columns or not rule.joins)
        ]
        usable = {plain: name for plain, name in by_key.items() if plain not in settings.ignored}
        return _Plan(
            names=usable,
            in_order=names,
            prompts=prompts,
            answers=answers[: own + 1],
            structured=present(_STRUCTURED),
            rules=rules,
            parts_of_a_question=list(filter(layouts.looks_like_a_part, usable.values())),
        )


def for_saving(row: Row) -> Row:
    """Renames the columns that would be preferred to "prompt" and "answer" in a saved file."""
    preferred = (*PROMPTS[: PROMPTS.index("prompt")], *ANSWERS[: ANSWERS.index("answer")])
    return {f"original_{name}" if name in preferred else name: x for name, x in row.items()}


def _finished(draft: Draft) -> Row:
    """A column that the row displaces, or that a rule has changed, is kept as `original_…`."""
    cells, row = draft.cells, {"prompt": draft.prompt}
    if draft.answer is not None:
        row["answer"] = draft.answer
    row |= {name: value for name, value in draft.added.items() if cells.get(name) is None}
    for name, is_same_cell in (
        ("prompt", draft.prompt_column == "prompt" and not draft.joined),
        ("answer", False),
    ):
        if not is_same_cell and cells.get(name) not in (None, row.get(name)):
            displaced = cells.pop(name)
            cells.setdefault(f"original_{name}", displaced)
    return row | {name: value for name, value in cells.items() if name not in row}


def _prompt(value: Any, place: str) -> Any:
    is_text = isinstance(value, str) and not _OPENS_AS_MESSAGES.match(value)
    if is_text and not is_conversation(value):
        return value
    if (messages := as_messages(values.structure(value))) is None:
        raise RljaxError(
            f"{place}: the prompt is {str(value)[:60]!r}. "
            'It must be text, or a whole list of messages with "role" and text "content".'
        )
    return messages


def _check_text(prompt: Any, place: str) -> None:
    for text in [prompt] if isinstance(prompt, str) else [message["content"] for message in prompt]:
        if not text.isascii() and re.search("[\ud800-\udfff]", text):
            raise RljaxError(
                f"{place}: the prompt has half of a Unicode surrogate pair. Remove it."
            )
