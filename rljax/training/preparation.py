"""All that can be read and checked before a run's weights load."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from rljax.algorithms.loading import PluginLoader
from rljax.algorithms.training_batch import AdvantageComputer, RewardCombiner
from rljax.checkpoints.origin import Origin
from rljax.config import validation
from rljax.data.rows import Row
from rljax.policy_job import open_job
from rljax.policy_setup import Setup
from rljax.tasks.order import PromptStream
from rljax.tasks.prompts import EncodedPrompts, encode_split
from rljax.tasks.task import Task
from rljax.tools.toolbox import Toolbox
from rljax.training import evaluation, supervision


@dataclass(frozen=True)
class Prepared:
    setup: Setup
    tasks: list[Task]
    training: EncodedPrompts
    usable_rows: list[list[Row]]  # By task, without those that are too long.
    held_out: EncodedPrompts
    prompts: PromptStream
    assigner: AdvantageComputer
    first_state: dict[str, Any]  # Of the last two, for a run that starts again.


def prepare(
    origin: Origin,
    tasks: list[Task],
    plug_ins: dict[str, Any],
    assigned: Collection[str],
    toolbox: Toolbox | None,
    warn: Callable[[str], None],
) -> Prepared:
    """Encodes the prompts, and tries the plug-ins.

    Args:
        assigned: the config's fields that the user has set.
        toolbox: the run's own, for prompts that belong to no task.
    """
    model, config, trained = origin.model, origin.model.settings, [x for x in tasks if x.train]
    if config.data.supervised:
        training, held_out = (supervision.encode(model, tasks, x, warn) for x in ("train", "eval"))
        config = supervision.fitted(config, training)
    else:
        limits = config.data.max_prompt_tokens, config.rollout.max_new_tokens
        training = encode_split(model.tokenizer, model.arch, tasks, "train", *limits, warn)
        held_out = evaluation.held_out(model, tasks, warn)
    for warning in () if held_out.prompts else validation.unused_evaluation_warnings(config):
        warn(warning)

    parts, rollout = PluginLoader(config, warn, assigned, **plug_ins), config.rollout
    update = parts.update_settings()
    job = open_job(config, model, training.longest, update, warn, origin.companions)
    if not config.data.supervised:  # It is refused now, if an evaluation would not fit.
        job.holding(held_out.longest, evaluation.sampling_of(config)["max_new_tokens"]).capacity()
    weigher = RewardCombiner(trained, config.advantage, rollout.max_new_tokens)
    estimator = parts.estimator(len(weigher.dimensions))
    taught = config.teacher.weight * bool(config.teacher.name)
    assigner = AdvantageComputer(
        weigher, config.selection, estimator, rollout.dynamic_sampling, taught
    )

    by_task = [[p for p in training.prompts if p.task == index] for index in range(len(trained))]
    usable = [list(map(training.row_of, own)) for own in by_task]
    curricula = parts.curricula(usable, sum(map(len, training.rows)))
    prompts = PromptStream(by_task, training, [task.weight for task in trained], curricula)
    first = {"prompts": prompts.state(), "advantage": assigner.state()}
    return Prepared(
        Setup(config, origin, parts, job, toolbox),
        tasks,
        training,
        usable,
        held_out,
        prompts,
        assigner,
        first,
    )
