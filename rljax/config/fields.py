"""Every config field, with its type, limits, default, help text and rule for resumes.

`conversion.check_value` enforces the types and limits, and `validation.validate` checks the rules
that involve several fields. The tables of docs/config.md are generated from this file, so a help
text is Markdown, with links relative to docs/. After a change, run
`python docs/generate_config.py`.
"""

# `setting` and `section` return dataclasses.field(...), which ruff can't see.
# ruff: noqa: RUF009

import dataclasses
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from annotated_types import Interval, Predicate

Count = Annotated[int, Interval(ge=1)]
CountOrZero = Annotated[int, Interval(ge=0)]
Positive = Annotated[float, Interval(gt=0)]
NonNegative = Annotated[float, Interval(ge=0)]
Share = Annotated[float, Interval(gt=0, le=1)]
ZeroToOne = Annotated[float, Interval(ge=0, le=1)]
BelowOne = Annotated[float, Interval(ge=0, lt=1)]
AboveOne = Annotated[float, Interval(gt=1)]
Location = Annotated[str, "a name, or a path as text or as a Path"]
Locations = Annotated[Any, "a Location, or a mapping from names to Locations"]
# Strings that aren't empty. A single string counts as a list of one.
Strings = tuple[Annotated[str, Predicate(bool)], ...]
JsonMapping = dict[str, Any]  # The user chooses the keys, and JSON must be able to hold the values.

ESTIMATORS = (
    "lite_ppo",
    "grpo",
    "dr_grpo",
    "rloo",
    "reinforce_pp",
    "gae",
    "gdpo",
    "maq",
    "whitened_gdpo",
    "rdpo",
)
SURROGATES = ("ppo_clip", "gspo", "cispo", "cross_entropy")
SCHEDULES = ("sync", "segment", "sorted")
SELECTION_METRICS = ("shortest", "token_efficiency")

# For each keyword argument of `Trainer` that takes a Python object, the field that it replaces.
PLUG_IN_FIELDS = {
    "advantage": "advantage.estimator",
    "loss": "loss.surrogate",
    "optimizer": "optimizer.name",
    "curriculum": "data.curriculum",
    "schedule": "rollout.schedule",
}
EPISODE_PLUG_IN_FIELDS = {
    "tools": "tools",
    "environment_factory": "environment",
    "parser": "episodes.parser",
}


