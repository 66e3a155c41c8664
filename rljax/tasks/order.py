"""The order in which a run draws its prompts: tasks by weight, and rows by a curriculum."""

import bisect
import copy
import inspect
import numbers
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from rljax import plugin_state
from rljax.data.rows import Row
from rljax.errors import RljaxError
from rljax.plugin_state import Attributes
from rljax.plugins import Extra, Plugin, Setting, warnings_of
from rljax.tasks.prompts import EncodedPrompts
from rljax.trajectories import Group, Prompt

_MADE_WITH = ("rows", "seed", "task")
_PICKS_WITH = ("number", "rng", "step")
_OBSERVES = ("index", "rewards", "correct", "group", "step")


def next_task(drawn: Sequence[int], weights: Sequence[float]) -> int:
    """The one that is furthest behind its share, so even a small step is a fair mix."""
    return int(np.argmin((np.array(drawn) + 0.5) / weights))


class Epochs:
    """The default curriculum: every row once, and then again in a new order."""

    def __init__(self, rows: Sequence[Row], seed: int, task: int, shuffle: bool) -> None:
        self._size, self._key, self._shuffle = len(rows), [seed % 2**32, task], shuffle
        self._epoch, self._order = -1, np.empty(0, int)

    def pick(self, number: int) -> int:
        epoch, index = divmod(number, self._size)
        if self._shuffle and epoch != self._epoch:
            # RandomState's numbers are frozen across NumPy versions, so any version can resume.
            generator = np.random.RandomState([*self._key, epoch])
            self._epoch, self._order = epoch, generator.permutation(self._size)
        return self._order[index] if self._shuffle else index


class Curriculum:
    """The contract of a curriculum plug-in, for one task. Making one tries a pick."""

    def __init__(
        self,
        label: str,
        part: Any,
        extra: Extra,
        settings: Collection[Setting],
        task: int,
        rows: Sequence[Row],
        seed: int,
    ) -> None:
        self._label, self._size, self._key, plugins = label, len(rows), [seed, task], []
        if isinstance(part, type) or (callable(part) and not hasattr(part, "pick")):
            plugins.append(Plugin(label, part, _MADE_WITH, extra, settings))
            part = plugins[0](rows=rows, seed=seed, task=task)
        if not hasattr(part, "pick"):
            raise RljaxError(
                f"{label} needs a method `pick`, which returns the index of the next row. "
                "It may also have a method `observe` and an attribute `state`."
            )
        self._pick = Plugin(f"{label}, in pick,", part.pick, _PICKS_WITH, extra, settings)
        observe = getattr(part, "observe", lambda: None)
        self._observe = Plugin(f"{label}, in observe,", observe, _OBSERVES, extra, settings)
        self.warnings = warnings_of(settings, *plugins, self._pick, self._observe)
        self._part, self._first = part, copy.deepcopy(getattr(part, "state", None))
        self.attributes = Attributes(None if isinstance(part, Epochs) else part, ignored=[rows])
        for name in _misnamed_observers(part):
            fault = f"{label} has an `{name}`, which is never called. Name it `observe`."
            if plugins:  # The run made the object, so the user's own code can't call it either.
                raise RljaxError(fault)
            self.warnings.append(fault)
        first = self.state()
        self.pick(0, 1)
        self.restore(first)
        self.attributes.restore({})

    def pick(self, number: int, step: int) -> int:
        rng = np.random.default_rng([*self._key, number]) if "rng" in self._pick.names else None
        index = self._pick(number=number, rng=rng, step=step)
        index = index.item() if getattr(index, "shape", None) == () else index
        if not isinstance(index, numbers.Integral) or index not in range(self._size):
            raise RljaxError(
                f"{self._label} must pick the index of one row, from 0 to {self._size - 1}, "
                f"not {str(index)[:80]}."
            )
        return int(index)

    def observe(self, **scored: Any) -> None:
        self._observe(**scored)

    def state(self) -> Any:
        return plugin_state.encode(getattr(self._part, "state", None), self._first, self._label)

    def restore(self, saved: Any) -> None:
        if hasattr(self._part, "state"):
            self._part.state = plugin_state.into(
                self._part.state, plugin_state.decode(saved, self._first)
            )


def _misnamed_observers(part: Any) -> list[str]:
    """Returns the methods that look meant as `observe`, and that no other method calls."""
    if hasattr(part, "observe"):
        return []
    methods = dict(inspect.getmembers(part, inspect.ismethod))
    called = {name for x in methods.values() for name in x.__code__.co_names}
    return [name for name in methods.keys() - called if name.startswith(("update", "observ"))]


class PromptStream:
    """Endless prompts. `prompts` are those of `encoded` by task, each with its row's index."""

    def __init__(
        self,
        prompts: Sequence[Sequence[Prompt]],
        encoded: EncodedPrompts,
        weights: Sequence[float],
        curricula: Sequence[Curriculum],
    ) -> None:
        self._prompts, self._rows, self._weights = prompts, encoded.rows, weights
        self._curricula, self._drawn = curricula, [0] * len(prompts)
        self.longest, self.scripts = encoded.longest, encoded.scripts

    def draw(self, number: int, step: int) -> Prompt:
        task = next_task(self._drawn, self._weights)
        index = self._curricula[task].pick(self._drawn[task], step)
        self._drawn[task] += 1
        return self._prompts[task][index]

    def row_of(self, prompt: Prompt) -> Row:
        return self._rows[prompt.task][prompt.row]

    def observe(self, group: Group, rewards: np.ndarray, correct: np.ndarray, step: int) -> None:
        task, row, _ = group.prompt
        index = bisect.bisect_left(self._prompts[task], row, key=lambda prompt: prompt.row)
        scores = {"rewards": rewards.copy(), "correct": correct.copy()}
        self._curricula[task].observe(index=index, group=group, step=step, **scores)

    def state(self) -> dict[str, Any]:
        return {
            "drawn": list(self._drawn),
            "curricula": [curriculum.state() for curriculum in self._curricula],
            "attributes": [curriculum.attributes.changed() for curriculum in self._curricula],
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._drawn = list(state["drawn"])
        for curriculum, saved in zip(self._curricula, state["curricula"], strict=True):
            curriculum.restore(saved)
        for curriculum, changed in zip(self._curricula, state.get("attributes", ()), strict=False):
            curriculum.attributes.restore(changed)
