"""The families with windows or recurrence, on random checkpoints that transformers makes."""

import copy
import functools
import json
import shutil

import jax
import numpy as np
import optax
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal

import rljax
from rljax.models import hub
from tests import tiny
from tests.models.test_against_transformers import IDS, SIZES, torch_logprobs
from tests.tools.scripted import echo
from tests.tools.test_training import TEMPLATE, parser

pytestmark = pytest.mark.slow

TOKENS = {"pad_token_id": 0, "bos_token_id": tiny.BOS, "eos_token_id": tiny.EOS}
WINDOW = {"sliding_window": 12}
GEMMA = WINDOW | {"num_hidden_layers": 7, "sliding_window_pattern": 3, "head_dim": 16}
GEMMA |= {"query_pre_attn_scalar": 24, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
QWEN = {"num_hidden_layers": 8, "head_dim": 16, "linear_num_key_heads": 2}
QWEN |= {"linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 6}
QWEN |= {"rope_parameters": {"rope_theta": 1e3, "rope_type": "default", "mrope_section": [1, 1, 0]}}
QWEN_MOE = QWEN | {"num_hidden_layers": 4, "num_experts": 8, "num_experts_per_tok": 2}
QWEN_MOE |= {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 24}
GEMMA4 = WINDOW | {"head_dim": 8, "global_head_dim": 16, "final_logit_softcapping": 2.0}
# Like the E2B and the E4B: per-layer embeddings, and last layers that reuse keys and values.
SMALL_GEMMA4 = GEMMA4 | {
    "num_hidden_layers": 8,
    "layer_types": ["sliding_attention", "full_attention"] * 4,
    "num_kv_shared_layers": 4,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 6,
    "vocab_size_per_layer_input": 272,
}
# Like the 12B and the 31B: global layers with fewer heads, whose keys give their values too.
LARGE_GEMMA4 = GEMMA4 | {
    "num_hidden_layers": 3,
    "num_key_value_heads": 4,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 2,
    "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision",
}
GEMMA4_EXPERTS = {"num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 16}
# Each family's text config. These get every comparison.
TEXT = {
    "mistral": WINDOW,
    "qwen2": WINDOW | {"use_sliding_window": True, "max_window_layers": 1},
    "phi3": WINDOW,
    "smollm3": {"num_hidden_layers": 4},
    "gemma3": GEMMA,
    "qwen3_5": QWEN,
    "qwen3_5_moe": QWEN_MOE,
    "gemma4": SMALL_GEMMA4,
    "gemma4_text": LARGE_GEMMA4 | GEMMA4_EXPERTS | {"enable_moe_block": True},
}
# These share their code with a family above, so only their log-probs are compared.
VARIANTS = {
    "ministral": WINDOW | {"head_dim": 8, "layer_types": ["sliding_attention", "full_attention"]},
    "qwen3": TEXT["qwen2"],
    "gemma3_text": GEMMA | {"tie_word_embeddings": False, "attention_bias": True},
    "qwen3_5_text": QWEN | {"tie_word_embeddings": True, "linear_conv_kernel_dim": 2},
    "qwen3_5_moe_text": QWEN_MOE,
    "gemma4_unified": LARGE_GEMMA4,
}
VISION_SIZES = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
}
VISION = {
    "gemma3": VISION_SIZES | {"image_size": 32, "patch_size": 2},
    "qwen3_5": VISION_SIZES
    | {"out_hidden_size": 32, "num_position_embeddings": 4, "patch_size": 2},
    "gemma4": None,
    "gemma4_unified": None,
}
VISION["qwen3_5_moe"] = VISION["qwen3_5"]


def auto_class(family):
    transformers = hub.transformers()
    return (
        transformers.AutoModelForImageTextToText
        if family in VISION
        else transformers.AutoModelForCausalLM
    )


def open_in_transformers(family, folder):
    model, report = auto_class(family).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Returns a function that writes a family's random checkpoint once, and gives its folder."""
    import torch

    @functools.cache
    def make(family):
        options = copy.deepcopy(SIZES | TOKENS | (TEXT | VARIANTS)[family])
        if family in VISION:
            options = {"text_config": options, "vision_config": VISION[family]}
        torch.manual_seed(0)
        model = auto_class(family).from_config(
            hub.transformers().AutoConfig.for_model(family, **options)
        )
        for name, weight in model.named_parameters():
            noise = 0.1 * torch.randn_like(weight)
            if name.endswith("A_log"):
                noise -= 5  # Otherwise a recurrent layer forgets within a token or two.
            weight.data += noise
            if family.startswith("gemma4") and name.endswith("k_norm.weight"):
                # Its attention has no 1/√head_dim. So sharp a softmax would magnify all rounding.
                weight.data /= len(weight) ** 0.5
        for name, buffer in model.named_buffers():
            if name.endswith("layer_scalar"):
                buffer.uniform_(0.3, 1.2)
        folder = tmp_path_factory.mktemp(family)
        model.save_pretrained(folder)
        tiny.write_tokenizer(folder, template=TEMPLATE)
        ends = {"eos_token_id": tiny.END_TOKENS[:8]}
        (folder / "generation_config.json").write_text(json.dumps(ends))
        (folder / "preprocessor_config.json").write_text("{}")
        return folder

    return make


def tensors_of(folder):
    return safetensors.numpy.load_file(folder / "model.safetensors")


def known_tokens(theirs):
    """Returns the tokenizer's size as transformers loads it. Qwen's class adds a token."""
    return len(hub.transformers().AutoTokenizer.from_pretrained(theirs.name_or_path))


def assert_sampled_logprobs_match(theirs, groups):
    known = known_tokens(theirs)
    for group in groups:
        for response in group.responses:
            ids = [*group.prompt.token_ids, *response.token_ids.tolist()]
            expected = torch_logprobs(theirs, ids, known)[-len(response) :]
            written = response.written
            assert_allclose(response.logprobs[written], expected[written], atol=1e-4)


@pytest.mark.parametrize("family", VARIANTS)
def test_a_variants_logprobs_match(checkpoint, family):
    expected = torch_logprobs(open_in_transformers(family, checkpoint(family)), IDS)
    assert_allclose(rljax.load_model(checkpoint(family)).logprobs(IDS), expected, atol=1e-4)


@pytest.mark.parametrize("family", TEXT)
def test_one_sequences_logprobs_and_gradient_match(checkpoint, family):
    import torch

    theirs = open_in_transformers(family, checkpoint(family))
    ours = rljax.load_model(checkpoint(family))
    logprobs, backward = jax.vjp(
        jax.jit(lambda params: ours.apply(params, np.array([IDS]))[0]), ours.params
    )
    assert_allclose(logprobs, torch_logprobs(theirs, IDS), atol=1e-4)
    theirs(torch.tensor([IDS])).logits[0].log_softmax(-1)[range(99), IDS[1:]].sum().backward()
    (grads,) = backward(np.ones(99, np.float32))
    expected = theirs.get_input_embeddings().weight.grad.numpy()
    # Torch leaves the padding token's row out. The first norm's gradient crosses every layer.
    assert_allclose(grads["embedding"][1:], expected[1:], atol=1e-4 * np.abs(expected).max())
    expected = theirs.get_decoder().layers[0].input_layernorm.weight.grad.numpy()
    assert_allclose(grads["attention_norm"][0], expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("family", TEXT)
def test_paused_responses_and_a_packed_update_match(checkpoint, tmp_path, family):
    import torch

    changes = {"rollout.max_new_tokens": 80, "learner.micro_batch_tokens": 256}
    changes |= {"rollout.schedule": "segment", "rollout.segments": 8, "rollout.max_staleness": 8}
    config = tiny.config(checkpoint(family), tmp_path, changes=changes)
    config.optimizer.max_grad_norm = 1e9
    config.rollout.slots = 12
    # With plain SGD at rate 1, the change in a weight is its gradient.
    policy = rljax.Policy(config, optimizer=optax.sgd(1.0))
    theirs = open_in_transformers(family, checkpoint(family))
    rows = [{"prompt": "ab" * n} for n in (30, 2, 9)]
    assert policy.update(policy.take(rows), np.zeros(8))["reprefilled_tokens"] == 0
    groups = policy.take(rows)
    advantages = np.random.default_rng(0).normal(size=8)
    pairs = [(group.prompt.token_ids, response) for group in groups for response in group.responses]
    assert any(len(set(response.versions)) > 1 for _, response in pairs)
    assert_sampled_logprobs_match(theirs, groups)

    assert policy.update(groups, advantages)["logprob_gap"] < 1e-4
    known = known_tokens(theirs)
    total_tokens = sum(len(response) for _, response in pairs)
    for (prompt, response), advantage in zip(pairs, advantages, strict=True):
        logits = theirs(torch.tensor([[*prompt, *response.token_ids]])).logits[0]
        logprobs = logits[len(prompt) - 1 : -1, :known].log_softmax(-1)
        chosen = logprobs[range(len(response)), response.token_ids.tolist()]
        (chosen.sum() * advantage / total_tokens).backward()
    policy.export(tmp_path / "after")
    after = open_in_transformers(family, tmp_path / "after").state_dict()
    for name, weight in theirs.named_parameters():
        change = (after[name] - weight.data).numpy()
        expected = np.zeros(change.shape) if weight.grad is None else weight.grad.numpy()
        first_row = 1 if "embed_tokens" in name else 0  # Torch skips the pad token.
        limit = 1e-6 + 1e-4 * np.abs(expected).max()
        assert_allclose(change[first_row:], expected[first_row:], atol=limit, err_msg=name)


@pytest.mark.parametrize("family", TEXT)
def test_adapters_learn_from_sorted_episodes_on_a_mesh_and_resume(
    checkpoint, tmp_path, monkeypatch, family
):
    import peft

    # Every call is waited for, so which groups a step takes doesn't depend on the threads' timing.
    monkeypatch.setattr("rljax.rollout.interfaces._GRACE_SECONDS", 60)
    start = checkpoint(family)
    run = tmp_path / "run"
    changes = {"lora.rank": 2, "mesh.fsdp": 2, "mesh.tensor": 2, "rollout.max_new_tokens": 96}
    changes["learner.micro_batch_tokens"] = 256  # One length of row, so one gradient to compile.
    changes["rollout.group_size"] = 2
    arguments = {"data": tiny.ROWS, "rewards": tiny.low_ids, "tools": [echo], "parser": parser}
    for workdir, steps in ((run, 1), (run, 3), (tmp_path / "whole", 3)):
        config = tiny.config(start, workdir, "sorted_rl", changes | {"steps": steps})
        lines = rljax.train(config, **arguments)
    tiny.assert_same_run(run, tmp_path / "whole")
    assert lines[0]["logprob_gap"] < 1e-4 and lines[0]["turns"] > 1

    ours = rljax.load_model(run).logprobs(IDS)
    assert np.abs(ours - torch_logprobs(open_in_transformers(family, start), IDS)).max() > 0.01
    rljax.export(run, tmp_path / "merged")
    assert_allclose(
        torch_logprobs(open_in_transformers(family, tmp_path / "merged"), IDS), ours, atol=1e-4
    )
    assert tensors_of(tmp_path / "merged").keys() == tensors_of(start).keys()
    rljax.export(run, tmp_path / "adapter", adapter=True)
    adapted = peft.PeftModel.from_pretrained(
        open_in_transformers(family, start), tmp_path / "adapter"
    )
    assert_allclose(torch_logprobs(adapted, IDS), ours, atol=1e-4)
    assert_allclose(rljax.load_model(tmp_path / "adapter").logprobs(IDS), ours, atol=1e-4)


def test_vision_weights_are_exported_after_the_base_and_the_parent_run_are_deleted(
    checkpoint, tmp_path
):
    start = shutil.copytree(checkpoint("gemma3"), tmp_path / "start")
    before = tensors_of(start)
    renamed = {
        name.replace("language_model.model", "model.language_model"): tensor
        for name, tensor in before.items()
    }
    safetensors.numpy.save_file(renamed, start / "model.safetensors")
    (start / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    changes = {"steps": 1, "rollout.max_new_tokens": 80, "learner.micro_batch_tokens": 256}
    arguments = {"data": tiny.ROWS, "rewards": tiny.low_ids}
    rljax.train(tiny.config(start, tmp_path / "run", changes=changes), **arguments)
    changes["init_from"] = str(tmp_path / "run")
    rljax.train(tiny.config(start, tmp_path / "branch", changes=changes), **arguments)
    shutil.rmtree(start)
    shutil.rmtree(tmp_path / "run")

    rljax.export(tmp_path / "branch", tmp_path / "out", dtype="bfloat16")
    after = tensors_of(tmp_path / "out")
    assert after.keys() == before.keys() and (tmp_path / "out/preprocessor_config.json").exists()
    assert [file.name for file in tmp_path.glob("out/chat_template.*")] == ["chat_template.jinja"]
    others = [name for name in before if not name.startswith("language_model")]
    assert len(others) > 10
    for name in others:
        assert_array_equal(after[name], before[name], strict=True)


def test_experts_that_are_stored_as_one_tensor_are_read_too(checkpoint, tmp_path):
    """Qwen publishes them so, and transformers saves a matrix for each expert."""
    theirs = open_in_transformers("qwen3_5_moe_text", checkpoint("qwen3_5_moe_text"))
    folder = shutil.copytree(checkpoint("qwen3_5_moe_text"), tmp_path / "model")
    joined = {name: tensor.numpy() for name, tensor in theirs.state_dict().items()}
    assert "model.layers.0.mlp.experts.gate_up_proj" in joined.keys() - tensors_of(folder).keys()
    safetensors.numpy.save_file(joined, folder / "model.safetensors")
    assert_allclose(rljax.load_model(folder).logprobs(IDS), torch_logprobs(theirs, IDS), atol=1e-4)


def test_yarn_stretches_a_partial_rope(checkpoint, tmp_path):
    config = tiny.config(checkpoint("qwen3_5"), tmp_path, changes={"model.yarn_factor": 4.0})
    rljax.Policy(config).export(tmp_path / "out")
    ours = rljax.load_model(tmp_path / "out").logprobs(IDS)
    assert_allclose(
        ours, torch_logprobs(open_in_transformers("qwen3_5", tmp_path / "out"), IDS), atol=1e-4
    )
    assert np.abs(ours - rljax.load_model(checkpoint("qwen3_5")).logprobs(IDS)).max() > 1e-3


@pytest.mark.parametrize("stop", [(), ("a", "b", "c", "d", "e", "f")])
def test_a_recurrent_state_continues_after_a_tool_call(checkpoint, tmp_path, stop):
    """After a stop string, the state is past the turn's end, so it is prefilled again."""
    changes = {"rollout.max_new_tokens": 160, "rollout.stop": stop, "rollout.slots": 3}
    config = tiny.config(checkpoint("qwen3_5"), tmp_path, changes=changes)
    policy = rljax.Policy(config, tools=[echo], parser=parser)
    groups = policy.take(tiny.ROWS)
    assert max(response.episode.turns for group in groups for response in group.responses) > 2
    assert_sampled_logprobs_match(open_in_transformers("qwen3_5", checkpoint("qwen3_5")), groups)
    assert bool(policy.update(groups, np.zeros(8))["reprefilled_tokens"]) == bool(stop)
