"""A model with its weights, for use outside a run."""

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
from rljax.rollout.sampler import with_sampling_settings
from rljax.tasks.prompts import as_rows, encode_prompts
from rljax.tools.episodes import environment_runner_for
from rljax.tools.toolbox import Toolbox
from rljax.trajectories import Group

_EXACT = ModelConfig(dtype="float32", kernels="portable")
_MOST_SLOTS = 256


class Model:
    """What `load_model` returns.

    Attributes:
        params: the float32 weights, by name. `generate` and `logprobs` use what it holds.
    """

    def __init__(self, source: ModelSource) -> None:
        self._source, arch = source, source.arch
        axes = source.settings.mesh
        mesh = sharding.make_mesh(axes.data, axes.fsdp, axes.tensor)
        self._spec = make_spec(arch, arch.vocab_size, mesh, _EXACT)
        self.params = source.params(arch, self._spec.mesh)

    def apply(self, params: Params, token_ids: ArrayLike, temperature: float = 1.0) -> jax.Array:
        """log p(token t + 1 | tokens up to t): [B, T] ids give [B, T − 1] values, in float32.

        It is pure, for jit and grad on any mesh. Pad each row at its end, with any valid id.
        A row has NaN from an id that the model lacks.
        """
        ids, arch = jnp.asarray(token_ids), self._spec.arch
        if ids.ndim != 2 or ids.shape[1] < 2 or not jnp.issubdtype(ids.dtype, jnp.integer):
            raise ValueError(f"token_ids must be [B, T] integers with T ≥ 2, not {jax.typeof(ids)}")
        spec = replace(self._spec_for(ids.shape[1]), mesh=sharding.unconstrained_mesh())
        score, placed = functools.partial(_score, spec), jax.typeof(ids).sharding
        if jax.sharding.get_abstract_mesh().explicit_axes:
            score = jax.sharding.auto_axes(score, out_sharding=jax.P(placed.spec[0], None))
        logprobs = score(params, ids, temperature)
        unknown = jnp.cumsum((ids < 0) | (ids >= arch.vocab_size), axis=1)[:, 1:]
        return jnp.where(unknown > 0, jnp.nan, logprobs)

    def logprobs(self, token_ids: Sequence[int]) -> np.ndarray:
        """log p(token i + 1 | tokens up to i): n ids give n − 1 values, computed in float32."""
        ids, vocab_size = np.asarray(token_ids), self._spec.arch.vocab_size
        if ids.ndim != 1 or ids.dtype.kind not in "iu" or ((ids < 0) | (ids >= vocab_size)).any():
            raise ValueError(f"token_ids must be one sequence of integers in [0, {vocab_size})")
        padded = np.zeros((1, buckets.round_up_by_doubling(64, len(ids) - 1) + 1), np.int32)
        padded[0, : len(ids)] = ids
        return np.array(_score(self._spec_for(len(ids)), self.params, padded, 1.0))[
            0, : len(ids) - 1
        ]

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
        """A response for each prompt: a string, messages or a row. Temperature 0 is greedy.

        A run, or an export of one, is prompted and stopped as it was in training, unless `stop`
        gives other strings. `on_text` gets the first response piece by piece, as it is written.
        A run also has its tools and environment, unless others are given, as for `Trainer`. The
        text is then of the whole episode.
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
            self._fast_spec,
            Config(rollout=rollout, seed=seed),
            longest_prompt=0,
            end_tokens=source.tokenizer.end_tokens,
            detokenize=decode,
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
    def _fast_spec(self) -> ModelSpec:
        """In the devices' usual precision, with their kernels."""
        return self._source.spec(self._spec.mesh, warnings.warn)

    def _spec_for(self, length: int) -> ModelSpec:
        return replace(self._spec, arch=self._spec.arch.for_length(length))


def load_model(name_or_folder: PathLike, step: int | None = None, *, revision: str = "") -> Model:
    """Opens a model or an adapter by its hub name or folder, or a run at `step` or its last.

    Adapters are merged in.
    """
    config = Config(model=ModelConfig(revision=revision))
    config = saved_config.with_tools_of(
        saved_config.inherit_prompt_settings(config, name_or_folder)[0], name_or_folder
    )
    return Model(ModelSource(name_or_folder, step, config))


def _streaming(stream: TextStream, on_text: Callable[[str], None]) -> Callable[[list[Group]], None]:
    def send(groups: list[Group]) -> None:
        response = groups[0].responses[0]
        if text := stream.new_text(response.token_ids.tolist(), is_whole=response.finished):
            on_text(text)

    return send


@functools.partial(jax.jit, static_argnums=0)
def _score(spec: ModelSpec, params: Params, ids: jax.Array, temperature: float) -> jax.Array:
    decoder = Decoder(spec, params)
    states = decoder.unpacked(ids[:, :-1])
    return token_logprobs(decoder, states, ids[:, 1:], temperature, with_entropy=False)[0]
