"""The layouts that data sets use, as one table of small rules."""

import builtins
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from rljax.data import multiple_choice, rows, tables
from rljax.data.messages import as_messages, as_turns, is_assistants
from rljax.data.rows import ANSWERS, CONVERSATIONS, WORKED, Draft, key
from rljax.rewards.math_extraction import last_box

# The layouts of code data sets. Each gives the column `tests`, for the reward `code`.

_CALLED = re.compile(r"(?<![\w.])([A-Za-z_]\w*)\(")


def source(draft: Draft) -> None:
    """HumanEval's `test`, MBPP's `test_list`, both as in MBPP+, or a file for pytest."""
    test, entry = draft.get("test", "test_code", "unit_tests")[1], draft.get("entry_point")[1]
    lines, imports = draft.get("test_list")[1], draft.get("test_imports")[1]
    if isinstance(listed := rows.structure(test), list) and all(isinstance(x, str) for x in listed):
        test = "\n".join(listed)
    is_source = isinstance(test, str) and (entry or re.search(r"assert|def (check|test)", test))
    parts = []
    if isinstance(lines, list):
        setup = draft.get("test_setup_code")[1]
        parts += [*(imports if isinstance(imports, list) else [imports]), setup, *lines]
    if is_source:
        parts.append(f"{test}\ncheck({entry})\n" if entry and "def check(" in test else test)
    if parts:
        draft.added["tests"] = "\n".join(map(str, filter(None, parts)))


def pairs(draft: Draft) -> None:
    """APPS's and TACO's `input_output`, and any `test_cases`."""
    tests = rows.structure(draft.get("input_output", "test_cases")[1])
    if tests is None:
        tests = rows.first(draft.cells, ["verification_info.test_cases"])[1]
    if tests is not None:
        draft.added["tests"] = tests


def pairs_as_the_answer(draft: Draft) -> None:
    """verl's data keeps them as the ground truth."""
    if isinstance(draft.answer, Mapping) or str(draft.answer)[:1] == "{":
        tests = rows.structure(draft.answer)
        if isinstance(tests, Mapping) and {"inputs", "outputs"} <= tests.keys():
            draft.added["tests"] = tests


def live_code_bench(draft: Draft) -> None:
    public, private = (
        rows.structure(draft.get(f"{x}_test_cases")[1]) or [] for x in ("public", "private")
    )
    is_packed = isinstance(private, str)
    draft.added["tests"] = {
        "cases": public if is_packed or not isinstance(public, list) else [*public, *private],
        "packed_cases": private if is_packed else None,
        "fn_name": rows.first(draft.cells, ["metadata.func_name"])[1],
    }


def name_the_function(draft: Draft) -> None:
    """Otherwise the model would have to guess what the tests call."""
    column, starter = draft.get("starter_code")
    tests: Any = draft.added.get("tests")
    lines = draft.get("test_list")[1]
    if isinstance(starter, str) and starter.strip() not in draft.question:
        draft.append(f"```python\n{starter.strip()}\n```", column)
    elif isinstance(tests, Mapping) and str(tests.get("fn_name") or "") not in draft.question:
        draft.append(f"Name the function `{tests['fn_name']}`.", "fn_name")
    elif isinstance(lines, list):
        called = set(_CALLED.findall(str(lines[0]))) - set(vars(builtins))
        if any(not re.search(rf"\b{name}[(`]", draft.question) for name in called):
            draft.append(f"It must pass this test:\n{lines[0]}", "test_list")
    draft.joined += [column] * bool(column and column not in draft.joined)


# Columns that are part of the question: placing passages, and finding those left unseen.

# These go before the question, in this order. Like all names here, they are in plain spelling.
PASSAGES = (
    *("background", "scenario", "situation", "context", "contexts", "ctx"),
    *("article", "document", "documents", "story", "excerpt", "passage", "passages"),
    *("paragraph", "paragraphs", "body", "narrative", "dialogue", "dialog", "transcript"),
    *("table", "schema", "premise", "premises"),
)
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
_NEVER_OPTIONS = re.compile(
    r"original_\w+|(?:\w+_)?(?:tags|topics|keywords|categories|subjects|skills|sources|ids)"
)


def looks_like_a_part(name: str) -> bool:
    """Returns whether a column's name suggests that the model needs it to answer."""
    spelling = key(name)
    is_listed = spelling in PASSAGES or spelling in _OTHER_PARTS
    return is_listed or _COMPOUND_NAME.fullmatch(spelling) is not None


def place_passages(draft: Draft) -> None:
    """Puts each passage before the question, unless the prompt or its template has it already."""
    for spelling in reversed(PASSAGES):
        if spelling not in draft.names:
            continue
        column, value = draft.get(spelling)
        text = _as_passage(value)
        if not text or column == draft.answer_column:
            continue
        if draft.is_in_template(column):
            # Rows that were loaded without the template have the passage in their prompt.
            draft.ask(draft.question.replace(f"{text}\n\n", "", 1))
        elif _is_metadata(spelling, text):
            draft.metadata[column] = "" if _is_in_prompt(text, draft) else text
        elif _is_in_prompt(text, draft) or _only_repeats(text, draft):
            draft.ask(draft.question, column)
        else:
            draft.ask(f"{text}\n\n{draft.question}", column)


