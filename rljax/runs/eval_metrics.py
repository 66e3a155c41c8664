"""What held-out responses say of a model: over all of them, by task and by set."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from rljax.policy import rollout_metrics
from rljax.runs import accuracy
from rljax.runs.metrics import Metrics, mean
from rljax.tasks.scoring import Scored
from rljax.tasks.task import Task
from rljax.trajectories import Group, Prompt

_Z = 1.959964  # 95% of a normal distribution is within this many stds.


def of_samples(sampled: Sequence[Scored], tasks: Sequence[Task]) -> Metrics:
    scores = np.array([scored.main_scores for scored in sampled])
    prompts = [scored.group.prompt for scored in sampled]
    correct = np.array(
        [tasks[x.task].is_right(own) for x, own in zip(prompts, scores, strict=True)]
    )
    with_accuracy = accuracy.tasks_with_accuracy(tasks, sampled)
    metrics: Metrics = {"eval_k": scores.shape[1]}
    for prefix, own, task in _parts(prompts, tasks):
        responses = [response for index in own for response in sampled[index].group.responses]
        judged = [index for index in own if tasks[prompts[index].task].rewards]
        found = Metrics()
        if judged:
            found = _of_verdicts(correct[judged])
            if any(prompts[index].task not in with_accuracy for index in judged):
                found = dict.fromkeys(found, math.nan)
            found["reward"] = mean([scores[judged]])
            found["missing"] = int(np.isnan(scores[judged]).sum())
        found |= {
            "prompts": len(own),
            "response_length": mean([[response.length for response in responses]]),
            "truncated_fraction": mean([[response.truncated for response in responses]]),
            **rollout_metrics.of_teacher(responses),
            **rollout_metrics.of_episodes(responses),
        }
        for column, reward in enumerate(task.rewards if task else ()):
            found[f"rewards/{reward.name}"] = mean(sampled[i].scores[:, column] for i in own)
        metrics |= {f"{prefix}eval_{name}": value for name, value in found.items()}
    return metrics


def _of_verdicts(correct: np.ndarray) -> Metrics:
    right = correct.sum(axis=1)
    k = correct.shape[1]
    low, high = interval(correct)
    return {
        "accuracy": float(correct.mean()),
        "accuracy_low": low,
        "accuracy_high": high,
        "pass_at_k": pass_at(right, k, k),
        **{f"pass_at_{2**n}": pass_at(right, k, 2**n) for n in range(k.bit_length())},
    }


def of_demonstrations(
    groups: Sequence[Group], logprobs: Sequence[np.ndarray], tasks: Sequence[Task]
) -> Metrics:
    """The mean of −log π over the assistant's tokens."""
    losses = [-x[group.responses[0].written] for group, x in zip(groups, logprobs, strict=True)]
    metrics = Metrics()
    for prefix, own, _ in _parts([group.prompt for group in groups], tasks):
        metrics |= {
            f"{prefix}eval_loss": mean(losses[i] for i in own),
            f"{prefix}eval_prompts": len(own),
        }
    return metrics


def pass_at(right: np.ndarray, samples: int, k: int) -> float:
    """The mean of 1 − C(n − c, k) / C(n, k), with c right of n (Chen et al., arXiv 2107.03374)."""
    return mean([[1 - math.comb(samples - c, k) / math.comb(samples, k) for c in right.tolist()]])


def interval(correct: np.ndarray) -> tuple[float, float]:
    """Wilson's, of [prompts, samples] verdicts, of which a prompt's aren't independent.

    They count as the number of independent ones whose mean would vary as much.
    """
    share, spread = float(correct.mean()), float(correct.mean(axis=1).var())
    each = min(share * (1 - share) / spread, correct.shape[1]) if spread else 1
    pull = _Z**2 / (each * len(correct))
    centre, half = share + pull / 2, math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return max((centre - half) / (1 + pull), 0.0), min((centre + half) / (1 + pull), 1.0)


def _parts(
    prompts: Sequence[Prompt], tasks: Sequence[Task]
) -> Iterator[tuple[str, list[int], Task | None]]:
    """Each prefix of metrics, with the indices of its prompts, and their task if they have one."""
    if len(tasks) > 1:
        yield "", list(range(len(prompts))), None
    for index, task in enumerate(tasks):
        prefix = task.prefix(tasks)
        named = {f"{prefix}{name}/": rows for name, rows in task.sets.items() if name}
        for name, rows in ({prefix: range(len(task.eval))} | named).items():
            if own := [i for i, x in enumerate(prompts) if x.task == index and x.row in rows]:
                yield name, own, task
