"""The layouts that data sets use, as one table of small rules."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from rljax.data import code_layouts, decimal_commas, options, question_parts, values
from rljax.data.columns import CONVERSATIONS, WORKED
from rljax.data.draft import Draft
from rljax.data.messages import as_messages, as_turns, is_assistants
from rljax.rewards.math_extraction import last_box

_GSM8K_ENDING = re.compile(r"(?:^|\s)#### *+([^\n]*+)\s*\Z")


class Rule(NamedTuple):
    columns: tuple[str, ...]  # It applies to a record that has any of them, or with none to all.
    apply: Callable[[Draft], None]
    joins: bool = False  # It changes the prompt, so data.join_columns turns it off.


def _last_reply(draft: Draft) -> None:
    """A whole conversation, as for supervised training, ends with what the model should say."""
    turns = draft.prompt if draft.prompt_column in CONVERSATIONS else ""
    if isinstance(turns, list) and len(turns) > 1 and is_assistants(turns[-1]):
        reply = turns.pop()["content"]
        if draft.answer is None and not draft.settings.answer:
            draft.answer_column, draft.answer = draft.prompt_column, reply


def _label_for_a_blank_answer(draft: Draft) -> None:
    """Only an option's letter: a label may be something else, such as a topic."""
    column, label = draft.get("label")
    if (
        draft.answer is None
        and not draft.settings.answer
        and re.fullmatch(r"\(?[A-J]\)?", str(label))
    ):
        draft.answer_column, draft.answer = column, label


def _final_answer(draft: Draft) -> None:
    """GSM8K ends its worked solutions with a line such as "#### 1,250", and MATH with a box."""
    if not isinstance(text := draft.answer, str):
        return
    if "####" in text and (final := _GSM8K_ENDING.search(text)):
        answer = final[1].strip()
        has_commas = re.fullmatch(r"-?\d{1,3}(,\d{3})+(\.\d+)?", answer)
        draft.answer = answer.replace(",", "") if has_commas else answer
    elif draft.answer_column in (*WORKED, *CONVERSATIONS):
        draft.answer = last_box(text) or text


def _list_of_answers(draft: Draft) -> None:
    """OlympiadBench's. Unless they are the parts of one answer, they are alternatives."""
    if isinstance(draft.answer, str) and re.match(r"""\[\s*["']""", draft.answer):
        listed = values.structure(draft.answer)
        draft.answer = listed if draft.get("is_multiple_answer")[0] else draft.answer
    is_one = str(draft.get("is_multiple_answer")[1]).lower() in ("true", "1")
    if is_one and isinstance(draft.answer, list):
        draft.answer = ", ".join(map(str, draft.answer))


def _instructions_as_the_answer(draft: Draft) -> None:
    """open-instruct keeps IFEval's two columns in the ground truth."""
    if "instruction_id" in str(draft.answer)[:2000] and "instruction_id_list" not in draft.cells:
        found = values.structure(draft.answer)
        found = values.structure(found[0]) if isinstance(found, list) and len(found) == 1 else found
        if isinstance(found, Mapping):
            ids = found.get("instruction_id_list", found.get("instruction_id"))
            draft.added |= {"instruction_id_list": ids, "kwargs": found.get("kwargs")}


def _alpaca_input(draft: Draft) -> None:
    column, text = draft.get("input")
    if draft.prompt_column == "instruction" and text:
        draft.ask(f"{draft.question}\n\n{text}", column)


def _history(draft: Draft) -> None:
    """Earlier turns, as messages or as pairs of a question and its reply."""
    column, given = draft.get("history")
    given = values.structure(given)
    if isinstance(given, list) and all(isinstance(x, list | tuple) and len(x) == 2 for x in given):
        given = [
            {"role": role, "content": x[i]}
            for x in given
            for i, role in enumerate(("user", "assistant"))
        ]
    if earlier := as_messages(given):
        draft.joined.append(column)
        turns = as_turns(draft.prompt)
        first = int(turns[0]["role"] == "system" != earlier[0]["role"])
        if turns[first : first + len(earlier)] != earlier:
            draft.prompt = [*turns[:first], *earlier, *turns[first:]]


def _system(draft: Draft) -> None:
    column, text = draft.get("system", "system_prompt")
    first = as_turns(draft.prompt)[0]
    if isinstance(text, str) and (first["role"] != "system" or first["content"] == text):
        draft.joined.append(column)
        if first["role"] != "system":
            draft.prompt = [{"role": "system", "content": text}, *as_turns(draft.prompt)]


_CODE = ("starter_code", "test_list", "input_output", "test_cases", "public_test_cases")

RULES = (
    Rule(CONVERSATIONS, _last_reply),
    Rule(("label",), _label_for_a_blank_answer),
    Rule((), decimal_commas.read_answer),
    Rule((), _final_answer),
    Rule(("is_multiple_answer",), _list_of_answers),
    Rule(("ground_truth", "reward_model"), _instructions_as_the_answer),
    Rule(("ground_truth", "reward_model"), code_layouts.pairs_as_the_answer),
    Rule(("test", "test_code", "unit_tests", "test_list"), code_layouts.source),
    Rule(("input_output", "test_cases", "verification_info"), code_layouts.pairs),
    Rule(("public_test_cases", "private_test_cases"), code_layouts.live_code_bench),
    Rule(("input",), _alpaca_input),
    Rule(question_parts.PASSAGES, question_parts.place_passages, joins=True),
    Rule(options.COLUMNS, options.join, joins=True),
    Rule(_CODE, code_layouts.name_the_function, joins=True),
    Rule(("history",), _history, joins=True),
    Rule(("system", "system_prompt"), _system, joins=True),
)
