"""`load_model`: a model with its weights, to generate text and compute log-probs outside a run."""

import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from rljax import assembly, buckets
from rljax.checkpoints import saved_config
from rljax.checkpoints.model_source import ModelSource, PathLike
from rljax.config.fields import Config, ModelConfig, RolloutConfig
from rljax.data.rows import Columns
from rljax.devices import sharding
from rljax.models.decoder import Decoder
from rljax.models.logprobs import token_logprobs
from rljax.models.spec import ModelSpec, make_spec
from rljax.models.tokenizer import TextStream
from rljax.models.weights import Params
from rljax.rollout.generation import with_sampling_settings
from rljax.tasks.prompts import as_rows, encode_prompts
from rljax.tools.episodes import environment_runner_for
from rljax.tools.toolbox import Toolbox
from rljax.trajectories import Group

# Log-probs are computed in float32, with plain JAX in place of kernels.
_EXACT = ModelConfig(dtype="float32", kernels="portable")
_MOST_SLOTS = 256
_SHORTEST_BUCKET = 64  # Tokens. `logprobs` pads to this length, doubled as often as needed.


class Model:
    """A model with its weights on the devices, as `load_model` returns it.

    Args:
        only_generates: the weights are read as sampling needs them, which takes less memory.

    Attributes:
        params: the float32 weights, by name. `generate` and `logprobs` use what it holds.
    """

    def __init__(self, source: ModelSource, *, only_generates: bool = False) -> None:
        self._source = source
        self._only_generates = only_generates
        arch = source.arch
        axes = source.settings.mesh
        mesh = sharding.make_mesh(axes.data, axes.fsdp, axes.tensor)
        self._spec = make_spec(arch, arch.vocab_size, mesh, _EXACT)
        if only_generates:
            self.params = source.frozen_params(self._sampling_spec)
        else:
            self.params = source.params(arch, self._spec.mesh)

    def apply(self, params: Params, token_ids: ArrayLike, temperature: float = 1.0) -> jax.Array:
        """Returns log p(token t + 1 | tokens up to t): [B, T − 1] float32 values for [B, T] ids.

        It is a pure function, for jit and grad on any mesh. Pad each row at its end, with any valid
        id. A row's values are NaN from the first id that is outside the vocabulary.
        """
        ids = jnp.asarray(token_ids)
        if ids.ndim != 2 or ids.shape[1] < 2 or not jnp.issubdtype(ids.dtype, jnp.integer):
            raise ValueError(f"token_ids must be [B, T] integers with T ≥ 2, not {jax.typeof(ids)}")
        spec = replace(self._spec_for(ids.shape[1]), mesh=sharding.unconstrained_mesh())
        score = functools.partial(_next_token_logprobs, spec)
        if jax.sharding.get_abstract_mesh().explicit_axes:
            # The decoder needs Auto axes. The result's rows are sharded as those of the ids are.
            batch_axis = jax.typeof(ids).sharding.spec[0]
            score = jax.sharding.auto_axes(score, out_sharding=jax.P(batch_axis, None))
        logprobs = score(params, ids, temperature)
        is_unknown = (ids < 0) | (ids >= self._spec.arch.vocab_size)
        unknown_so_far = jnp.cumsum(is_unknown, axis=1)[:, 1:]
        return jnp.where(unknown_so_far > 0, jnp.nan, logprobs)

    def logprobs(self, token_ids: Sequence[int]) -> np.ndarray:
        """Returns log p(token i + 1 | tokens up to i): n − 1 values for n ids, in float32."""
        ids = np.asarray(token_ids)
        vocab_size = self._spec.arch.vocab_size
        if ids.ndim != 1 or ids.dtype.kind not in "iu" or ((ids < 0) | (ids >= vocab_size)).any():
            raise ValueError(f"token_ids must be one sequence of integers in [0, {vocab_size})")
        predicted = len(ids) - 1
        bucket = buckets.round_up_by_doubling(_SHORTEST_BUCKET, predicted)
        padded = np.zeros((1, bucket + 1), np.int32)
        padded[0, : len(ids)] = ids
        logprobs = _next_token_logprobs(self._spec_for(len(ids)), self.params, padded, 1.0)
        return np.array(logprobs)[0, :predicted]

    def generate(
        self,
        prompts: Iterable[Any],
        max_new_tokens: int = 256,
        temperature: float = 1.0,
        seed: int = 0,
        *,
        top_k: int = 0,
        top_p: float = 1.0,
        stop: str | Sequence[str] | None = None,
        on_text: Callable[[str], None] | None = None,
        tools: Any = None,
        environment_factory: Any = None,
        parser: Any = None,
        max_turns: int | None = None,
    ) -> list[str]:
        """Returns a response to each prompt, which is a string, a list of messages or a row.

        Temperature 0 is greedy. `on_text` gets the first response piece by piece, as it is written.

        A run, or an export of one, is prompted and stopped as it was in training, unless `stop`
        gives other strings. A run also has its tools and environment, unless others are given, as
        for `Trainer`. The text is then that of the whole episode.
        """
        source = self._source
        trained_with = source.settings.rollout
        toolbox = Toolbox.from_config(
            source.settings, tools=tools, environment_factory=environment_factory, parser=parser
        )
        tokenizer = source.tokenizer
        ignored = Columns.from_config(source.settings.data).ignored
        columns = Columns(template=tokenizer.prompt_format.template, ignored=ignored)
        rows = as_rows(prompts, columns, toolbox)
        sampling = {
            "max_new_tokens": max_new_tokens,
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "stop": trained_with.stop if stop is None else stop,
            "max_turns": trained_with.max_turns if max_turns is None else max_turns,
        }
        slots = min(buckets.round_up_by_doubling(1, len(rows)), _MOST_SLOTS)
        rollout = with_sampling_settings(RolloutConfig(group_size=1, slots=slots), sampling, seed)
        if all(row.keys() == {"prompt"} for row in rows):
            tokenizer = tokenizer.with_prompt_format(tokenizer.prompt_format.for_bare_prompts())
        encoded = encode_prompts(tokenizer, source.arch, rows, 0, max_new_tokens, toolbox)

        decode = source.tokenizer.decode
        sampler = assembly.build_sampler(
            self._sampling_spec,
            Config(rollout=rollout, seed=seed),
            longest_prompt=0,
            end_tokens=source.tokenizer.end_tokens,
            detokenize=decode,
            given_dtype=self._sampling_spec.dtype if self._only_generates else "float32",
        )
        sampler.update_params(self.params, version=0)
        groups = sampler.sample(
            encoded.prompts,
            longest_prompt=encoded.longest,
            stream=(),
            environment_runner=environment_runner_for(
                encoded.episode_handlers, rollout, encoded.longest
            ),
            on_growth=_streaming(TextStream(decode), on_text) if on_text else None,
        )
        return [decode(group.responses[0].token_ids.tolist()) for group in groups]

    @functools.cached_property
    def _sampling_spec(self) -> ModelSpec:
        """The runtime settings for sampling: the devices' usual precision, and their kernels."""
        spec = self._source.spec(self._spec.mesh, warnings.warn)
        return self._source.frozen_spec(spec) if self._only_generates else spec

    def _spec_for(self, length: int) -> ModelSpec:
        """Returns the float32 spec for a sequence's length, on which LongRoPE's factors depend."""
        return replace(self._spec, arch=self._spec.arch.for_length(length))


def load_model(name_or_folder: PathLike, step: int | None = None, *, revision: str = "") -> Model:
    """Opens a model or an adapter by its hub name or folder, or a run at `step` or its last.

    Adapters are merged in.
    """
    config = Config(model=ModelConfig(revision=revision))
    config, _ = saved_config.inherit_prompt_settings(config, name_or_folder)
    config = saved_config.with_tools_of(config, name_or_folder)
    return Model(ModelSource(name_or_folder, step, config))


def _streaming(stream: TextStream, on_text: Callable[[str], None]) -> Callable[[list[Group]], None]:
    """Returns a callback for the sampler that sends the first response's new text to `on_text`."""

    def send(groups: list[Group]) -> None:
        response = groups[0].responses[0]
        if text := stream.new_text(response.token_ids.tolist(), is_whole=response.finished):
            on_text(text)

    return send


@functools.partial(jax.jit, static_argnums=0)
def _next_token_logprobs(
    spec: ModelSpec, params: Params, ids: jax.Array, temperature: float
) -> jax.Array:
    decoder = Decoder(spec, params)
    states = decoder.unpacked(ids[:, :-1])
    logprobs, _ = token_logprobs(decoder, states, ids[:, 1:], temperature, with_entropy=False)
    return logprobs
