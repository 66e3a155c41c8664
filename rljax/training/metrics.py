"""Computes the metrics of a training step and of an evaluation, from scored responses.

It also decides whether a task has an accuracy. That needs a main reward that says which responses
are right, so a continuous reward has none.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rljax import diagnostics
from rljax.algorithms.advantage_plugin import Estimate
from rljax.algorithms.training_batch import RewardedGroup
from rljax.config.fields import Config
from rljax.errors import RljaxError
from rljax.learner.critic_and_teacher import teacher_metrics
from rljax.plugins import is_built_in_metric
from rljax.rewards import contract, registry
from rljax.tasks.local_graders import RewardModel
from rljax.tasks.scoring import ScoredGroup
from rljax.tasks.task import Task
from rljax.trajectories import Group, Prompt, Response, Tokens

Metrics = dict[str, Any]

WRONG_SCORES = (0.0, -1.0)  # What a pass-or-fail reward gives for a wrong response.
# A verdict plus a bonus, such as 0, 0.1, 1 and 1.1, passes full marks and still has an accuracy.
_MOST_LEVELS_WITH_A_BONUS = 4
_LONGEST_LOOP = 256  # The most tokens in a repeated phrase.
_Z_95 = 1.959964  # 95% of a normal distribution is within this many standard deviations.


def step_metrics(
    update_metrics: Metrics,
    batch: Sequence[RewardedGroup],
    dropped: Sequence[RewardedGroup],
    counted: np.ndarray,
    estimate: Estimate,
    tasks: Sequence[Task],
) -> Metrics:
    """Returns a training step's metrics: those of its rewards, its advantages and its update.

    `batch` has the groups that were trained on, and `dropped` those that dynamic sampling left out.
    `counted` [groups, responses] marks the responses in the loss.
    """
    if duplicates := update_metrics.keys() & estimate.metrics.keys():
        raise RljaxError(f"The advantage and the loss both log {min(duplicates)!r}. Rename one.")
    metrics = {
        "step": update_metrics["step"],
        **_reward_metrics([*batch, *dropped], tasks),
        **_advantage_metrics(batch, counted, estimate, tasks),
    }
    # A critic's errors give every response an advantage, even where no reward tells them apart.
    has_critic = "value_loss" in update_metrics
    has_teacher = "teacher_kl" in update_metrics
    if has_critic and not has_teacher and _has_constant_rewards(batch):
        metrics["signal_fraction"] = 0.0
    metrics.update(estimate.metrics)
    metrics.update(update_metrics)
    metrics["dropped_groups"] = len(dropped)
    dropped_tokens = sum(rewarded.group.token_count for rewarded in dropped)
    metrics["discarded_tokens"] = update_metrics["discarded_tokens"] + dropped_tokens
    scored = [rewarded.scored for rewarded in (*batch, *dropped)]
    return metrics | _logged_by_rewards(scored, tasks, metrics)


def _logged_by_rewards(
    groups: Sequence[ScoredGroup], tasks: Sequence[Task], taken: Collection[str], prefix: str = ""
) -> Metrics:
    """Returns the mean of each value that rewards gave to `log_metric`.

    A name that another metric has, such as "accuracy", becomes "rewards/REWARD/accuracy".
    """
    task_names = [task.name for task in tasks]
    values = defaultdict(list)
    for group in groups:
        for reward, name, value in group.logged:
            if prefix + name in taken or is_built_in_metric(prefix + name, task_names):
                name = f"rewards/{reward}/{name}"
            values[prefix + name].append(value)
    return {name: pooled_mean(values[name]) for name in sorted(values)}


def _has_constant_rewards(batch: Sequence[RewardedGroup]) -> bool:
    """Returns whether no two rewards differ. A batch of one response only needs to be scored."""
    totals = np.concatenate([group.total for group in batch])
    distinct = np.unique(totals[~np.isnan(totals)])
    return len(distinct) < min(len(totals), 2)


def _reward_metrics(groups: Sequence[RewardedGroup], tasks: Sequence[Task]) -> Metrics:
    """Measures rewards and responses. `groups` must include the dropped ones, to avoid a bias."""
    responses = [response for rewarded in groups for response in rewarded.group.responses]
    truncated = [response for response in responses if response.truncated]
    looping = sum(ends_in_loop(response.token_ids) for response in truncated)
    with_accuracy = _tasks_with_accuracy(tasks, [group.scored for group in groups])
    # A task that learns from a teacher alone has no reward functions.
    with_rewards = [rewarded for rewarded in groups if tasks[rewarded.group.prompt.task].rewards]
    metrics = {
        "reward": pooled_mean(group.total for group in groups),
        "accuracy": _accuracy(with_rewards, with_accuracy),
        "unscored_fraction": pooled_mean(
            np.isnan(group.scored.main_scores) for group in with_rewards
        ),
        "response_length": pooled_mean(response.length for response in responses),
        "entropy": pooled_mean(response.entropy[response.written] for response in responses),
        "truncated_fraction": len(truncated) / len(responses),
        "repeat_ratio": looping / max(len(truncated), 1),
        "flat_fraction": pooled_mean(not group.has_signal for group in groups),
        "missing_rewards": sum(int(np.isnan(group.scored.scores).sum()) for group in groups),
        "reward_failures": sum(group.scored.failures for group in groups),
        **episode_metrics(responses),
    }
    for index, task in enumerate(tasks):
        task_groups = [rewarded for rewarded in groups if rewarded.group.prompt.task == index]
        if not task_groups:
            continue
        prefix = task.metric_prefix(tasks)
        if prefix:
            metrics[f"{prefix}reward"] = pooled_mean(group.total for group in task_groups)
            metrics[f"{prefix}accuracy"] = _accuracy(task_groups, with_accuracy)
            metrics[f"{prefix}response_length"] = pooled_mean(
                group.lengths for group in task_groups
            )
        for column, reward in enumerate(task.rewards):
            scores = [group.scored.scores[:, column] for group in task_groups]
            metrics[f"{prefix}rewards/{reward.name}"] = pooled_mean(scores)
    return metrics


def _accuracy(groups: Sequence[RewardedGroup], tasks_with_accuracy: set[int]) -> float:
    """Returns the share of all the responses that are known to be right, or NaN if undefined.

    An unscored response counts as wrong, because the wrong ones are likelier to lack a score.
    """
    if any(rewarded.group.prompt.task not in tasks_with_accuracy for rewarded in groups):
        return math.nan
    if all(np.isnan(group.scored.main_scores).all() for group in groups):
        return math.nan
    return pooled_mean(group.correct for group in groups)


def ends_in_loop(tokens: Tokens) -> bool:
    """Returns whether the tokens end with one phrase, three times or more, in 12 tokens or more."""
    ids = np.asarray(tokens)
    for period in range(1, min(len(ids) // 3, _LONGEST_LOOP) + 1):
        span = max(3 * period, 12)
        may_repeat = span <= len(ids) and ids[-1] == ids[-1 - period]
        if may_repeat and np.array_equal(ids[-span:-period], ids[period - span :]):
            return True
    return False


def _advantage_metrics(
    batch: Sequence[RewardedGroup], counted: np.ndarray, estimate: Estimate, tasks: Sequence[Task]
) -> Metrics:
    """Measures how much signal the advantages carry, with the diagnostics for each task."""
    advantages = estimate.advantages
    components = estimate.components
    if components is None:
        components = np.full((*advantages.shape, 1), np.nan)
    truncated = np.array(
        [[response.truncated for response in rewarded.group.responses] for rewarded in batch]
    )
    selected = np.array([group.selected for group in batch])
    metrics = {
        "signal_fraction": float(np.mean(counted & (advantages != 0))),
        "truncated_advantage": pooled_mean([advantages[truncated]]) if truncated.any() else 0.0,
        "selected_fraction": float(selected.mean()),
    }
    task_indices = np.array([[rewarded.group.prompt.task] for rewarded in batch])
    for index in np.unique(task_indices):
        values = _diagnose(components, advantages, selected & (task_indices == index))
        prefix = tasks[index].metric_prefix(tasks)
        metrics |= {prefix + name: float(value) for name, value in values.items()}
    return metrics


@jax.jit
def _diagnose(
    components: jax.Array, advantages: jax.Array, mask: jax.Array
) -> dict[str, jax.Array]:
    """Returns the diagnostics of the responses that `mask` [groups, responses] marks."""
    components = jnp.where(mask[..., None], components, jnp.nan)
    advantages = jnp.where(mask, advantages, jnp.nan)
    return {
        "eta_proj": diagnostics.eta_proj(components),
        "eta_corr": diagnostics.eta_corr(components),
        "eta_eff": diagnostics.eta_eff(components),
        "domination": diagnostics.domination(advantages),
        "participation": diagnostics.participation(advantages),
    }


def evaluation_metrics(sampled: Sequence[ScoredGroup], tasks: Sequence[Task]) -> Metrics:
    """Returns the `eval_` metrics: over all the held-out prompts, by task, and by held-out set."""
    scores = np.array([scored.main_scores for scored in sampled])
    prompts = [scored.group.prompt for scored in sampled]
    correct = np.array(
        [tasks[prompt.task].is_correct(scores[index]) for index, prompt in enumerate(prompts)]
    )
    with_accuracy = _tasks_with_accuracy(tasks, sampled)
    metrics: Metrics = {"eval_k": scores.shape[1]}
    for prefix, indices, task in _evaluation_subsets(prompts, tasks):
        responses = [response for index in indices for response in sampled[index].group.responses]
        with_rewards = [index for index in indices if tasks[prompts[index].task].rewards]
        subset: Metrics = {}
        if with_rewards:
            subset = _accuracy_metrics(correct[with_rewards])
            if any(prompts[index].task not in with_accuracy for index in with_rewards):
                subset = dict.fromkeys(subset, math.nan)
            subset["reward"] = pooled_mean([scores[with_rewards]])
            subset["missing"] = int(np.isnan(scores[with_rewards]).sum())
        subset |= {
            "prompts": len(indices),
            "response_length": pooled_mean(response.length for response in responses),
            "truncated_fraction": pooled_mean(response.truncated for response in responses),
            **teacher_metrics(responses),
            **episode_metrics(responses),
        }
        if task:
            for column, reward in enumerate(task.rewards):
                reward_scores = [sampled[index].scores[:, column] for index in indices]
                subset[f"rewards/{reward.name}"] = pooled_mean(reward_scores)
        metrics |= {f"{prefix}eval_{name}": value for name, value in subset.items()}
    return metrics | _logged_by_rewards(sampled, tasks, metrics, "eval_")


def sft_evaluation_metrics(
    groups: Sequence[Group], logprobs: Sequence[np.ndarray], tasks: Sequence[Task]
) -> Metrics:
    """Returns the held-out loss of SFT, which is the mean of −log π over the assistant's tokens."""
    losses = [
        -token_logprobs[group.responses[0].written]
        for group, token_logprobs in zip(groups, logprobs, strict=True)
    ]
    metrics: Metrics = {}
    for prefix, indices, _ in _evaluation_subsets([group.prompt for group in groups], tasks):
        metrics[f"{prefix}eval_loss"] = pooled_mean(losses[index] for index in indices)
        metrics[f"{prefix}eval_prompts"] = len(indices)
    return metrics


