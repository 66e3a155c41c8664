"""Accuracy on held-out prompts."""

from collections.abc import Callable, Sequence

import numpy as np

from rljax.models.weights import Params
from rljax.rewards.pool import RewardPool
from rljax.rollout.scheduler import Counters, Scheduler
from rljax.training.metrics import Metrics, mean
from rljax.training.scoring import Scored, Scorer
from rljax.training.setup import Setup
from rljax.training.tasks import Task


def sample(
    setup: Setup, params: Params, pool: RewardPool, on_dispatch: Callable[[Counters], None]
) -> list[Scored]:
    """A scored group for each held-out prompt. Every evaluation draws the same random numbers."""
    rollout, tasks = setup.eval_rollout, setup.tasks
    sampler = setup.eval_sampler()
    sampler.load(params)
    scorer = Scorer(tasks, setup.tokenizer, pool, rollout.max_new_tokens, evaluation=True)
    next_prompt = iter(setup.eval_prompts).__next__
    scheduler = Scheduler(
        rollout, sampler, next_prompt, on_finished=scorer.submit, on_dispatch=on_dispatch
    )
    return scorer.collect(scheduler.take(len(setup.eval_prompts)))


def summarize(sampled: Sequence[Scored], tasks: Sequence[Task]) -> Metrics:
    """avg@k and pass@k."""
    groups = [scored.group for scored in sampled]
    scores = np.array([scored.scores[:, 0] for scored in sampled])
    task_of = np.array([group.prompt.task for group in groups])
    # A response that couldn't be scored isn't known to be right.
    correct = scores >= np.array([task.full_marks for task in tasks], np.float32)[task_of, None]
    responses = [response for group in groups for response in group.responses]
    metrics = {
        "eval_accuracy": float(correct.mean()),
        "eval_pass_at_k": float(correct.any(axis=1).mean()),
        "eval_k": scores.shape[1],
        "eval_prompts": len(groups),
        "eval_reward": mean([scores]),
        "eval_missing": int(np.isnan(scores).sum()),
        "eval_response_length": mean([list(map(len, responses))]),
        "eval_truncated_fraction": mean([[response.truncated for response in responses]]),
    }
    for index in np.unique(task_of) if len(tasks) > 1 else ():
        metrics[f"{tasks[index].name}/eval_accuracy"] = float(correct[task_of == index].mean())
    return metrics
