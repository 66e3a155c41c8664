"""Times the math and repetition rewards on long responses that have no box."""

import random
import time
from collections.abc import Callable

from experiments import tables
from rljax import rewards
from rljax.errors import unknown_name_error

_RESPONSES = {"full": 8192, "tiny": 16}
_DISTINCT, _TOKENS, _CHARACTERS_PER_TOKEN = 16, 2**15, 4
_SENTENCES = (
    "Let me check: {} + {} gives a total, so we try again with $x = {}$. ",
    "Wait, is that the answer? Perhaps we need \\(\\frac{{{}}}{{{}}}\\) of the {} items.\n\n",
    "Hmm, the question asks how many remain after {} days, when {} are sold and {} are left. ",
)


def report(size: str) -> None:
    if size not in _RESPONSES:
        raise unknown_name_error("size", size, _RESPONSES)
    lengths, count = (_TOKENS // 4, _TOKENS), _RESPONSES[size]
    rows = [
        [name, *(f"{_cpu_seconds(make(tokens), count):.1f} s" for tokens in lengths)]
        for name, make in (("math", _math), ("repetition", _repetition))
    ]
    header = [f"CPU time for {count:,} responses", *(f"of {n:,} tokens" for n in lengths)]
    print(tables.markdown(header, rows), flush=True)


def _math(tokens: int) -> Callable[[], object]:
    def text(generator: random.Random) -> str:
        parts = (
            generator.choice(_SENTENCES).format(*generator.sample(range(1000), 3))
            for _ in range(tokens // 10)
        )
        return "".join(parts)[: tokens * _CHARACTERS_PER_TOKEN] + " So it is 68."

    texts = [text(random.Random(seed)) for seed in range(_DISTINCT)]
    return lambda: rewards.math_answer(texts, [68] * _DISTINCT)


def _repetition(tokens: int) -> Callable[[], object]:
    ids = [random.Random(seed).choices(range(150_000), k=tokens) for seed in range(_DISTINCT)]
    return lambda: rewards.repetition(ids)


def _cpu_seconds(score: Callable[[], object], responses: int) -> float:
    started = time.process_time()
    for _ in range(responses // _DISTINCT):
        score()
    return time.process_time() - started
