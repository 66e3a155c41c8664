"""Small random checkpoints in Hugging Face's format, and runs over them."""

import contextlib
import dataclasses
import http.server
import json
import re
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

PUBLIC_MODULES = [rljax, rljax.advantages, rljax.losses, rljax.diagnostics]
PUBLIC_MODULES += [rljax.rewards, rljax.data, rljax.tools]
SPECIAL = ["<unk>", "<s>", "</s>", "<think>", "</think>"]
BOS, EOS, KNOWN_TOKENS = 1, 2, 261
# Many end tokens give a random model responses of a dozen tokens or so.
END_TOKENS = (EOS, *range(241, 261))
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
ROWS = [{"prompt": f"{a} + {b}" + "?" * a, "answer": str(a + b)} for a in (1, 5) for b in (2, 3, 4)]


def write_tokenizer(folder, *, adds_bos=True, template=TEMPLATE, eos="</s>"):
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
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    settings |= {"bos_token": "<s>", "eos_token": eos, "pad_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_model(folder, family="llama", *, dtype=np.float32, end_tokens=END_TOKENS, **changes):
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
    width, mlp, vocab = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    queries, keys = (
        config[f"num_{n}_heads"] * config["head_dim"] for n in ("attention", "key_value")
    )
    shapes = {"model.embed_tokens.weight": (vocab, width), "model.norm.weight": (width,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (vocab, width)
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
        layer |= {f"self_attn.{n}_proj.bias": (queries if n == "q" else keys,) for n in "qkv"}
    if family == "qwen3_moe":
        config |= {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": mlp}
        for name in ("gate_proj.weight", "up_proj.weight", "down_proj.weight"):
            layer |= dict.fromkeys(
                [f"mlp.experts.{e}.{name}" for e in range(8)], layer.pop(f"mlp.{name}")
            )
        layer["mlp.gate.weight"] = (8, width)
    if family == "phi3":
        config["pad_token_id"] = 0
        layer = {
            name: shape
            for name, shape in layer.items()
            if not re.search(r"\.([qkv]|gate|up)_", name)
        }
        layer["self_attn.qkv_proj.weight"] = (queries + 2 * keys, width)
        layer["mlp.gate_up_proj.weight"] = (2 * mlp, width)
    if family.startswith("qwen3"):
        layer |= {f"self_attn.{n}_norm.weight": (config["head_dim"],) for n in "qk"}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    rng = np.random.default_rng(0)
    tensors = {
        name: (rng.normal(0, 0.2, shape) + ("norm" in name)).astype(dtype)
        for name, shape in shapes.items()
    }
    folder.mkdir(parents=True, exist_ok=True)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    generation = {"eos_token_id": list(end_tokens), "do_sample": True, "top_k": 1}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    write_tokenizer(folder)
    return folder


def write_hybrid(folder):
    """Its weights are named by our own table. tests/models/test_families.py checks that."""
    sizes = {"num_key_heads": 2, "num_value_heads": 4, "key_head_dim": 8, "value_head_dim": 4}
    config = {f"linear_{name}": size for name, size in sizes.items()}
    write_model(folder, "qwen3_5_text", num_hidden_layers=3, full_attention_interval=3, **config)
    arch, rng = read_architecture(folder), np.random.default_rng(0)
    params = {
        name: rng.normal(-3 * (name == "delta_log_rate"), 0.2, weight.shape)
        + (name == "delta_norm")
        for name, weight in weight_table(arch).items()
    }
    write_params(folder, arch, params)
    return folder


def write_reward_model(folder):
    file = (
        write_model(folder, architectures=["LlamaForSequenceClassification"]) / "model.safetensors"
    )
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
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", headers
        finally:
            server.shutdown()


def load(folder, mesh=(1, 1, 1), dtype="float32", kernels="auto", **device_changes):
    devices = dataclasses.replace(hardware.detect(), **device_changes)
    arch, chosen = read_architecture(folder), ModelConfig(dtype=dtype, kernels=kernels)
    spec = make_spec(arch, KNOWN_TOKENS, sharding.make_mesh(*mesh), chosen, devices)
    return spec, read_params(folder, spec.arch, spec.mesh)


def learner(spec, config, params, longest_prompt, reference=None, **plug_ins):
    plugins = PluginLoader(config, print, **plug_ins)
    made = build_learners(spec, config, plugins, longest_prompt).policy
    made.load(params, reference)
    return made


def minibatch(learner, groups, targets):
    """Packs the groups as one update of the learner would."""
    examples = [example for group in examples_by_group(groups, targets) for example in group]
    return learner.prepare(learner.objective_for(groups), examples, learner.row_shapes_for(groups))


def settings(model, workdir, changes=None):
    """Tests share compiled programs as long as they keep these sizes."""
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
    values = rljax.recipe(recipe)
    values.update_from_flattened_dict(settings(model, workdir, changes))
    return values


def flags(model, workdir, changes=None):
    return [f"--config.{name}={value}" for name, value in settings(model, workdir, changes).items()]


@rljax.rewards.in_process
def low_ids(completion_ids):
    return [float(np.mean(np.array(ids) < 100)) for ids in completion_ids]


def response(tokens, logprobs=0.0, version=0, limit=10**6, ended=True):
    made = response_from_tokens(tokens, logprobs)
    made.versions[:] = version
    made.truncated = len(tokens) == limit and not ended
    made.finished = ended or made.truncated
    return made


def group(prompt, responses, number=0):
    return Group(number, Prompt(0, 0, list(prompt)), responses)


def write_rows(path, rows=ROWS):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def untimed_metrics(workdir):
    lines = read_lines(workdir / "metrics.jsonl")
    return [{k: v for k, v in line.items() if not k.endswith("seconds")} for line in lines]


def assert_close_metrics(found, expected, **tolerance):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert found[name] == (value if value is None else pytest.approx(value, **tolerance)), name


def saved_params(workdir):
    run = ModelSource(workdir)
    return jax.device_get(run.params(run.arch, sharding.make_mesh(1, 1)))


def assert_same_run(one, other):
    assert untimed_metrics(one) == untimed_metrics(other)
    jax.tree.map(np.testing.assert_array_equal, saved_params(one), saved_params(other))
