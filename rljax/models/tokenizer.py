"""Prompts to token ids, and sampled ids to text."""

import copy
import datetime
import functools
import hashlib
import itertools
import json
import re
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rljax.data.messages import as_turns, function_of, read_schemas
from rljax.data.rows import PROMPTS, key
from rljax.errors import ConversationError, RljaxError
from rljax.models import hub

# A chat template in place of a model's own: a user's file, or ours for tools.

BUILT_IN = "tools"


def read_chat_template(name: str, own: str | dict | None) -> str:
    """Its text. A run or an export keeps a marked copy as its `own`, so the file may be gone."""
    mark = f"{{# rljax: model.template_file {hashlib.sha256(name.encode()).hexdigest()[:8]} #}}"
    path = Path(__file__).with_name("tools.jinja") if name == BUILT_IN else Path(name).expanduser()
    if isinstance(own, str) and own.endswith(mark) and (name == BUILT_IN or not path.exists()):
        return own
    try:
        # Jinja would drop a file's last line break.
        return path.read_text(encoding="utf-8-sig").removesuffix("\n") + mark
    except (OSError, ValueError) as error:
        raise RljaxError(
            f"Can't read model.template_file ({error}). Name a Jinja file, or {BUILT_IN!r}."
        ) from error


# How a row is put to the model: a system prompt, a text template and chat-template arguments.

Turns = Sequence[Mapping[str, Any]]
Prompt = str | Turns
Row = Mapping[str, Any]

# The braces of a LaTeX command are text, as in \boxed{answer}, unless they hold the prompt.
_PLACE = re.compile(r"\\[a-zA-Z]{2,}(?:\{(?!prompt\})[^{}]*\})+|\{([^{}]+)\}")
ROW_ARGUMENTS = ("chat_template_kwargs", "template_kwargs")


@dataclass(frozen=True)
class PromptFormat:
    """A row's own system turn, template and arguments come before these."""

    system_prompt: str = ""
    template: str = ""
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    tools: Callable[[Row], list[dict[str, Any]]] | None = None  # In place of a row's own.

    def prompt(self, row: Row) -> Prompt:
        """The template is put around the last turn of the user's."""
        prompt, own = row["prompt"], row.get("template")
        template = own if isinstance(own, str) and "{prompt}" in own else self.template
        if isinstance(prompt, str) and not self.system_prompt:
            return filled(template, row, prompt)
        turns = as_turns(prompt)
        for index in [i for i, turn in enumerate(turns) if turn["role"] == "user"][-1:]:
            turns[index] = {
                **turns[index],
                "content": filled(template, row, turns[index]["content"]),
            }
        if self.system_prompt and turns[0]["role"] != "system":
            turns.insert(0, {"role": "system", "content": self.system_prompt})
        return turns

    def for_bare_prompts(self) -> "PromptFormat":
        """A template may name the column that the prompts came from, such as {question}."""
        named = {place[1] for place in _PLACE.finditer(self.template) if key(place[1]) in PROMPTS}
        if len(named) != 1:
            return self
        return replace(self, template=self.template.replace(f"{{{min(named)}}}", "{prompt}"))

    def arguments(self, row: Row) -> dict[str, Any]:
        """What the chat template is given, besides the messages."""
        arguments = dict(self.template_kwargs)
        for column in ROW_ARGUMENTS:
            given = row.get(column)
            if isinstance(given, Mapping):
                arguments |= {name: value for name, value in given.items() if value is not None}
        tools = self.tools(row) if self.tools else []
        if tools := tools or read_schemas(row.get("tools")):
            arguments["tools"] = tools
        return arguments


