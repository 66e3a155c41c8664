"""Our engine as a subclass of JetStream 0.2.2's Engine. Importing this needs the extra."""

import itertools
import threading
from typing import Any

import numpy as np

from rljax.errors import RljaxError
from rljax.models.tokenizer import Tokenizer
from rljax.models.weights import Params
from rljax.rollout.engine import DecodeState, Engine, Prefix
from rljax.rollout.programs import Weights

try:
    from jetstream.engine import engine_api, token_utils, tokenizer_api, tokenizer_pb2
except ImportError as error:
    raise RljaxError(
        f"JetStream isn't installed ({error}). "
        'In the rljax folder, run: pip install ".[jetstream]"'
    ) from error


class JetStreamEngine(engine_api.Engine):
    """Gives one token per call, since JetStream drops a longer result that crosses `max_tokens`."""

    def __init__(self, engine: Engine, params: Params, tokenizer: Tokenizer, seed: int = 0) -> None:
        self._engine, self._params, self._tokenizer = engine, params, tokenizer
        self._seed, self._requests = seed, itertools.count()
        self._generated = np.zeros(engine.slots, np.int32)
        # JetStream prefills in one thread and decodes in another. On a mesh, two programs that
        # start at once can each wait for the other's devices.
        self._devices = threading.Lock()

    def load_params(self, params: Params | None = None) -> Weights:
        return self._engine.load_params(self._params if params is None else params)

    def init_decode_state(self) -> DecodeState:
        with self._devices:
            return self._engine.init_decode_state()

    def prefill(
        self,
        *,
        params: Weights,
        existing_prefix: Prefix | None = None,
        padded_tokens: Any,
        true_length: int,
    ) -> Prefix:
        with self._devices:
            return self._engine.prefill(
                params=params,
                existing_prefix=existing_prefix,
                padded_tokens=padded_tokens,
                true_length=true_length,
            )

    def insert(self, prefix: Prefix, decode_state: DecodeState, slot: int) -> DecodeState:
        key = np.random.SeedSequence([self._seed, next(self._requests)]).generate_state(2)
        room = max(self._engine.max_length - len(prefix.tokens), 0)
        self._generated[slot] = 0
        with self._devices:
            return self._engine.insert(prefix, decode_state, slot, key=key, max_tokens=room)

    def generate(self, params: Weights, decode_state: DecodeState) -> tuple[DecodeState, Any]:
        with self._devices:
            decode_state, pieces = self._engine.generate(params, decode_state, max_steps=1)
        data = np.zeros((self._engine.slots, 3), np.int32)
        for slot, piece in pieces.items():
            self._generated[slot] += 1
            data[slot] = piece.tokens[0], True, self._generated[slot]
        return decode_state, engine_api.ResultTokens(
            data, tokens_idx=(0, 1), valid_idx=(1, 2), length_idx=(2, 3), samples_per_slot=1
        )

    def get_prefix_destination_sharding(self) -> None:
        """Prefill and decode share their devices, so a prefix stays where it is."""

    def get_tokenizer(self) -> Any:
        return tokenizer_pb2.TokenizerParameters()

    def build_tokenizer(self, metadata: Any) -> Any:
        return _JetStreamTokenizer(self._tokenizer)

    @property
    def max_concurrent_decodes(self) -> int:
        return self._engine.slots

    @property
    def samples_per_slot(self) -> int:
        return 1

    @property
    def max_prefill_length(self) -> int:
        """The largest of JetStream's padded sizes that leaves room for a token."""
        return min(max(1 << (self._engine.max_length - 1).bit_length() - 1, 16), 32768)

    @property
    def mesh(self) -> Any:
        return self._engine.spec.mesh

    @property
    def colocated_cpus(self) -> None:
        return None


class _JetStreamTokenizer(tokenizer_api.Tokenizer):
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def encode(self, s: str, **options: Any) -> tuple[Any, int]:
        options["is_bos"] = False  # Our tokenizer has added it, if the model uses one.
        tokens = np.array(self._tokenizer.encode([s])[0])
        return token_utils.pad_tokens(tokens, self.bos_id, self.pad_id, **options)

    def decode(self, token_ids: list[int], **_: Any) -> str:
        return self._tokenizer.decode(token_ids)

    @property
    def eos_id(self) -> int:
        return self._tokenizer.end_tokens[0]

    pad_id = eos_id

    @property
    def bos_id(self) -> int:
        return self.eos_id if self._tokenizer.bos is None else self._tokenizer.bos

    @property
    def stop_tokens(self) -> set[int]:
        return set(self._tokenizer.end_tokens)
