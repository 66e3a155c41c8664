"""The local judge and the reward model."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import rljax
from rljax.models import hub
from rljax.models.tokenizer import Tokenizer
from tests import tiny
from tests.plain import PlainModel


def test_the_local_judge_replies_greedily_and_in_order(model):
    texts = ["a", "long" * 9, "x" * 5000, "b", "cc"]  # The third is too long for the model.
    chats = [[{"role": "user", "content": text}] for text in texts]
    tokenizer = Tokenizer(model)
    plain = PlainModel(model)

    def greedy(chat):
        (prompt,) = tokenizer.encode([chat])
        reply = []
        while len(reply) < 5 and not set(reply) & set(tiny.END_TOKENS):
            reply.append(int(plain.distributions(prompt + reply)[-1].argmax()))
        return tokenizer.decode(reply)

    judge = rljax.LocalJudge(model, max_tokens=5, concurrency=2)
    assert judge(chats) == [*map(greedy, chats[:2]), None, *map(greedy, chats[3:])]
    assert judge(chats[:1]) == [greedy(chats[0])]
    assert judge([]) == []


def test_a_reward_models_score_is_scaled_and_clipped(tmp_path):
    folder = tiny.write_reward_model(tmp_path)
    reward, too_long = rljax.RewardModel(folder, low=-10, high=10)(["a", "a"], ["b", "b" * 5000])
    assert 0 < reward < 1
    assert too_long is None

    score = reward * 20 - 10
    around_the_score = rljax.RewardModel(folder, low=score - 1, high=score + 3)
    above_the_score = rljax.RewardModel(folder, low=score + 1, high=score + 3)
    assert around_the_score(["a"], ["b"]) == [pytest.approx(0.25, abs=1e-5)]
    assert above_the_score(["a"], ["b"]) == [0]


def test_a_language_model_is_no_reward_model(model):
    with pytest.raises(rljax.RljaxError, match="sequence-classification"):
        rljax.RewardModel(model)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "pad"), [("llama", tiny.EOS), ("qwen2", 0), ("qwen3", None)])
def test_a_reward_model_matches_transformers(tmp_path, family, pad):
    import torch

    transformers = hub.transformers()
    fields = hub.read_json(tiny.write_model(tmp_path, family) / "config.json")
    config = transformers.AutoConfig.for_model(**fields, num_labels=1, pad_token_id=pad)
    torch.manual_seed(0)
    reference = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    for weight in reference.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    reference.save_pretrained(tmp_path)

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    replies = ["Yes.", "No, " * 30]
    expected = []
    for reply in replies:
        chat = [{"role": "user", "content": "Well?"}, {"role": "assistant", "content": reply}]
        inputs = tokenizer.apply_chat_template(chat, return_tensors="pt")
        expected.append(reference(**inputs).logits.item())
    rewards = rljax.RewardModel(tmp_path, low=-10, high=10)(["Well?"] * 2, replies)
    assert_allclose(np.array(rewards) * 20 - 10, expected, atol=1e-4)
