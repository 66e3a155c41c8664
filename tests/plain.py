"""A transformer written the slow, obvious way, straight from a checkpoint's tensors."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from tests import tiny


class PlainModel:
    def __init__(self, folder):
        self.config = json.loads((folder / "config.json").read_text())
        self.tensors = safetensors.numpy.load_file(folder / "model.safetensors")
        self._jitted = jax.jit(self.logits)

    def logits(self, tensors, ids):
        """[T] ids → [T, vocab] logits."""
        size, count = self.config["head_dim"], len(ids)
        angles = np.arange(count)[:, None] / self.config["rope_theta"] ** (
            np.arange(0, size, 2) / size
        )
        angles = np.tile(angles, 2)[:, None]

        def norm(x, name):
            if f"{name}.weight" not in tensors:
                return x
            scale = jnp.sqrt((x**2).mean(-1, keepdims=True) + self.config["rms_norm_eps"])
            return x / scale * tensors[f"{name}.weight"]

        def linear(x, name):
            return x @ tensors[f"{name}.weight"].T + tensors.get(f"{name}.bias", 0)

        def rotate(x):
            swapped = jnp.concatenate([-x[..., size // 2 :], x[..., : size // 2]], -1)
            return x * np.cos(angles) + swapped * np.sin(angles)

        x = jnp.asarray(tensors["model.embed_tokens.weight"])[ids]
        for index in range(self.config["num_hidden_layers"]):
            at = f"model.layers.{index}."
            h = norm(x, at + "input_layernorm")
            q, k, v = (linear(h, f"{at}self_attn.{n}_proj").reshape(count, -1, size) for n in "qkv")
            q, k = (
                rotate(norm(q, at + "self_attn.q_norm")),
                rotate(norm(k, at + "self_attn.k_norm")),
            )
            k, v = (jnp.repeat(y, q.shape[1] // y.shape[1], axis=1) for y in (k, v))
            scores = jnp.einsum("thd,shd->hts", q, k) / np.sqrt(size)
            weights = jax.nn.softmax(jnp.where(np.tri(count), scores, -jnp.inf))
            mixed = jnp.einsum("hts,shd->thd", weights, v).reshape(count, -1)
            x += linear(mixed, at + "self_attn.o_proj")
            h = norm(x, at + "post_attention_layernorm")
            gated = jax.nn.silu(linear(h, at + "mlp.gate_proj")) * linear(h, at + "mlp.up_proj")
            x += linear(gated, at + "mlp.down_proj")
        head = "lm_head" if "lm_head.weight" in tensors else "model.embed_tokens"
        return linear(norm(x, "model.norm"), head)

    def distributions(self, ids, temperature=1.0, known=tiny.KNOWN_TOKENS):
        """The log-probs of every token after each of `ids`."""
        padded = np.pad(ids, (0, -len(ids) % 128))
        logits = np.asarray(self._jitted(self.tensors, padded), np.float64)[: len(ids), :known]
        logits = logits / temperature
        return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)

    def logprobs(self, ids, **options):
        return self.distributions(ids, **options)[np.arange(len(ids) - 1), ids[1:]]
