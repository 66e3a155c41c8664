"""Ends responses at lengths chosen beforehand, since a random model has no lengths of its own."""

from collections.abc import Callable

import numpy as np

from rljax.rollout.dispatches import Decoded, Dispatches, Identity
from rljax.trajectories import Tokens

LengthOf = Callable[[Identity], int]


def long_tailed(log_median: float, shortest: int, longest: int, seed: int) -> LengthOf:
    """A prompt draws μ ~ N(log_median, 0.65), and each response exp(N(μ, 0.5)), clipped."""

    def length_of(identity: Identity) -> int:
        mu = np.random.default_rng([seed, 0, identity[0]]).normal(log_median, 0.65)
        length = np.exp(np.random.default_rng([seed, 1, *identity]).normal(mu, 0.5))
        return int(np.clip(length, shortest, longest))

    return length_of


class ForcedLengths:
    """Ends another sampler's responses at the chosen lengths, and records the slots in use."""

    def __init__(self, inner: Dispatches, length_of: LengthOf) -> None:
        self._inner, self._length_of = inner, length_of
        self._left = np.zeros(inner.slots, int)
        self.slots, self.ahead = inner.slots, inner.ahead
        self.stop, self.crowded, self.dispatch = inner.stop, inner.crowded, inner.dispatch
        self.park, self.forget = inner.park, inner.forget
        self.prefilled_tokens = 0
        self.dispatches: list[tuple[int, int]] = []  # Each one's decode steps and tokens.

    def start(
        self, slot: int, identity: Identity, prompt: Tokens, so_far: Tokens, max_tokens: int
    ) -> int | None:
        self._left[slot] = left = self._length_of(identity) - len(so_far)
        prefilled = self._inner.start(slot, identity, prompt, so_far, min(max_tokens, left))
        self.prefilled_tokens += prefilled or 0
        return prefilled

    def collect(self) -> Decoded:
        decoded = self._inner.collect()
        if len(decoded.slots):
            self.dispatches.append((decoded.counts.max(), decoded.counts.sum()))
        self._left[decoded.slots] -= decoded.counts
        return decoded._replace(ended=decoded.ended | (self._left[decoded.slots] == 0))
