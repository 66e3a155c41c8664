"""`rljax generate`: answers a prompt, or chats."""

import itertools
import sys
from collections.abc import Iterator

from ml_collections import ConfigDict

from rljax.checkpoints.model_source import ModelSource
from rljax.config.conversion import build
from rljax.config.fields import Config
from rljax.devices import process
from rljax.errors import RljaxError, printable
from rljax.loaded_model import Model


def generate(source: str, values: ConfigDict, step: int | None, prompt: str | None) -> None:
    """Without a prompt, each line of the input is a turn. Only the answers go to the output."""
    config, turns = build(Config, values), list[dict[str, str]]()
    process.set_up_jax()
    opened, rollout = ModelSource(source, step, config), config.rollout
    try:
        opened.tokenizer.wording.for_bare_prompts().prompt({"prompt": "…"})
    except RljaxError as error:
        raise RljaxError(f"{error} For none, add --config.data.template=") from error
    model = Model(opened)
    for seed, question in zip(
        itertools.count(config.seed), _lines() if prompt is None else [prompt]
    ):
        turns.append({"role": "user", "content": question})
        (answer,) = model.generate(
            [turns if turns[1:] else question],
            rollout.max_new_tokens,
            rollout.temperature,
            seed,
            top_k=rollout.top_k,
            top_p=rollout.top_p,
            on_text=lambda text: print(printable(text), end="", flush=True),
        )
        print(flush=True)
        turns.append({"role": "assistant", "content": answer})


def _lines() -> Iterator[str]:
    is_typed = sys.stdin.isatty()
    print("Type a message, or Ctrl-D to leave.\n> " * is_typed, end="", file=sys.stderr, flush=True)
    for line in sys.stdin:
        yield from [line.strip()] if line.strip() else []
        print("> " * is_typed, end="", file=sys.stderr, flush=True)