def filled(template: str, row: Row, prompt: str) -> str:
    """In one pass, so that braces in a row's own text stay as they are."""
    values, used = {**row, "prompt": prompt}, []

    def fill(place: re.Match[str]) -> str:
        if (name := place[1]) in values:
            used.append(name)
            return "" if values[name] is None else str(values[name])
        if name and name.isidentifier():
            raise RljaxError(
                f"data.template names {{{name}}}, but the row {prompt[:40]!r} has only the columns "
                f"{', '.join(map(str, values))}. Name one of those, or write {{ {name} }} for text."
            )
        return place[0]

    text = _PLACE.sub(fill, template or "{prompt}")
    if not used:
        raise RljaxError("data.template would make every prompt the same. Put {prompt} into it.")
    return text


# Prompts to token ids, and sampled ids to text.


# An export's chat template has the run's wording between these, for other libraries.
ADDITION = ("{# Added by rljax #}", "{# End of rljax's addition #}")
_OURS = ("messages", "conversation", "add_generation_prompt", "continue_final_message", "tokenize")
_REASONING_KEY = re.compile(r"""reasoning_content|(\w\.|(\[|get\()['"])(thinking|reasoning)\b""")


class Tokenizer:
    """`now` is the time that a chat template sees. A run keeps its first, and so its prompts."""

    def __init__(self, folder: Path, *, chat_template: bool = True, template: str = "") -> None:
        """`template` is model.template_file."""
        # Without these files transformers would build a tokenizer that knows no words.
        if not any(
            (folder / f).exists() for f in ("tokenizer.json", "tokenizer.model", "vocab.json")
        ):
            raise RljaxError(f"{folder} has no tokenizer. Save the model's tokenizer into it.")
        try:
            self._inner = hub.transformers().AutoTokenizer.from_pretrained(
                folder, trust_remote_code=False
            )
        except Exception as error:
            raise RljaxError(f"Can't load the tokenizer in {folder}: {error}") from error
        if isinstance(stated := self._inner.chat_template, str):
            added_part = ".*?".join(map(re.escape, ADDITION))
            self._inner.chat_template = re.sub(added_part, "", stated, flags=re.S) or None
        self.given_template = template and read_chat_template(template, self._inner.chat_template)
        self._inner.chat_template = self.given_template or self._inner.chat_template
        # Sanitizing changes a tokenizer's settings for a moment, and other threads use this one.
        self._spare = functools.cache(functools.partial(copy.deepcopy, self._inner))
        self._spare_lock = threading.Lock()
        self.chat_template: str | dict | None = self._inner.chat_template
        self.wording, self.now = (
            PromptFormat(),
            datetime.datetime.now().isoformat(timespec="seconds"),
        )
        self._has_template = chat_template and bool(self._inner.chat_template)
        # Whether the chat template has a place for a turn's thinking, apart from its content.
        self.reads_reasoning = self._has_template and bool(
            _REASONING_KEY.search(" ".join(_template_code(str(self.chat_template))))
        )
        added = self._inner.added_tokens_decoder.values()
        self.special_tokens = tuple(token.content for token in added if token.special)
        self.bos: int | None = self._inner.bos_token_id
        self.start = [self.bos] if self._inner.encode("a")[:1] == [self.bos] else []
        self.vocab_size: int = max(self._inner.get_vocab().values()) + 1
        self.end_tokens = _end_tokens(folder, self._inner.eos_token_id)
        self.eos: int | None = self._inner.eos_token_id
        self.unknown: int | None = self._inner.unk_token_id
        self.response_template: dict | None = getattr(self._inner, "response_template", None)

    def worded(self, wording: PromptFormat) -> "Tokenizer":
        """A copy that puts prompts in that way."""
        if unread := self.unread(wording.template_kwargs):
            reason = "never reads it" if self._has_template else "isn't in use"
            raise RljaxError(
                f"template_kwargs has {unread[0]!r}, but the chat template {reason}. Check the "
                "spelling and model.chat_template, or remove it."
            )
        if ours := [name for name in wording.template_kwargs if name in _OURS]:
            raise RljaxError(f"template_kwargs has {ours[0]!r}, which rljax sets. Remove it.")
        other = copy.copy(self)
        other.wording = wording
        return other

    def unread(self, arguments: Collection[str]) -> list[str]:
        """Those that no expression in the chat template names."""
        source = str(self.chat_template) if self._has_template else ""
        code = " ".join(_template_code(source)) if arguments else ""
        return [x for x in arguments if not re.search(rf"(?<![\w.]){re.escape(x)}\b", code)]

    def vocabulary(self) -> dict[int, str]:
        return {index: token for token, index in self._inner.get_vocab().items()}

    def wraps(self, prompt: Prompt) -> bool:
        """Text that opens with a special token has been through a template already."""
        is_rendered = isinstance(prompt, str) and prompt.startswith(self.special_tokens)
        return self._has_template and not is_rendered

    def render(self, prompt: Prompt | Row, *, finished: bool = False) -> str:
        """The text that the model continues, or that of a `finished` conversation."""
        row = prompt if isinstance(prompt, Mapping) else {"prompt": prompt}
        return self.templated(self.wording.prompt(row), self.wording.arguments(row), finished)

    def templated(self, prompt: Prompt, arguments: Mapping[str, Any], finished: bool) -> str:
        """The same, of a prompt that has its wording."""
        prompt = as_turns(prompt) if self.wraps(prompt) else prompt
        if isinstance(prompt, str):
            return prompt
        if not self._has_template:
            return "\n\n".join(message["content"] for message in prompt)
        return self._apply(
            self._inner, prompt, arguments, **_ending(prompt, finished), tokenize=False
        )

    def chat_text(
        self, turns: Turns, arguments: Mapping[str, Any], *, add_generation_prompt: bool
    ) -> str:
        """Returns the text of whole turns, in which the last is closed even if the assistant's."""
        if not self._has_template:
            return self.templated(turns, arguments, True)
        options = {"add_generation_prompt": add_generation_prompt, "tokenize": False}
        return self._apply(self._inner, turns, arguments, **options)

    def sanitized(self, turns: Turns, arguments: Mapping[str, Any]) -> list[int]:
        """The ids of a conversation, in which only the template can write a control token."""
        options = {"tokenize": True, "sanitize_control_tokens": True, "return_dict": False}
        with self._spare_lock:
            return self._apply(self._spare(), turns, arguments, **_ending(turns, True), **options)

    def _apply(self, inner: Any, turns: Turns, arguments: Mapping[str, Any], **options: Any) -> Any:
        tools = arguments.get("tools")
        try:
            template = _dated(inner.get_chat_template(tools=tools), self.now)
            if tools and "xml_tools" in template:  # SmolLM3's name for them.
                arguments = {"xml_tools": tools, **arguments}
            apply = functools.partial(
                inner.apply_chat_template, chat_template=template, **arguments, **options
            )
            messages = [_with_reasoning_keys(turn, template) for turn in turns]
            try:
                return apply(messages)
            except TypeError as error:
                if "dict" not in str(error):
                    raise
                # DeepSeek's templates join a call's arguments to a string.
                return apply([_with_arguments_as_text(message) for message in messages])
        except Exception as error:
            raise ConversationError(
                f"The model's chat template refuses the prompt {str(turns)[:200]}: {error}\n"
                "Change the messages to suit it, or set model.template_file to another template."
            ) from error

    def encode(self, prompts: Sequence[Prompt | Row], *, finished: bool = False) -> list[list[int]]:
        """Ids for each prompt, with exactly one BOS if the model uses one."""
        return self.encode_rendered([self.render(prompt, finished=finished) for prompt in prompts])

    def encode_rendered(self, texts: list[str]) -> list[list[int]]:
        """Returns the ids of texts that have been through the chat template already."""
        encoded = self._inner(texts, add_special_tokens=False, verbose=False)["input_ids"]
        return [self._with_one_start(ids) for ids in encoded]

    def located(self, texts: list[str]) -> list[tuple[list[int], list[int]]]:
        """Returns each rendered text's ids, and the character at which each token ends."""
        options = {"add_special_tokens": False, "verbose": False, "return_offsets_mapping": True}
        encoded = self._inner(texts, **options)
        found = []
        for plain_ids, offsets in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True):
            ids = self._with_one_start(plain_ids)
            ends = [0, *(end for _, end in offsets)]  # The first is that of a BOS that was added.
            found.append((ids, ends[len(ends) - len(ids) :]))
        return found

    def plain_ids(self, text: str) -> list[int]:
        return self._inner.encode(text, add_special_tokens=False, verbose=False)

    def _with_one_start(self, ids: list[int]) -> list[int]:
        ids = self.start + ids
        while ids[:2] == [self.bos, self.bos]:
            del ids[0]
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        """A response's text, without its end token. Other special tokens, such as tags, stay."""
        if ids and ids[-1] in self.end_tokens:
            ids = ids[:-1]
        return self.as_seen(ids)

    def spans(self, ids: Sequence[int], written: Sequence[bool]) -> list[tuple[str, bool]]:
        """The text of each stretch of tokens, and whether the model wrote it."""
        runs = itertools.groupby(zip(ids, written, strict=True), lambda pair: bool(pair[1]))
        return [(self.as_seen([int(token) for token, _ in run]), own) for own, run in runs]

    def as_seen(self, ids: Sequence[int]) -> str:
        return self._inner.decode(
            list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False
        )


