"""Responses that reason between think tags before they answer."""

import re
from collections.abc import Sequence
from typing import Any

from rljax.rewards.contract import text_of

_TAG = re.compile(r"(</?(?:think|answer)>)")
_TAGGED = ["<think>", "text", "</think>", "<answer>", "text", "</answer>"]
_PLAIN = ["<think>", "text", "</think>", "text"]


def after_thinking(text: str) -> str:
    """What follows the reasoning: all of a text that has none, and nothing if it never ends."""
    _, closed, answer = text.partition("</think>")
    if closed:
        return answer.lstrip()
    return "" if text.lstrip().startswith("<think>") else text


def think_format(
    completions: Sequence[Any],
    prompt_texts: Sequence[str | None] | None = None,
    *,
    require_answer_tags: bool = False,
) -> list[float]:
    """1 for `<think>reasoning</think>` followed by an answer, and 0 for anything else.

    Neither part may be blank, and no tag may repeat. The answer is plain text or
    `<answer>text</answer>`; `require_answer_tags` accepts only the second. Where the rendered
    prompt in `prompt_texts` ends in `<think>`, that is the response's opening tag.
    """
    layouts = [_TAGGED] if require_answer_tags else [_TAGGED, _PLAIN]
    prompts = [None] * len(completions) if prompt_texts is None else prompt_texts
    scores = []
    for completion, prompt in zip(completions, prompts, strict=True):
        opening = "<think>" if prompt and prompt.rstrip().endswith("<think>") else ""
        pieces = _TAG.split(opening + text_of(completion))
        layout = [piece if _TAG.fullmatch(piece) else "text" for piece in pieces if piece.strip()]
        scores.append(float(layout in layouts))
    return scores
