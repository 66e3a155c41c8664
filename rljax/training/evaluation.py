"""Measures any model on held-out rows, outside a run."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from rljax import assembly, buckets
from rljax.algorithms.loading import PluginLoader
from rljax.checkpoints import files, saved_config
from rljax.checkpoints.model_source import ModelSource, PathLike
from rljax.checkpoints.run_folder import RunFolder
from rljax.config.fields import Config
from rljax.config.validation import validate
from rljax.devices import hosts
from rljax.errors import RljaxError
from rljax.learner.learner import Learner
from rljax.models import hub
from rljax.models.spec import spec_warnings
from rljax.rollout.generation import fixed_stream
from rljax.tasks import demonstrations
from rljax.tasks.loading import load_for_evaluation, with_rewards_checked
from rljax.tasks.prompts import EncodedPrompts, check_has_embedding, encode_split
from rljax.tasks.scoring import ScoredGroup, Scorer, open_pool
from rljax.tasks.task import Task
from rljax.tools.episodes import environment_runner_for
from rljax.training import progress
from rljax.training.logs import sample_records
from rljax.training.metrics import Metrics, evaluation_metrics, sft_evaluation_metrics
from rljax.training.progress import Display

# With `config.seed`, it makes a random stream that training never uses. So a run's evaluations all
# draw the same random numbers, and none of them changes the run.
SEED = 0
_RESPONSE_LENGTH_UNIT = 64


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
    """Returns the `eval_…` metrics of a model, or of a run's last checkpoint.

    Args:
        model_or_run: a hub name, a model's folder or a run's folder.
        config: by default the run's own, or `lite_ppo` for a model. The run's prompt settings
            apply wherever it has the default.
        step: another saved step of the run.
        data: rows or a file, or a mapping from names to those, in place of `config.data.eval`.
        rewards: as for `Trainer`, and so are `tools`, `environment_factory` and `parser`.
        output: a new file, for every response with its scores, as JSON Lines.
    """
    tool_use = {"tools": tools, "environment_factory": environment_factory, "parser": parser}
    if config is None:
        config = saved_config.config_for_sampling(model_or_run)
    elif isinstance(config, ConfigDict):
        config = saved_config.with_quantization_of(config, model_or_run)
    valid, _ = saved_config.inherit_prompt_settings(validate(config, **tool_use), model_or_run)
    return evaluate_with(
        model_or_run, valid, step, output, eval_data=data, rewards=rewards, **tool_use
    )


def evaluate_with(
    model_or_run: PathLike, config: Config, step: int | None, output: PathLike | None, **given: Any
) -> Metrics:
    """Does the work of `evaluate`, with a config that has been validated."""
    hosts.connect(config.hosts)
    output_path = Path(output).expanduser() if output and hosts.is_first() else None
    if output_path:
        files.check_is_new(output_path)
    tasks = load_for_evaluation(config, RunFolder(model_or_run), **given)
    if not any(task.eval for task in tasks):
        raise RljaxError("There is no data to evaluate on. Set --config.data.eval=FILE.")
    model = ModelSource(model_or_run, step, config)
    metrics = Metrics()
    if config.data.supervised:
        metrics = _held_out_loss(model, tasks)
        has_rewards = config.rewards != Config.rewards or given.get("rewards") is not None
        if not (has_rewards or output or any(_has_short_answer(task) for task in tasks)):
            return files.strict_json(metrics)
        tasks = [with_rewards_checked(task) for task in tasks]
    scored = sample_model(model, tasks)
    if output_path:
        samples = sample_records(scored, tasks, model.tokenizer, held_out=True)
        files.write_lines(output_path, samples)
    return files.strict_json(metrics | evaluation_metrics(scored, tasks))


def sampling_settings(config: Config) -> dict[str, Any]:
    """Returns the values that an evaluation uses in place of those of `config.rollout`."""
    settings = config.eval
    temperature = settings.temperature
    return {
        "group_size": settings.samples,
        "max_new_tokens": settings.max_new_tokens or config.rollout.max_new_tokens,
        "temperature": config.rollout.temperature if temperature is None else temperature,
        "top_k": settings.top_k,
        "top_p": settings.top_p,
    }


def encode_held_out(
    model: ModelSource, tasks: Sequence[Task], warn: Callable[[str], None]
) -> EncodedPrompts:
    """Encodes the tasks' evaluation prompts, with room for an evaluation's responses."""
    sampling = sampling_settings(model.settings)
    if sampling["group_size"] > 1 and not sampling["temperature"]:
        warn("At temperature 0 a prompt's samples are all alike. Set eval.samples to 1.")
    limits = model.settings.data.max_prompt_tokens, sampling["max_new_tokens"]
    return encode_split(model.tokenizer, model.arch, tasks, "eval", *limits, warn)


def encode_demonstrations(
    model: ModelSource, tasks: Sequence[Task], split: str, warn: Callable[[str], None]
) -> EncodedPrompts:
    """Encodes the conversations of the split "train" or "eval", with the responses to imitate."""
    config = model.settings
    context = model.arch.context
    limits = demonstrations.LengthLimits(
        config.data.max_prompt_tokens or context, config.rollout.max_new_tokens, context
    )
    encoded = demonstrations.encode_split(model.tokenizer, tasks, split, limits, warn)
    for prompt in encoded.prompts:
        reply = encoded.replies[prompt.task, prompt.row]
        largest_id = max(max(prompt.token_ids), int(reply.token_ids.max()))
        check_has_embedding(largest_id, model.arch, f"data.{split}")
    return encoded


def sized_for_demonstrations(config: Config, encoded: EncodedPrompts) -> Config:
    """Lowers `rollout.max_new_tokens` to the longest given response, so that rows are shorter."""
    longest = max(len(reply.token_ids) for reply in encoded.replies.values())
    limit = min(buckets.round_up(longest, _RESPONSE_LENGTH_UNIT), config.rollout.max_new_tokens)
    return replace(config, rollout=replace(config.rollout, max_new_tokens=limit))


def sample_model(model: ModelSource, tasks: list[Task]) -> list[ScoredGroup]:
    """Loads a model with no optimizer, and samples and scores it on the tasks' held-out rows."""
    config = model.settings
    rollout = replace(config.rollout, **sampling_settings(config))
    if config.data.supervised:
        # A limit for conversations to imitate says nothing of what the engine must hold.
        config = replace(config, rollout=rollout)
    display = Display(stderr=True)
    with display.live(), open_pool(tasks, config.scoring) as pool:
        progress.describe_data(tasks, display)
        progress.describe_rewards(tasks, display)
        is_on_disk = hub.has_weights_on_disk(model.name, config.model.revision)
        display.long_phase(f"{'Loading' if is_on_disk else 'Downloading'} {model.name}")
        encoded = encode_held_out(model, tasks, display.warn)
        progress.describe_prompts(tasks, encoded, model.tokenizer, display)

        spec = model.frozen_spec(assembly.spec_on_devices(model, display.warn))
        sampler = assembly.build_sampler(
            spec,
            config,
            encoded.longest,
            end_tokens=model.tokenizer.end_tokens,
            detokenize=model.tokenizer.decode,
            grader_bytes=assembly.grader_bytes(),
            given_dtype=spec.dtype,
        )
        capacity = sampler.capacity(encoded.longest, rollout.max_new_tokens)
        for warning in (*spec_warnings(spec), *capacity.warnings):
            display.warn(warning)
        step = model.step or 0  # A reward's `trainer_state` has it from the tokens' version.
        sampler.saved_state = sampler.saved_state._replace(version=step)
        sampler.update_params(model.frozen_params(spec), step)
        sampler.on_dispatch = lambda counters: display.phase(
            f"sampling: {counters.generated_tokens:,} tokens"
        )

        display.long_phase("Sampling")
        scorer = Scorer(
            tasks,
            model.tokenizer,
            pool,
            rollout.max_new_tokens,
            evaluation=True,
            max_steps=config.steps,
        )
        groups = sampler.sample(
            encoded.prompts,
            rollout,
            longest_prompt=encoded.longest,
            stream=fixed_stream(SEED),
            environment_runner=environment_runner_for(
                encoded.episode_handlers, rollout, encoded.longest
            ),
            on_finished=scorer.submit,
        )
        return scorer.collect(groups)


