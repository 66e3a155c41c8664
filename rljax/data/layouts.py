"""The layouts of published data sets, as a list of small rules: `RULES`, at the end of this file.

Each rule changes a `Draft`. The rules find the reference answer, gather the tests for the reward
`code` into the column `tests`, and put passages, options and earlier turns into the prompt.
`unseen_columns` then finds the parts of a question that no rule has placed.
"""

import builtins
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from rljax.data import multiple_choice
from rljax.data.messages import as_messages, as_turns, is_assistant_turn
from rljax.data.readers import InDecimalCommaColumn
from rljax.data.rows import (
    ANSWERS,
    CONVERSATIONS,
    WORKED,
    Draft,
    Fault,
    Row,
    first_filled,
    normalize_name,
    parse_nested,
)
from rljax.rewards.math_extraction import last_box

# An answer such as 2,5 is a decimal in a European spreadsheet, and a list in a math data set.
_NUMBER_WITH_UNIT = re.compile(
    r"\s*(?P<number>[-+]?(\d{1,3}([. \u00a0\u202f]\d{3})+|\d+)(,\d+)?)(?P<unit>[^\d,]*)"
)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_DECIMAL_POINT = re.compile(r"(?<![\d.])(?:0?\.\d|\d+\.(?!\d{3}(?!\d))\d)")
_LIST = re.compile(r"\d, ?-\d|\d, \d|\d,\d{1,2},\d")
# A pair such as (1,2), or a formula with no decimal comma in it, marks a math data set.
_MATH = re.compile(
    r"[(\[]-?\d+,\d+[)\]]|\\\{|^(?!.*\d\{?,\}?\d).*(?:\\(?!text|mathrm)[a-z]|[xyn]\^)"
)

# Passages go before the question, in this order. All column names here are normalized.
_PASSAGES = (
    *("background", "scenario", "situation", "context", "contexts", "ctx"),
    *("article", "document", "documents", "story", "excerpt", "passage", "passages"),
    *("paragraph", "paragraphs", "body", "narrative", "dialogue", "dialog", "transcript"),
    *("table", "schema", "premise", "premises"),
)
# Other columns that look like part of the question. A run refuses them if no rule places them.
_OTHER_PARTS = {
    *("hypothesis", "hint", "input", "instruction", "question", "problem", "text", "starter_code"),
    *("choices", "options", "answer_choices", "endings", "option_a", "option1", "option_1"),
    *("history", "system", "system_prompt", "pre_text", "post_text", "image_url", "image_path"),
    # Some data sets ask about these, and in others they give the answer away.
    *("facts", "evidence", "hints", "conclusion", "claim", "reading", "background_info"),
    *("candidates", "alternatives"),
}
# Such as "question_context", "passage_text" or "mc_options", but not "num_options".
_COMPOUND_NAME = re.compile(
    r"(?!(?:original|num|n|has|is|use|with|max|correct|gold|answer_context)_)"
    r"(?:\w+_)?(?:contexts?|passages?|choices|options)(?:_text|_list|_str|_?\d+)?"
)
_CONVERSATION_PARTS = ("history", "system", "system_prompt")
_CODE_COLUMNS = ("starter_code", "test_list", "input_output", "test_cases", "public_test_cases")
_NEVER_OPTIONS = re.compile(
    r"original_\w+|(?:\w+_)?(?:tags|topics|keywords|categories|subjects|skills|sources|ids)"
)

_GSM8K_ENDING = re.compile(r"(?:^|\s)#### *+([^\n]*+)\s*\Z")
_CALLED_FUNCTION = re.compile(r"(?<![\w.])([A-Za-z_]\w*)\(")
_FILE_NAME = re.compile(
    r"https?://\S+"
    r"|(?:[\w-]+ ){0,2}\S+\.(?:pdf|docx?|txt|md|tex|html?|xml|[ct]sv|xlsx?|jsonl?|pptx?)",
    re.IGNORECASE,
)
_LABEL = re.compile(r"[a-z]{2}[\w/-]{0,38}(?: \w{1,20})?", re.IGNORECASE | re.ASCII)
# What a prompt format adds around a question and its answer.
_PROMPT_FORMAT = re.compile(
    r"<\|\w+\|>(?:system|user|assistant)?|</?s>|\[/?INST\]|Below is an instruction.{,150}?request"
    r"|\b(?:instruction|input|response|output|question|problem|answer|user|human|assistant|q|a):",
    re.IGNORECASE,
)