def _evaluation_subsets(
    prompts: Sequence[Prompt], tasks: Sequence[Task]
) -> Iterator[tuple[str, list[int], Task | None]]:
    """Yields the subsets that get metrics: all the prompts, each task's, and each held-out set's.

    A subset is its metrics' prefix, the indices of its prompts, and their task if they share one.
    """
    if len(tasks) > 1:
        yield "", list(range(len(prompts))), None
    for task_index, task in enumerate(tasks):
        task_prefix = task.metric_prefix(tasks)
        rows_by_prefix = {task_prefix: range(len(task.eval))}
        rows_by_prefix |= {
            f"{task_prefix}{name}/": rows for name, rows in task.eval_sets.items() if name
        }
        for prefix, rows in rows_by_prefix.items():
            indices = [
                index
                for index, prompt in enumerate(prompts)
                if prompt.task == task_index and prompt.row in rows
            ]
            if indices:
                yield prefix, indices, task


def _accuracy_metrics(correct: np.ndarray) -> Metrics:
    """Returns the accuracy of `correct` [prompts, samples], its 95% interval, and pass@k."""
    right_counts = correct.sum(axis=1)
    samples = correct.shape[1]
    low, high = wilson_interval(correct)
    metrics = {
        "accuracy": float(correct.mean()),
        "accuracy_low": low,
        "accuracy_high": high,
        "pass_at_k": pass_at_k(right_counts, samples, samples),
    }
    for exponent in range(samples.bit_length()):
        k = 2**exponent
        metrics[f"pass_at_{k}"] = pass_at_k(right_counts, samples, k)
    return metrics


