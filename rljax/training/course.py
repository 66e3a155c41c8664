"""What a run needs of its kind of training, which is by rewards or by examples."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from rljax.training.metrics import Metrics
from rljax.trajectories import Group


class Outcome(NamedTuple):
    metrics: Metrics
    samples: Sequence[Metrics] = ()  # Responses, for a person to read.
    groups: Sequence[Group] = ()


class Course(Protocol):
    def warm_up(self) -> None: ...

    def step(self) -> Outcome: ...

    def evaluate(self) -> Outcome: ...

    def state(self) -> dict[str, Any]:
        """All that the policy doesn't hold. Call it between steps."""

    def restore(self, state: dict[str, Any]) -> None: ...