class Rule(NamedTuple):
    """One step in reading a layout."""

    columns: tuple[str, ...]  # The rule applies to records with any of these, or to all if empty.
    apply: Callable[[Draft], None]
    joins: bool = False  # Whether data.join_columns=false turns the rule off.


# Rules for the reference answer.


def _split_off_last_reply(draft: Draft) -> None:
    """Removes the assistant's turn that ends a conversation. It is the answer if there is none."""
    turns = draft.prompt if draft.prompt_column in CONVERSATIONS else ""
    if isinstance(turns, list) and len(turns) > 1 and is_assistant_turn(turns[-1]):
        reply = turns.pop()["content"]
        if draft.answer is None and not draft.settings.answer:
            draft.answer_column = draft.prompt_column
            draft.answer = reply


def _answer_from_label(draft: Draft) -> None:
    """Fills a blank answer from `label`, if that is an option's letter and not, say, a topic."""
    column, label = draft.find_cell("label")
    is_letter = re.fullmatch(r"\(?[A-J]\)?", str(label))
    if draft.answer is None and not draft.settings.answer and is_letter:
        draft.answer_column = column
        draft.answer = label


def _extract_final_answer(draft: Draft) -> None:
    """Cuts a worked solution down to its "#### 1,250" line (GSM8K) or its last box (MATH)."""
    text = draft.answer
    if not isinstance(text, str):
        return
    if "####" in text and (ending := _GSM8K_ENDING.search(text)):
        answer = ending[1].strip()
        has_commas = re.fullmatch(r"-?\d{1,3}(,\d{3})+(\.\d+)?", answer)
        draft.answer = answer.replace(",", "") if has_commas else answer
    elif draft.answer_column in (*WORKED, *CONVERSATIONS):
        draft.answer = last_box(text) or text


def _read_answer_list(draft: Draft) -> None:
    """Reads OlympiadBench's list of answers: the parts of one answer, or else alternatives."""
    flag_column, flag = draft.find_cell("is_multiple_answer")
    if flag_column and isinstance(draft.answer, str) and re.match(r"""\[\s*["']""", draft.answer):
        draft.answer = parse_nested(draft.answer)
    are_parts_of_one_answer = str(flag).lower() in ("true", "1")
    if are_parts_of_one_answer and isinstance(draft.answer, list):
        draft.answer = ", ".join(map(str, draft.answer))


def _instructions_from_answer(draft: Draft) -> None:
    """Adds IFEval's two columns from the ground truth, where open-instruct keeps them."""
    if "instruction_id" not in str(draft.answer)[:2000] or "instruction_id_list" in draft.cells:
        return
    truth = parse_nested(draft.answer)
    if isinstance(truth, list) and len(truth) == 1:
        truth = parse_nested(truth[0])
    if isinstance(truth, Mapping):
        ids = truth.get("instruction_id_list", truth.get("instruction_id"))
        draft.added |= {"instruction_id_list": ids, "kwargs": truth.get("kwargs")}


# Rules for code data sets.


def _tests_from_answer(draft: Draft) -> None:
    """Adds `tests` from inputs and outputs in the ground truth, where verl keeps them."""
    if isinstance(draft.answer, Mapping) or str(draft.answer)[:1] == "{":
        tests = parse_nested(draft.answer)
        if isinstance(tests, Mapping) and {"inputs", "outputs"} <= tests.keys():
            draft.added["tests"] = tests


def _tests_from_source_code(draft: Draft) -> None:
    """Adds `tests` from HumanEval's `test`, MBPP's `test_list`, both (MBPP+) or a pytest file."""
    parts = []
    assertions = draft.value("test_list")
    if isinstance(assertions, list):
        imports = draft.value("test_imports")
        parts += imports if isinstance(imports, list) else [imports]
        parts += [draft.value("test_setup_code"), *assertions]

    code = draft.value("test", "test_code", "unit_tests")
    lines = parse_nested(code)
    if isinstance(lines, list) and all(isinstance(line, str) for line in lines):
        code = "\n".join(lines)
    if isinstance(code, str):
        entry_point = draft.value("entry_point")
        if entry_point and "def check(" in code:
            parts.append(f"{code}\ncheck({entry_point})\n")
        elif entry_point or re.search(r"assert|def (check|test)", code):
            parts.append(code)
    if parts:
        draft.added["tests"] = "\n".join(str(part) for part in parts if part)