def pass_at_k(right_counts: np.ndarray, samples: int, k: int) -> float:
    """Returns the unbiased estimate of pass@k (Chen et al., arXiv 2107.03374).

    It is the mean over prompts of 1 − C(n − c, k) / C(n, k), where c of a prompt's n samples are
    right. `right_counts` [prompts] has each c.
    """
    return pooled_mean(
        1 - math.comb(samples - right, k) / math.comb(samples, k) for right in right_counts.tolist()
    )


def wilson_interval(correct: np.ndarray) -> tuple[float, float]:
    """Returns Wilson's 95% interval for the mean of `correct` [prompts, samples].

    A prompt's samples aren't independent. They count as the number of independent samples whose
    mean would vary as much as the prompts' means do.
    """
    prompts, samples = correct.shape
    accuracy = float(correct.mean())
    variance = float(correct.mean(axis=1).var())
    effective_samples = min(accuracy * (1 - accuracy) / variance, samples) if variance else 1
    shrinkage = _Z_95**2 / (effective_samples * prompts)  # z² / n
    centre = accuracy + shrinkage / 2
    half_width = math.sqrt(shrinkage * accuracy * (1 - accuracy) + shrinkage**2 / 4)
    low = (centre - half_width) / (1 + shrinkage)
    high = (centre + half_width) / (1 + shrinkage)
    return max(low, 0.0), min(high, 1.0)