def _has_short_answer(task: Task) -> bool:
    """Returns whether a conversation has an answer to check, apart from its last message."""
    return any(
        row.get("answer") not in (None, row["completion"][-1]["content"]) for row in task.eval
    )


def _held_out_loss(model: ModelSource, tasks: Sequence[Task]) -> Metrics:
    """Measures the cross-entropy of the held-out conversations."""
    warn = Display(stderr=True).warn
    encoded = encode_demonstrations(model, tasks, "eval", warn)
    rollout = sized_for_demonstrations(model.settings, encoded).rollout
    config = Config(rollout=replace(rollout, temperature=1.0), learner=model.settings.learner)
    spec = model.frozen_spec(assembly.spec_on_devices(model, warn))
    for warning in spec_warnings(spec):
        warn(warning)
    plugins = PluginLoader(config, warn)
    spec = replace(spec, arch=spec.arch.for_length(encoded.longest + rollout.max_new_tokens))
    learner = Learner.for_policy(
        spec, config, plugins.policy_loss, plugins.optimizer, encoded.longest
    )
    learner.load(model.frozen_params(spec), optimizer_state={})
    groups = [demonstrations.make_group(encoded, prompt) for prompt in encoded.prompts]
    scores = learner.score(groups)
    logprobs = [scores[group.responses[0]]["logprobs"] for group in groups]
    return sft_evaluation_metrics(groups, logprobs, tasks)
