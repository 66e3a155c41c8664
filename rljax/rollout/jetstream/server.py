"""Our engine in JetStream 0.2.2's gRPC server. Never import this in a process that trains.

JetStream's Driver kills its process on any exception in one of its threads, so every request is
checked before it gets there.
"""

import itertools
import logging
import socket
from collections.abc import Sequence
from typing import Any

import numpy as np

from rljax.errors import RljaxError
from rljax.models.tokenizer import TextStream, Tokenizer
from rljax.models.weights import Params
from rljax.rollout.capacity import Capacity
from rljax.rollout.engine import Engine
from rljax.rollout.interfaces import Decoded
from rljax.rollout.recorder import StopStrings

# Importing the orchestrator sends every library's debug log to standard output.
_level = logging.root.level
_handlers = list(logging.root.handlers)
try:
    import grpc
    from jetstream.core import orchestrator, server_lib
    from jetstream.engine import engine_api, token_utils, tokenizer_api, tokenizer_pb2
except ImportError as error:
    raise RljaxError(
        f"JetStream isn't installed ({error}). "
        'In the rljax folder, run: pip install ".[jetstream]"'
    ) from error
finally:
    logging.root.setLevel(_level)
    logging.root.handlers[:] = _handlers

# The original calls jax.tree_map, which is gone. A prefix is freed with its request anyway.
orchestrator.delete_pytree = lambda prefix: None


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


def start_server(
    engine: JetStreamEngine,
    tokenizer: Tokenizer,
    *,
    max_prompt_tokens: int,
    max_new_tokens: int,
    host: str,
    port: int,
) -> Any:
    """Starts serving on other threads, and returns the `JetStreamServer`."""
    server_lib._HOST = f"[{host}]" if ":" in host else host  # Its default is every interface.
    threads = max(64, engine.max_concurrent_decodes)
    credentials = grpc.insecure_server_credentials()
    driver = _Driver(engine, tokenizer, max_prompt_tokens, max_new_tokens)
    server = server_lib.JetStreamServer(driver, threads, port, credentials)
    server.start()
    return server


def check_port(host: str, port: int) -> int:
    """Returns `port` if it is free, or any free port if it is 0. gRPC would share a busy one."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.create_server((host, port), family=family) as probe:
            return probe.getsockname()[1]
    except (OSError, OverflowError) as error:
        raise RljaxError(
            f"Can't listen on {host}:{port} ({error}). Change --host or --port."
        ) from error


class _Driver(orchestrator.Driver):
    """JetStream's Driver, with our tokenizer and with checks on each request."""

    def __init__(
        self,
        engine: JetStreamEngine,
        tokenizer: Tokenizer,
        max_prompt_tokens: int,
        max_new_tokens: int,
    ) -> None:
        self._tokenizer = tokenizer
        self._max_prompt_tokens = max_prompt_tokens
        self._max_new_tokens = max_new_tokens
        params = [engine.load_params()]
        super().__init__([engine], [engine], params, params, interleaved_mode=True)

    def place_request_on_prefill_queue(self, request: Any) -> None:
        """Checks and queues a request. An exception here reaches the client as a status."""
        if isinstance(request.prefill_content, str):
            request.prefill_content = self._tokenizer.encode([request.prefill_content])[0]
            _stream_whole_characters(request, self._tokenizer)
        ids = request.prefill_content
        if not 0 < len(ids) <= self._max_prompt_tokens:
            raise ValueError(
                f"The prompt has {len(ids)} tokens. It must have 1 to {self._max_prompt_tokens} "
                "(data.max_prompt_tokens)."
            )
        if not all(0 <= token < self._tokenizer.vocab_size for token in ids):
            raise ValueError(f"Token ids must be in [0, {self._tokenizer.vocab_size}).")
        if not 0 <= request.max_tokens <= self._max_new_tokens:
            raise ValueError(
                f"max_tokens must be at most {self._max_new_tokens} (rollout.max_new_tokens)."
            )
        request.max_tokens = request.max_tokens or self._max_new_tokens
        super().place_request_on_prefill_queue(request)

    def _process_prefill_content(self, request: Any, *_: Any) -> tuple[np.ndarray, int]:
        """Returns the ids unchanged, and their number. JetStream's version would add a BOS."""
        return np.array(request.prefill_content), len(request.prefill_content)


def _stream_whole_characters(request: Any, tokenizer: Tokenizer) -> None:
    """Makes a request stream whole characters. JetStream would decode each token alone."""
    enqueue = request.enqueue_samples
    stream = TextStream(tokenizer.decode)
    ids: list[int] = []

    def enqueue_text(samples: list[Any]) -> None:
        ids.extend(samples[0].token_ids)
        samples[0].text = list(stream.new_text(ids, is_whole=request.complete.all()))
        enqueue(samples)

    request.enqueue_samples = enqueue_text
