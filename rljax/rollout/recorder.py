"""Collects the tokens of all the running responses at once, and hands each its own in batches."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rljax.rollout.interfaces import Decoded
from rljax.trajectories import COLUMNS, Response

# Finds the token that completes a stop string, while decoding as few tokens as it can.

Detokenize = Callable[[list[int]], str]

_UNKNOWN = -1
_LONGEST_CHARACTER = 4  # In bytes. A token has at least one.


class StopStrings:
    def __init__(self, strings: Sequence[str], detokenize: Detokenize) -> None:
        self._strings, self._detokenize = strings, detokenize
        self._window = max(len(string.encode()) for string in strings) + _LONGEST_CHARACTER
        # A token with only a part of a character decodes to U+FFFD.
        self._last_characters = {string[-1] for string in strings} | {"\ufffd"}
        self._may_complete = np.empty(0, np.int8)  # By token id, filled in as ids are met.

    def cut(
        self, tokens: np.ndarray, counts: np.ndarray, earlier: Callable[[int, int], list[int]]
    ) -> dict[int, int]:
        """For each row of [N, W] new tokens that completes a string, how many of them to keep.

        `earlier(row, n)` gives the last n tokens that the row's response had before these.
        """
        is_real = np.arange(tokens.shape[1]) < counts[:, None]
        candidates, kept = np.zeros_like(is_real), dict[int, int]()
        candidates[is_real] = self._are_candidates(tokens[is_real])
        for row, place in np.argwhere(candidates).tolist():
            if row not in kept:
                recent = earlier(row, self._window) + tokens[row, : place + 1].tolist()
                text = self._detokenize(recent[-self._window :])
                if any(string in text for string in self._strings):
                    kept[row] = place + 1
        return kept

    def _are_candidates(self, ids: np.ndarray) -> np.ndarray:
        if (missing := ids.max(initial=0) + 1 - len(self._may_complete)) > 0:
            self._may_complete = np.pad(self._may_complete, (0, missing), constant_values=_UNKNOWN)
        for token in np.unique(ids[self._may_complete[ids] == _UNKNOWN]).tolist():
            # Twice, since SentencePiece drops a text's first space.
            text = self._detokenize([token, token])
            self._may_complete[token] = not self._last_characters.isdisjoint(text)
        return self._may_complete[ids] == 1


# Collects the tokens of all the running responses at once, and hands each its own in batches.

_HELD_TOKENS = 512
_RECORD = np.dtype(list(COLUMNS.items()), align=True)
_OPAQUE = np.dtype((np.void, _RECORD.itemsize))  # NumPy copies these whole, and records by field.


class Recorder:
    def __init__(self, slots: int, stops: StopStrings | None = None) -> None:
        self._stops = stops
        self._responses: dict[int, Response] = {}
        self._held = np.empty((slots, _HELD_TOKENS), _OPAQUE)
        self._counts, self._left, self._turn_starts = np.zeros((3, slots), int)

    def open(self, slot: int, response: Response, max_tokens: int) -> None:
        self._responses[slot], self._left[slot] = response, max_tokens
        self._turn_starts[slot] = response.turn_start

    def add(self, decoded: Decoded, version: int) -> tuple[int, list[int]]:
        """Keeps what the limit and the stop strings allow. Returns how much, and who has ended."""
        slots, records = decoded.slots, np.empty(decoded.token_ids.shape, _RECORD)
        for name in ("token_ids", "logprobs", "entropy"):
            records[name] = getattr(decoded, name)
        records["versions"], records["written"] = version, True
        counts = np.minimum(decoded.counts, self._left[slots])
        ended = decoded.ended & (counts == decoded.counts)
        if self._stops:
            kept = self._stops.cut(decoded.token_ids, counts, lambda i, n: self._last(slots[i], n))
            counts[list(kept)], ended[list(kept)] = list(kept.values()), True
        # Once, but for a very wide result.
        for first in range(0, decoded.token_ids.shape[1], _HELD_TOKENS):
            part: np.ndarray = records.view(_OPAQUE)[:, first : first + _HELD_TOKENS]
            for slot in slots[self._counts[slots] + part.shape[1] > _HELD_TOKENS].tolist():
                self.flush(slot)
            # Whole rows are written. What lies past a row's count is overwritten later.
            windows = sliding_window_view(self._held, part.shape[1], axis=1, writeable=True)
            windows[slots, self._counts[slots]] = part
            self._counts[slots] += np.clip(counts - first, 0, part.shape[1])
        self._left[slots] -= counts
        finished = ended | (self._left[slots] == 0)
        for slot, has_ended in zip(slots[finished].tolist(), ended[finished].tolist(), strict=True):
            self._responses[slot].finished, self._responses[slot].truncated = True, not has_ended
        return int(counts.sum()), sorted(slots[finished].tolist())

    def flush(self, slot: int) -> None:
        """Brings the slot's response up to date."""
        self._responses[slot].extend(self._held[slot, : self._counts[slot]].view(_RECORD))
        self._counts[slot] = 0

    def close(self, slot: int) -> None:
        self.flush(slot)
        del self._responses[slot]

    def _last(self, slot: int, count: int) -> list[int]:
        held = self._held[slot, : self._counts[slot]].view(_RECORD)["token_ids"]
        earlier = self._responses[slot].token_ids[self._turn_starts[slot] :]
        return (earlier[-count:].tolist() + held[-count:].tolist())[-count:]
