"""How often a local judge tells equivalent answers from different ones.

python -m experiments.judge_accuracy

The pairs are generated: a quantity in two units, or a number in two forms. Half are equivalent.
"""

import random

from ml_collections import ConfigDict

import rljax
from experiments import arguments

# A question, the reference answer, the response, and the factor between their two numbers.
_FORMS = (
    ("How long is the rod?", "{} cm", "{:g} m", 0.01),
    ("How heavy is the bag?", "{} kg", "{:g} grams", 1000),
    ("How long did it take?", "{} hours", "{:g} minutes", 60),
    ("What share was sold?", "{}%", "{:g} of the whole", 0.01),
    ("How many are left?", "{}", "There are {:g} left.", 1),
)


def main(flags: ConfigDict) -> None:
    prompts, completions, answers, labels = zip(*make_cases(flags.pairs, flags.seed), strict=True)
    judge = rljax.LocalJudge(flags.model)
    verdicts = rljax.rewards.generative_verifier(
        prompts, completions, answers, judge=judge, always=True
    )
    for name, wanted in (("equivalent", True), ("different", False)):
        given = [
            verdict for verdict, label in zip(verdicts, labels, strict=True) if label == wanted
        ]
        print(
            f"{name}: {given.count(wanted)} of {len(given)} right, {given.count(None)} unreadable"
        )


def make_cases(count: int, seed: int) -> list[tuple[str, str, str, bool]]:
    """Returns questions, each with a response, a reference answer, and whether those two agree."""
    generator = random.Random(seed)
    cases = []
    for index in range(count):
        question, reference, response, factor = _FORMS[index // 2 % len(_FORMS)]
        value = generator.randint(2, 60)
        agrees = index % 2 == 0
        stated = value if agrees else value + generator.randint(1, 9)
        cases.append((question, response.format(stated * factor), reference.format(value), agrees))
    return cases


if __name__ == "__main__":
    arguments.run(main, model="HuggingFaceTB/SmolLM2-360M-Instruct", pairs=60, seed=0)