def setting(default: Any, help_text: str, *, may_change_on_resume: bool = False) -> Any:
    """Declares a config field.

    Args:
        default: the value in the recipe `lite_ppo`.
        help_text: the field's description in the manual.
        may_change_on_resume: whether a resume accepts a value other than the saved run's. Most
            such fields don't affect what is learned, but some can, such as `scoring.timeout` and
            `judge.url`.
    """
    metadata = {"help": help_text, "may_change_on_resume": may_change_on_resume}
    if isinstance(default, dict):
        # A dict has no hash, and JAX hashes the sections that are static arguments.
        return dataclasses.field(default_factory=default.copy, hash=False, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def section(default: Any, *, may_change_on_resume: bool = False) -> Any:
    """Declares a section of `Config`. `may_change_on_resume` applies to all of its fields."""
    metadata = {"may_change_on_resume": may_change_on_resume}
    return dataclasses.field(default=default, metadata=metadata)


@dataclass(frozen=True)
class ModelConfig:
    """The policy model, and how it is run and prompted."""

    name: Location = setting(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "A Hub name or a folder, of a model or of a "
        "[PEFT adapter](scaling.md#adapters-in-and-out).",
    )
    revision: str = setting("", "A branch, tag or commit on the Hub.")
    adapter: Location = setting("", "A PEFT adapter to merge into `model.name`.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = setting(
        "auto",
        "The type of matrix products and of the KV cache. `auto` is `bfloat16` on accelerators, "
        "[`float16`](memory.md#float16) on a GPU as old as a T4, and `float32` on a CPU. Master "
        "weights are always float32.",
    )
    quantize: Literal["int8", "int4"] | None = setting(
        None,
        "[Quantize the frozen models](memory.md#quantized-weights): the base under LoRA, and any "
        "teacher, local judge or reward model.",
    )
    kernels: Literal["auto", "portable", "gpu", "tpu"] = setting(
        "auto",
        "Which [kernels](scaling.md#kernels) run. `gpu` and `tpu` never fall back to the portable "
        "ones, and a CPU interprets them.",
        may_change_on_resume=True,
    )
    chat_template: bool = setting(
        True,
        "Use the tokenizer's chat template, in which a plain-text prompt is one user turn. "
        "If false, messages are joined by blank lines.",
    )
    template_file: Location = setting(
        "",
        "A Jinja chat template to use in place of the model's, or `tools` for "
        "[rljax's template](tools.md#templates-and-call-formats).",
    )
    template_kwargs: JsonMapping = setting(
        {}, "The chat template's [arguments](prompts.md), such as `enable_thinking`."
    )
    yarn_factor: AboveOne | None = setting(
        None, "The factor by which [YaRN](models.md#longer-contexts) stretches the context."
    )
    yarn_original: Count | None = setting(
        None, "The context length that YaRN stretches. `None` takes it from the model's config."
    )


@dataclass(frozen=True)
class LoraConfig:
    """Low-rank adapters, which are trained in place of the full weights."""

    rank: CountOrZero = setting(
        0, "The rank of the [LoRA adapters](scaling.md#lora) to train. 0 trains all the weights."
    )
    alpha: Positive = setting(32.0, "LoRA's α. The adapters are scaled by α / rank.")
    init_from: Location = setting(
        "",
        "A PEFT adapter of `model.name` to [go on training](scaling.md#adapters-in-and-out), "
        "without merging it into the base.",
    )

    @property
    def scale(self) -> float:
        """The factor on an adapter's output, α / rank."""
        return self.alpha / max(self.rank, 1)


@dataclass(frozen=True)
class DataConfig:
    """Where the rows come from, and how they become prompts."""

    # A resume compares the data by its content, so the two paths may change.
    train: Location = setting(
        "arithmetic",
        "The training rows: a [file, folder or named data set](data.md).",
        may_change_on_resume=True,
    )
    eval: Locations = setting(
        "",
        "The held-out rows, or a mapping from names to "
        "[several sets](evaluation.md#held-out-sets). A built-in task has held-out rows already.",
        may_change_on_resume=True,
    )
    system_prompt: str = setting("", "A system turn for every [prompt](prompts.md).")
    template: str = setting("", "Text to put around every [prompt](prompts.md).")
    supervised: bool = setting(
        False, "Train on the rows' replies without sampling, as the recipe [`sft`](sft.md) does."
    )
    prompt_column: str = setting(
        "", "The prompt's column, if it has none of the [usual names](data.md#columns)."
    )
    answer_column: str = setting(
        "", "The answer's column, if it has none of the [usual names](data.md#columns)."
    )
    join_columns: bool = setting(
        True,
        "Put options, passages, system prompts and similar columns "
        "[into the prompt](data.md#layouts).",
    )
    ignore_columns: Strings = setting(
        (),
        "Columns that [look like part of the question](data.md#parts-of-the-question) and aren't, "
        "such as `hint,context`.",
    )
    option_numbers: Literal["auto", "index", "index_from_1", "text", "letter"] = setting(
        "auto", "How the answer to a multiple-choice question names the right option."
    )
    decimal_comma: bool | None = setting(
        None, "Whether the answer `2,5` means 2.5. `None` decides [by the file](data.md#layouts)."
    )
    max_prompt_tokens: CountOrZero = setting(
        0, "Longer prompts are dropped and reported. 0 allows whatever the context leaves."
    )
    shuffle: bool = setting(True, "Put the prompts in a new order in each epoch.")
    curriculum: str = setting(
        "", "[Your own order of prompts](own-method.md#a-curriculum), as `file.py:name`."
    )


@dataclass(frozen=True)
class RolloutConfig:
    """How the training responses are sampled."""

    prompts: Count = setting(4, "The number of prompts, and so of groups, in a step.")
    group_size: Count = setting(8, "The number of responses to each prompt.")
    max_new_tokens: Count = setting(256, "A response's length limit, including its end token.")
    max_turns: Count | None = setting(
        None,
        "The most turns that the model takes in an [episode](tools.md#where-an-episode-ends). "
        "`None` leaves only the length limit.",
    )
    temperature: NonNegative = setting(
        1.0, "The sampling temperature, which the learner's log-probs use too. Training refuses 0."
    )
    top_k: CountOrZero = setting(0, "Sample from the k likeliest tokens. 0 turns this off.")
    top_p: Share = setting(
        1.0, "Sample from the likeliest tokens that have this probability. 1 turns this off."
    )
    stop: Strings = setting((), "[Stop strings](prompts.md#stop-strings).")
    slots: CountOrZero = setting(
        0,
        "The number of responses that decode at once. 0 means prompts × group size.",
        may_change_on_resume=True,
    )
    cache_tokens: CountOrZero = setting(
        0,
        "[The KV cache's size](rollouts.md#the-cache) in tokens, over all devices. 0 takes an "
        "accelerator's free memory, or up to a fifth of a CPU's.",
        may_change_on_resume=True,
    )
    cache_dtype: Literal["int8"] | None = setting(
        None, "Keep [the KV cache in 8 bits](memory.md#an-int8-kv-cache). `None` is `model.dtype`."
    )
    dynamic_sampling: bool = setting(
        False, "Replace the groups that give no learning signal with newly sampled ones."
    )
    dynamic_rounds: Count = setting(8, "The most rounds of dynamic sampling in a step.")
    schedule: str = setting(
        "sync",
        "What is sampled before each update: `sync`, `segment`, `sorted` or "
        "[`file.py:Name`](own-method.md#a-schedule).",
    )
    segments: Count = setting(
        4, "The number of pieces into which the schedule `segment` cuts the length limit."
    )
    cohort_batches: Count = setting(
        4,
        "How many steps' prompts the schedule `sorted` loads at once, as one cohort. If responses "
        "can't span updates, `sorted` and `segment` draw at most two cohorts ahead.",
    )
    overlap_cohorts: bool = setting(True, "Admit the next cohort when a slot would be idle.")
    max_staleness: CountOrZero = setting(
        8,
        "How many steps old the weights that sampled a token may be, including the step that "
        "`rollout.asynchronous` adds. 0 is on-policy.",
    )
    keep_cache: bool = setting(
        False, "Let unfinished responses keep the KV cache that older weights computed."
    )
    asynchronous: bool = setting(
        False,
        "[Sample and score the next batch while this one trains](asynchronous.md). Every token "
        "is then one step older.",
    )
    devices: CountOrZero = setting(
        0,
        "The number of [devices that only sample](asynchronous.md#shared-or-separate-devices). "
        "`mesh` then describes the others. With 0, all the devices sample and train in turn.",
        may_change_on_resume=True,
    )
    engine: str = setting("", "The factory of another JetStream engine, as `module:function`.")

    @property
    def lag(self) -> int:
        """The steps by which the sampler's weights are behind the learner's."""
        return 1 if self.asynchronous else 0

    @property
    def spare_staleness(self) -> int:
        """The steps that a schedule may keep a response in flight, beyond the one it began in."""
        return self.max_staleness - self.lag

    @property
    def keeps_cache(self) -> bool:
        """Whether the KV cache stays allocated during updates and evaluations."""
        return self.keep_cache and self.schedule != "sync" and self.spare_staleness > 0


@dataclass(frozen=True)
class EpisodesConfig:
    """How tools and environments are called."""

    concurrency: Count = setting(
        64,
        "The number of calls to tools and environments that run at once.",
        may_change_on_resume=True,
    )
    timeout: Positive = setting(
        30.0,
        "The seconds allowed for one call, including a call of `reset`.",
        may_change_on_resume=True,
    )
    max_chars: Count = setting(
        4000, "A longer result from a tool or an environment is cut, and marked as cut."
    )
    parser: str = setting(
        "", "Your own function that finds the tool calls in a turn, as `file.py:function`."
    )


@dataclass(frozen=True)
class AdvantageConfig:
    """How rewards become advantages."""

    estimator: str = setting(
        "lite_ppo",
        "`lite_ppo`, `grpo`, `dr_grpo`, `rloo`, `reinforce_pp` and, with a critic, `gae` use the "
        "rewards' weighted sum. `gdpo`, `rdpo`, `maq` and `whitened_gdpo` use each reward "
        "separately. Yours is [`file.py:name`](own-method.md#an-advantage).",
    )
    truncated: Literal["train", "mask", "zero"] = setting(
        "train",
        "Whether to `train` on a truncated response, `mask` it, or `zero` its rewards (down to its "
        "group's lowest, if that is negative). A masked response is left out of the loss, but its "
        "reward still enters the baseline.",
    )
    overlong_share: BelowOne = setting(
        0.0, "The last share of the length limit, over which a length penalty falls to −1."
    )
    kl_penalty: NonNegative = setting(
        0.0,
        "Under `gae`, each token's reward is lowered by this times log π − log π_ref, as in "
        "[classic RLHF](methods.md#kl-in-the-reward).",
    )
    maq_beta: Positive = setting(1.0, "MAQ's β.")
    recenter: bool = setting(False, "Subtract the group's mean from MAQ scores.")
    whitening_alpha: Share = setting(0.1, "The weight of one step in the running covariance.")
    whitening_warmup: CountOrZero = setting(5, "The number of steps before whitening applies.")


@dataclass(frozen=True)
class SelectionConfig:
    """GFPO's choice of the responses to train on."""

    metric: str = setting(
        "", "What GFPO ranks responses by: `shortest`, `token_efficiency` or `file.py:function`."
    )
    keep: Count = setting(8, "The number of responses that are kept in a group.")
    adaptive: bool = setting(False, "Keep fewer responses for easier prompts.")
    warmup_steps: CountOrZero = setting(
        5, "The number of steps before `selection.adaptive` applies."
    )


@dataclass(frozen=True)
class LossConfig:
    """The policy's loss."""

    surrogate: str = setting(
        "ppo_clip",
        "The policy loss: `ppo_clip`, `gspo`, `cispo`, `cross_entropy` or "
        "[`file.py:name`](own-method.md#a-loss).",
    )
    clip_low: NonNegative | None = setting(
        None,
        "The ratio is clipped at 1 − `clip_low`. `None` means 0.2 for `ppo_clip`, 3e-4 for `gspo` "
        "and 1 for `cispo`.",
    )
    clip_high: NonNegative | None = setting(
        None,
        "The ratio is clipped at 1 + `clip_high`. `None` means 0.2 for `ppo_clip`, 4e-4 for `gspo` "
        "and 4 for `cispo`.",
    )
    dual_clip: AboveOne | None = setting(
        None, "Dual-clip PPO's c. Where the advantage A is negative, the loss is at most −c·A."
    )
    aggregation: Literal["token", "sequence", "constant"] = setting(
        "token", "How the tokens' losses are averaged."
    )
    kl_weight: NonNegative = setting(0.0, "The weight of the KL divergence to the starting model.")
    kl_estimator: Literal["k1", "k2", "k3"] = setting("k3", "The estimator of the KL divergence.")
    entropy_weight: float = setting(0.0, "The weight of an entropy bonus.")
    old_logprobs: Literal["learner", "sampler"] = setting(
        "learner",
        "Where π_old comes from: the learner's weights at the start of the step (POIS, pseudo "
        "on-policy importance sampling), or the sampler (SAIS, segment-aware importance sampling).",
    )
    importance_cap: Positive | None = setting(
        2.0,
        "The cap of truncated importance sampling (TIS). Each token is weighted by "
        "min(π_old / π_sampler, cap), which "
        "[corrects for the sampler](methods.md#rules-for-every-method). `None` turns this off.",
    )
    mask_mastered: bool = setting(
        False,
        "In right responses, leave out the tokens that the model is already sure of "
        "([DMMPT](methods.md#ulorl-and-sortedrl)).",
    )
    mastered_threshold: Share = setting(
        0.99, "The probability from which `loss.mask_mastered` leaves a token out."
    )
    target_entropy: NonNegative = setting(
        0.2, "`loss.mask_mastered` applies only to responses whose mean entropy is below this."
    )


@dataclass(frozen=True)
class OptimizerConfig:
    """The optimizer, its learning-rate schedule, and the number of updates in a step."""

    name: str = setting("adamw", "`adamw` or [`file.py:name`](own-method.md#an-optimizer).")
    learning_rate: NonNegative = setting(1e-6, "The peak learning rate.")
    warmup_steps: CountOrZero = setting(10, "The steps over which the rate rises linearly.")
    schedule: Literal["constant", "cosine", "linear"] = setting(
        "constant",
        "How the rate decays, from the end of the warm-up to just after the last of `steps`. "
        "A resume that raises `steps` stretches the decay, so the rate jumps up. The run says by "
        "how much.",
    )
    final_share: BelowOne = setting(0.0, "The share of the peak rate at which a decay ends.")
    b1: BelowOne = setting(0.9, "Adam's β₁.")
    b2: BelowOne = setting(0.999, "Adam's β₂.")
    weight_decay: NonNegative = setting(0.0, "AdamW's weight decay.")
    max_grad_norm: Positive = setting(1.0, "The gradient is clipped to this global norm.")
    minibatches: Count = setting(1, "The number of minibatches into which a step's batch is split.")
    epochs: Count = setting(
        1, "The number of passes over a step's batch. A step makes minibatches × epochs updates."
    )


@dataclass(frozen=True)
class CriticConfig:
    """PPO's value model."""

    enabled: bool = setting(False, "Train a critic, as the recipe `ppo` does.")
    name: Location = setting(
        "",
        "The language model or reward model that the critic starts from. If empty, it starts from "
        "the policy's first weights.",
    )
    revision: str = setting("", "A branch, tag or commit of `critic.name` on the Hub.")
    learning_rate: NonNegative = setting(
        1e-5, "The critic's peak rate. The other fields of `optimizer` apply to both models."
    )
    clip: Positive | None = setting(
        0.5, "How far a value may move in a step before it has no gradient. `None` sets no limit."
    )
    gamma: ZeroToOne = setting(1.0, "GAE's γ.")
    lam: ZeroToOne = setting(1.0, "GAE's λ.")
    adaptive_lam: Positive | None = setting(
        None, "An α that makes the policy's λ equal to 1 − 1 / (α · length). VAPO uses 0.05."
    )
    warmup_steps: CountOrZero = setting(
        0,
        "The number of steps in which only the critic learns. The policy's warm-up and decay start "
        "after them.",
    )


@dataclass(frozen=True)
class TeacherConfig:
    """The teacher for on-policy distillation."""

    name: Location = setting("", "A frozen model that scores each sampled token.")
    revision: str = setting("", "A branch, tag or commit of `teacher.name` on the Hub.")
    weight: NonNegative = setting(
        1.0, "The weight of the teacher's term in the advantage. 0 only measures `teacher_kl`."
    )


@dataclass(frozen=True)
class LearnerConfig:
    """How the learner runs the model."""

    micro_batch_tokens: CountOrZero = setting(
        0,
        "The length of a packed row on each device, unless "
        "[a response needs more](scaling.md#long-sequences). 0 "
        "[suits the device](scaling.md#micro-batches). It changes memory and speed, but not "
        "the gradient.",
    )
    remat: bool | None = setting(
        None,
        "Recompute the layers in the backward pass (gradient checkpointing). `None` means true, "
        "except on a CPU with rows under 2,048 tokens.",
    )
    router_replay: bool = setting(
        True,
        "In a mixture of experts, train each token with "
        "[the experts that the sampler chose](models.md#router-replay).",
    )


@dataclass(frozen=True)
class ScoringConfig:
    """The worker processes that run reward functions."""

    workers: Count = setting(2, "The number of processes that run reward functions.")
    timeout: Positive = setting(
        60.0,
        "The seconds allowed for one call of a reward function. A function that is marked with "
        "`in_process` has no time limit.",
    )


@dataclass(frozen=True)
class JudgeConfig:
    """The language model that judge rewards ask."""

    model: Location = setting("", "A local model or, with `judge.url`, the endpoint's model name.")
    url: str = setting(
        "", "The base URL of an OpenAI-compatible endpoint.", may_change_on_resume=True
    )
    api_key_env: str = setting(
        "",
        "The name of the environment variable that holds the key. If empty, only OpenAI's own "
        "server gets a key, from `OPENAI_API_KEY`.",
        may_change_on_resume=True,
    )
    concurrency: Count = setting(
        8, "The number of conversations that are judged at once.", may_change_on_resume=True
    )
    timeout: Positive = setting(
        15.0, "The seconds allowed for one request to the endpoint.", may_change_on_resume=True
    )
    retries: CountOrZero = setting(
        2, "How many times a failed request is tried again.", may_change_on_resume=True
    )
    max_tokens: Count = setting(16, "The length limit of the judge's reply.")


@dataclass(frozen=True)
class RewardModelConfig:
    """The model behind the reward `rm`."""

    name: Location = setting("", "A sequence-classification checkpoint, for the reward `rm`.")
    low: float = setting(-20.0, "The reward model's output that becomes a reward of 0.")
    high: float = setting(20.0, "The reward model's output that becomes a reward of 1.")


@dataclass(frozen=True)
class EvalConfig:
    """When and how the held-out rows are sampled."""

    every: CountOrZero = setting(
        50,
        "The number of steps between evaluations. Even with 0, there is one before the first step "
        "and one after the last.",
    )
    prompts: CountOrZero = setting(0, "Use only this many prompts from each set's start. 0 is all.")
    samples: Count = setting(1, "The number of responses to a prompt: the k of avg@k and pass@k.")
    max_new_tokens: Count | None = setting(
        None, "A response's length limit. `None` uses `rollout.max_new_tokens`."
    )
    temperature: NonNegative | None = setting(
        None, "The sampling temperature. 0 is greedy, and `None` uses `rollout.temperature`."
    )
    top_k: CountOrZero = setting(0, "Sample from the k likeliest tokens. 0 turns this off.")
    top_p: Share = setting(
        1.0, "Sample from the likeliest tokens that have this probability. 1 turns this off."
    )


@dataclass(frozen=True)
class CheckpointConfig:
    """Which steps are saved, and which checkpoints are kept."""

    every: CountOrZero = setting(
        20,
        "The number of steps between checkpoints. Even with 0, a best evaluation and the last step "
        "are saved.",
    )
    keep: Count = setting(
        2,
        "How many of the newest checkpoints are kept, besides the best by evaluation and "
        "[the permanent ones](runs.md#which-checkpoints-stay).",
    )
    keep_every: CountOrZero = setting(
        0, "Save each step that is a multiple of this, and keep it permanently. 0 turns this off."
    )

    def is_permanent(self, step: int) -> bool:
        """Returns whether `keep_every` makes this step's checkpoint permanent."""
        return self.keep_every > 0 and step % self.keep_every == 0


@dataclass(frozen=True)
class WandbConfig:
    """Logging to Weights & Biases."""

    project: str = setting(
        "", "A project on [Weights & Biases](runs.md#weights--biases) that also gets the logs."
    )


@dataclass(frozen=True)
class MeshConfig:
    """The sizes of the device mesh's axes."""

    data: CountOrZero = setting(
        0, "The size of the data-parallel axis. 0 takes the devices that the other axes leave."
    )
    fsdp: CountOrZero = setting(
        0, "The size of the FSDP axis. 0 takes the devices that are left, before `mesh.data` does."
    )
    tensor: Count = setting(1, "The size of the tensor-parallel axis.")


@dataclass(frozen=True)
class HostsConfig:
    """How the hosts of a multi-host run find each other."""

    coordinator: str = setting(
        "", "The `ADDRESS:PORT` of host 0, for a run on [several hosts](scaling.md#several-hosts)."
    )
    count: Count = setting(1, "The number of hosts.")
    index: CountOrZero = setting(0, "This host's index, counting from 0.")
    detect: bool = setting(False, "Let JAX find the cluster, in place of the three fields above.")
    timeout: Count = setting(
        100,
        "The seconds of silence after which a host counts as dead. If you change it, it also "
        "replaces the 300 seconds that hosts have to join.",
    )


@dataclass(frozen=True)
class Config:
    """All the settings of a run."""

    workdir: Location = setting(
        "runs/default",
        "The [run's folder](runs.md), or `gs://BUCKET/PATH`. Each recipe sets it to `runs/RECIPE`. "
        "Running the same command again resumes the run.",
        may_change_on_resume=True,
    )
    steps: CountOrZero = setting(
        100,
        "The number of steps. A step is one rollout and its updates.",
        may_change_on_resume=True,
    )
    seed: CountOrZero = setting(0, "The seed for the order of prompts and for sampling.")
    init_from: Location = setting(
        "", "[Start from another run's weights](runs.md#branching), given as `RUN` or `RUN@STEP`."
    )
    keep_all_samples: bool = setting(
        False,
        "Write every training response to `samples/`, and not only a step's first two groups.",
        may_change_on_resume=True,
    )
    rewards: str = setting(
        "math",
        "A comma-separated list of [rewards](rewards.md). It may be empty if there is a teacher.",
    )
    main_reward: str = setting(
        "",
        "The name of the [reward that accuracy reads](rewards.md#the-main-reward). If empty, it is "
        "the first reward.",
    )
    full_marks: float = setting(1.0, "The score of the main reward that counts as right.")
    tools: str = setting(
        "", "A comma-separated list of tools: `calculator`, `python` and `file.py:function`."
    )
    environment: Locations = setting(
        "", "`GuessTheNumber` or `file.py:Name`, or a mapping from names to such environments."
    )
    tasks: tuple = setting(
        (),
        "A [mixture of tasks](rewards.md#task-mixtures), in place of `data.train`, `data.eval` and "
        "`rewards`.",
    )
    model: ModelConfig = section(ModelConfig())
    lora: LoraConfig = section(LoraConfig())
    data: DataConfig = section(DataConfig())
    rollout: RolloutConfig = section(RolloutConfig())
    episodes: EpisodesConfig = section(EpisodesConfig())
    advantage: AdvantageConfig = section(AdvantageConfig())
    selection: SelectionConfig = section(SelectionConfig())
    loss: LossConfig = section(LossConfig())
    optimizer: OptimizerConfig = section(OptimizerConfig())
    critic: CriticConfig = section(CriticConfig())
    teacher: TeacherConfig = section(TeacherConfig())
    learner: LearnerConfig = section(LearnerConfig(), may_change_on_resume=True)
    scoring: ScoringConfig = section(ScoringConfig(), may_change_on_resume=True)
    judge: JudgeConfig = section(JudgeConfig())
    reward_model: RewardModelConfig = section(RewardModelConfig())
    eval: EvalConfig = section(EvalConfig(), may_change_on_resume=True)
    checkpoint: CheckpointConfig = section(CheckpointConfig(), may_change_on_resume=True)
    wandb: WandbConfig = section(WandbConfig(), may_change_on_resume=True)
    mesh: MeshConfig = section(MeshConfig(), may_change_on_resume=True)
    hosts: HostsConfig = section(HostsConfig(), may_change_on_resume=True)
    extra: JsonMapping = setting(
        {}, "[Settings of your own](own-method.md), under any names, as `extra.NAME`."
    )

    @property
    def added_columns(self) -> list[str]:
        """The per-token columns that the critic and the teacher add to each response."""
        columns = []
        if self.critic.enabled:
            columns.append("values")
        if self.teacher.name:
            columns.append("teacher_logprobs")
        return columns

    @property
    def applied_importance_cap(self) -> float | None:
        """`loss.importance_cap`, or None if π_old is the sampler's or nothing is sampled."""
        if self.loss.old_logprobs == "sampler" or self.data.supervised:
            return None
        return self.loss.importance_cap

    @property
    def is_multi_turn(self) -> bool:
        """Whether any task has tools or an environment, which reply to the model."""
        if self.tools or self.environment:
            return True
        # A task that isn't a mapping is refused later, when the tasks are loaded.
        tasks = [task for task in self.tasks if hasattr(task, "get")]
        return any(task.get("tools") or task.get("environment") for task in tasks)

    @property
    def critic_only_steps(self) -> int:
        """The number of steps at the start in which only the critic learns."""
        return self.critic.warmup_steps if self.critic.enabled else 0


def fields_by_name(config_class: type = Config, prefix: str = "") -> dict[str, dataclasses.Field]:
    """Returns the declaration of every field by its dotted name, such as `rollout.top_k`."""
    declarations: dict[str, dataclasses.Field] = {}
    for field in dataclasses.fields(config_class):
        if dataclasses.is_dataclass(field.default):
            declarations |= fields_by_name(type(field.default), f"{prefix}{field.name}.")
        else:
            declarations[prefix + field.name] = field
    return declarations


def changeable_on_resume() -> tuple[str, ...]:
    """Returns the fields that a resume may change, as prefixes for `dotted_name.startswith`.

    A whole section is one prefix, such as `eval.`. The prefix `data.eval` also covers the entries
    of that field's mapping, such as `data.eval.aime`.
    """
    sections = [
        f"{field.name}."
        for field in dataclasses.fields(Config)
        if dataclasses.is_dataclass(field.default) and field.metadata["may_change_on_resume"]
    ]
    fields = [
        name for name, field in fields_by_name().items() if field.metadata["may_change_on_resume"]
    ]
    return (*sections, *fields)
