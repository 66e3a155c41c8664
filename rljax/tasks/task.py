"""A task: rows with their rewards, wording and tools."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from rljax import redaction
from rljax.config.conversion import build
from rljax.config.fields import JudgeConfig, RewardModelConfig
from rljax.data.rows import Row
from rljax.errors import RljaxError, check_not_from_python, listing, unknown_name
from rljax.importing import function_name
from rljax.models.tokenizer import PromptFormat
from rljax.rewards import contract, registry
from rljax.tasks import local_graders
from rljax.tools.toolbox import Toolbox
from rljax.trajectories import Episode

# A task's rewards: from their entries in the config to functions, checked against the rows.

RUN_ARGUMENTS = ("prompts", "completions", "completion_ids", "prompt_texts", "max_new_tokens")
OF_ENVIRONMENTS = ("environments", "episodes")  # In a task that has one.
MAIN = "the main reward"
_WITH_WEIGHT = re.compile(r"(.+?)\s*\*\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)")


@dataclass(frozen=True)
class _RewardFields:
    function: Any = None
    weight: float = 1.0
    gate: str | None = None
    settings: Any = None


@dataclass(frozen=True)
class Reward:
    name: str
    function: Callable[..., Any]
    weight: float = 1.0
    gate: str | None = None  # Another reward's name, or MAIN.


@contract.in_process
def _own_reward(episodes: Sequence[Episode]) -> list[float | None]:
    """`get_reward` was called as each episode ended."""
    for episode in episodes:
        if episode.reward_error:
            raise RuntimeError(episode.reward_error)
    return [episode.reward for episode in episodes]


OWN_REWARD = Reward("environment", _own_reward)


def reads_environments(function: Callable[..., Any]) -> bool:
    return bool(contract.wanted_arguments(function, {"environments": []}))


class RewardLoader:
    """Tasks share one judge and one reward model, made when a reward first needs them."""

    def __init__(self, judge: JudgeConfig, model: RewardModelConfig, kernels: str) -> None:
        self._judge = functools.cache(lambda: local_graders.local_judge_from_config(judge, kernels))
        self._reward_model = functools.cache(
            lambda: local_graders.reward_model_from_config(model, kernels)
        )
        self._named = {
            "judge.model": (judge.model, self._judge),
            "reward_model.name": (model.name, self._reward_model),
        }

    def warnings(self) -> list[str]:
        """For a model that is named, and that no reward has asked for so far."""
        return [
            f"{field} has no effect, since no reward uses it. See docs/reward-library.md."
            for field, (name, made) in self._named.items()
            if name and not made.cache_info().currsize
        ]

    def load(self, entries: Any, prefix: str) -> tuple[Reward, ...]:
        """From "a,b*0.5", a function, a list of such entries, or a mapping of names to entries."""
        if isinstance(entries, str):
            entries = [entry.strip() for entry in entries.split(",") if entry.strip()]
        if isinstance(entries, ConfigDict) and len(entries) > 1:
            raise RljaxError(
                "A ConfigDict sorts its keys, which would change the main reward. "
                "Write each task and its rewards as plain dictionaries."
            )
        if isinstance(entries, Mapping | ConfigDict):
            named = list(entries.items())
        else:
            named = [("", e) for e in (entries if isinstance(entries, list | tuple) else [entries])]
        rewards = [self._load_one(name, entry, prefix) for name, entry in named]
        names = [reward.name for reward in rewards]
        if len(set(names)) < len(names):
            raise RljaxError(f"Each of a task's rewards needs its own name, not {names}.")
        return tuple(_gated(reward, rewards) for reward in rewards)

    def _load_one(self, name: str, entry: Any, prefix: str) -> Reward:
        if isinstance(entry, str) and (match := _WITH_WEIGHT.fullmatch(entry)):
            entry = {"function": match[1], "weight": float(match[2])}
        values = entry if isinstance(entry, Mapping | ConfigDict) else {"function": entry}
        fields = build(_RewardFields, values, f"{prefix}{name}.")
        function = name if fields.function is None else fields.function
        check_not_from_python(function, prefix.rstrip("."))
        if isinstance(function, str):
            own_name, function = registry.resolve(function, {"rm": self._reward_model})
        elif callable(function):
            own_name = function_name(function)
        else:
            raise RljaxError(f"The reward {name!r} must be a function or a name, not {function!r}.")
        name, bound = name or own_name, fields.settings or {}
        if not isinstance(bound, Mapping | ConfigDict):
            raise RljaxError(
                f"The settings of the reward {name!r} must be a mapping, not {bound!r}."
            )
        redaction.check_present(bound, f"{prefix}{name}.settings")
        if given := set(bound.keys()) & set(RUN_ARGUMENTS):
            raise RljaxError(
                f"The run gives the reward {name!r} its {min(given)}. It is no setting."
            )
        try:
            inspect.signature(function).bind_partial(**bound)
        except TypeError as error:
            raise RljaxError(f"Check the settings of the reward {name!r}: it {error}.") from error
        except ValueError as error:
            raise RljaxError(
                f"The reward {name!r} has no signature to read. Wrap it in a function of your own."
            ) from error
        function = functools.partial(function, **bound) if bound else function
        asked = inspect.signature(function).parameters.get("judge")
        if asked and asked.kind is asked.KEYWORD_ONLY and asked.default is asked.empty:
            function = functools.partial(function, judge=self._judge())
        registry.check_settings(name, function)
        return Reward(name, function, fields.weight, fields.gate)


def _gated(reward: Reward, rewards: Sequence[Reward]) -> Reward:
    """RDPO's gates are the default: the main reward gates length, and rubrics gate a reward model.

    They follow the functions, under whatever names those have.
    """
    if reward.gate and reward.gate not in (names := [each.name for each in rewards]):
        raise unknown_name("gate", reward.gate, names)
    if reward.gate is None and registry.built_in_name(reward.function) == "length":
        return dataclasses.replace(reward, gate=MAIN)
    if reward.gate is None and any(
        isinstance(x, local_graders.RewardModel) for x in contract.layers(reward.function)
    ):
        rubrics = (x.name for x in rewards if registry.built_in_name(x.function) == "rubrics")
        return dataclasses.replace(reward, gate=next(rubrics, None))
    return reward


def check_rows(reward: Reward, rows: Sequence[Row], source: str) -> None:
    """A row that a built-in reward can't use is reported now, and not hours into the run."""
    check = registry.row_check(reward.function)
    faults: dict[int, RljaxError] = {}
    for number, row in enumerate(rows if check else (), 1):
        try:
            check(row)  # type: ignore[misc]
        except RljaxError as fault:
            faults[number] = fault
    if faults:
        raise RljaxError(
            f"The reward {reward.name!r} can't use {listing(list(faults))} of {source}. "
            f"{faults[min(faults)]}"
        )


