"""`rljax serve`: a model or a run behind JetStream's gRPC server."""

import signal
import sys
import threading

from ml_collections import ConfigDict

from rljax.checkpoints.model_source import ModelSource
from rljax.config.conversion import build_dataclass
from rljax.config.fields import Config
from rljax.devices import process, sharding
from rljax.errors import RljaxError
from rljax.models.weights import abstract_params
from rljax.rollout.capacity import Capacity
from rljax.rollout.jetstream import server
from rljax.rollout.jetstream.served_engine import JetStreamEngine
from rljax.rollout.sampling import SamplingParams

_PROMPT_TOKENS = 1024
_SLOTS = 8


def serve(source: str, values: ConfigDict, step: int | None, host: str, port: int) -> None:
    """Serves until Ctrl-C or SIGTERM."""
    process.set_up_jax()
    config, port = build_dataclass(Config, values), server.free_port(host, port)
    model, rollout = ModelSource(source, step, config), config.rollout
    if config.is_multi_turn:
        print(
            "Warning: JetStream's server writes one turn, and runs no tools or environments. For "
            "an episode, render the conversation with its tools, and send that text or its tokens.",
            file=sys.stderr,
        )
    arch, tokenizer = model.arch, model.tokenizer
    mesh = sharding.make_mesh(config.mesh.data, config.mesh.fsdp, config.mesh.tensor)
    room = arch.context - rollout.max_new_tokens
    prompt_tokens = config.data.max_prompt_tokens or min(_PROMPT_TOKENS, room)
    if not 0 < prompt_tokens <= room:
        raise RljaxError(
            f"The model's context is {arch.context} tokens. "
            "Lower rollout.max_new_tokens or data.max_prompt_tokens."
        )
    slots, max_length = rollout.slots or _SLOTS, prompt_tokens + rollout.max_new_tokens
    spec = model.spec(mesh, lambda text: print(text, file=sys.stderr), arch.for_length(max_length))
    capacity = Capacity(
        spec,
        SamplingParams(rollout.temperature, rollout.top_k, rollout.top_p),
        tokenizer.end_tokens,
        slots=slots,
        max_length=max_length,
        cache_tokens=rollout.cache_tokens,
        held_bytes=sharding.device_bytes(abstract_params(spec.weights, mesh)),
        steps=1,
    )
    if not capacity.never_fills:  # JetStream can't pause a request to make room.
        raise RljaxError(
            f"The cache can't hold {slots} sequences of {max_length} tokens. "
            "Lower rollout.slots, or raise rollout.cache_tokens."
        )
    served = JetStreamEngine(
        capacity, model.params(arch, mesh), tokenizer, config.seed, rollout.stop
    )
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    limits = (prompt_tokens, rollout.max_new_tokens)
    running = server.start(served, tokenizer, limits, host, port)
    print(f"Serving {source} on {host}:{port}", flush=True)
    stop.wait()
    running.stop()