class TextStream:
    """Gives out a growing response's text, never ending inside a character."""

    def __init__(self, decode: Callable[[list[int]], str]) -> None:
        self._decode, self._given = decode, 0

    def new_text(self, ids: list[int], *, is_whole: bool) -> str:
        text = self._decode(ids)
        ready = text if is_whole else text.rstrip("\ufffd")  # A character's first bytes.
        new, self._given = ready[self._given :], max(self._given, len(ready))
        return new


def _template_code(template: str) -> list[str]:
    """Returns a Jinja template's expressions and statements, without the text between them."""
    return re.findall(r"\{[{%].*?[%}]\}", template, re.S)


def _ending(turns: Turns, finished: bool) -> dict[str, bool]:
    """Returns transformers' options that open an assistant's turn, or continue a begun one."""
    is_begun = turns[-1]["role"] == "assistant"
    return {
        "add_generation_prompt": not is_begun,
        "continue_final_message": is_begun and not finished,
    }


def _with_reasoning_keys(turn: Mapping[str, Any], template: str) -> Mapping[str, Any]:
    """Gives a turn's thinking its other names too, if the template doesn't know the usual one."""
    if "reasoning_content" not in turn or "reasoning_content" in template:
        return turn
    return dict.fromkeys(("thinking", "reasoning"), turn["reasoning_content"]) | dict(turn)


def _with_arguments_as_text(turn: Mapping[str, Any]) -> Mapping[str, Any]:
    calls = []
    for call in turn.get("tool_calls") or ():
        function = dict(function_of(call))
        function["arguments"] = json.dumps(function.get("arguments", {}), ensure_ascii=False)
        calls.append({**call, "function": function})
    return {**turn, "tool_calls": calls} if calls else turn


@functools.lru_cache(maxsize=16)
def _dated(template: str, now: str) -> str:
    """With that time in place of each look at the clock. transformers takes no function of ours."""
    time = datetime.datetime.fromisoformat(now)
    call = r"""strftime_now\(\s*(["'])(.*?)\1\s*\)"""
    return re.sub(call, lambda found: repr(time.strftime(found[2])), template)


def _end_tokens(folder: Path, tokenizer_eos: int | None) -> tuple[int, ...]:
    generation = folder / "generation_config.json"
    stated = hub.read_json(generation if generation.exists() else folder / "config.json")
    ids = stated.get("eos_token_id", stated.get("text_config", {}).get("eos_token_id"))
    candidates = [tokenizer_eos, *(ids if isinstance(ids, list) else [ids])]
    return tuple(sorted({token for token in candidates if token is not None}))
