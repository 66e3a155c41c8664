"""Tokenized prompts, and the order in which a run draws them."""

from array import array
from collections.abc import Callable, Sequence

import numpy as np

from rljax.data.layouts import Row
from rljax.errors import RljaxError
from rljax.models.tokenizer import Tokenizer
from rljax.rollout.buffer import Prompt
from rljax.training.task_rewards import listing

_ENCODE_ROWS = 4096


def encode_rows(
    tokenizer: Tokenizer,
    task: int,
    rows: Sequence[Row],
    limit: int,
    source: str,
    warn: Callable[[str], None],
) -> list[Prompt]:
    """A prompt over the limit is dropped and reported, never cut."""
    prompts, dropped = [], []
    for start in range(0, len(rows), _ENCODE_ROWS):
        batch = [row["prompt"] for row in rows[start : start + _ENCODE_ROWS]]
        for index, tokens in enumerate(tokenizer.encode(batch), start):
            if not tokens:
                raise RljaxError(f"Row {index + 1} of {source} has an empty prompt. Remove it.")
            if len(tokens) <= limit:
                prompts.append(Prompt(task, index, array("i", tokens)))
            else:
                dropped.append(index + 1)
    if dropped and not prompts:
        raise RljaxError(
            f"Every prompt in {source} is over the limit of {limit} tokens. "
            "Raise data.max_prompt_tokens, or lower max_new_tokens to leave room in the context."
        )
    if dropped:
        warn(
            f"Dropped {len(dropped)} of {len(rows)} prompts in {source} for being over "
            f"{limit} tokens: {listing(dropped)}."
        )
    return prompts


class PromptStream:
    """Endless epochs of each task, interleaved by weight. Its whole state is `drawn`."""

    def __init__(
        self,
        prompts: Sequence[Sequence[Prompt]],
        weights: Sequence[float],
        seed: int,
        shuffle: bool,
    ) -> None:
        self._prompts, self._weights, self._seed, self._shuffle = prompts, weights, seed, shuffle
        self._orders: dict[int, tuple[int, np.ndarray]] = {}
        self.drawn = [0] * len(prompts)

    def __call__(self) -> Prompt:
        # The task that is furthest behind its share goes next, so even a small step is a fair mix.
        task = int(np.argmin((np.array(self.drawn) + 0.5) / self._weights))
        epoch, index = divmod(self.drawn[task], len(self._prompts[task]))
        self.drawn[task] += 1
        return self._prompts[task][self._order(task, epoch)[index] if self._shuffle else index]

    def _order(self, task: int, epoch: int) -> np.ndarray:
        if task not in self._orders or self._orders[task][0] != epoch:
            # RandomState's numbers are frozen across NumPy versions, so any version can resume.
            generator = np.random.RandomState([self._seed % 2**32, task, epoch])
            self._orders[task] = epoch, generator.permutation(len(self._prompts[task]))
        return self._orders[task][1]
