"""Responses and groups, finished or not: what the scheduler holds and the learner trains on."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np


class Piece(NamedTuple):
    """The tokens that one dispatch added to a response."""

    tokens: np.ndarray
    logprobs: np.ndarray  # NaN where the engine has none, like `entropy`.
    entropy: np.ndarray
    ended: bool  # The last token is an end token.


class Prompt(NamedTuple):
    task: int
    row: int
    tokens: Sequence[int]


@dataclass(eq=False)
class Response:
    """Sampled tokens, each with its log-prob, entropy and the version of the weights."""

    tokens: array = field(default_factory=lambda: array("i"))
    logprobs: array = field(default_factory=lambda: array("f"))
    entropy: array = field(default_factory=lambda: array("f"))
    versions: array = field(default_factory=lambda: array("i"))
    finished: bool = False
    truncated: bool = False

    def __len__(self) -> int:
        return len(self.tokens)

    def extend(self, piece: Piece, version: int, limit: int) -> int:
        """Adds as much of the piece as the length limit allows, and returns how much that was."""
        count = min(len(piece.tokens), limit - len(self))
        self.tokens.extend(piece.tokens[:count].tolist())
        self.logprobs.extend(piece.logprobs[:count].tolist())
        self.entropy.extend(piece.entropy[:count].tolist())
        self.versions.extend([version] * count)
        ended = bool(piece.ended) and count == len(piece.tokens)
        self.truncated = len(self) == limit and not ended
        self.finished = ended or self.truncated
        return count


@dataclass(eq=False)
class Group:
    """The responses to one prompt. Groups are numbered in the order in which they were drawn."""

    number: int
    prompt: Prompt
    responses: list[Response]

    @property
    def finished(self) -> bool:
        return all(response.finished for response in self.responses)

    @property
    def token_count(self) -> int:
        return sum(map(len, self.responses))

    @property
    def oldest_version(self) -> int | None:
        return min((r.versions[0] for r in self.responses if r.versions), default=None)


_ARRAYS = ("tokens", "logprobs", "entropy", "versions")


def to_json(groups: Iterable[Group]) -> list[dict[str, Any]]:
    return [
        {
            "number": group.number,
            "prompt": {**group.prompt._asdict(), "tokens": list(group.prompt.tokens)},
            "responses": [
                {**vars(response), **{name: getattr(response, name).tolist() for name in _ARRAYS}}
                for response in group.responses
            ],
        }
        for group in groups
    ]


def from_json(saved: Iterable[dict[str, Any]]) -> list[Group]:
    def response(fields: dict[str, Any]) -> Response:
        restored = Response(finished=fields["finished"], truncated=fields["truncated"])
        for name in _ARRAYS:
            getattr(restored, name).extend(fields[name])
        return restored

    return [
        Group(group["number"], Prompt(**group["prompt"]), list(map(response, group["responses"])))
        for group in saved
    ]
