"""Our engine as a subclass of JetStream 0.2.2's Engine. Importing this needs the extra."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from rljax.errors import RljaxError
from rljax.models.tokenizer import Tokenizer
from rljax.models.weights import Params
from rljax.rollout.capacity import Capacity
from rljax.rollout.engine import Engine
from rljax.rollout.interfaces import Decoded
from rljax.rollout.recorder import StopStrings

try:
    from jetstream.engine import engine_api, token_utils, tokenizer_api, tokenizer_pb2
except ImportError as error:
    raise RljaxError(
        f"JetStream isn't installed ({error}). "
        'In the rljax folder, run: pip install ".[jetstream]"'
    ) from error


class JetStreamEngine(engine_api.Engine):
    """Puts our `Engine` behind JetStream's interface, as its decode state.

    `generate` gives one token per call, since JetStream drops a longer result that crosses
    `max_tokens`. A prefix is only its tokens. They are prefilled straight into the KV cache before
    the next step, in one batch with the other new requests.

    As in training, a response ends with the token that completes one of the strings in `stop`.
    Later tokens are marked as not valid, which is how an engine tells JetStream to end a request.
    """

    def __init__(
        self,
        capacity: Capacity,
        params: Params,
        tokenizer: Tokenizer,
        seed: int = 0,
        stop: Sequence[str] = (),
    ) -> None:
        self._capacity = capacity
        self._tokenizer = tokenizer
        self._engine = Engine(capacity, (seed,))
        self._request_numbers = itertools.count()
        self._generated: dict[int, list[int]] = {}  # The tokens of each slot in use.
        self._stop_strings = StopStrings(stop, tokenizer.decode) if stop else None
        self._stopped_slots: set[int] = set()
        self.load_params(params)

    def load_params(self, params: Params | None = None) -> Any:
        if params is not None:
            self._engine.load(params)
        return self._engine.device.weights

    def init_decode_state(self) -> Engine:
        return self._engine

    def prefill(
        self,
        *,
        params: Any,
        existing_prefix: list[int] | None = None,
        padded_tokens: Any,
        true_length: int,
    ) -> list[int]:
        return (existing_prefix or []) + np.asarray(padded_tokens)[:true_length].tolist()

    def insert(self, prefix: list[int], decode_state: Engine, slot: int) -> Engine:
        if slot in self._generated:
            decode_state.stop(slot)
        self._generated[slot] = []
        self._stopped_slots.discard(slot)
        max_tokens = self._capacity.max_length - len(prefix)
        request = (next(self._request_numbers), 0)  # Each request is a group of one.
        decode_state.start(slot, request, prefix, [], max_tokens)
        return decode_state

    def generate(self, params: Any, decode_state: Engine) -> tuple[Engine, Any]:
        # Nothing is ever preempted, but this frees the last prompt's pages if they are needed.
        decode_state.make_room_for_dispatch()
        decode_state.dispatch(max_steps=1)
        decoded = decode_state.collect()
        data = np.zeros((self._capacity.slots, 3), np.int32)  # Token, is valid, length.
        stopping = self._slots_that_complete_a_stop_string(decoded)
        for slot, tokens in zip(decoded.slots.tolist(), decoded.token_ids, strict=True):
            if slot not in self._stopped_slots:
                self._generated[slot].append(int(tokens[0]))
                data[slot] = tokens[0], True, len(self._generated[slot])
        self._stopped_slots.update(stopping)
        return decode_state, engine_api.ResultTokens(
            data, tokens_idx=(0, 1), valid_idx=(1, 2), length_idx=(2, 3), samples_per_slot=1
        )

    def _slots_that_complete_a_stop_string(self, decoded: Decoded) -> list[int]:
        if not self._stop_strings:
            return []
        slots = decoded.slots.tolist()
        rows = self._stop_strings.find(
            decoded.token_ids,
            decoded.counts,
            lambda row, count: self._generated[slots[row]][-count:],
        )
        return [slots[row] for row in rows]

    def get_prefix_destination_sharding(self) -> None:
        """Returns None: prefill and decode share their devices, so a prefix stays where it is."""

    def get_tokenizer(self) -> Any:
        return tokenizer_pb2.TokenizerParameters()

    def build_tokenizer(self, metadata: Any) -> Any:
        return _JetStreamTokenizer(self._tokenizer)

    @property
    def max_concurrent_decodes(self) -> int:
        return self._capacity.slots

    @property
    def samples_per_slot(self) -> int:
        return 1

    @property
    def max_prefill_length(self) -> int:
        """The largest of JetStream's padded sizes that leaves room for a token."""
        exponent = (self._capacity.max_length - 1).bit_length() - 1
        return min(max(2**exponent, 16), 32768)

    @property
    def mesh(self) -> Any:
        return self._capacity.spec.mesh

    @property
    def colocated_cpus(self) -> None:
        return None


class _JetStreamTokenizer(tokenizer_api.Tokenizer):
    """Puts our `Tokenizer` behind JetStream's interface."""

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
