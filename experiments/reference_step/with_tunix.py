"""The reference step in Tunix 0.1.8, with its built-in ("vanilla") rollout.

Three adjustments, marked below, make it compute the same model and draw fresh samples.
"""

import functools
import json
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import transformers
from flax import nnx
from tunix.models.llama3 import model as llama
from tunix.models.llama3.params import create_model_from_safe_tensors
from tunix.rl import rl_cluster
from tunix.rl.grpo import grpo_learner
from tunix.rl.rollout.base_rollout import RolloutConfig

from experiments.reference_step import workload

WORK = workload.WORKLOADS["reference"]
stopwatch = workload.Stopwatch()


class TimedCluster(rl_cluster.RLCluster):
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        # Adjustment 1: every step would reuse one random key.
        self.cluster_config.rollout_config.seed = jax.random.PRNGKey(self.global_steps)
        output = super().generate(*args, **kwargs)
        stopwatch.end_rollout(sum(map(len, output.tokens)))
        return output


class TimedLearner(grpo_learner.GRPOLearner):
    def _run_global_step(self, *args: Any, **kwargs: Any) -> None:
        stopwatch.start()
        super()._run_global_step(*args, **kwargs)
        jax.block_until_ready(nnx.state(self.rl_cluster.actor_trainer.model))
        stopwatch.stop()


def load_model(folder: str, mesh: jax.sharding.Mesh) -> Any:
    hf_config = json.loads(Path(folder, "config.json").read_text())
    # Adjustment 2: Tunix's Llama ignores the config's rope_theta.
    llama.apply_rope = functools.partial(llama.apply_rope, rope_theta=hf_config["rope_theta"])
    hf_names = {
        "num_layers": "num_hidden_layers",
        "embed_dim": "hidden_size",
        "hidden_dim": "intermediate_size",
        "num_heads": "num_attention_heads",
        "num_kv_heads": "num_key_value_heads",
        "norm_eps": "rms_norm_eps",
        "weight_tying": "tie_word_embeddings",
        "vocab_size": "vocab_size",
        "rope_theta": "rope_theta",
    }
    sizes = {name: hf_config[hf_name] for name, hf_name in hf_names.items()}
    config = llama.ModelConfig(head_dim=sizes["embed_dim"] // sizes["num_heads"], **sizes)
    return create_model_from_safe_tensors(folder, config, mesh, dtype=np.float32)


def length(prompts: list[str], completions: list[str], **_: Any) -> list[float]:
    return [workload.reward(text) for text in completions]


def main(folder: str, steps: int) -> None:
    # Adjustment 3: Tunix masks by token value, and this model's pad token is also inside prompts.
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, pad_token="<|endoftext|>")
    chats = [[{"role": "user", "content": row["prompt"]}] for row in WORK.rows(steps)]
    texts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
    longest = max(len(tokenizer.encode(text)) for text in texts)
    mesh = jax.sharding.Mesh(np.array([jax.devices()[:1]]), ("fsdp", "tp"))
    adamw = optax.adamw(workload.LEARNING_RATE, weight_decay=0.0)
    roles = (rl_cluster.Role.ACTOR, rl_cluster.Role.REFERENCE, rl_cluster.Role.ROLLOUT)
    config = rl_cluster.ClusterConfig(
        role_to_mesh=dict.fromkeys(roles, mesh),
        rollout_engine="vanilla",
        rollout_config=RolloutConfig(
            max_prompt_length=longest,
            max_tokens_to_generate=WORK.max_new_tokens,
            kv_cache_size=longest + WORK.max_new_tokens,
            eos_tokens=[tokenizer.eos_token_id],
            temperature=1.0,
            top_k=None,
            top_p=1.0,
        ),
        training_config=rl_cluster.RLTrainingConfig(
            max_steps=steps,
            eval_every_n_steps=steps + 1,
            actor_optimizer=optax.chain(optax.clip_by_global_norm(1.0), adamw),
            mini_batch_size=WORK.prompts,
            rollout_micro_batch_size=WORK.prompts,
            compute_logps_micro_batch_size=WORK.prompts,
            train_micro_batch_size=1,
        ),
    )
    cluster = TimedCluster(
        actor=load_model(folder, mesh), reference=None, tokenizer=tokenizer, cluster_config=config
    )
    method = grpo_learner.GRPOConfig(
        num_generations=workload.GROUP_SIZE, beta=0.0, loss_agg_mode="token-mean"
    )
    batches = [{"prompts": batch} for batch in np.reshape(texts, (steps, WORK.prompts))]
    TimedLearner(cluster, method, reward_fns=[length]).train(batches)


if __name__ == "__main__":
    main(sys.argv[-2], int(sys.argv[-1]))
