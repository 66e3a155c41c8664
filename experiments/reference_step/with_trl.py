"""A timed step in TRL 1.20.0, with its built-in generator."""

import os
import sys
import tempfile
from typing import Any

import datasets
import transformers
import trl

from experiments.reference_step import workload

stopwatch = workload.Stopwatch()


class StepTimer(transformers.TrainerCallback):
    """Times each step. It cuts the untimed first step short, since TRL has nothing to compile."""

    def __init__(self, generation: transformers.GenerationConfig) -> None:
        self._generation = generation
        self._max_new_tokens = generation.max_new_tokens
        generation.max_new_tokens = 16

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        stopwatch.start()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        stopwatch.stop()
        self._generation.max_new_tokens = self._max_new_tokens


def length(completions: list, completion_ids: list, **_: Any) -> list[float]:
    # TRL calls the reward as soon as it has generated.
    stopwatch.end_rollout(sum(map(len, completion_ids)))
    texts = [reply if isinstance(reply, str) else reply[-1]["content"] for reply in completions]
    return [workload.reward(text) for text in texts]


def main(work: workload.Workload, model: str, steps: int, scratch: str) -> None:
    # Recomputation is TRL's default, and would slow it down. transformers has two names for it.
    names = {"activation_checkpointing", "gradient_checkpointing"}
    no_recomputation = {min(names & trl.GRPOConfig.__dataclass_fields__.keys()): False}
    config = trl.GRPOConfig(
        output_dir=scratch,
        max_steps=steps,
        num_generations=workload.GROUP_SIZE,
        per_device_train_batch_size=work.trl_micro_batch,
        gradient_accumulation_steps=work.prompts * workload.GROUP_SIZE // work.trl_micro_batch,
        max_completion_length=work.max_new_tokens,
        learning_rate=workload.LEARNING_RATE,
        lr_scheduler_type="constant",
        temperature=1.0,
        beta=0.0,
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": "float32"},
        shuffle_dataset=False,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **no_recomputation,
    )
    prompts: list[Any] = [row["prompt"] for row in work.rows(steps)]
    if work.is_chat:
        prompts = [[{"role": "user", "content": text}] for text in prompts]
    rows = [{"prompt": prompt} for prompt in prompts]
    data = datasets.Dataset.from_list(rows)
    trainer = trl.GRPOTrainer(model, length, config, train_dataset=data)
    trainer.add_callback(StepTimer(trainer.generation_config))
    trainer.train()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        work = workload.WORKLOADS[sys.argv[1]]
        if micro_batch := os.environ.get(workload.TRL_MICRO_BATCH):
            work = work._replace(trl_micro_batch=int(micro_batch))
        main(work, sys.argv[2], int(sys.argv[3]), folder)