def _tests_from_pairs(draft: Draft) -> None:
    """Adds `tests` from APPS's and TACO's `input_output`, or from any `test_cases`."""
    tests = parse_nested(draft.value("input_output", "test_cases"))
    if tests is None:
        tests = first_filled(draft.cells, ["verification_info.test_cases"])[1]
    if tests is not None:
        draft.added["tests"] = tests


def _tests_from_live_code_bench(draft: Draft) -> None:
    """Adds `tests` from LiveCodeBench's public cases and its private ones, which may be packed."""
    cases = parse_nested(draft.value("public_test_cases")) or []
    private = parse_nested(draft.value("private_test_cases")) or []
    is_packed = isinstance(private, str)
    if not is_packed and isinstance(cases, list):
        cases = [*cases, *private]
    draft.added["tests"] = {
        "cases": cases,
        "packed_cases": private if is_packed else None,
        "fn_name": first_filled(draft.cells, ["metadata.func_name"])[1],
    }


def _name_the_function(draft: Draft) -> None:
    """Tells the model which function the tests call, if the question doesn't."""
    column, starter = draft.find_cell("starter_code")
    tests = draft.added.get("tests")
    assertions = draft.value("test_list")
    if isinstance(starter, str) and starter.strip() not in draft.question:
        draft.append_to_question(f"```python\n{starter.strip()}\n```", column)
    elif isinstance(tests, Mapping) and str(tests.get("fn_name") or "") not in draft.question:
        draft.append_to_question(f"Name the function `{tests['fn_name']}`.", "fn_name")
    elif isinstance(assertions, list):
        called = set(_CALLED_FUNCTION.findall(str(assertions[0]))) - set(vars(builtins))
        if any(not re.search(rf"\b{name}[(`]", draft.question) for name in called):
            draft.append_to_question(f"It must pass this test:\n{assertions[0]}", "test_list")
    if column and column not in draft.joined:
        draft.joined.append(column)


# Rules that put other columns into the prompt.


def _join_alpaca_input(draft: Draft) -> None:
    """Puts Alpaca's `input` after its `instruction`."""
    column, text = draft.find_cell("input")
    if draft.prompt_column == "instruction" and text:
        draft.set_question(f"{draft.question}\n\n{text}", column)


def _join_passages(draft: Draft) -> None:
    """Puts each passage before the question, unless the prompt or its template has it already."""
    for normalized in reversed(_PASSAGES):
        if normalized not in draft.names:
            continue
        column, value = draft.find_cell(normalized)
        text = _as_passage(value)
        if not text or column == draft.answer_column:
            continue
        if draft.is_in_template(column):
            # Rows that were loaded without the template have the passage in their prompt.
            draft.set_question(draft.question.replace(f"{text}\n\n", "", 1))
        elif _is_metadata(normalized, text):
            # `RowMaker.finish` adds the text to the prompt, if other rows have passages here.
            draft.metadata[column] = "" if _is_in_prompt(text, draft) else text
        elif _is_in_prompt(text, draft) or _only_repeats(text, draft):
            draft.set_question(draft.question, column)
        else:
            draft.set_question(f"{text}\n\n{draft.question}", column)


def _join_history(draft: Draft) -> None:
    """Puts earlier turns before the prompt. They are messages, or pairs of question and reply."""
    column, history = draft.find_cell("history")
    history = parse_nested(history)
    are_pairs = isinstance(history, list) and all(
        isinstance(item, list | tuple) and len(item) == 2 for item in history
    )
    if are_pairs:
        history = [
            {"role": role, "content": content}
            for pair in history
            for role, content in zip(("user", "assistant"), pair, strict=True)
        ]
    earlier = as_messages(history)
    if not earlier:
        return
    draft.joined.append(column)
    turns = as_turns(draft.prompt)
    system_stays_first = turns[0]["role"] == "system" and earlier[0]["role"] != "system"
    start = 1 if system_stays_first else 0
    if turns[start : start + len(earlier)] != earlier:  # An earlier load may have joined them.
        draft.prompt = [*turns[:start], *earlier, *turns[start:]]


