"""The config's fields, which docs/config.md describes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple


class Rule(NamedTuple):
    holds: Callable[[Any], bool]
    wording: str


Count = Annotated[int, Rule(lambda x: x >= 1, "at least 1")]
CountOrZero = Annotated[int, Rule(lambda x: x >= 0, "at least 0")]
Positive = Annotated[float, Rule(lambda x: x > 0, "above 0")]
NonNegative = Annotated[float, Rule(lambda x: x >= 0, "at least 0")]
Share = Annotated[float, Rule(lambda x: 0 < x <= 1, "above 0 and at most 1")]
UpToOne = Annotated[float, Rule(lambda x: 0 <= x <= 1, "from 0 to 1")]
BelowOne = Annotated[float, Rule(lambda x: 0 <= x < 1, "at least 0 and below 1")]
AboveOne = Annotated[float, Rule(lambda x: x > 1, "above 1")]
Location = Annotated[str, None]  # A name, or a path.
Locations = Annotated[Any, None]  # One of those, or a mapping from names to them.
Strings = Annotated[
    tuple, Rule(lambda x: all(isinstance(s, str) and s for s in x), "strings that aren't empty")
]
Users = dict[str, Any]  # Any names, with values that JSON can hold.
ESTIMATORS = (
    *("lite_ppo", "grpo", "dr_grpo", "rloo", "reinforce_pp", "gae"),
    *("gdpo", "maq", "whitened_gdpo", "rdpo"),
)
SURROGATES = ("ppo_clip", "gspo", "cispo", "cross_entropy")
SELECTION_METRICS = ("shortest", "token_efficiency")
# The field that each plug-in's keyword in Python stands in for.
PLUG_INS = {
    "advantage": "advantage.estimator",
    "loss": "loss.surrogate",
    "optimizer": "optimizer.name",
    "curriculum": "data.curriculum",
}
OF_EPISODES = {"tools": "tools", "environment_factory": "environment", "parser": "episodes.parser"}


@dataclass(frozen=True)
class ModelConfig:
    name: Location = "HuggingFaceTB/SmolLM2-135M-Instruct"
    revision: str = ""
    adapter: Location = ""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    kernels: Literal["auto", "portable", "gpu", "tpu"] = "auto"
    chat_template: bool = True
    template_file: Location = ""
    template_kwargs: Users = field(default_factory=dict, hash=False)
    yarn_factor: AboveOne | None = None
    yarn_original: Count | None = None


@dataclass(frozen=True)
class LoraConfig:
    rank: CountOrZero = 0
    alpha: Positive = 32.0

    @property
    def scale(self) -> float:
        return self.alpha / max(self.rank, 1)


@dataclass(frozen=True)
class DataConfig:
    train: Location = "arithmetic"
    eval: Locations = ""
    system_prompt: str = ""
    template: str = ""
    supervised: bool = False
    prompt_column: str = ""
    answer_column: str = ""
    join_columns: bool = True
    ignore_columns: Strings = ()
    option_numbers: Literal["auto", "index", "index_from_1", "text", "letter"] = "auto"
    decimal_comma: bool | None = None
    max_prompt_tokens: CountOrZero = 0
    shuffle: bool = True
    curriculum: str = ""


@dataclass(frozen=True)
class RolloutConfig:
    prompts: Count = 4
    group_size: Count = 8
    max_new_tokens: Count = 256
    max_turns: Count | None = None
    temperature: NonNegative = 1.0
    top_k: CountOrZero = 0
    top_p: Share = 1.0
    stop: Strings = ()
    slots: CountOrZero = 0
    cache_tokens: CountOrZero = 0
    dynamic_sampling: bool = False
    dynamic_rounds: Count = 8
    schedule: Literal["sync", "segment", "sorted"] = "sync"
    segments: Count = 4
    cohort_batches: Count = 4
    overlap_cohorts: bool = True
    max_staleness: CountOrZero = 8
    keep_cache: bool = False
    engine: str = ""

    @property
    def keeps_cache(self) -> bool:
        """Whether the cache stays for the update, and beside an evaluation's own."""
        return self.keep_cache and self.schedule != "sync" and self.max_staleness > 0


@dataclass(frozen=True)
class EpisodesConfig:
    concurrency: Count = 64
    timeout: Positive = 30.0
    max_chars: Count = 4000
    parser: str = ""


@dataclass(frozen=True)
class AdvantageConfig:
    estimator: str = "lite_ppo"
    truncated: Literal["train", "mask", "zero"] = "train"
    overlong_share: BelowOne = 0.0
    maq_beta: Positive = 1.0
    recenter: bool = False
    whitening_alpha: Share = 0.1
    whitening_warmup: CountOrZero = 5


@dataclass(frozen=True)
class SelectionConfig:
    metric: str = ""
    keep: Count = 8
    adaptive: bool = False
    warmup_steps: CountOrZero = 5


@dataclass(frozen=True)
class LossConfig:
    surrogate: str = "ppo_clip"
    clip_low: NonNegative | None = None
    clip_high: NonNegative | None = None
    dual_clip: AboveOne | None = None
    aggregation: Literal["token", "sequence", "constant"] = "token"
    kl_weight: NonNegative = 0.0
    kl_estimator: Literal["k1", "k2", "k3"] = "k3"
    entropy_weight: float = 0.0
    old_logprobs: Literal["learner", "sampler"] = "learner"
    importance_cap: Positive | None = 2.0
    mask_mastered: bool = False
    mastered_threshold: Share = 0.99
    target_entropy: NonNegative = 0.2


