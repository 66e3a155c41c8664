"""Columns that are part of the question: placing passages, and finding those left unseen."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rljax.data import values
from rljax.data.columns import ANSWERS, key
from rljax.data.draft import Draft
from rljax.data.messages import as_turns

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
        value = values.structure(draft.cells[column])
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
