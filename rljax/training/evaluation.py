"""Measures any model on held-out rows, outside a run."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from rljax.algorithms.loading import PluginLoader
from rljax.checkpoints import files, saved_config
from rljax.checkpoints.model_source import ModelSource, PathLike
from rljax.checkpoints.run_folder import RunFolder
from rljax.config.fields import Config
from rljax.config.validation import validate
from rljax.devices import hosts
from rljax.errors import RljaxError
from rljax.learner.learner import Learner, Weights
from rljax.learner.packing import Example
from rljax.models import hub
from rljax.policy_job import open_job
from rljax.rollout.batch import sample_all
from rljax.rollout.engine import Engine
from rljax.rollout.sampler import fixed_stream
from rljax.tasks import demonstrations
from rljax.tasks.loading import with_rewards_checked
from rljax.tasks.prompts import EncodedPrompts, encode_split
from rljax.tasks.scoring import ScoredGroup, Scorer, open_pool
from rljax.tasks.task import Task
from rljax.tools.episodes import environment_runner_for
from rljax.training import metrics as eval_metrics
from rljax.training import pinned_inputs, progress, supervision
from rljax.training.logs import sample_records
from rljax.training.metrics import Metrics
from rljax.training.progress import Display

SEED = 0  # Every evaluation draws the same random numbers.


def evaluate(
    model_or_run: PathLike,
    config: ConfigDict | None = None,
    *,
    step: int | None = None,
    data: Any = None,
    rewards: Any = None,
    output: PathLike | None = None,
    tools: Any = None,
    environment_factory: Any = None,
    parser: Any = None,
) -> Metrics:
    """The `eval_…` metrics of a model, or of a run's last checkpoint.

    Args:
        model_or_run: a hub name, a model's folder or a run's folder.
        config: by default the run's own, or `lite_ppo` for a model. The run's prompt settings
            apply wherever it has the default.
        step: another saved step of the run.
        data: rows or a file, or a mapping from names to those, in place of `config.data.eval`.
        rewards, tools, environment_factory, parser: as for `Trainer`.
        output: a new file, for every response with its scores, as JSON Lines.
    """
    answering = {"tools": tools, "environment_factory": environment_factory, "parser": parser}
    own = validate(saved_config.config_of(model_or_run) if config is None else config, **answering)
    own = saved_config.inheriting(own, model_or_run)[0]
    return evaluate_with(
        model_or_run, own, step, output, eval_data=data, rewards=rewards, **answering
    )


def evaluate_with(
    model_or_run: PathLike, config: Config, step: int | None, output: PathLike | None, **given: Any
) -> Metrics:
    hosts.connect(config.hosts)
    path = Path(output).expanduser() if output and hosts.is_first() else None
    if path:
        files.check_is_new(path)
    tasks = pinned_inputs.for_evaluation(config, RunFolder(model_or_run), **given)
    if not any(task.eval for task in tasks):
        raise RljaxError("There is no data to evaluate on. Set --config.data.eval=FILE.")
    model, metrics = ModelSource(model_or_run, step, config), Metrics()
    if config.data.supervised:
        metrics = _loss(model, tasks)
        is_default = config.rewards == Config.rewards and given.get("rewards") is None
        if is_default and not output and not any(map(_has_short_answer, tasks)):
            return files.strict_json(metrics)
        tasks = list(map(with_rewards_checked, tasks))
    sampled = sample_model(model, tasks)
    if path:
        files.write_lines(path, sample_records(sampled, tasks, model.tokenizer, held_out=True))
    return files.strict_json(metrics | eval_metrics.evaluation_metrics(sampled, tasks))


def sampling_of(config: Config) -> dict[str, Any]:
    """The fields of `rollout` that an evaluation has values of its own for."""
    chosen, training = config.eval, config.rollout
    return {
        "group_size": chosen.samples,
        "max_new_tokens": chosen.max_new_tokens or training.max_new_tokens,
        "temperature": training.temperature if chosen.temperature is None else chosen.temperature,
        "top_k": chosen.top_k,
        "top_p": chosen.top_p,
    }


def held_out(
    model: ModelSource, tasks: Sequence[Task], warn: Callable[[str], None]
) -> EncodedPrompts:
    sampling, stated = sampling_of(model.settings), model.settings.data.max_prompt_tokens
    if sampling["group_size"] > 1 and not sampling["temperature"]:
        warn("At temperature 0 a prompt's samples are all alike. Set eval.samples to 1.")
    new_tokens = sampling["max_new_tokens"]
    return encode_split(model.tokenizer, model.arch, tasks, "eval", stated, new_tokens, warn)


def sample_model(model: ModelSource, tasks: list[Task]) -> list[ScoredGroup]:
    """Loads a model with no optimizer, and samples it on the tasks' held-out rows."""
    config, display = model.settings, Display(stderr=True)
    rollout = replace(config.rollout, **sampling_of(config))
    # A limit for conversations to imitate says nothing of what the engine must hold.
    config = replace(config, rollout=rollout) if config.data.supervised else config
    with display.live(), open_pool(tasks, config.scoring) as pool:
        progress.describe_data(tasks, display)
        progress.describe_rewards(tasks, display)
        is_here = hub.has_weights_on_disk(model.name, config.model.revision)
        display.wait(f"{'Loading' if is_here else 'Downloading'} {model.name}")
        prompts = held_out(model, tasks, display.warn)
        progress.describe_prompts(tasks, prompts, model.tokenizer, display)
        job = open_job(config, model, prompts.longest, None, display.warn)
        job = job.holding(prompts.longest, rollout.max_new_tokens)
        engine = Engine(job.capacity(rollout), (config.seed, fixed_stream(SEED)))
        engine.load(model.params(job.spec.arch, job.spec.mesh))
        display.wait("Sampling")
        scorer = Scorer(tasks, model.tokenizer, pool, rollout.max_new_tokens, evaluation=True)
        groups = sample_all(
            engine,
            rollout,
            prompts.prompts,
            detokenize=model.tokenizer.decode,
            partner=environment_runner_for(prompts.scripts, rollout, prompts.longest),
            on_finished=scorer.submit,
            on_dispatch=lambda c: display.phase(f"sampling: {c.generated_tokens:,} tokens"),
        )
        return scorer.collect(groups)


def _has_short_answer(task: Task) -> bool:
    return any(
        row.get("answer") not in (None, row["completion"][-1]["content"]) for row in task.eval
    )


def _loss(model: ModelSource, tasks: Sequence[Task]) -> Metrics:
    warn = Display(stderr=True).warn
    encoded = supervision.encode(model, tasks, "eval", warn)
    config = supervision.fitted(model.settings, encoded)
    spec = open_job(config, model, encoded.longest, None, warn).spec
    rollout = replace(config.rollout, temperature=1.0)
    settings = PluginLoader(Config(rollout=rollout, learner=config.learner), warn).update_settings()
    learner = Learner(
        spec, settings, Weights(model.params(spec.arch, spec.mesh), {}), encoded.longest
    )
    groups = [demonstrations.group_of(encoded, prompt) for prompt in encoded.prompts]
    scores = dict(learner.scores([Example(group, group.responses[0]) for group in groups]))
    logprobs = [scores[group.responses[0]]["logprobs"] for group in groups]
    return eval_metrics.sft_evaluation_metrics(groups, logprobs, tasks)
