"""Rows as tokenized prompts, which fit the model."""

from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from rljax import buckets
from rljax.data.rows import Row
from rljax.errors import RljaxError, listing, naming_row
from rljax.models.architecture import Architecture
from rljax.models.tokenizer import Tokenizer
from rljax.tasks.rendering import PromptChecker
from rljax.tasks.task import Task
from rljax.tools.episodes import EpisodeProtocol, TaskProtocols
from rljax.tools.toolbox import Toolbox
from rljax.trajectories import Prompt

_ENCODE_ROWS = 4096
_ROOM_UNIT = 64


class Reply(NamedTuple):
    token_ids: np.ndarray
    written: np.ndarray


class EncodedPrompts(NamedTuple):
    prompts: list[Prompt]
    rows: Sequence[Sequence[Row]]  # By task. Those of dropped prompts are there too.
    replies: Mapping[tuple[int, int], Reply] = MappingProxyType({})  # To imitate, by task and row.
    scripts: TaskProtocols = ()
    room: int = 0  # For the text that environments add.

    @property
    def longest(self) -> int:
        return max((len(prompt.token_ids) for prompt in self.prompts), default=0) + self.room

    def row_of(self, prompt: Prompt) -> Row:
        return self.rows[prompt.task][prompt.row]

    def with_scripts(
        self, scripts: TaskProtocols, limit: int, *, is_stated: bool
    ) -> "EncodedPrompts":
        """Unless the limit is stated, a reset may add twice what it did when it was tried."""
        own = [script for script in scripts if script and script.toolbox.has_environment]
        tried = max((2 * script.opening_tokens + 1 for script in own), default=0)
        wanted = limit if is_stated and own else buckets.round_up(tried, _ROOM_UNIT)
        return self._replace(scripts=scripts, room=min(wanted, limit - self.longest))


def prompt_limit(arch: Architecture, stated: int, new_tokens: int) -> int:
    """`stated` is data.max_prompt_tokens."""
    if max(stated, 1) + new_tokens > arch.context:
        raise RljaxError(
            f"A prompt of {max(stated, 1)} and {new_tokens} new tokens don't fit the model's "
            f"context of {arch.context}. Lower max_new_tokens or data.max_prompt_tokens, "
            "or set model.yarn_factor."
        )
    return stated or arch.context - new_tokens


def check_has_embedding(largest_id: int, arch: Architecture, source: str) -> None:
    if largest_id >= arch.vocab_size:
        raise RljaxError(
            f"The tokenizer gives ids beyond the model's {arch.vocab_size} embeddings for "
            f"{source}. Use the tokenizer that the model was saved with."
        )


def encode_all(
    tokenizer: Tokenizer,
    arch: Architecture,
    rows: Sequence[Row],
    stated: int,
    new_tokens: int,
    toolbox: Toolbox | None = None,
) -> EncodedPrompts:
    """A prompt over the limit is an error, since the caller expects a result for each."""
    if toolbox:
        toolbox.check_rows(rows, "the prompts")
        tokenizer = tokenizer.worded(replace(tokenizer.wording, tools=toolbox.schemas_for))
    script = EpisodeProtocol(toolbox, tokenizer, rows) if toolbox else None
    prompts, limit = (
        _encode(tokenizer, arch, 0, rows, "the prompts"),
        prompt_limit(arch, stated, new_tokens),
    )
    if long := [prompt.row + 1 for prompt in prompts if len(prompt.token_ids) > limit]:
        raise RljaxError(
            f"A prompt may have {limit} tokens, and there are more in {listing(long)}. "
            "Raise data.max_prompt_tokens, or lower max_new_tokens to leave room in the context."
        )
    return EncodedPrompts(prompts, [rows]).with_scripts([script], limit, is_stated=bool(stated))


def encode_split(
    tokenizer: Tokenizer,
    arch: Architecture,
    tasks: Sequence[Task],
    split: str,
    stated: int,
    new_tokens: int,
    warn: Callable[[str], None],
) -> EncodedPrompts:
    """`split` is "train" or "eval". A prompt over the limit is dropped and reported, never cut."""
    kept, rows = [], [getattr(task, split) for task in tasks]
    limit = prompt_limit(arch, stated, new_tokens)
    scripts = [
        EpisodeProtocol(task.toolbox, tokenizer.worded(task.wording), own, task.reads_environments)
        if task.toolbox and own
        else None
        for task, own in zip(tasks, rows, strict=True)
    ]
    for index, (task, own) in enumerate(zip(tasks, rows, strict=True)):
        source = "the training data" if split == "train" else "the evaluation data"
        source += task.label(tasks)
        prompts = _encode(tokenizer.worded(task.wording), arch, index, own, source)
        dropped = [prompt.row + 1 for prompt in prompts if len(prompt.token_ids) > limit]
        if dropped and len(dropped) == len(own):
            raise RljaxError(
                f"Every prompt in {source} is over the limit of {limit} tokens. Raise "
                "data.max_prompt_tokens, or lower max_new_tokens to leave room in the context."
            )
        if dropped:
            warn(
                f"Dropped {len(dropped)} of {len(own)} prompts in {source} for being over "
                f"{limit} tokens: {listing(dropped)}."
            )
        kept += [prompt for prompt in prompts if len(prompt.token_ids) <= limit]
    return EncodedPrompts(kept, rows).with_scripts(scripts, limit, is_stated=bool(stated))


def _encode(
    tokenizer: Tokenizer, arch: Architecture, task: int, rows: Sequence[Row], source: str
) -> list[Prompt]:
    prompts = []
    checker = PromptChecker(tokenizer)
    for start in range(0, len(rows), _ENCODE_ROWS):
        texts = []
        for number, row in enumerate(rows[start : start + _ENCODE_ROWS], start + 1):
            with naming_row(f"Row {number} of {source}"):
                texts.append(checker.render(row))
        for index, tokens in enumerate(tokenizer.encode_rendered(texts), start):
            if not tokens:
                raise RljaxError(f"Row {index + 1} of {source} has an empty prompt. Remove it.")
            check_has_embedding(max(tokens), arch, source)
            prompts.append(Prompt(task, index, array("i", tokens)))
    return prompts
