"""What most tests share: tiny random models, configs that train them, and checks of their runs.

The models are in Hugging Face's format, and their tokenizer has one token for each byte.
"""

import contextlib
import dataclasses
import http.server
import json
import threading

import jax
import numpy as np
import pytest
import safetensors.numpy
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

import rljax
from rljax.algorithms.loading import PluginLoader
from rljax.assembly import build_learners
from rljax.checkpoints.model_source import ModelSource
from rljax.config.fields import ModelConfig
from rljax.devices import hardware, sharding
from rljax.learner.targets import examples_by_group
from rljax.models.architecture import read_architecture
from rljax.models.layout import weight_table
from rljax.models.spec import make_spec
from rljax.models.weights import read_params, write_params
from rljax.trajectories import Group, Prompt, response_from_tokens

PUBLIC_MODULES = [
    rljax,
    rljax.advantages,
    rljax.losses,
    rljax.diagnostics,
    rljax.rewards,
    rljax.data,
    rljax.tools,
]
SPECIAL = ["<unk>", "<s>", "</s>", "<think>", "</think>"]
BOS = 1
EOS = 2
KNOWN_TOKENS = 261  # The special tokens and the bytes. A model's vocabulary is padded beyond them.
# Many end tokens give a random model responses of a dozen tokens or so.
END_TOKENS = (EOS, *range(241, 261))
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
ROWS = [{"prompt": f"{a} + {b}" + "?" * a, "answer": str(a + b)} for a in (1, 5) for b in (2, 3, 4)]


def write_tokenizer(folder, *, adds_bos=True, template=TEMPLATE, eos="</s>"):
    """Writes a byte-level tokenizer with a chat template."""
    vocab = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(vocab)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    if adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", BOS)]
        )
    tokenizer.save(str(folder / "tokenizer.json"))
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "chat_template": template,
        "bos_token": "<s>",
        "eos_token": eos,
        "pad_token": "</s>",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))


def write_model(folder, family="llama", *, dtype=np.float32, end_tokens=END_TOKENS, **changes):
    """Writes a random model with `changes` to its config.json, and returns the folder."""
    config = {
        "model_type": family,
        "vocab_size": 272,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500.0,
        "tie_word_embeddings": True,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    } | changes
    if family == "qwen3_moe":
        config["num_experts"] = 8
        config["num_experts_per_tok"] = 2
        config["moe_intermediate_size"] = config["intermediate_size"]
    if family == "phi3":
        config["pad_token_id"] = 0

    rng = np.random.default_rng(0)
    tensors = {}
    for name, shape in _tensor_shapes(family, config).items():
        mean = 1 if "norm" in name else 0
        tensors[name] = (mean + rng.normal(0, 0.2, shape)).astype(dtype)
    folder.mkdir(parents=True, exist_ok=True)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    generation = {"eos_token_id": list(end_tokens), "do_sample": True, "top_k": 1}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    write_tokenizer(folder)
    return folder


