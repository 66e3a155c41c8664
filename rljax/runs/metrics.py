"""What a step's responses and rewards say about the run."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rljax import diagnostics
from rljax.errors import RljaxError
from rljax.methods.estimation import Estimate
from rljax.methods.weighing import Weighed
from rljax.policy import rollout_metrics
from rljax.runs import accuracy
from rljax.tasks.task import Task
from rljax.trajectories import Tokens

Metrics = dict[str, Any]

_LONGEST_LOOP = 256


def mean(arrays: Iterable[Any]) -> float:
    """The mean of all the values that aren't NaN, or NaN if there is none."""
    values = np.concatenate([[], *map(np.ravel, arrays)])
    values = values[~np.isnan(values)]
    return float(values.mean()) if values.size else float("nan")


def of_step(
    learned: Metrics,
    batch: Sequence[Weighed],
    dropped: Sequence[Weighed],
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


def _of_rewards(seen: Sequence[Weighed], tasks: Sequence[Task]) -> Metrics:
    """Over every group that was scored: dynamic sampling would otherwise bias them."""
    responses = [response for weighed in seen for response in weighed.group.responses]
    truncated = [response for response in responses if response.truncated]
    with_accuracy = accuracy.tasks_with_accuracy(tasks, [weighed.scored for weighed in seen])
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
        **rollout_metrics.of_episodes(responses),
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
    batch: Sequence[Weighed], counted: np.ndarray, estimate: Estimate, tasks: Sequence[Task]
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


def _accuracy(seen: Sequence[Weighed], tasks_with_accuracy: set[int]) -> float:
    """Returns the share of all the responses that are known to be right, or NaN if undefined.

    An unscored response counts as wrong, because the wrong ones are likelier to lack a score.
    """
    if any(weighed.group.prompt.task not in tasks_with_accuracy for weighed in seen):
        return float("nan")
    if all(np.isnan(weighed.scored.main_scores).all() for weighed in seen):
        return float("nan")
    return mean(weighed.correct for weighed in seen)
