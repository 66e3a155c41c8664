"""How often a local judge tells equivalent answers from different ones.

python -m experiments.judge_accuracy

The pairs are generated: a quantity in two units, or a number in two forms. Half are equivalent.
"""

import random

from ml_collections import ConfigDict

import rljax
from experiments import arguments

_FORMS = (
    ("How long is the rod?", "{} cm", "{:g} m", 0.01),
    ("How heavy is the bag?", "{} kg", "{:g} grams", 1000),
    ("How long did it take?", "{} hours", "{:g} minutes", 60),
    ("What share was sold?", "{}%", "{:g} of the whole", 0.01),
    ("How many are left?", "{}", "There are {:g} left.", 1),
)


def main(config: ConfigDict) -> None:
    draw, cases = random.Random(config.seed).randint, []
    for index in range(config.pairs):
        question, reference, response, factor = _FORMS[index // 2 % len(_FORMS)]
        value, same = draw(2, 60), index % 2 == 0
        stated = value if same else value + draw(1, 9)
        cases.append((question, response.format(stated * factor), reference.format(value), same))
    prompts, completions, answers, truth = zip(*cases, strict=True)
    judge = rljax.LocalJudge(config.model)
    verdicts = rljax.rewards.generative_verifier(
        prompts, completions, answers, judge=judge, always=True
    )
    for name, wanted in (("equivalent", True), ("different", False)):
        own = [verdict for verdict, same in zip(verdicts, truth, strict=True) if same == wanted]
        print(f"{name}: {own.count(wanted)} of {len(own)} right, {own.count(None)} unreadable")


if __name__ == "__main__":
    arguments.run(main, model="HuggingFaceTB/SmolLM2-360M-Instruct", pairs=60, seed=0)
