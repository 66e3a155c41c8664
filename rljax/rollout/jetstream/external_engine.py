"""Drives somebody else's JetStream engine for the scheduler. JetStream's Driver isn't used."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from rljax import buckets
from rljax.errors import RljaxError, describe_error
from rljax.models.weights import Params
from rljax.rollout.interfaces import Decoded
from rljax.trajectories import Tokens


@dataclass(frozen=True)
class EngineSettings:
    """What the factory named by `rollout.engine` is given."""

    model: str
    slots: int
    max_length: int  # Of prompt and response together.
    temperature: float
    top_k: int  # 0 is off.
    top_p: float
    seed: int
    vocab_size: int  # Ids from here on must not be drawn.
    end_tokens: tuple[int, ...]


class _Piece(NamedTuple):
    tokens: np.ndarray
    logprobs: np.ndarray
    ended: bool


class ExternalEngine:
    """Takes the 0.2.2 interface, and the later one whose prefill also returns a first token."""

    ahead = 0

    def __init__(self, factory: Callable[[EngineSettings], Any], settings: EngineSettings) -> None:
        try:
            made = factory(settings)
        except Exception as error:
            raise RljaxError(
                f"The factory in rollout.engine raised {describe_error(error)}"
            ) from error
        if not (isinstance(made, tuple) and len(made) == 2 and hasattr(made[0], "generate")):
            raise RljaxError(
                "The factory in rollout.engine must return (engine, convert_weights), "
                f"not a {type(made).__name__}."
            )
        self._engine, self._convert = made
        if self._engine.samples_per_slot != 1:
            raise RljaxError("The engine from rollout.engine must have samples_per_slot = 1.")
        self.slots = min(settings.slots, self._engine.max_concurrent_decodes)
        self._settings, self._params = settings, None
        # Kept for the whole run: it may hold the engine's random state.
        self._state = self._engine.init_decode_state()
        self._first_tokens: dict[int, list[_Piece]] = {}  # For each running slot.

    def load(self, params: Params) -> None:
        self._params = self._convert(params)

    def unload(self) -> None:
        self._params = None

    def warm_up(self, longest_prefill: int) -> None:
        self._check_prefill(longest_prefill)

    def _check_prefill(self, longest_prefill: int) -> None:
        if longest_prefill > self._engine.max_prefill_length:
            raise RljaxError(
                f"The engine prefills at most {self._engine.max_prefill_length} tokens, but a "
                f"prompt or a paused response can have {longest_prefill}. "
                "Raise its max_prefill_length."
            )

    def start(
        self, slot: int, identity: tuple[int, int], prompt: Tokens, so_far: Tokens, max_tokens: int
    ) -> int:
        # Each response is prefilled anew: a prefix may hold a drawn token, or be used up by insert.
        tokens = np.concatenate([prompt, so_far]).astype(np.int32)
        self._check_prefill(len(tokens))
        size = min(buckets.round_up_by_doubling(16, len(tokens)), self._engine.max_prefill_length)
        options = {}
        if "rng" in inspect.signature(self._engine.prefill).parameters:
            seeds = np.random.SeedSequence([self._settings.seed, *identity, len(so_far)])
            options["rng"] = jax.numpy.asarray(seeds.generate_state(2))
        prefix = self._engine.prefill(
            params=self._params,
            padded_tokens=jax.numpy.asarray(np.pad(tokens, (0, size - len(tokens)))),
            true_length=len(tokens),
            **options,
        )
        self._first_tokens[slot] = []
        if isinstance(prefix, tuple) and hasattr(prefix[-1], "get_result_at_slot"):
            prefix, first = prefix
            self._first_tokens[slot] = [self._read(jax.device_get(first), 0)]
        self._state = self._engine.insert(prefix, self._state, slot)
        return len(tokens)

    def stop(self, slot: int) -> None:
        del self._first_tokens[slot]

    def park(self, slot: int, identity: tuple[int, int], length: int) -> None:
        self.stop(slot)

    def free_parked(self, identity: tuple[int, int]) -> None:
        """JetStream keeps no cache outside a slot."""

    def preemption_candidates(self) -> list[int]:
        return []

    def dispatch(self, max_steps: int) -> int:
        """The engine takes as many steps as it likes."""
        self._state, self._result = self._engine.generate(self._params, self._state)
        return max_steps

    def collect(self) -> Decoded:
        result, pieces = jax.device_get(self._result), []
        for slot, parts in self._first_tokens.items():
            if not (parts and parts[0].ended):
                parts.append(self._read(result, slot))
            tokens, logprobs, ended = zip(*parts, strict=True)
            pieces.append(_Piece(np.concatenate(tokens), np.concatenate(logprobs), ended[-1]))
            parts.clear()
        counts = np.array([len(piece.tokens) for piece in pieces])
        is_real = np.arange(counts.max()) < counts[:, None]
        decoded = Decoded(
            np.array(list(self._first_tokens)),
            counts,
            np.zeros(is_real.shape, np.int32),
            np.full(is_real.shape, np.nan),
            np.full(is_real.shape, np.nan),
            np.array([piece.ended for piece in pieces]),
        )
        decoded.token_ids[is_real] = np.concatenate([piece.tokens for piece in pieces])
        decoded.logprobs[is_real] = np.concatenate([piece.logprobs for piece in pieces])
        return decoded

    def _read(self, result: Any, slot: int) -> _Piece:
        data = result.get_result_at_slot(slot)
        tokens = np.asarray(data.tokens[0], np.int32)[np.cumprod(data.valid[0] != 0) > 0]
        ends = np.flatnonzero(np.isin(tokens, self._settings.end_tokens))
        tokens = tokens[: ends[0] + 1] if ends.size else tokens
        if not tokens.size or tokens.max() >= self._settings.vocab_size:
            raise RljaxError(
                f"The engine from rollout.engine returned the tokens {tokens.tolist()} for a "
                f"running response. It must go on to {self._settings.max_length} tokens in all, "
                f"with ids below {self._settings.vocab_size}."
            )
        logprobs = np.full(len(tokens), np.nan)
        given = getattr(result, "log_prob", None)
        # MaxEngine's log-probs are from before the temperature, and zeros unless asked for.
        if given is not None and self._settings.temperature == 1 and np.any(given):
            logprobs = np.asarray(given)[slot, : len(tokens)]
        return _Piece(tokens, logprobs, ended=bool(ends.size))