# A task: rows with their rewards, wording and tools.


@dataclass(frozen=True)
class Task:
    name: str
    train: list[Row]
    eval: list[Row]
    rewards: tuple[Reward, ...]
    weight: float = 1.0
    full_marks: float = 1.0
    metric: Callable[..., Any] | None = None  # The user's own, for selection.
    summaries: tuple[str, ...] = ()  # Of how the data was read.
    warnings: tuple[str, ...] = ()
    fingerprint: str = ""  # Of the training data's records, as they were given.
    main: int = 0
    unevaluated: frozenset[str] = frozenset()  # The rewards that can't read the held-out rows.
    wording: PromptFormat = field(default_factory=PromptFormat)
    sets: Mapping[str, range] = field(default_factory=dict)  # Where each named one is in `eval`.
    toolbox: Toolbox | None = None

    @property
    def has_environment(self) -> bool:
        return bool(self.toolbox and self.toolbox.has_environment)

    @property
    def reads_environments(self) -> bool:
        functions = filter(None, [self.metric, *(reward.function for reward in self.rewards)])
        return self.has_environment and any(map(reads_environments, functions))

    @property
    def is_rewarded(self) -> bool:
        """Otherwise it learns from a teacher, and any rewards only measure it."""
        return any(reward.weight for reward in self.rewards)

    @functools.cached_property
    def main_candidates(self) -> list[int]:
        """The main reward, and those that take its place in turn where it doesn't apply.

        As in TRL, a user's function says so by returning None for a whole group.
        """
        found = [self.main] if self.rewards else []
        for index in range(self.main + 1, len(self.rewards)):
            is_users = not registry.built_in_name(self.rewards[found[-1]].function)
            if is_users and not registry.is_shaping(self.rewards[index].function):
                found.append(index)
        return found

    @functools.cached_property
    def columns(self) -> list[str]:
        names = dict.fromkeys(name for row in (*self.train, *self.eval) for name in row)
        return [name for name in names if isinstance(name, str) and name != "prompt"]

    def is_right(self, main_scores: np.ndarray) -> np.ndarray:
        """A response that couldn't be scored isn't known to be right."""
        return main_scores.astype(np.float32) >= np.float32(self.full_marks)

    def prefix(self, tasks: Sequence["Task"]) -> str:
        """For the names of its metrics, if it is one of several."""
        return f"{self.name}/" * (len(tasks) > 1)

    def label(self, tasks: Sequence["Task"]) -> str:
        """The same for a message."""
        return f" of {self.name}" * (len(tasks) > 1)