def _join_system_prompt(draft: Draft) -> None:
    """Puts a system turn first, unless the prompt has one."""
    column, text = draft.find_cell("system", "system_prompt")
    if not isinstance(text, str):
        return
    turns = as_turns(draft.prompt)
    if turns[0]["role"] != "system":
        draft.prompt = [{"role": "system", "content": text}, *turns]
        draft.joined.append(column)
    elif turns[0]["content"] == text:
        draft.joined.append(column)


# Finding the columns that the model won't see.


def looks_like_question_part(name: str) -> bool:
    """Returns whether a column's name suggests that the model needs it to answer."""
    normalized = normalize_name(name)
    is_listed = normalized in _PASSAGES or normalized in _OTHER_PARTS
    return is_listed or _COMPOUND_NAME.fullmatch(normalized) is not None


def unseen_columns(draft: Draft, candidates: Sequence[str]) -> Iterator[str]:
    """Yields the columns that seem to be part of the question, and whose text the model won't see.

    `candidates` are the columns whose names pass `looks_like_question_part`.
    """
    candidates = [*candidates, *_possible_options(draft)]
    # A template such as "Q: {question}" shows the column as it was, without what was joined to it.
    shows_prompt = not draft.template or draft.is_in_template("prompt")
    if not shows_prompt:
        candidates = list(dict.fromkeys([*candidates, *draft.joined]))
    for name in candidates:
        value = draft.cells.get(name)
        if not value or name in (draft.prompt_column, draft.answer_column):
            continue
        if draft.is_in_template(name) or name in draft.metadata:
            continue
        if name in draft.joined and (shows_prompt or normalize_name(name) in _CONVERSATION_PARTS):
            continue
        if normalize_name(name) == "text" and all(
            part in str(value) for part in draft.question.split("\n\n")
        ):
            continue  # Some data sets keep the whole conversation in `text`, for training.
        if shows_prompt and isinstance(value, str) and _only_repeats(value, draft):
            continue
        shown = _prompt_text(draft) if shows_prompt else _template_text(draft)
        if not all(_collapse_spaces(text) in shown for text in _texts_in(value)):
            yield name


def _possible_options(draft: Draft) -> Iterator[str]:
    """Yields the lists and numbered columns beside a letter answer whose prompt has no options."""
    letter = re.fullmatch(r"\(?([A-J])\)?", str(draft.answer).strip())
    if not letter:
        return
    prompt = _prompt_text(draft)
    if all(re.search(rf"\b(?:{label}[.:)\]、]|{label.lower()}[.)])", prompt) for label in "AB"):
        return
    min_options = max(ord(letter[1]) - ord("A") + 1, 2)
    # Numbered columns, such as alt1 and alt2, share a stem.
    stems = [re.sub(r"(?:\d+|_[a-j])$", "#", normalized) for normalized in draft.names]
    for stem, (normalized, column) in zip(stems, draft.names.items(), strict=True):
        if normalized in ANSWERS or _NEVER_OPTIONS.fullmatch(normalized):
            continue
        value = parse_nested(draft.cells[column])
        is_list = isinstance(value, list | tuple) and len(value) >= min_options
        if stems.count(stem) >= min_options or (is_list and not isinstance(value[0], Mapping)):
            yield column


def _is_metadata(normalized: str, text: str) -> bool:
    """Returns whether a passage's column holds only file names, or labels such as "algebra"."""
    may_be_label = not normalized.startswith("premise")  # "Dogs bark" is a whole premise.
    return len(text) < 1000 and all(
        _FILE_NAME.fullmatch(item) or (may_be_label and _LABEL.fullmatch(item))
        for item in text.split("\n\n")
    )


def _only_repeats(text: str, draft: Draft) -> bool:
    """Returns whether a text is the prompt again, perhaps in a format or with the answer."""
    turns = (turn["content"] for turn in as_turns(draft.prompt))
    parts = [
        _collapse_spaces(part) for turn in turns for part in turn.split("\n\n") if part.strip()
    ]
    rest = _collapse_spaces(text)
    if not any(part in rest for part in parts):
        return False
    reply = draft.value(draft.answer_column, "response", "completion") or draft.answer
    if reply is not None:
        parts.append(_collapse_spaces(str(reply)))
    for part in sorted(parts, key=len, reverse=True):
        rest = rest.replace(part, " ", 1)
    return not re.search(r"\w", _PROMPT_FORMAT.sub("", rest))


