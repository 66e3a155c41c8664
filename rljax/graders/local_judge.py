"""A judge that is a local model on our own engine."""

import functools
import os
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from rljax.config.fields import JudgeConfig, RolloutConfig
from rljax.devices import hardware, sharding
from rljax.errors import RljaxError
from rljax.models.architecture import Architecture
from rljax.models.weights import abstract_params
from rljax.rewards.contract import in_process
from rljax.rewards.endpoint import EndpointJudge
from rljax.rewards.judged_rewards import Conversation, CutOff, Judge
from rljax.rewards.thinking import opens_thinking
from rljax.rollout.batch import sample_all
from rljax.rollout.capacity import Capacity
from rljax.rollout.engine import Engine
from rljax.rollout.sampling import Sampling
from rljax.storage.model_source import ModelSource, for_grading
from rljax.trajectories import Prompt

_MEMORY_SHARE = 1 / 8  # Of each device, for its cache and its own layout of the weights.


@in_process
class LocalJudge:
    """Answers conversations greedily, for `rewards.rubrics` and `rewards.generative_verifier`.

    Args:
        model: a hub name, a model's folder, RUN or RUN@STEP. Its weights load at the first call.
        max_tokens: the longest reply. A conversation that leaves no room for it gets None.
        concurrency: the number of conversations that decode at once.
        kernels: as `model.kernels`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        max_tokens: int = 16,
        concurrency: int = 8,
        kernels: str = "auto",
    ) -> None:
        self.name = os.fspath(model)
        self._concurrency = concurrency
        self._rollout = RolloutConfig(group_size=1, max_new_tokens=max_tokens)
        self.use(for_grading(model, kernels))

    def use(self, source: ModelSource) -> None:
        """Judges with `source` from now on. A resumed run gives the version that it began with."""
        self.source = source
        self._tokenizer, mesh = source.tokenizer, sharding.make_mesh(local=True)
        self._spec = spec = source.spec(mesh, warnings.warn)
        memory = spec.hardware.memory_bytes
        self._engines: dict[Architecture, Engine] = {}
        self._capacity_for = functools.partial(
            Capacity,
            sampling=Sampling(0),
            end_tokens=self._tokenizer.end_tokens,
            slots=self._concurrency,
            max_length=spec.arch.context,
            held_bytes=int((hardware.USABLE_SHARE - _MEMORY_SHARE) * memory),
            grows=True,  # Its conversations are seldom as long as its context.
            is_cast=True,
        )
        weights = sharding.device_bytes(abstract_params(spec.weights, mesh, spec.dtype))
        hardware.claims[self] = weights + min(
            self._capacity_for(spec).own_bytes, int(_MEMORY_SHARE * memory)
        )

    def __call__(self, conversations: Sequence[Conversation]) -> list[str | None]:
        replies: list[str | None] = [None] * len(conversations)
        room = self._spec.arch.context - self._rollout.max_new_tokens
        encoded = self._tokenizer.encode(conversations) if conversations else []
        prompts = [Prompt(0, row, ids) for row, ids in enumerate(encoded) if 0 < len(ids) <= room]
        # Under LongRoPE a conversation's length decides its factors.
        by_arch = defaultdict(list)
        for prompt in prompts:
            length = len(prompt.token_ids) + self._rollout.max_new_tokens
            by_arch[self._spec.arch.for_length(length)].append(prompt)
        for arch, own in by_arch.items():
            for group in sample_all(self._engine(arch), self._rollout, own):
                (response,), row = group.responses, group.prompt.row
                text = self._tokenizer.decode(response.token_ids.tolist())
                text = "<think>" * opens_thinking(self._tokenizer.render(conversations[row])) + text
                replies[row] = CutOff(text) if response.truncated else text
        return replies

    def _engine(self, arch: Architecture) -> Engine:
        if arch not in self._engines:
            spec = replace(self._spec, arch=arch)
            self._engines[arch] = Engine(self._capacity_for(spec), (0,))
            self._engines[arch].load(self.source.params(arch, spec.mesh, spec.dtype))
        return self._engines[arch]


def from_config(config: JudgeConfig, kernels: str = "auto") -> Judge:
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
            kernels=kernels,
        )
    return EndpointJudge(**vars(config))
