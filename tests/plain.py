"""A reference transformer for tests, written the slow, obvious way from a checkpoint's tensors."""

import json
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from tests import tiny


class _Settings(NamedTuple):
    """The fields of config.json that the tensors' shapes don't give."""

    num_hidden_layers: int
    head_dim: int
    rope_theta: float
    rms_norm_eps: float


class PlainModel:
    """A Llama, Qwen2 or Qwen3 with no cache, packing or kernels. A test may replace `tensors`."""

    def __init__(self, folder):
        self.config = json.loads((folder / "config.json").read_text())
        self.tensors = safetensors.numpy.load_file(folder / "model.safetensors")
        self._settings = _Settings(*(self.config[name] for name in _Settings._fields))

    def logits(self, tensors, ids):
        """Returns the [T, vocab] logits after each of the [T] ids, under the given tensors."""
        return _logits(self._settings, tensors, ids)

    def distributions(self, ids, temperature=1.0, known=tiny.KNOWN_TOKENS):
        """Returns the [T, known] log-probs of the first `known` tokens, after each of the ids."""
        padded = np.pad(ids, (0, -len(ids) % 128))  # So that few lengths are compiled.
        logits = np.asarray(_compiled_logits(self._settings, self.tensors, padded), np.float64)
        logits = logits[: len(ids), :known] / temperature
        return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)

    def logprobs(self, ids, **options):
        """Returns the [T - 1] log-probs of `ids[1:]`. The options are those of `distributions`."""
        return self.distributions(ids, **options)[np.arange(len(ids) - 1), ids[1:]]


def _logits(settings, tensors, ids):
    length = len(ids)
    head_dim = settings.head_dim
    wavelengths = settings.rope_theta ** (np.arange(0, head_dim, 2) / head_dim)
    angles = np.tile(np.arange(length)[:, None] / wavelengths, 2)[:, None]

    def rms_norm(states, name):
        if f"{name}.weight" not in tensors:  # Only Qwen3 normalises its queries and keys.
            return states
        scale = jnp.sqrt((states**2).mean(-1, keepdims=True) + settings.rms_norm_eps)
        return states / scale * tensors[f"{name}.weight"]

    def linear(states, name):
        return states @ tensors[f"{name}.weight"].T + tensors.get(f"{name}.bias", 0)

    def rope(heads):
        half = head_dim // 2
        swapped = jnp.concatenate([-heads[..., half:], heads[..., :half]], -1)
        return heads * np.cos(angles) + swapped * np.sin(angles)

    def attention(states, name):
        queries = linear(states, f"{name}.q_proj").reshape(length, -1, head_dim)
        keys = linear(states, f"{name}.k_proj").reshape(length, -1, head_dim)
        values = linear(states, f"{name}.v_proj").reshape(length, -1, head_dim)
        queries = rope(rms_norm(queries, f"{name}.q_norm"))
        keys = rope(rms_norm(keys, f"{name}.k_norm"))
        queries_per_key = queries.shape[1] // keys.shape[1]
        keys = jnp.repeat(keys, queries_per_key, axis=1)
        values = jnp.repeat(values, queries_per_key, axis=1)
        scores = jnp.einsum("thd,shd->hts", queries, keys) / np.sqrt(head_dim)
        weights = jax.nn.softmax(jnp.where(np.tri(length), scores, -jnp.inf))
        mixed = jnp.einsum("hts,shd->thd", weights, values).reshape(length, -1)
        return linear(mixed, f"{name}.o_proj")

    def mlp(states, name):
        gated = jax.nn.silu(linear(states, f"{name}.gate_proj")) * linear(states, f"{name}.up_proj")
        return linear(gated, f"{name}.down_proj")

    residual = jnp.asarray(tensors["model.embed_tokens.weight"])[ids]
    for index in range(settings.num_hidden_layers):
        layer = f"model.layers.{index}"
        residual += attention(rms_norm(residual, f"{layer}.input_layernorm"), f"{layer}.self_attn")
        residual += mlp(rms_norm(residual, f"{layer}.post_attention_layernorm"), f"{layer}.mlp")
    head = "lm_head" if "lm_head.weight" in tensors else "model.embed_tokens"
    return linear(rms_norm(residual, "model.norm"), head)


_compiled_logits = jax.jit(_logits, static_argnums=0)  # All the models of one size share it.
