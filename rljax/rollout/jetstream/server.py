"""JetStream's gRPC server over our engine. Never import this in a process that trains.

JetStream's Driver kills its process on any exception in one of its threads, so every request is
checked before it gets there.
"""

import logging
import socket
from typing import Any

import numpy as np

from rljax.errors import RljaxError
from rljax.models.tokenizer import TextStream, Tokenizer
from rljax.rollout.jetstream.served_engine import JetStreamEngine

# Importing the orchestrator sends every library's debug log to standard output.
_level, _handlers = logging.root.level, list(logging.root.handlers)
import grpc  # noqa: E402
from jetstream.core import orchestrator, server_lib  # noqa: E402

logging.root.setLevel(_level)
logging.root.handlers[:] = _handlers
# The original calls jax.tree_map, which is gone. A prefix is freed with its request anyway.
orchestrator.delete_pytree = lambda prefix: None


class _Driver(orchestrator.Driver):
    def __init__(
        self,
        engine: JetStreamEngine,
        tokenizer: Tokenizer,
        max_prompt_tokens: int,
        max_new_tokens: int,
    ) -> None:
        self._tokenizer = tokenizer
        self._max_prompt_tokens, self._max_new_tokens = max_prompt_tokens, max_new_tokens
        params = [engine.load_params()]
        super().__init__([engine], [engine], params, params, interleaved_mode=True)

    def place_request_on_prefill_queue(self, request: Any) -> None:
        """An exception here goes back to the client, as the call's status."""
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
        """The ids as they are. JetStream's own would add a BOS."""
        return np.array(request.prefill_content), len(request.prefill_content)


def _stream_whole_characters(request: Any, tokenizer: Tokenizer) -> None:
    """JetStream decodes each token alone, which breaks a character that spans several."""
    enqueue, ids, stream = request.enqueue_samples, [], TextStream(tokenizer.decode)

    def enqueue_text(samples: list[Any]) -> None:
        ids.extend(samples[0].token_ids)
        samples[0].text = list(stream.new_text(ids, is_whole=request.complete.all()))
        enqueue(samples)

    request.enqueue_samples = enqueue_text


def free_port(host: str, port: int) -> int:
    """Checks the address, since gRPC would share a port that is in use. Port 0 picks one."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.create_server((host, port), family=family) as probe:
            return probe.getsockname()[1]
    except (OSError, OverflowError) as error:
        raise RljaxError(
            f"Can't listen on {host}:{port} ({error}). Change --host or --port."
        ) from error


def start(
    engine: JetStreamEngine, tokenizer: Tokenizer, limits: tuple[int, int], host: str, port: int
) -> Any:
    """`limits` are the most prompt tokens and new tokens. Returns the running JetStreamServer."""
    server_lib._HOST = f"[{host}]" if ":" in host else host  # Its default is every interface.
    threads, credentials = (
        max(64, engine.max_concurrent_decodes),
        grpc.insecure_server_credentials(),
    )
    server = server_lib.JetStreamServer(
        _Driver(engine, tokenizer, *limits), threads, port, credentials
    )
    server.start()
    return server
