"""Running totals modulo 10, and a careless, wordy teacher who shows how to work them out.

    prompt     a+4 b+7 c+2 =
    response   a+4 4 hmm b+7 1 c+2 3 again a+4 4 b+7 1 c+2 3 #### 3

Each word is one token. The teacher sometimes slips or gives up, so a model that copies it is right
about half the time. "hmm" is never of use. A second pass has fewer slips, so it pays at first, but
a model that has stopped slipping doesn't need it.
"""

import random
from collections.abc import Iterator
from typing import Any

LABELS = "abcdefghijkl"
FEWEST_TERMS, MOST_SHORT_TERMS = 3, 6
FILLER, AGAIN, ANSWER = "hmm", "again", "####"
WORDS = [
    *"0123456789=",
    *(FILLER, AGAIN, ANSWER),
    *(f"{label}+{digit}" for label in LABELS for digit in range(1, 10)),
]

_HELD_OUT_ROWS = 256
_ONE_MORE_TERM = 0.75
_SLIP, _SLIP_WHEN_CHECKING, _GIVE_UP, _GO_AGAIN = 0.15, 0.04, 0.03, 0.3
_FILLER_RATES = (0.02, 0.1, 0.4)  # A response has one of them.

Row = dict[str, Any]


def held_out_rows() -> list[Row]:
    generator = random.Random(0)
    return [_problem(generator) for _ in range(_HELD_OUT_ROWS)]


def training_rows(seed: int) -> Iterator[Row]:
    """Endless problems, of which none is held out."""
    generator, held_out = random.Random(1 + seed), {row["prompt"] for row in held_out_rows()}
    while True:
        if (row := _problem(generator))["prompt"] not in held_out:
            yield row


def demonstration(prompt: str, generator: random.Random) -> str:
    """The teacher's response."""
    words: list[str] = []
    slip, filler = _SLIP, _pick(generator, _FILLER_RATES)
    while True:
        total = 0
        for term in terms(prompt):
            if slip == _SLIP and generator.random() < _GIVE_UP:
                return " ".join([*words, ANSWER, str(_pick(generator, range(10)))])
            while generator.random() < filler:
                words.append(FILLER)
            error = _pick(generator, range(1, 10)) if generator.random() < slip else 0
            total = (total + int(term[-1]) + error) % 10
            words += [term, str(total)]
        if generator.random() >= _GO_AGAIN:
            return " ".join([*words, ANSWER, str(total)])
        words.append(AGAIN)
        slip = _SLIP_WHEN_CHECKING


def terms(prompt: str) -> list[str]:
    return prompt.split()[:-1]


def _problem(generator: random.Random) -> Row:
    count = FEWEST_TERMS
    while count < len(LABELS) and generator.random() < _ONE_MORE_TERM:
        count += 1
    digits = [_pick(generator, range(1, 10)) for _ in range(count)]
    written = [f"{label}+{digit}" for label, digit in zip(LABELS, digits, strict=False)]
    return {
        "prompt": " ".join([*written, "="]),
        "answer": str(sum(digits) % 10),
        "reference_length": 2 * count + 3,  # One clean pass, the answer and the end token.
    }


def _pick(generator: random.Random, options: Any) -> Any:
    """Only random() is promised to repeat across Python versions."""
    return options[int(generator.random() * len(options))]
