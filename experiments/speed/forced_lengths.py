"""Samplers whose responses have lengths chosen beforehand, for measuring schedules."""

from collections import deque

import numpy as np

from rljax.cli.check.synthetic import ForcedLengths, long_tailed
from rljax.rollout.forward_passes import DISPATCH_STEPS, rows_to_go_on
from rljax.rollout.interfaces import Decoded, RequestId
from rljax.trajectories import Tokens

__all__ = ["ForcedLengths", "SimulatedSampler", "long_tailed"]


class SimulatedSampler:
    """Dispatches as the real engine does, with no model. Token i of a response is i.

    With `ahead` at 0 a dispatch ends early, as on a CPU. At 1 it is queued, as on an accelerator.
    """

    def __init__(self, slots: int, cache_tokens: int | None = None, ahead: int = 0) -> None:
        self.slots, self.ahead, self._cache_tokens = slots, ahead, cache_tokens or np.inf
        self._rows: dict[int, range] = {}  # The tokens that are left to dispatch.
        self._prompt_tokens: dict[int, int] = {}
        self._queued: deque[dict[int, range]] = deque()
        self._last_prompt: int | None = None

    def start(
        self, slot: int, identity: RequestId, prompt: Tokens, so_far: Tokens, max_tokens: int
    ) -> int | None:
        assert slot not in self._rows
        if self._rows and (self._cached() + len(prompt) + len(so_far)) * 1.25 > self._cache_tokens:
            return None
        self._rows[slot] = range(len(so_far), len(so_far) + max_tokens)
        self._prompt_tokens[slot] = len(prompt)
        is_new, self._last_prompt = identity[0] != self._last_prompt, identity[0]
        return len(so_far) + len(prompt) * is_new

    def stop(self, slot: int) -> None:
        del self._rows[slot]
        for queued in self._queued:
            queued.pop(slot, None)

    def park(self, slot: int, identity: RequestId, length: int) -> None:
        self.stop(slot)

    def free_parked(self, identity: RequestId) -> None:
        """Nothing is kept outside a slot."""

    def preemption_candidates(self) -> list[int]:
        return (
            list(self._rows) if len(self._rows) > 1 and self._cached() > self._cache_tokens else []
        )

    def dispatch(self, max_steps: int) -> int:
        left = sorted(map(len, self._rows.values()), reverse=True)
        steps = min(
            max_steps, DISPATCH_STEPS, left[0 if self.ahead else rows_to_go_on(len(left)) - 1]
        )
        self._queued.append({slot: row[:steps] for slot, row in self._rows.items() if row})
        self._rows = {slot: row[steps:] for slot, row in self._rows.items()}
        return steps

    def collect(self) -> Decoded:
        rows = self._queued.popleft()
        columns = np.array([(slot, row.start, len(row)) for slot, row in rows.items()], int)
        slots, firsts, counts = columns.reshape(-1, 3).T
        tokens = firsts[:, None] + np.arange(DISPATCH_STEPS)
        return Decoded(slots, counts, tokens, -tokens, tokens, np.zeros(len(slots), bool))

    def _cached(self) -> int:
        return sum(self._prompt_tokens[slot] + row.start for slot, row in self._rows.items())
