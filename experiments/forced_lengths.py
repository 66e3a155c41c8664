"""Samplers whose responses have lengths chosen beforehand, for measuring schedules."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from rljax.rollout.buffer import Piece
from rljax.rollout.programs import DISPATCH_STEPS, rows_to_go_on
from rljax.rollout.scheduler import Identity, Sampler

LengthOf = Callable[[Identity], int]


def long_tailed(log_median: float, shortest: int, longest: int, seed: int) -> LengthOf:
    """A prompt draws μ ~ N(log_median, 0.65), and each response exp(N(μ, 0.5)), clipped."""

    def length_of(identity: Identity) -> int:
        mu = np.random.default_rng([seed, 0, identity[0]]).normal(log_median, 0.65)
        length = np.exp(np.random.default_rng([seed, 1, *identity]).normal(mu, 0.5))
        return int(np.clip(length, shortest, longest))

    return length_of


class SimulatedSampler:
    """Dispatches as the real engine does, with no model. Token i of a response is i."""

    def __init__(self, slots: int, cache_tokens: int | None = None) -> None:
        self.slots, self._cache_tokens = slots, cache_tokens
        self._rows: dict[int, range] = {}
        self._last_prompt: int | None = None

    def fits(self, lengths: Iterable[int]) -> bool:
        return self._cache_tokens is None or sum(lengths) <= self._cache_tokens

    def start(
        self,
        slot: int,
        identity: Identity,
        prompt: Sequence[int],
        so_far: Sequence[int],
        max_tokens: int,
    ) -> int:
        assert slot not in self._rows
        self._rows[slot] = range(len(so_far), len(so_far) + max_tokens)
        is_new, self._last_prompt = identity[0] != self._last_prompt, identity[0]
        return len(so_far) + len(prompt) * is_new

    def stop(self, slot: int) -> None:
        del self._rows[slot]

    def decode(self, max_steps: int) -> dict[int, Piece]:
        left = sorted(map(len, self._rows.values()), reverse=True)
        steps = min(max_steps, DISPATCH_STEPS, left[rows_to_go_on(len(left)) - 1])
        pieces = {}
        for slot, row in self._rows.items():
            tokens, self._rows[slot] = np.array(row[:steps]), row[steps:]
            pieces[slot] = Piece(tokens, -tokens, tokens, ended=False)
        return pieces


class ForcedLengths:
    """Ends another sampler's responses at the chosen lengths, and records the slots in use."""

    def __init__(self, inner: Sampler, length_of: LengthOf) -> None:
        self._inner, self._length_of = inner, length_of
        self._left: dict[int, int] = {}
        self.slots, self.fits, self.stop = inner.slots, inner.fits, inner.stop
        self.prefilled_tokens = 0
        self.dispatches: list[tuple[int, int]] = []  # Each one's decode steps and tokens.

    def start(
        self,
        slot: int,
        identity: Identity,
        prompt: Sequence[int],
        so_far: Sequence[int],
        max_tokens: int,
    ) -> int:
        self._left[slot] = self._length_of(identity) - len(so_far)
        allowed = min(max_tokens, self._left[slot])
        prefilled = self._inner.start(slot, identity, prompt, so_far, allowed)
        self.prefilled_tokens += prefilled
        return prefilled

    def decode(self, max_steps: int) -> dict[int, Piece]:
        pieces = self._inner.decode(max_steps)
        counts = {slot: len(piece.tokens) for slot, piece in pieces.items()}
        self.dispatches.append((max(counts.values()), sum(counts.values())))
        for slot, count in counts.items():
            self._left[slot] -= count
            if not self._left[slot]:
                pieces[slot] = pieces[slot]._replace(ended=True)
        return pieces
