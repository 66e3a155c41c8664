"""What the sorted schedules save, and what they cost: python -m experiments.sorted_rl

The training is real, but the time is simulated: an accelerator's decode step costs the same
however many slots are in use.
"""

import numpy as np

from experiments import scheduling
from experiments.lab import measures
from experiments.lab.findings import Claim, SeedValues
from experiments.lab.measures import ACCURACY, Curve, Measure
from experiments.lab.runs import Arm, Histories, History, Settings
from experiments.lab.study import Study

_TIME = "simulated time, thousands"
_BUBBLE = "bubble, %"
_HALF_TIME_ACCURACY = "accuracy at half time, %"

_ALGORITHMS = {
    "REINFORCE++": Arm("reinforce_pp"),
    # As many responses as 8 groups of 8.
    "PPO": Arm("ppo", {"rollout.prompts": 64, "critic.learning_rate": 1e-3}),
}
_SORTED = {"rollout.schedule": "sorted", "loss.old_logprobs": "sampler"}
_SCHEDULES: dict[str, Settings] = {
    "sync": {},
    "on-policy": _SORTED | {"rollout.overlap_cohorts": False, "rollout.max_staleness": 0},
    "partial": _SORTED | {"rollout.overlap_cohorts": False},
    "overlapping": _SORTED,
}


def simulated_time(run: History) -> np.ndarray:
    """Returns the time that an accelerator would have taken by each step, in decode steps."""
    decode_steps = np.nancumsum(measures.series(run, "decode_steps"))
    prefilled = np.nancumsum(measures.series(run, "reprefilled_tokens"))
    trained = np.nancumsum(measures.series(run, "useful_tokens"))
    if "value_loss" in run[-1]:  # A critic scores each token, and trains on it too.
        prefilled = prefilled + trained
        trained = 2 * trained
    return decode_steps + prefilled / scheduling.PREFILL_RATE + trained / scheduling.TRAINING_RATE


def accuracy_at(run: History, time: float) -> float:
    """Interpolates held-out accuracy at a simulated time. After the run, it is the last value."""
    accuracy = measures.series(run, "eval_accuracy")
    known = ~np.isnan(accuracy)
    return 100 * float(np.interp(time, simulated_time(run)[known], accuracy[known]))


def accuracy_at_half_time(histories: Histories) -> SeedValues:
    """Returns each run's accuracy at half the time of its algorithm's and seed's `sync` run."""
    by_arm = {}
    for arm, arm_runs in histories.items():
        algorithm = arm.split()[0]
        half_times = [simulated_time(run)[-1] / 2 for run in histories[f"{algorithm} sync"]]
        pairs = zip(arm_runs, half_times, strict=True)
        by_arm[arm] = np.array([accuracy_at(run, time) for run, time in pairs])
    return {_HALF_TIME_ACCURACY: by_arm}


def _claims(algorithm: str) -> list[Claim]:
    def against_sync(schedule: str, text: str, measure: str, threshold: float = 0.0) -> Claim:
        arm = f"{algorithm} {schedule}"
        return Claim(
            f"{arm} {text}", measure, arm, baseline=f"{algorithm} sync", threshold=threshold
        )

    return [
        against_sync("on-policy", "learns more per update", ACCURACY),
        against_sync("partial", "learns more per update", ACCURACY),
        against_sync("overlapping", "keeps the accuracy (ours)", ACCURACY, threshold=-3.0),
        against_sync("on-policy", "learns sooner", _HALF_TIME_ACCURACY),
        against_sync("partial", "learns sooner", _HALF_TIME_ACCURACY),
        against_sync("overlapping", "learns sooner", _HALF_TIME_ACCURACY),
    ]


STUDY = Study(
    name="sorted_rl",
    condition=[
        Claim("Most slots stand idle", _BUBBLE, f"{name} sync", threshold=50)
        for name in _ALGORITHMS
    ],
    arms={
        f"{name} {schedule}": Arm(arm.recipe, {**arm.changes, **changes})
        for name, arm in _ALGORITHMS.items()
        for schedule, changes in _SCHEDULES.items()
    },
    measures={
        **measures.HELD_OUT,
        _BUBBLE: measures.mean("bubble_ratio", 100),
        _TIME: Measure(lambda run: simulated_time(run)[-1], scale=1e-3, digits=2),
    },
    measures_across_arms=accuracy_at_half_time,
    curves=[
        measures.ACCURACY_CURVE,
        Curve(
            "Held-out accuracy",
            "eval_accuracy",
            x_label="simulated time, in decode steps",
            x_values=simulated_time,
        ),
    ],
    claims=[claim for name in _ALGORITHMS for claim in _claims(name)],
)

if __name__ == "__main__":
    STUDY.run()
