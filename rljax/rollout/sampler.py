"""Drives our engine for the scheduler."""

from collections.abc import Iterable, Sequence

import numpy as np

from rljax.models.weights import Params
from rljax.rollout.buffer import Piece
from rljax.rollout.engine import DecodeState, Engine, Prefix
from rljax.rollout.programs import Weights


class EngineSampler:
    """Holds the weights and the decode state, and prefills a prompt once for all its responses."""

    def __init__(self, engine: Engine, seed: Sequence[int]) -> None:
        self.slots = engine.slots
        self._engine, self._seed = engine, tuple(seed)
        self._params = Weights({})
        self._state: DecodeState | None = None
        self._prompt: Prefix | None = None

    def load(self, params: Params) -> None:
        self._params = self._engine.load_params(params)

    def unload(self) -> None:
        """Frees for the learner whatever no running response needs."""
        self._params, self._prompt = Weights({}), None
        if self._state and not self._state.rows.remaining.any():
            self._state = None

    def warm_up(self, longest_prefill: int) -> None:
        self._engine.warm_up(self._params, longest_prefill)

    def fits(self, lengths: Iterable[int]) -> bool:
        return self._engine.fits(lengths)

    def start(
        self,
        slot: int,
        identity: tuple[int, int],
        prompt: Sequence[int],
        so_far: Sequence[int],
        max_tokens: int,
    ) -> int:
        prefilled = len(so_far)
        # A group's responses start one after the other, so one remembered prompt is enough.
        if self._prompt is None or not np.array_equal(self._prompt.tokens, prompt):
            self._prompt = self._prefill(prompt, None)
            prefilled += len(prompt)
        prefix = self._prefill(so_far, self._prompt) if so_far else self._prompt
        key = np.random.SeedSequence([*self._seed, *identity]).generate_state(2)
        state = self._state or self._engine.init_decode_state()
        self._state = self._engine.insert(prefix, state, slot, key=key, max_tokens=max_tokens)
        return prefilled

    def stop(self, slot: int) -> None:
        assert self._state is not None
        self._engine.release(self._state, slot)

    def decode(self, max_steps: int) -> dict[int, Piece]:
        assert self._state is not None
        self._state, pieces = self._engine.generate(self._params, self._state, max_steps=max_steps)
        return pieces

    def _prefill(self, tokens: Sequence[int], existing: Prefix | None) -> Prefix:
        return self._engine.prefill(
            params=self._params,
            existing_prefix=existing,
            padded_tokens=np.asarray(tokens),
            true_length=len(tokens),
        )