def _tensor_shapes(family, config):
    """Returns each tensor's shape, by name. Their order decides the random values that they get."""
    width = config["hidden_size"]
    mlp = config["intermediate_size"]
    vocab = config["vocab_size"]
    queries = config["num_attention_heads"] * config["head_dim"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    layer = {
        "input_layernorm.weight": (width,),
        "post_attention_layernorm.weight": (width,),
        "self_attn.q_proj.weight": (queries, width),
        "self_attn.k_proj.weight": (keys, width),
        "self_attn.v_proj.weight": (keys, width),
        "self_attn.o_proj.weight": (width, queries),
        "mlp.gate_proj.weight": (mlp, width),
        "mlp.up_proj.weight": (mlp, width),
        "mlp.down_proj.weight": (width, mlp),
    }
    if family == "qwen2":
        layer["self_attn.q_proj.bias"] = (queries,)
        layer["self_attn.k_proj.bias"] = (keys,)
        layer["self_attn.v_proj.bias"] = (keys,)
    if family == "qwen3_moe":
        for name in ("gate_proj.weight", "up_proj.weight", "down_proj.weight"):
            shape = layer.pop(f"mlp.{name}")
            for expert in range(config["num_experts"]):
                layer[f"mlp.experts.{expert}.{name}"] = shape
        layer["mlp.gate.weight"] = (config["num_experts"], width)
    if family == "phi3":  # It stores these projections joined.
        for name in ("self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up"):
            del layer[f"{name}_proj.weight"]
        layer["self_attn.qkv_proj.weight"] = (queries + 2 * keys, width)
        layer["mlp.gate_up_proj.weight"] = (2 * mlp, width)
    if family.startswith("qwen3"):
        layer["self_attn.q_norm.weight"] = (config["head_dim"],)
        layer["self_attn.k_norm.weight"] = (config["head_dim"],)

    shapes = {"model.embed_tokens.weight": (vocab, width), "model.norm.weight": (width,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (vocab, width)
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return shapes


def write_hybrid(folder):
    """Writes a random Qwen3.5 with two recurrent layers and one of attention.

    The tensors' names come from rljax's weight table, which tests/models/test_families.py checks.
    """
    write_model(
        folder,
        "qwen3_5_text",
        num_hidden_layers=3,
        full_attention_interval=3,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=8,
        linear_value_head_dim=4,
    )
    arch = read_architecture(folder)
    rng = np.random.default_rng(0)
    means = {"delta_log_rate": -3, "delta_norm": 1}
    params = {
        name: rng.normal(means.get(name, 0), 0.2, weight.shape)
        for name, weight in weight_table(arch).items()
    }
    write_params(folder, arch, params)
    return folder


def write_reward_model(folder):
    """Writes a random Llama with a head that gives one score."""
    write_model(folder, architectures=["LlamaForSequenceClassification"])
    file = folder / "model.safetensors"
    head = {"score.weight": np.linspace(-0.5, 0.5, 32, dtype=np.float32)[None]}
    safetensors.numpy.save_file(safetensors.numpy.load_file(file) | head, file)
    return folder


@contextlib.contextmanager
def judge_server(reply):
    """Yields the URL of an endpoint that answers `reply(request)`, and the headers that it got."""
    headers = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            headers.append(self.headers)
            text = reply(self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.send_response_only(200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": text}}]}).encode())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        # `shutdown` waits for the next poll, which by default is half a second away.
        threading.Thread(target=lambda: server.serve_forever(0.01), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", headers
        finally:
            server.shutdown()


@contextlib.contextmanager
def optimized():
    """Has XLA optimize what is compiled inside, for work that runs for longer than it compiles."""
    jax.config.update("jax_disable_most_optimizations", False)
    try:
        yield
    finally:
        jax.config.update("jax_disable_most_optimizations", True)


def load(folder, mesh=(1, 1, 1), dtype="float32", kernels="auto", **device_changes):
    """Returns a model's spec and weights, on a mesh with the sizes (data, fsdp, tensor)."""
    devices = dataclasses.replace(hardware.detect(), **device_changes)
    arch = read_architecture(folder)
    model_config = ModelConfig(dtype=dtype, kernels=kernels)
    spec = make_spec(arch, KNOWN_TOKENS, sharding.make_mesh(*mesh), model_config, devices)
    return spec, read_params(folder, spec.arch, spec.mesh)


def learner(spec, config, params, longest_prompt, reference=None, **plug_ins):
    """Returns a policy's Learner, with its weights loaded."""
    plugins = PluginLoader(config, print, **plug_ins)
    policy_learner = build_learners(spec, config, plugins, longest_prompt).policy
    policy_learner.load(params, reference)
    return policy_learner


def minibatch(learner, groups, targets):
    """Packs the groups as one update of the learner would."""
    examples = [example for group in examples_by_group(groups, targets) for example in group]
    return learner.prepare(learner.objective_for(groups), examples, learner.row_shapes_for(groups))


def settings(model, workdir, changes=None):
    """Returns a short run's config fields. Tests that keep these sizes share compiled programs."""
    return {
        "workdir": str(workdir),
        "steps": 2,
        "model.name": str(model),
        "rollout.prompts": 2,
        "rollout.group_size": 4,
        "rollout.max_new_tokens": 24,
        "selection.keep": 3,
        "optimizer.learning_rate": 1e-2,
        "optimizer.warmup_steps": 2,
        "learner.micro_batch_tokens": 128,
        "scoring.workers": 1,
        "mesh.data": 1,
        "mesh.fsdp": 1,
    } | (changes or {})


def config(model, workdir, recipe="lite_ppo", changes=None):
    """Returns a recipe's config, with `settings` applied."""
    values = rljax.recipe(recipe)
    values.update_from_flattened_dict(settings(model, workdir, changes))
    return values


def flags(model, workdir, changes=None):
    """Returns `settings` as flags for the command line."""
    return [f"--config.{name}={value}" for name, value in settings(model, workdir, changes).items()]


@rljax.rewards.in_process
def low_ids(completion_ids):
    """Rewards the share of token ids below 100, which a random model learns in a few steps."""
    return [float(np.mean(np.array(ids) < 100)) for ids in completion_ids]


def response(tokens, logprobs=0.0, version=0, limit=10**6, ended=True):
    """Returns a response, which is unfinished unless it has `ended` or reached `limit`."""
    result = response_from_tokens(tokens, logprobs)
    result.versions[:] = version
    result.truncated = len(tokens) == limit and not ended
    result.finished = ended or result.truncated
    return result


def group(prompt, responses, number=0):
    """Returns a group of responses to the token ids `prompt`."""
    return Group(number, Prompt(0, 0, list(prompt)), responses)


def write_rows(path, rows=ROWS):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def untimed_metrics(workdir):
    """Returns a run's lines of metrics without the timings, which never repeat."""
    return [
        {name: value for name, value in line.items() if not name.endswith("seconds")}
        for line in read_lines(workdir / "metrics.jsonl")
    ]


def assert_close_metrics(found, expected, **tolerance):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert found[name] == (value if value is None else pytest.approx(value, **tolerance)), name


def saved_params(workdir):
    """Returns the weights in a run's last checkpoint, as NumPy arrays."""
    run = ModelSource(workdir)
    return jax.device_get(run.params(run.arch, sharding.make_mesh(1, 1)))


def assert_same_run(one, other):
    """Asserts that two runs' folders have the same metrics and last weights, bit for bit."""
    assert untimed_metrics(one) == untimed_metrics(other)
    jax.tree.map(np.testing.assert_array_equal, saved_params(one), saved_params(other))
