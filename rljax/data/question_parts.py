"""Columns that are part of the question: placing passages, and finding those left unseen."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rljax.data.columns import key
from rljax.data.draft import Draft
from rljax.data.messages import as_turns

# These go before the question, in this order. Like all names here, they are in plain spelling.
PASSAGES = (
    *("background", "scenario", "situation", "context", "contexts", "ctx"),
    *("article", "document", "documents", "story", "excerpt", "passage", "passages"),
    *("paragraph", "paragraphs", "body", "table", "premise"),
)
_OTHER_PARTS = {
    *("hypothesis", "hint", "input", "instruction", "question", "problem", "text", "starter_code"),
    *("choices", "options", "answer_choices", "endings", "option_a", "option1", "option_1"),
    *("history", "system", "system_prompt", "pre_text", "post_text", "image_url", "image_path"),
}
# Such as "question_context", "passage_text" or "mc_options", but not "num_options".
_COMPOUND_NAME = re.compile(
    r"(?!(?:original|num|n|has|is|use|with|max|correct|gold|answer_context)_)"
    r"(?:\w+_)?(?:contexts?|passages?|choices|options)(?:_text|_list|_str|_?\d+)?"
)
_CONVERSATION_PARTS = ("history", "system", "system_prompt")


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
        elif _is_in_prompt(text, draft):
            draft.ask(draft.question, column)
        else:
            draft.ask(f"{text}\n\n{draft.question}", column)


def unseen_columns(draft: Draft, candidates: Sequence[str]) -> Iterator[str]:
    """Yields the columns, of the candidates and those joined, whose text the model won't see."""
    # A template such as "Q: {question}" shows the column as it was, without what was joined to it.
    shows_prompt = not draft.template or draft.is_in_template("prompt")
    for name in candidates if shows_prompt else dict.fromkeys([*candidates, *draft.joined]):
        value = draft.cells.get(name)
        if not value or name in (draft.prompt_column, draft.answer_column):
            continue
        if draft.is_in_template(name):
            continue
        if name in draft.joined and (shows_prompt or key(name) in _CONVERSATION_PARTS):
            continue
        if key(name) == "text" and draft.question in str(value):
            continue  # It is the whole conversation, as some data sets keep it for training.
        shown = _prompt_text(draft) if shows_prompt else _template_text(draft)
        if not all(_squeezed(text) in shown for text in _texts_in(value)):
            yield name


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
