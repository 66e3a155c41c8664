"""The text that a reward reads: a response's last message, without the model's thinking."""

from collections.abc import Mapping, Sequence
from typing import Any

# Each response's prompt as the model saw it, after the chat template.
PromptTexts = Sequence[str | None] | None


def text_of(prompt_or_completion: str | Sequence[Mapping[str, Any]]) -> str:
    """Returns a string as it is, or the text of the last message in a list of messages."""
    if isinstance(prompt_or_completion, str):
        return prompt_or_completion
    content = prompt_or_completion[-1].get("content") if prompt_or_completion else None
    if isinstance(content, list):
        return "".join(part.get("text", "") for part in content)
    return content or ""


def opens_thinking(prompt_text: str | None) -> bool:
    """Returns whether a prompt, as the model saw it, ends inside an open `<think>` tag."""
    before, tag, after = (prompt_text or "").rpartition("<think>")
    if not tag:
        return False
    if not after.strip():
        return True
    # Text after the tag may be prefilled thinking. A tag that the question only mentions is in
    # the middle of a line, or has the end of the user's turn after it.
    stands_apart = after.startswith("\n") or before.endswith(("\n", ">", ":", ": "))
    return stands_apart and "<" not in after and "assistant" not in after.lower()


def after_thinking(text: str, prompt_text: str | None = None) -> str:
    """Returns the text after the last `</think>`.

    That is the whole text if it has no thinking, and "" if its thinking never closes. The chat
    template may have opened the thinking, which `prompt_text` shows. Gemma 4's and Mistral's
    tokens for thinking count as those tags.
    """
    text = _with_think_tags(text)
    prompt_text = _with_think_tags(prompt_text or "")
    _, closed, answer = text.rpartition("</think>")
    if "<think>" in answer or (not closed and opens_thinking(prompt_text)):
        return ""
    return answer.lstrip() if closed else text


def texts_after_thinking(completions: Sequence[Any], prompt_texts: PromptTexts) -> list[str]:
    """Returns each completion's text after its thinking, which is all that a reward reads."""
    prompts = [None] * len(completions) if prompt_texts is None else prompt_texts
    return [
        after_thinking(text_of(completion), prompt)
        for completion, prompt in zip(completions, prompts, strict=True)
    ]


def _with_think_tags(text: str) -> str:
    for opening, closing in (("<|channel>", "<channel|>"), ("[THINK]", "[/THINK]")):
        text = text.replace(opening, "<think>").replace(closing, "</think>")
    return text
