"""RDPO against summed GRPO, GDPO and each of its parts alone: python -m experiments.rdpo"""

import numpy as np

from experiments.lab import measures, mixture
from experiments.lab.findings import Claim
from experiments.lab.measures import Curve, Measure
from experiments.lab.runs import Arm
from experiments.lab.study import Study

_REWARD, _ETA, _DOMINATION, _PARTICIPATION = "mean reward", "η_eff", "domination", "participation"


def _arm(estimator: str, recenter: bool = False) -> Arm:
    return Arm("rdpo", {"advantage.estimator": estimator, "advantage.recenter": recenter})


def _reward_of(task: str) -> Measure:
    """The mean of the task's rewards, out of 100."""
    return measures.late(f"{task}/reward", 100 / len(mixture.TASK_REWARDS[task]))


def _over_tasks(parts: list[Measure]) -> Measure:
    return Measure(
        lambda run: float(np.mean([part.scale * part.of(run) for part in parts])),
        digits=parts[0].digits,
    )


def _diagnostic(metric: str) -> Measure:
    parts = [measures.overall(f"{task}/{metric}", digits=3) for task in mixture.TASK_REWARDS]
    return _over_tasks(parts)


STUDY = Study(
    name="rdpo",
    arms={
        "summed GRPO": _arm("grpo"),
        "GDPO": _arm("gdpo"),
        "MAQ alone": _arm("maq"),
        "whitening alone": _arm("whitened_gdpo"),
        "RDPO": _arm("rdpo"),
        "RDPO re-centred": _arm("rdpo", recenter=True),
    },
    tasks=mixture.tasks,
    measures={
        **{task: _reward_of(task) for task in mixture.TASK_REWARDS},
        _REWARD: _over_tasks(list(map(_reward_of, mixture.TASK_REWARDS))),
        _ETA: _diagnostic("eta_eff"),
        _DOMINATION: _diagnostic("domination"),
        _PARTICIPATION: _diagnostic("participation"),
    },
    curves=[
        *(Curve(f"Summed reward: {task}", f"{task}/reward") for task in mixture.TASK_REWARDS),
        Curve("η_eff: open", "open/eta_eff"),
    ],
    claims=[
        Claim("RDPO beats summed GRPO", _REWARD, "RDPO", "summed GRPO"),
        Claim("RDPO beats GDPO", _REWARD, "RDPO", "GDPO"),
        Claim("RDPO beats MAQ alone", _REWARD, "RDPO", "MAQ alone"),
        Claim("RDPO beats whitening alone", _REWARD, "RDPO", "whitening alone"),
        Claim("RDPO uses the rewards more fully", _ETA, "RDPO", "GDPO"),
        Claim("MAQ lowers domination", _DOMINATION, "MAQ alone", "GDPO", "below"),
        Claim("MAQ raises participation", _PARTICIPATION, "MAQ alone", "GDPO"),
        Claim("Re-centring helps (ours)", _REWARD, "RDPO re-centred", "RDPO"),
    ],
)

if __name__ == "__main__":
    STUDY.run()
