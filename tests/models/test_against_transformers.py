"""Log-probs and exports, compared with transformers on the same checkpoints."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import rljax
from rljax.learner.learner import Learner
from rljax.models import hub
from rljax.models.tokenizer import Tokenizer
from tests import tiny

pytestmark = pytest.mark.slow

SIZES = {
    "vocab_size": 272,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
ROPE_SCALING = {"factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 1000.0}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
PHI = {"pad_token_id": 0, "eos_token_id": 2}
IDS = np.random.default_rng(0).integers(0, 272, 100).tolist()


def longrope(original):
    factors = {"short_factor": [1.0, 1.1, 1.3], "long_factor": [1.0, 2.0, 5.0]}
    return {
        "original_max_position_embeddings": original,
        "partial_rotary_factor": 0.75,
        "rope_scaling": {"type": "longrope", **factors},
    }


def torch_logprobs(model, ids, vocab_limit=None):
    import torch

    with torch.no_grad():
        logprobs = model.eval()(torch.tensor([ids])).logits[0, :, :vocab_limit].log_softmax(-1)
    return logprobs[range(len(ids) - 1), ids[1:]].numpy()


def open_in_transformers(folder, **options):
    model, report = hub.transformers().AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, **options
    )
    assert not any(report.values()), report
    return model


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 16}),
        (
            "llama",
            {
                "rope_parameters": ROPE_SCALING
                | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
            },
        ),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 100.0}}),
        ("qwen2", {}),
        (
            "qwen2",
            {"tie_word_embeddings": True, "rope_parameters": ROPE_SCALING | {"rope_type": "yarn"}},
        ),
        ("qwen3", {"head_dim": 16}),
        ("qwen3", {"tie_word_embeddings": True, "attention_bias": True}),
        ("qwen3_moe", EXPERTS),
        (
            "qwen3_moe",
            EXPERTS
            | {"norm_topk_prob": True, "rope_parameters": ROPE_SCALING | {"rope_type": "yarn"}},
        ),
        ("phi3", PHI | {"sliding_window": 100}),
        ("phi3", PHI | longrope(original=64)),
        ("phi3", PHI | longrope(original=128) | {"tie_word_embeddings": True}),
    ],
)
def test_random_models(tmp_path, family, options):
    import torch

    transformers = hub.transformers()
    torch.manual_seed(0)
    theirs = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **SIZES, **options)
    )
    for weight in theirs.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    theirs.save_pretrained(tmp_path, max_shard_size="40KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    assert_allclose(
        rljax.load_model(tmp_path).logprobs(IDS), torch_logprobs(theirs, IDS), atol=1e-4
    )


def test_smollm2():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    chat = [
        {
            "role": "user",
            "content": "A shelf holds 22 jars, and 8 more are put on it. How many now?",
        },
        {"role": "assistant", "content": "There are 22 + 8 = 30 jars on the shelf."},
    ]
    folder = hub.locate(name, weights=True)
    ids = (
        hub.transformers()
        .AutoTokenizer.from_pretrained(folder)
        .apply_chat_template(chat, return_dict=False)
    )
    expected = torch_logprobs(open_in_transformers(folder, dtype="float32"), ids)
    assert_allclose(rljax.load_model(name).logprobs(ids), expected, atol=1e-4)


@pytest.mark.parametrize("rank", [0, 4])
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "qwen3_moe", "phi3"])
def test_a_trained_model_exports(tmp_path, monkeypatch, family, rank):
    tied = family == "llama"
    yarn = 2.0 if rank and family != "phi3" else None
    first_response = []  # Its ids with the prompt's, and its log-probs, at the latest step.
    update = Learner.update

    def spy(learner, groups, *arguments):
        first_response[:] = [
            [*groups[0].prompt.token_ids, *groups[0].responses[0].token_ids],
            groups[0].responses[0].logprobs,
        ]
        return update(learner, groups, *arguments)

    monkeypatch.setattr(Learner, "update", spy)
    start = tiny.write_model(
        tmp_path / "start", family, tie_word_embeddings=tied, torch_dtype="bfloat16"
    )
    changes = {"steps": 3, "checkpoint.every": 1, "lora.rank": rank, "model.yarn_factor": yarn}
    rljax.train(
        tiny.config(start, tmp_path / "run", changes=changes), data=tiny.ROWS, rewards=tiny.low_ids
    )
    rljax.export(tmp_path / "run", tmp_path / "out", step=2)

    theirs = open_in_transformers(tmp_path / "out")
    ours = rljax.load_model(tmp_path / "out").logprobs(IDS)
    assert_allclose(ours, torch_logprobs(theirs, IDS), atol=1e-4)
    assert np.abs(ours - rljax.load_model(start).logprobs(IDS)).max() > 0.01
    ids, sampled = first_response  # By the run's engine, under the weights of step 2.
    expected = torch_logprobs(theirs, ids, Tokenizer(start).vocab_size)[-len(sampled) :]
    assert_allclose(sampled, expected, atol=1e-4)
    assert theirs.config.rope_parameters.get("factor") == yarn
    assert theirs.generation_config.eos_token_id == list(tiny.END_TOKENS)
    assert (
        hub.transformers().AutoTokenizer.from_pretrained(tmp_path / "out").chat_template
        == tiny.TEMPLATE
    )
