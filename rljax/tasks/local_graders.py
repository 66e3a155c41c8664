"""Graders that run on this process's devices: a generative judge, and a reward model.

Each reserves its device memory when it is made, so that the policy's KV cache leaves room for it,
and loads its weights at the first call.
"""

import functools
import os
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from rljax import buckets
from rljax.checkpoints.model_source import ModelSource, open_grader
from rljax.config.fields import JudgeConfig, ModelConfig, RewardModelConfig, RolloutConfig
from rljax.data.messages import as_turns
from rljax.devices import hardware, sharding
from rljax.errors import RljaxError
from rljax.models import hub
from rljax.models.architecture import Architecture, is_classifier
from rljax.models.decoder import Decoder
from rljax.models.kernels.products import contract
from rljax.models.spec import ModelSpec
from rljax.models.weights import Params, abstract_params
from rljax.rewards.contract import in_process
from rljax.rewards.endpoint import EndpointJudge
from rljax.rewards.judges import Conversation, CutOff, Judge
from rljax.rewards.response_text import PromptTexts, opens_thinking, texts_after_thinking
from rljax.rollout.sampler import ReservedMemory, Sampler
from rljax.trajectories import Prompt, Response

_DEFAULTS = ModelConfig()
_MEMORY_SHARE = 1 / 8  # Of each device, for a judge's KV cache and its layout of the weights.
_SHORTEST_BUCKET = 64  # Tokens. A reward model pads to this length, doubled as often as needed.


@in_process
class LocalJudge:
    """Answers conversations greedily, for `rewards.rubrics` and `rewards.generative_verifier`.

    Args:
        model: a hub name, a model's folder, RUN or RUN@STEP. Its weights load at the first call.
        max_tokens: the longest reply. A conversation that leaves no room for it gets None.
        concurrency: the number of conversations that decode at once.
        kernels: as `model.kernels`.
        quantize: as `model.quantize`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        max_tokens: int = 16,
        concurrency: int = 8,
        kernels: str = "auto",
        quantize: str | None = None,
    ) -> None:
        self.name = os.fspath(model)
        self._rollout = RolloutConfig(
            group_size=1, max_new_tokens=max_tokens, temperature=0, slots=concurrency
        )
        self.use(open_grader(model, kernels, quantize))

    def use(self, source: ModelSource) -> None:
        """Judges with `source` from now on. A resumed run gives the version that it began with."""
        self.source = source
        self._tokenizer = source.tokenizer
        mesh = sharding.make_mesh(devices=jax.local_devices())
        spec = source.frozen_spec(source.spec(mesh, warnings.warn))
        self._spec = spec
        self._samplers: dict[Architecture, Sampler] = {}
        weight_bytes = sharding.device_bytes(abstract_params(spec.weights, spec.mesh, spec.dtype))
        engine_bytes = self._new_sampler(spec.arch).capacity().total_bytes
        allowed_bytes = int(_MEMORY_SHARE * spec.hardware.memory_bytes)
        hardware.reserved_bytes[self] = weight_bytes + min(engine_bytes, allowed_bytes)

    def __call__(self, conversations: Sequence[Conversation]) -> list[str | None]:
        replies: list[str | None] = [None] * len(conversations)
        longest = self._spec.arch.context - self._rollout.max_new_tokens
        encoded = self._tokenizer.encode(conversations) if conversations else []
        # Under LongRoPE, a conversation's length decides which factors apply.
        prompts_by_arch = defaultdict(list)
        for row, ids in enumerate(encoded):
            if 0 < len(ids) <= longest:
                arch = self._spec.arch.for_length(len(ids) + self._rollout.max_new_tokens)
                prompts_by_arch[arch].append(Prompt(0, row, ids))
        for arch, prompts in prompts_by_arch.items():
            for group in self._sampler(arch).sample(prompts, stream=()):
                row = group.prompt.row
                replies[row] = self._reply_text(conversations[row], group.responses[0])
        return replies

    def _reply_text(self, conversation: Conversation, response: Response) -> str:
        """Decodes a reply, with the "<think>" that the chat template may have written for it."""
        text = self._tokenizer.decode(response.token_ids.tolist())
        if opens_thinking(self._tokenizer.render(conversation)):
            text = "<think>" + text
        return CutOff(text) if response.truncated else text

    def _sampler(self, arch: Architecture) -> Sampler:
        """Returns a sampler that has the weights. It keeps them and its KV cache between calls."""
        if arch not in self._samplers:
            sampler = self._new_sampler(arch)
            params = self.source.frozen_params(replace(self._spec, arch=arch))
            sampler.update_params(params, version=0)
            self._samplers[arch] = sampler
        return self._samplers[arch]

    def _new_sampler(self, arch: Architecture) -> Sampler:
        others_share = hardware.USABLE_SHARE - _MEMORY_SHARE
        return Sampler(
            replace(self._spec, arch=arch),
            self._rollout,
            longest_prompt=arch.context - self._rollout.max_new_tokens,
            end_tokens=self._tokenizer.end_tokens,
            reserved=ReservedMemory(int(others_share * self._spec.hardware.memory_bytes)),
            cache_grows=True,  # Its conversations are seldom as long as its context.
            is_cast=True,
        )


def local_judge_from_config(config: JudgeConfig, model: ModelConfig = _DEFAULTS) -> Judge:
    """Returns the config's judge: an endpoint if it has a `url`, and otherwise a local model."""
    if not config.model:
        raise RljaxError(
            "A judge is needed. Set judge.model to a local model, "
            "or judge.url and judge.model to an OpenAI-compatible endpoint."
        )
    if not config.url:
        return LocalJudge(
            config.model,
            max_tokens=config.max_tokens,
            concurrency=config.concurrency,
            kernels=model.kernels,
            quantize=model.quantize,
        )
    return EndpointJudge(**vars(config))


