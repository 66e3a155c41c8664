"""Times 64 episodes of four turns, whose tool sleeps for long-tailed times, on the real engine."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from experiments import tables
from experiments.speed.forced_lengths import ForcedLengths
from rljax.cli.check import synthetic
from rljax.config.fields import Config, RolloutConfig
from rljax.errors import unknown_name_error
from rljax.models import hub
from rljax.models.tokenizer import Tokenizer
from rljax.rollout.capacity import Capacity
from rljax.rollout.engine import Engine
from rljax.rollout.generation import sample_all
from rljax.rollout.interfaces import EngineInterface, RequestId
from rljax.rollout.sampling import SamplingParams
from rljax.tasks.prompts import encode_prompts
from rljax.tools.episodes import environment_runner_for
from rljax.tools.toolbox import Toolbox
from rljax.trajectories import Tokens

_EPISODES = 64
_TURNS = 4
_TURN_TOKENS = 16
_MEDIAN_SECONDS = {"full": 1.0, "tiny": 0.001}
_BUDGETS = {"full": 256, "tiny": 512}  # A tiny model's tokenizer may spell every letter out.
# So small that a CPU decodes it about as fast as an accelerator does a real model.
_SIZES = {"width": 64, "mlp": 128, "layers": 2, "heads": 4, "kv_heads": 2, "head_dim": 16}


class _Sleeper:
    """An environment whose one tool sleeps for each of the row's times in turn."""

    def reset(self, sleeps: list[float]) -> None:
        self._sleeps = iter(sleeps)

    def work(self) -> str:
        """Takes its time."""
        time.sleep(next(self._sleeps))
        return "Done."


class _ForcedTurns(ForcedLengths):
    """Ends every turn after the same number of tokens, wherever it begins."""

    def __init__(self, engine: EngineInterface) -> None:
        self._turn_end = 0  # Of the request that is starting.
        super().__init__(engine, lambda request: self._turn_end)

    def start(
        self, slot: int, request: RequestId, prompt: Tokens, so_far: Tokens, max_tokens: int
    ) -> int | None:
        self._turn_end = len(so_far) + _TURN_TOKENS
        return super().start(slot, request, prompt, so_far, max_tokens)


def report(model: str, size: str, rounds: int) -> None:
    """Prints the time of all the episodes, and of the slowest alone. `model` has the tokenizer."""
    if size not in _MEDIAN_SECONDS:
        raise unknown_name_error("size", size, _MEDIAN_SECONDS)
    sleeps = _MEDIAN_SECONDS[size] * np.random.default_rng(0).lognormal(0, 1, (_EPISODES, _TURNS))
    budget = _BUDGETS[size]
    tokenizer = Tokenizer(hub.locate(model, weights=False), template="tools")
    spec = synthetic.spec_for(vocab=tokenizer.vocab_size, **_SIZES, qk_norm=False)
    params = synthetic.random_params(spec)
    rollout = RolloutConfig(group_size=1, max_new_tokens=budget, max_turns=_TURNS)
    toolbox = Toolbox.from_config(
        Config(), environment_factory=_Sleeper, parser=lambda _: {"name": "work"}
    )

    def time_episodes(sleeps_by_episode: Sequence[Any]) -> float:
        rows = [{"prompt": "Work.", "sleeps": list(times)} for times in sleeps_by_episode]
        encoded = encode_prompts(tokenizer, spec.arch, rows, 0, budget, toolbox)
        max_length = encoded.longest + budget
        capacity = Capacity(spec, SamplingParams(), (), slots=_EPISODES, max_length=max_length)
        engine = Engine(capacity, (0,))
        engine.load(params)
        engine.warm_up(max_length)
        runner = environment_runner_for(encoded.episode_handlers, rollout, encoded.longest)
        started = time.perf_counter()
        groups = sample_all(
            _ForcedTurns(engine), rollout, encoded.prompts, environment_runner=runner
        )
        for group in groups:
            episode = group.responses[0].episode
            assert episode and episode.calls == _TURNS and not episode.errors
        return time.perf_counter() - started

    slowest = sleeps[sleeps.sum(axis=1).argmax()]
    timings = [(time_episodes([slowest]), time_episodes(list(sleeps))) for _ in range(rounds)]
    alone, together = np.median(timings, axis=0)
    times = {
        "the slowest episode, alone": alone,
        f"all {_EPISODES}": together,
        "lockstep: each turn's longest sleep, added up": sleeps.max(axis=0).sum(),
    }
    rows = [[name, f"{value:.1f}", f"{value / alone:.2f}"] for name, value in times.items()]
    print(tables.markdown(["episodes", "seconds", "of the slowest's"], rows), flush=True)
