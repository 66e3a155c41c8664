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
_level = logging.root.level
_handlers = list(logging.root.handlers)
import grpc  # noqa: E402
from jetstream.core import orchestrator, server_lib  # noqa: E402

logging.root.setLevel(_level)
logging.root.handlers[:] = _handlers
# The original calls jax.tree_map, which is gone. A prefix is freed with its request anyway.
orchestrator.delete_pytree = lambda prefix: None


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
