"""The reference step in rljax."""

import sys
import tempfile

import rljax
from experiments.reference_step import workload


def main(model: str, steps: int) -> None:
    config = rljax.recipe("lite_ppo")
    config.steps, config.model.name, config.model.dtype = steps, model, "float32"
    config.advantage.estimator, config.data.shuffle = "grpo", False
    config.rollout.prompts, config.rollout.group_size = workload.PROMPTS, workload.GROUP_SIZE
    config.rollout.max_new_tokens = workload.MAX_NEW_TOKENS
    config.optimizer.learning_rate, config.optimizer.warmup_steps = workload.LEARNING_RATE, 0

    def length(completions: list[str]) -> list[float]:
        return [workload.reward(text) for text in completions]

    rows = [{"prompt": prompt} for prompt in workload.prompts(steps)]
    with tempfile.TemporaryDirectory() as config.workdir:
        for step in rljax.Trainer(config, data=rows, rewards=length):
            workload.report(step["step_seconds"], step["rollout_seconds"], step["generated_tokens"])


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
