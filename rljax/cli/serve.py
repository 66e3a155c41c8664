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
from rljax.rollout.capacity import Capacity
from rljax.rollout.jetstream import server
from rljax.rollout.jetstream.served_engine import JetStreamEngine
from rljax.rollout.sampler import weight_bytes
from rljax.rollout.sampling import SamplingParams

_DEFAULT_PROMPT_TOKENS = 1024
_DEFAULT_SLOTS = 8


def serve(source: str, values: ConfigDict, step: int | None, host: str, port: int) -> None:
    """Serves the model or run that `source` names, until Ctrl-C or SIGTERM."""
    process.set_up_jax()
    config = build_dataclass(Config, values)
    rollout = config.rollout
    port = server.check_port(host, port)
    model = ModelSource(source, step, config)
    if config.is_multi_turn:
        print(
            "Warning: JetStream's server writes one turn, and runs no tools or environments. For "
            "an episode, render the conversation with its tools, and send that text or its tokens.",
            file=sys.stderr,
        )
    arch = model.arch
    tokenizer = model.tokenizer
    mesh = sharding.make_mesh(config.mesh.data, config.mesh.fsdp, config.mesh.tensor)
    room_for_prompt = arch.context - rollout.max_new_tokens
    prompt_tokens = config.data.max_prompt_tokens or min(_DEFAULT_PROMPT_TOKENS, room_for_prompt)
    if not 0 < prompt_tokens <= room_for_prompt:
        raise RljaxError(
            f"The model's context is {arch.context} tokens. "
            "Lower rollout.max_new_tokens or data.max_prompt_tokens."
        )
    slots = rollout.slots or _DEFAULT_SLOTS
    max_length = prompt_tokens + rollout.max_new_tokens
    spec = model.spec(mesh, lambda text: print(text, file=sys.stderr), arch.for_length(max_length))
    spec = model.frozen_spec(spec)
    capacity = Capacity(
        spec,
        SamplingParams(rollout.temperature, rollout.top_k, rollout.top_p),
        tokenizer.end_tokens,
        slots=slots,
        max_length=max_length,
        cache_tokens=rollout.cache_tokens,
        held_bytes=weight_bytes(spec, spec.dtype),
        is_cast=bool(spec.quantize),
        steps=1,
    )
    if not capacity.never_fills:  # JetStream can't preempt a request to make room.
        raise RljaxError(
            f"The KV cache can't hold {slots} sequences of {max_length} tokens. "
            "Lower rollout.slots, or raise rollout.cache_tokens."
        )
    engine = JetStreamEngine(
        capacity, model.frozen_params(spec), tokenizer, config.seed, rollout.stop
    )

    interrupted = threading.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: interrupted.set())
    grpc_server = server.start_server(
        engine,
        tokenizer,
        max_prompt_tokens=prompt_tokens,
        max_new_tokens=rollout.max_new_tokens,
        host=host,
        port=port,
    )
    print(f"Serving {source} on {host}:{port}", flush=True)
    interrupted.wait()
    grpc_server.stop()
