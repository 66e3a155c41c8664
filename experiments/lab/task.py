"""The lab's task, a running total modulo 50, and a programmed teacher that demonstrates it.

    prompt     a+4 b+7 c+2 =
    hasty      a+4 4 b+7 11 c+2 13 #### 13
    careful    hmm a+4 4 hmm hmm b+7 11 hmm c+2 13 #### 13

Each word is one token. The teacher is mostly hasty, and then makes many mistakes. It may also give
up, or say "again" and check its work. So long responses are more accurate at first, but a model
that has stopped making mistakes doesn't need them.
"""

import itertools
import random
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

Row = dict[str, Any]

LABELS = "abcdefghijkl"
MODULUS = 50
FILLER = "hmm"
AGAIN = "again"
ANSWER = "####"
WORDS = [
    *map(str, range(MODULUS)),
    *("=", FILLER, AGAIN, ANSWER),
    *(f"{label}+{digit}" for label in LABELS for digit in range(1, 10)),
]
ANY_SIZE = range(3, len(LABELS) + 1)  # The numbers of terms that a problem can have.

# The teacher's probabilities.
_P_CAREFUL = 0.3
_P_MORE_FILLER = 0.5
_P_CHECK_AGAIN = 0.15
_P_GIVE_UP = 0.01
_P_MISTAKE_IF_HASTY = 0.17
_P_MISTAKE_IF_CAREFUL = 0.03


def problems(seed: int, sizes: Sequence[int] = ANY_SIZE, held_out: bool = False) -> Iterator[Row]:
    """Yields problems without end. The number of terms is drawn uniformly from `sizes`.

    A hash of the prompt holds out a quarter of all the possible problems.
    """
    generator = random.Random(seed)
    while True:
        row = _problem(generator, pick(generator, sizes))
        is_held_out = zlib.crc32(row["prompt"].encode()) % 4 == 0
        if is_held_out == held_out:
            yield row


def demonstration(prompt: str, generator: random.Random) -> str:
    """Samples the teacher's response to a prompt."""
    words: list[str] = []
    is_careful = generator.random() < _P_CAREFUL
    while True:
        total = 0
        is_checking = AGAIN in words
        p_mistake = _P_MISTAKE_IF_CAREFUL if is_careful or is_checking else _P_MISTAKE_IF_HASTY
        for term in terms(prompt):
            if not is_checking and generator.random() < _P_GIVE_UP:
                return " ".join([*words, ANSWER, str(pick(generator, range(MODULUS)))])
            if is_careful:
                words.append(FILLER)
                while generator.random() < _P_MORE_FILLER:
                    words.append(FILLER)
            error = pick(generator, range(1, MODULUS)) if generator.random() < p_mistake else 0
            total = (total + int(term[-1]) + error) % MODULUS
            words += [term, str(total)]
        if generator.random() >= _P_CHECK_AGAIN:
            return " ".join([*words, ANSWER, str(total)])
        words.append(AGAIN)


def terms(prompt: str) -> list[str]:
    """Returns the terms of a prompt, such as ["a+4", "b+7"]."""
    return prompt.split()[:-1]


def count_correct_steps(response: str) -> int:
    """Counts the terms that were added correctly to the total before them, right or wrong."""
    total = count = 0
    for word, following in itertools.pairwise(response.split()):
        if word == AGAIN:
            total = 0
        elif "+" in word and following.isdigit():
            if (total + int(word[-1])) % MODULUS == int(following):
                count += 1
            total = int(following)
    return count


def _problem(generator: random.Random, count: int) -> Row:
    digits = [pick(generator, range(1, 10)) for _ in range(count)]
    written = [f"{label}+{digit}" for label, digit in zip(LABELS, digits, strict=False)]
    return {
        "prompt": " ".join([*written, "="]),
        "answer": str(sum(digits) % MODULUS),
        "reference_length": 2 * count + 3,  # One clean pass, the answer and the end token.
    }


def pick(generator: random.Random, options: Any) -> Any:
    """Picks an option at random. Unlike `choice`, this repeats across Python versions."""
    return options[int(generator.random() * len(options))]