def _as_passage(value: Any) -> str:
    """Returns a text, or a list of texts as paragraphs, or "" for any other value."""
    paragraphs = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(paragraph, str) for paragraph in paragraphs):
        return ""
    return "\n\n".join(paragraph.strip() for paragraph in paragraphs).strip()


def _is_in_prompt(text: str, draft: Draft) -> bool:
    return _collapse_spaces(text) in _prompt_text(draft)


def _prompt_text(draft: Draft) -> str:
    return _collapse_spaces(" ".join(turn["content"] for turn in as_turns(draft.prompt)))


def _template_text(draft: Draft) -> str:
    """Returns the text of the cells that the template names."""
    cells = (value for name, value in draft.cells.items() if draft.is_in_template(name))
    return _collapse_spaces(" ".join(map(str, cells)))


def _collapse_spaces(text: str) -> str:
    return " ".join(text.split())


def _texts_in(value: Any) -> Iterator[str]:
    """Yields every value inside nested lists and mappings, as text."""
    if isinstance(value, Mapping | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
        for item in items:
            yield from _texts_in(item)
    elif value is not None:
        yield str(value)


def _read_decimal_comma(draft: Draft) -> None:
    """Writes the answer with a decimal point, if the setting or a file's semicolons call for it."""
    text = draft.answer
    if not isinstance(text, str):
        return
    setting = draft.settings.decimal_comma
    is_decimal = isinstance(text, InDecimalCommaColumn) if setting is None else setting
    found = _NUMBER_WITH_UNIT.fullmatch(text)
    draft.answer = str(text)  # A plain str, without the column's mark.
    if not found:
        return
    number = found["number"]
    if setting is None and "," in number and (is_decimal or not _THOUSANDS.fullmatch(number)):
        draft.comma_reading = "decimal" if is_decimal else "list"
        draft.comma_answer = str(text)
    if is_decimal:
        draft.answer = re.sub(r"[.\s]", "", number).replace(",", ".") + found["unit"].rstrip()


def check_comma_reading(
    reading: str, answer: str, place: str, rows: Sequence[Row]
) -> tuple[list[Fault], list[str]]:
    """Returns a fault unless the other rows support how an answer such as 2,5 was read.

    If they do, it returns a warning. `reading` is "decimal" or "list".
    """
    answers = (str(row.get("answer")) for row in rows)
    if reading == "decimal":
        is_supported = not any(map(_LIST.search, answers))
    else:
        signs = (_DECIMAL_POINT, _LIST, _MATH)
        is_supported = any(sign.search(other) for other in answers for sign in signs)
    if is_supported:
        other_setting = "false" if reading == "decimal" else "true"
        warning = (
            f"{place}: answers such as {answer} were read as {reading}s, as the rest of the file "
            f"suggests. For the other reading, set data.decimal_comma to {other_setting}."
        )
        return [], [warning]
    message = (
        f"{place} has the answer {answer!r}, which may be a decimal or a list, and the other rows "
        "don't tell which. Set data.decimal_comma to true for decimals, or to false for lists."
    )
    return [Fault("doubtful reading", message)], []


# The rules run in this order.
RULES = (
    Rule(CONVERSATIONS, _split_off_last_reply),
    Rule(("label",), _answer_from_label),
    Rule((), _read_decimal_comma),
    Rule((), _extract_final_answer),
    Rule(("is_multiple_answer",), _read_answer_list),
    Rule(("ground_truth", "reward_model"), _instructions_from_answer),
    Rule(("ground_truth", "reward_model"), _tests_from_answer),
    Rule(("test", "test_code", "unit_tests", "test_list"), _tests_from_source_code),
    Rule(("input_output", "test_cases", "verification_info"), _tests_from_pairs),
    Rule(("public_test_cases", "private_test_cases"), _tests_from_live_code_bench),
    Rule(("input",), _join_alpaca_input),
    Rule(_PASSAGES, _join_passages, joins=True),
    Rule(multiple_choice.COLUMNS, multiple_choice.join_options, joins=True),
    Rule(_CODE_COLUMNS, _name_the_function, joins=True),
    Rule(("history",), _join_history, joins=True),
    Rule(("system", "system_prompt"), _join_system_prompt, joins=True),
)