def may_have_accuracy(task: Task) -> bool:
    """Returns False if the task's main reward is known not to say whether a response is right."""
    if not task.rewards:
        return False
    if _sets_full_marks(task):
        return True
    function = task.rewards[task.main].function
    if registry.built_in_name(function) == "think_format":
        return len(task.rewards) == 1  # Alone, the format is the whole task.
    is_reward_model = any(
        isinstance(layer, RewardModel) for layer in contract.wrapper_chain(function)
    )
    return not (is_reward_model or registry.is_shaping(function))


def has_accuracy(task: Task, groups: Sequence[ScoredGroup]) -> bool:
    """Returns whether the share of the task's responses that reach full marks is an accuracy.

    It isn't for a continuous reward: one that gives partial scores and never full marks, or one
    whose scores run on past full marks. The answer depends on these groups alone, so that a
    resumed run and `rljax eval` agree with an unbroken run.
    """
    if not may_have_accuracy(task):
        return False
    if _sets_full_marks(task):
        return True
    scores = np.concatenate([group.main_scores for group in groups])
    levels = np.unique(scores[~np.isnan(scores)])
    if not task.is_correct(levels).any():
        return any(np.all(levels == wrong) for wrong in WRONG_SCORES)
    return not exceeds_full_marks(task, levels) or len(levels) <= _MOST_LEVELS_WITH_A_BONUS


def exceeds_full_marks(task: Task, scores: np.ndarray) -> bool:
    """Returns whether any score is above the task's full marks by more than rounding."""
    return bool(np.any(scores > task.full_marks + 1e-6))


def _tasks_with_accuracy(tasks: Sequence[Task], groups: Sequence[ScoredGroup]) -> set[int]:
    """Returns the indices of the tasks that have an accuracy over their groups among `groups`."""
    indices = set()
    for index, task in enumerate(tasks):
        task_groups = [scored for scored in groups if scored.group.prompt.task == index]
        if task_groups and has_accuracy(task, task_groups):
            indices.add(index)
    return indices


def _sets_full_marks(task: Task) -> bool:
    """Returns whether the user set `full_marks`, and so said which scores are right."""
    return task.full_marks != Config.full_marks


def pooled_mean(arrays: Iterable[Any]) -> float:
    """Returns the mean of all the values in these arrays or numbers, leaving out NaNs.

    It is NaN if there is no such value.
    """
    values = np.concatenate([[], *map(np.ravel, arrays)])
    values = values[~np.isnan(values)]
    return float(values.mean()) if values.size else math.nan


def episode_metrics(responses: Sequence[Response]) -> dict[str, float]:
    """Returns means over the responses that are episodes, and the share of calls that failed."""
    episodes = [response.episode for response in responses if response.episode]
    if not episodes:
        return {}
    calls = sum(episode.calls for episode in episodes)
    totals = {
        "turns": sum(episode.turns for episode in episodes),
        "calls": calls,
        "tool_tokens": sum(_tool_tokens(response) for response in responses if response.episode),
        "tool_seconds": sum(episode.seconds for episode in episodes),
        "turn_limit_fraction": sum(episode.is_out_of_turns for episode in episodes),
    }
    metrics = {name: total / len(episodes) for name, total in totals.items()}
    metrics["failed_calls"] = sum(len(episode.errors) for episode in episodes) / max(calls, 1)
    return metrics


def _tool_tokens(response: Response) -> int:
    """Counts the tokens that the model didn't write, apart from those before its first turn."""
    opening_tokens = int(response.written.argmax())
    return len(response) - response.length - opening_tokens
