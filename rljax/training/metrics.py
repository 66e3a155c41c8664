"""What a step's responses and rewards say about the run."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rljax import diagnostics
from rljax.algorithms.advantage_plugin import Estimate
from rljax.algorithms.training_batch import RewardedGroup
from rljax.config.fields import Config
from rljax.errors import RljaxError
from rljax.rewards import contract, registry
from rljax.rollout.metrics import episode_metrics, teacher_metrics
from rljax.tasks.local_graders import RewardModel
from rljax.tasks.scoring import ScoredGroup
from rljax.tasks.task import Task
from rljax.trajectories import Group, Prompt, Tokens

# Decides whether a main reward says which responses are right, and so has an accuracy.

WRONG_SCORES = (0.0, -1.0)  # What a pass-or-fail reward gives for a wrong response.
# A verdict plus a bonus, such as 0, 0.1, 1 and 1.1, passes full marks and still has an accuracy.
_MOST_LEVELS_WITH_A_BONUS = 4


def may_have_accuracy(task: Task) -> bool:
    """Returns False if the task's main reward is known not to say whether a response is right."""
    if not task.rewards:
        return False
    if _has_own_full_marks(task):
        return True
    function = task.rewards[task.main].function
    if registry.built_in_name(function) == "think_format":
        return len(task.rewards) == 1  # Alone, the format is the whole task.
    is_reward_model = any(isinstance(layer, RewardModel) for layer in contract.layers(function))
    return not (is_reward_model or registry.is_shaping(function))


def has_accuracy(task: Task, groups: Sequence[ScoredGroup]) -> bool:
    """Returns whether the share of the task's responses that reach full marks is an accuracy.

    It isn't for a continuous reward: one that gives partial scores and never full marks, or one
    whose scores run on past full marks. The answer depends on these groups alone, so that a
    resumed run and `rljax eval` agree with an unbroken run.
    """
    if not may_have_accuracy(task):
        return False
    if _has_own_full_marks(task):
        return True
    scores = np.concatenate([group.main_scores for group in groups])
    levels = np.unique(scores[~np.isnan(scores)])
    if not task.is_right(levels).any():
        return any(np.all(levels == wrong) for wrong in WRONG_SCORES)
    return not exceeds_full_marks(task, levels) or len(levels) <= _MOST_LEVELS_WITH_A_BONUS


def exceeds_full_marks(task: Task, scores: np.ndarray) -> bool:
    return bool(np.any(scores > task.full_marks + 1e-6))


def tasks_with_accuracy(tasks: Sequence[Task], groups: Sequence[ScoredGroup]) -> set[int]:
    """Returns the indices of the tasks that have an accuracy over their groups among `groups`."""
    found = set()
    for index, task in enumerate(tasks):
        task_groups = [scored for scored in groups if scored.group.prompt.task == index]
        if task_groups and has_accuracy(task, task_groups):
            found.add(index)
    return found


def _has_own_full_marks(task: Task) -> bool:
    """A user who sets `full_marks` has said which scores are right, whatever the reward."""
    return task.full_marks != Config.full_marks


# What a step's responses and rewards say about the run.

Metrics = dict[str, Any]

_LONGEST_LOOP = 256


def mean(arrays: Iterable[Any]) -> float:
    """The mean of all the values that aren't NaN, or NaN if there is none."""
    values = np.concatenate([[], *map(np.ravel, arrays)])
    values = values[~np.isnan(values)]
    return float(values.mean()) if values.size else float("nan")


def step_metrics(
    learned: Metrics,
    batch: Sequence[RewardedGroup],
    dropped: Sequence[RewardedGroup],
    counted: np.ndarray,
    estimate: Estimate,
    tasks: Sequence[Task],
) -> Metrics:
    """`learned` is what the policy's update returned."""
    if twice := learned.keys() & estimate.metrics.keys():
        raise RljaxError(f"The advantage and the loss both log {min(twice)!r}. Rename one.")
    totals = np.concatenate([weighed.total for weighed in batch])
    # A critic's errors give every response an advantage, also where no reward tells them apart.
    is_blind = "value_loss" in learned and "teacher_kl" not in learned
    is_blind = is_blind and len(np.unique(totals[~np.isnan(totals)])) < min(len(totals), 2)
    return {
        "step": learned["step"],
        **_of_rewards([*batch, *dropped], tasks),
        **_of_advantages(batch, counted, estimate, tasks),
        **({"signal_fraction": 0.0} if is_blind else {}),
        **estimate.metrics,
        **learned,
        "dropped_groups": len(dropped),
        "discarded_tokens": learned["discarded_tokens"] + sum(w.group.token_count for w in dropped),
    }