def unseen_columns(draft: Draft, candidates: Sequence[str]) -> Iterator[str]:
    """Yields the columns, of the candidates and those joined, whose text the model won't see."""
    # A template such as "Q: {question}" shows the column as it was, without what was joined to it.
    shows_prompt = not draft.template or draft.is_in_template("prompt")
    candidates = [*candidates, *_possible_options(draft)]
    for name in candidates if shows_prompt else dict.fromkeys([*candidates, *draft.joined]):
        value = draft.cells.get(name)
        if not value or name in (draft.prompt_column, draft.answer_column):
            continue
        if draft.is_in_template(name) or name in draft.metadata:
            continue
        if name in draft.joined and (shows_prompt or key(name) in _CONVERSATION_PARTS):
            continue
        if key(name) == "text" and all(part in str(value) for part in draft.question.split("\n\n")):
            continue  # It is the whole conversation, as some data sets keep it for training.
        if shows_prompt and isinstance(value, str) and _only_repeats(value, draft):
            continue
        shown = _prompt_text(draft) if shows_prompt else _template_text(draft)
        if not all(_squeezed(text) in shown for text in _texts_in(value)):
            yield name


def _is_metadata(spelling: str, text: str) -> bool:
    """Returns whether a passage's column holds only file names, or labels such as "algebra"."""
    may_be_label = not spelling.startswith("premise")  # "Dogs bark" is a whole premise.
    return len(text) < 1000 and all(
        _FILE_NAME.fullmatch(item) or (may_be_label and _LABEL.fullmatch(item))
        for item in text.split("\n\n")
    )


def _only_repeats(text: str, draft: Draft) -> bool:
    """Returns whether a text is the prompt again, perhaps in a format or with the answer."""
    turns = (turn["content"] for turn in as_turns(draft.prompt))
    parts = [_squeezed(part) for turn in turns for part in turn.split("\n\n") if part.strip()]
    rest = _squeezed(text)
    if not any(part in rest for part in parts):
        return False
    reply = draft.get(draft.answer_column, "response", "completion")[1] or draft.answer
    if reply is not None:
        parts.append(_squeezed(str(reply)))
    for part in sorted(parts, key=len, reverse=True):
        rest = rest.replace(part, " ", 1)
    return not re.search(r"\w", _PROMPT_FORMAT.sub("", rest))


def _possible_options(draft: Draft) -> Iterator[str]:
    """Yields the lists and numbered columns beside a letter answer whose prompt has no options."""
    letter = re.fullmatch(r"\(?([A-J])\)?", str(draft.answer).strip())
    if not letter:
        return
    prompt = _prompt_text(draft)
    if all(re.search(rf"\b(?:{label}[.:)\]、]|{label.lower()}[.)])", prompt) for label in "AB"):
        return
    fewest = max(ord(letter[1]) - ord("A") + 1, 2)
    stems = [re.sub(r"(?:\d+|_[a-j])$", "#", spelling) for spelling in draft.names]
    for stem, (spelling, column) in zip(stems, draft.names.items(), strict=True):
        if spelling in ANSWERS or _NEVER_OPTIONS.fullmatch(spelling):
            continue
        value = rows.structure(draft.cells[column])
        is_list = isinstance(value, list | tuple) and len(value) >= fewest
        if stems.count(stem) >= fewest or (is_list and not isinstance(value[0], Mapping)):
            yield column


def _as_passage(value: Any) -> str:
    """Returns a text, or a list of texts as paragraphs, or "" for any other value."""
    paragraphs = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(paragraph, str) for paragraph in paragraphs):
        return ""
    return "\n\n".join(paragraph.strip() for paragraph in paragraphs).strip()


def _is_in_prompt(text: str, draft: Draft) -> bool:
    return _squeezed(text) in _prompt_text(draft)


def _prompt_text(draft: Draft) -> str:
    return _squeezed(" ".join(turn["content"] for turn in as_turns(draft.prompt)))


def _template_text(draft: Draft) -> str:
    cells = (value for name, value in draft.cells.items() if draft.is_in_template(name))
    return _squeezed(" ".join(map(str, cells)))


def _squeezed(text: str) -> str:
    return " ".join(text.split())


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts_in(item)
    elif value is not None:
        yield str(value)


# The layouts that data sets use, as one table of small rules.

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
        listed = rows.structure(draft.answer)
        draft.answer = listed if draft.get("is_multiple_answer")[0] else draft.answer
    is_one = str(draft.get("is_multiple_answer")[1]).lower() in ("true", "1")
    if is_one and isinstance(draft.answer, list):
        draft.answer = ", ".join(map(str, draft.answer))


def _instructions_as_the_answer(draft: Draft) -> None:
    """open-instruct keeps IFEval's two columns in the ground truth."""
    if "instruction_id" in str(draft.answer)[:2000] and "instruction_id_list" not in draft.cells:
        found = rows.structure(draft.answer)
        found = rows.structure(found[0]) if isinstance(found, list) and len(found) == 1 else found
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
    given = rows.structure(given)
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
    Rule((), tables.read_answer),
    Rule((), _final_answer),
    Rule(("is_multiple_answer",), _list_of_answers),
    Rule(("ground_truth", "reward_model"), _instructions_as_the_answer),
    Rule(("ground_truth", "reward_model"), pairs_as_the_answer),
    Rule(("test", "test_code", "unit_tests", "test_list"), source),
    Rule(("input_output", "test_cases", "verification_info"), pairs),
    Rule(("public_test_cases", "private_test_cases"), live_code_bench),
    Rule(("input",), _alpaca_input),
    Rule(PASSAGES, place_passages, joins=True),
    Rule(multiple_choice.COLUMNS, multiple_choice.join, joins=True),
    Rule(_CODE, name_the_function, joins=True),
    Rule(("history",), _history, joins=True),
    Rule(("system", "system_prompt"), _system, joins=True),
)
