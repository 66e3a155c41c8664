"""A Hugging Face sequence-classification checkpoint, as a reward."""

import dataclasses
import functools
import os
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from rljax import ladders
from rljax.config.fields import RewardModelConfig
from rljax.data.messages import as_turns
from rljax.devices import hardware, sharding
from rljax.errors import RljaxError
from rljax.models import hub
from rljax.models.architecture import is_classifier
from rljax.models.decoder import Decoder
from rljax.models.ops.products import contract
from rljax.models.spec import ModelSpec
from rljax.models.weights import Params, abstract_params
from rljax.rewards.contract import in_process
from rljax.rewards.thinking import PromptTexts, answers
from rljax.storage.model_source import ModelSource, for_grading


@in_process
class RewardModel:
    """A reward function: clip((the model's scalar − low) / (high − low), 0, 1).

    The model is a sequence classifier with one label, of a supported family, by hub name or folder.
    Its weights load at the first call. A conversation longer than its context gets None.
    It reads what follows the thinking, and no answer gets 0. `kernels` is as `model.kernels`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        low: float = -20.0,
        high: float = 20.0,
        kernels: str = "auto",
    ) -> None:
        if not low < high:
            raise RljaxError(f"A reward model's low ({low}) must be below its high ({high}).")
        self.name = os.fspath(model)
        self._low = low
        self._high = high
        self.use(for_grading(model, kernels))

    def use(self, source: ModelSource) -> None:
        """Scores with `source` from now on. A resumed run gives the version that it began with."""
        stated = hub.read_json(source.description / "config.json")
        if not is_classifier(source.description):
            raise RljaxError(
                f"{self.name} isn't a sequence-classification model. Name a reward model."
            )
        arch = source.arch.with_scalar_head()
        self.source = source
        self._params: Params | None = None
        self._tokenizer, self._pad = source.tokenizer, stated.get("pad_token_id")
        self._spec = spec = source.spec(sharding.make_mesh(local=True), warnings.warn, arch)
        weights = abstract_params(spec.weights, spec.mesh, spec.dtype)
        hardware.claims[self] = sharding.device_bytes(weights)

    def __call__(
        self, prompts: Sequence[Any], completions: Sequence[Any], prompt_texts: PromptTexts = None
    ) -> list[float | None]:
        texts = answers(completions, prompt_texts)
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
        last = max((index for index, token in enumerate(ids) if token != self._pad), default=0)
        padded = np.pad(ids, (0, ladders.doubled_to(64, len(ids)) - len(ids)))
        spec = dataclasses.replace(self._spec, arch=self._spec.arch.for_length(len(ids)))
        scalar = float(_scalar(spec, self._loaded_params(), padded[None], last))
        return float(np.clip((scalar - self._low) / (self._high - self._low), 0, 1))

    def _loaded_params(self) -> Params:
        if self._params is None:
            spec = self._spec
            self._params = self.source.params(spec.arch, spec.mesh, spec.dtype)
        return self._params


def from_config(config: RewardModelConfig, kernels: str = "auto") -> RewardModel:
    if not config.name:
        raise RljaxError("The reward rm needs a model. Set reward_model.name.")
    return RewardModel(config.name, low=config.low, high=config.high, kernels=kernels)


@functools.partial(jax.jit, static_argnums=0)
def _scalar(spec: ModelSpec, params: Params, ids: jax.Array, last: int) -> jax.Array:
    return contract("d,od->", Decoder(spec, params).unpacked(ids)[0, last], params["head"])