def _of_rewards(seen: Sequence[RewardedGroup], tasks: Sequence[Task]) -> Metrics:
    """Over every group that was scored: dynamic sampling would otherwise bias them."""
    responses = [response for weighed in seen for response in weighed.group.responses]
    truncated = [response for response in responses if response.truncated]
    with_accuracy = tasks_with_accuracy(tasks, [weighed.scored for weighed in seen])
    judged = [weighed for weighed in seen if tasks[weighed.group.prompt.task].rewards]
    metrics = {
        "reward": mean(weighed.total for weighed in seen),
        "accuracy": _accuracy(judged, with_accuracy),
        "unscored_fraction": mean(np.isnan(weighed.scored.main_scores) for weighed in judged),
        "response_length": mean([[response.length for response in responses]]),
        "entropy": mean(response.entropy[response.written] for response in responses),
        "truncated_fraction": len(truncated) / len(responses),
        "repeat_ratio": sum(ends_in_loop(r.token_ids) for r in truncated) / max(len(truncated), 1),
        "flat_fraction": mean([[not weighed.has_signal for weighed in seen]]),
        "missing_rewards": sum(int(np.isnan(weighed.scored.scores).sum()) for weighed in seen),
        "reward_failures": sum(weighed.scored.failures for weighed in seen),
        **episode_metrics(responses),
    }
    for index, task in enumerate(tasks):
        own = [weighed for weighed in seen if weighed.group.prompt.task == index]
        prefix = task.prefix(tasks)
        if own and prefix:
            metrics[f"{prefix}reward"] = mean(weighed.total for weighed in own)
            metrics[f"{prefix}accuracy"] = _accuracy(own, with_accuracy)
            metrics[f"{prefix}response_length"] = mean(weighed.lengths for weighed in own)
        for column, reward in enumerate(task.rewards if own else ()):
            metrics[f"{prefix}rewards/{reward.name}"] = mean(
                s.scored.scores[:, column] for s in own
            )
    return metrics


def _of_advantages(
    batch: Sequence[RewardedGroup], counted: np.ndarray, estimate: Estimate, tasks: Sequence[Task]
) -> Metrics:
    advantages, components = estimate.advantages, estimate.components
    if components is None:
        components = np.full((*advantages.shape, 1), np.nan)
    metrics = {"signal_fraction": float(np.mean(counted & (advantages != 0)))}
    truncated = np.array([[x.truncated for x in weighed.group.responses] for weighed in batch])
    metrics["truncated_advantage"] = mean([advantages[truncated]]) if truncated.any() else 0.0
    selected = np.array([weighed.selected for weighed in batch])
    metrics["selected_fraction"] = float(selected.mean())
    task_of = np.array([[weighed.group.prompt.task] for weighed in batch])
    for index in np.unique(task_of):
        found = _diagnose(components, advantages, selected & (task_of == index))
        prefix = tasks[index].prefix(tasks)
        metrics |= {prefix + name: float(value) for name, value in found.items()}
    return metrics


@jax.jit
def _diagnose(components: jax.Array, advantages: jax.Array, own: jax.Array) -> dict[str, jax.Array]:
    components = jnp.where(own[..., None], components, jnp.nan)
    advantages = jnp.where(own, advantages, jnp.nan)
    return {
        "eta_proj": diagnostics.eta_proj(components),
        "eta_corr": diagnostics.eta_corr(components),
        "eta_eff": diagnostics.eta_eff(components),
        "domination": diagnostics.domination(advantages),
        "participation": diagnostics.participation(advantages),
    }


def ends_in_loop(tokens: Tokens) -> bool:
    """Whether the response ends with a phrase said three times or more, over at least 12 tokens."""
    ids = np.asarray(tokens)
    for period in range(1, min(len(ids) // 3, _LONGEST_LOOP) + 1):
        span = max(3 * period, 12)
        may_repeat = span <= len(ids) and ids[-1] == ids[-1 - period]
        if may_repeat and np.array_equal(ids[-span:-period], ids[period - span :]):
            return True
    return False


def _accuracy(seen: Sequence[RewardedGroup], tasks_with_accuracy: set[int]) -> float:
    """Returns the share of all the responses that are known to be right, or NaN if undefined.

    An unscored response counts as wrong, because the wrong ones are likelier to lack a score.
    """
    if any(weighed.group.prompt.task not in tasks_with_accuracy for weighed in seen):
        return float("nan")
    if all(np.isnan(weighed.scored.main_scores).all() for weighed in seen):
        return float("nan")
    return mean(weighed.correct for weighed in seen)


# What held-out responses say of a model: over all of them, by task and by set.

_Z = 1.959964  # 95% of a normal distribution is within this many stds.


def evaluation_metrics(sampled: Sequence[ScoredGroup], tasks: Sequence[Task]) -> Metrics:
    scores = np.array([scored.main_scores for scored in sampled])
    prompts = [scored.group.prompt for scored in sampled]
    correct = np.array(
        [tasks[x.task].is_right(own) for x, own in zip(prompts, scores, strict=True)]
    )
    with_accuracy = tasks_with_accuracy(tasks, sampled)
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
            **teacher_metrics(responses),
            **episode_metrics(responses),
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


def sft_evaluation_metrics(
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
