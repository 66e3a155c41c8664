"""Times the math and repetition rewards on long responses that have no box."""

import random
import time
from collections.abc import Callable

from experiments import tables
from rljax import rewards
from rljax.errors import unknown_name_error

_RESPONSES = {"full": 8192, "tiny": 16}
_DISTINCT = 16  # Responses, which are scored again and again.
_TOKENS = 2**15
_CHARACTERS_PER_TOKEN = 4
_SENTENCES = (
    "Let me check: {} + {} gives a total, so we try again with $x = {}$. ",
    "Wait, is that the answer? Perhaps we need \\(\\frac{{{}}}{{{}}}\\) of the {} items.\n\n",
    "Hmm, the question asks how many remain after {} days, when {} are sold and {} are left. ",
)


def report(size: str) -> None:
    if size not in _RESPONSES:
        raise unknown_name_error("size", size, _RESPONSES)
    count = _RESPONSES[size]
    lengths = (_TOKENS // 4, _TOKENS)
    rows = [
        [name, *(f"{_cpu_seconds(make_scorer(tokens), count):.1f} s" for tokens in lengths)]
        for name, make_scorer in (("math", _math_scorer), ("repetition", _repetition_scorer))
    ]
    header = [f"CPU time for {count:,} responses", *(f"of {tokens:,} tokens" for tokens in lengths)]
    print(tables.markdown(header, rows), flush=True)


def _math_scorer(tokens: int) -> Callable[[], object]:
    def text(generator: random.Random) -> str:
        parts = (
            generator.choice(_SENTENCES).format(*generator.sample(range(1000), 3))
            for _ in range(tokens // 10)
        )
        return "".join(parts)[: tokens * _CHARACTERS_PER_TOKEN] + " So it is 68."

    texts = [text(random.Random(seed)) for seed in range(_DISTINCT)]
    return lambda: rewards.math_answer(texts, [68] * _DISTINCT)


def _repetition_scorer(tokens: int) -> Callable[[], object]:
    ids = [random.Random(seed).choices(range(150_000), k=tokens) for seed in range(_DISTINCT)]
    return lambda: rewards.repetition(ids)


def _cpu_seconds(score: Callable[[], object], responses: int) -> float:
    started = time.process_time()
    for _ in range(responses // _DISTINCT):
        score()
    return time.process_time() - started