@in_process
class RewardModel:
    """A reward function: clip((the model's scalar − low) / (high − low), 0, 1).

    The model is a sequence classifier with one label, of a supported family, by hub name or folder.
    Its weights load at the first call. A conversation longer than its context gets None.
    The model reads the answer that follows any thinking, and a response with no answer gets 0.
    `kernels` and `quantize` are as `model.kernels` and `model.quantize`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        low: float = -20.0,
        high: float = 20.0,
        kernels: str = "auto",
        quantize: str | None = None,
    ) -> None:
        if not low < high:
            raise RljaxError(f"A reward model's low ({low}) must be below its high ({high}).")
        self.name = os.fspath(model)
        self._low = low
        self._high = high
        self.use(open_grader(model, kernels, quantize))

    def use(self, source: ModelSource) -> None:
        """Scores with `source` from now on. A resumed run gives the version that it began with."""
        model_config = hub.read_json(source.description / "config.json")
        if not is_classifier(source.description):
            raise RljaxError(
                f"{self.name} isn't a sequence-classification model. Name a reward model."
            )
        arch = source.arch.with_scalar_head()
        self.source = source
        self._params: Params | None = None
        self._tokenizer = source.tokenizer
        self._pad_id = model_config.get("pad_token_id")
        spec = source.spec(sharding.make_mesh(devices=jax.local_devices()), warnings.warn, arch)
        self._spec = spec
        weights = abstract_params(spec.weights, spec.mesh, spec.dtype)
        hardware.reserved_bytes[self] = sharding.device_bytes(weights)

    def __call__(
        self, prompts: Sequence[Any], completions: Sequence[Any], prompt_texts: PromptTexts = None
    ) -> list[float | None]:
        texts = texts_after_thinking(completions, prompt_texts)
        conversations = [
            [*as_turns(prompt), {"role": "assistant", "content": text}]
            for prompt, text in zip(prompts, texts, strict=True)
        ]
        encoded = self._tokenizer.encode(conversations, finished=True)
        return [
            self._reward(ids) if text else 0.0 for ids, text in zip(encoded, texts, strict=True)
        ]

    def _reward(self, ids: list[int]) -> float | None:
        if len(ids) > self._spec.arch.context:
            return None
        # transformers reads, and so trains, the last token that isn't the pad token.
        last = max((index for index, token in enumerate(ids) if token != self._pad_id), default=0)
        padded = np.pad(
            ids, (0, buckets.round_up_by_doubling(_SHORTEST_BUCKET, len(ids)) - len(ids))
        )
        spec = replace(self._spec, arch=self._spec.arch.for_length(len(ids)))
        scalar = float(_head_output(spec, self._loaded_params(), padded[None], last))
        return float(np.clip((scalar - self._low) / (self._high - self._low), 0, 1))

    def _loaded_params(self) -> Params:
        if self._params is None:
            self._params = self.source.frozen_params(self._spec)
        return self._params


def reward_model_from_config(
    config: RewardModelConfig, model: ModelConfig = _DEFAULTS
) -> RewardModel:
    """Returns the reward model that the config names."""
    if not config.name:
        raise RljaxError("The reward rm needs a model. Set reward_model.name.")
    return RewardModel(
        config.name,
        low=config.low,
        high=config.high,
        kernels=model.kernels,
        quantize=model.quantize,
    )


@functools.partial(jax.jit, static_argnums=0)
def _head_output(spec: ModelSpec, params: Params, ids: jax.Array, last: int) -> jax.Array:
    """Returns the scalar head's output at the position `last` of the [1, T] ids."""
    hidden_states = Decoder(spec, params).unpacked(ids)
    return contract("d,od->", hidden_states[0, last], params["head"])