@dataclass(frozen=True)
class OptimizerConfig:
    name: str = "adamw"
    learning_rate: NonNegative = 1e-6
    warmup_steps: CountOrZero = 10
    schedule: Literal["constant", "cosine", "linear"] = "constant"
    final_share: BelowOne = 0.0
    b1: BelowOne = 0.9
    b2: BelowOne = 0.999
    weight_decay: NonNegative = 0.0
    max_grad_norm: Positive = 1.0
    minibatches: Count = 1
    epochs: Count = 1


@dataclass(frozen=True)
class CriticConfig:
    enabled: bool = False
    name: Location = ""
    revision: str = ""
    learning_rate: NonNegative = 1e-5
    clip: Positive | None = 0.5
    gamma: UpToOne = 1.0
    lam: UpToOne = 1.0
    adaptive_lam: Positive | None = None
    warmup_steps: CountOrZero = 0


@dataclass(frozen=True)
class TeacherConfig:
    name: Location = ""
    revision: str = ""
    weight: NonNegative = 1.0


@dataclass(frozen=True)
class LearnerConfig:
    micro_batch_tokens: CountOrZero = 0
    remat: bool | None = None


@dataclass(frozen=True)
class ScoringConfig:
    workers: Count = 2
    timeout: Positive = 60.0


@dataclass(frozen=True)
class JudgeConfig:
    model: Location = ""
    url: str = ""
    api_key_env: str = ""
    concurrency: Count = 8
    timeout: Positive = 15.0
    retries: CountOrZero = 2
    max_tokens: Count = 16


@dataclass(frozen=True)
class RewardModelConfig:
    name: Location = ""
    low: float = -20.0
    high: float = 20.0


@dataclass(frozen=True)
class EvalConfig:
    every: CountOrZero = 50
    prompts: CountOrZero = 0
    samples: Count = 1
    max_new_tokens: Count | None = None
    temperature: NonNegative | None = None
    top_k: CountOrZero = 0
    top_p: Share = 1.0


@dataclass(frozen=True)
class CheckpointConfig:
    every: CountOrZero = 20
    keep: Count = 2
    keep_every: CountOrZero = 0

    def lasts(self, step: int) -> bool:
        return bool(self.keep_every) and step % self.keep_every == 0


@dataclass(frozen=True)
class WandbConfig:
    project: str = ""


@dataclass(frozen=True)
class MeshConfig:
    data: CountOrZero = 0
    fsdp: CountOrZero = 0
    tensor: Count = 1


@dataclass(frozen=True)
class HostsConfig:
    coordinator: str = ""
    count: Count = 1
    index: CountOrZero = 0
    detect: bool = False
    timeout: Count = 100


@dataclass(frozen=True)
class Config:
    workdir: Location = "runs/default"
    steps: CountOrZero = 100
    seed: CountOrZero = 0
    init_from: Location = ""
    keep_all_samples: bool = False
    rewards: str = "math"
    main_reward: str = ""
    full_marks: float = 1.0
    tools: str = ""
    environment: Locations = ""
    tasks: tuple = ()
    model: ModelConfig = ModelConfig()
    lora: LoraConfig = LoraConfig()
    data: DataConfig = DataConfig()
    rollout: RolloutConfig = RolloutConfig()
    episodes: EpisodesConfig = EpisodesConfig()
    advantage: AdvantageConfig = AdvantageConfig()
    selection: SelectionConfig = SelectionConfig()
    loss: LossConfig = LossConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    critic: CriticConfig = CriticConfig()
    teacher: TeacherConfig = TeacherConfig()
    learner: LearnerConfig = LearnerConfig()
    scoring: ScoringConfig = ScoringConfig()
    judge: JudgeConfig = JudgeConfig()
    reward_model: RewardModelConfig = RewardModelConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    wandb: WandbConfig = WandbConfig()
    mesh: MeshConfig = MeshConfig()
    hosts: HostsConfig = HostsConfig()
    extra: Users = field(default_factory=dict)

    @property
    def added_columns(self) -> list[str]:
        """Those that a critic and a teacher give each response."""
        return ["values"] * self.critic.enabled + ["teacher_logprobs"] * bool(self.teacher.name)

    @property
    def applied_importance_cap(self) -> float | None:
        """None where there is nothing to correct: π_old is the sampler's, or nothing samples."""
        has_gap = self.loss.old_logprobs == "learner" and not self.data.supervised
        return self.loss.importance_cap if has_gap else None

    @property
    def has_turns(self) -> bool:
        """Whether anything answers the model, in any task."""
        tasks = (task for task in self.tasks if hasattr(task, "get"))
        in_a_task = any(task.get("tools") or task.get("environment") for task in tasks)
        return bool(self.tools or self.environment or in_a_task)

    @property
    def idle_steps(self) -> int:
        """The first ones, in which only the critic learns."""
        return self.critic.warmup_steps * self.critic.enabled
