"""Supervised fine-tuning: which tokens are trained, and the loss on them."""

import numpy as np
import optax
import pytest
import safetensors.numpy

import rljax
from rljax.config.validation import validate
from rljax.models.tokenizer import Tokenizer
from rljax.tasks import demonstrations
from rljax.tasks.loading import load_tasks
from rljax.training.progress import mark_trained_tokens
from tests import tiny
from tests.plain import PlainModel

# Chat templates with the quirks of published ones.
SPACED = tiny.TEMPLATE.replace("assistant:", "assistant: ")  # The prompt ends with the space.
DROPS_EARLIER_THINKING = SPACED.replace(
    "m.content", "(m.content if loop.last else m.content.split('</think>')[-1])"
)
DROPS_ALL_THINKING = SPACED.replace("m.content", "m.content.split('</think>')[-1]").replace(
    "assistant: {%", "assistant: <think>{%"
)
NO_END_TOKEN = SPACED.replace("</s>", "|")


def turns(*texts):
    """Returns a conversation in which the user and the assistant take turns."""
    roles = ("user", "assistant")
    return [{"role": roles[index % 2], "content": text} for index, text in enumerate(texts)]


# They are of one length, so that they stack without padding.
ROWS = [{"messages": turns("a", "bc", "d" * size, "e" * (5 - size))} for size in range(1, 5)]


def sft_config(model, workdir, changes=None):
    lengths = {"rollout.max_new_tokens": 64, "eval.max_new_tokens": 24}
    settings = tiny.settings(model, workdir, lengths | (changes or {}))
    del settings["selection.keep"], settings["rollout.group_size"]  # SFT would warn of them.
    config = rljax.recipe("sft")
    config.update_from_flattened_dict(settings)
    return config


@pytest.mark.parametrize(
    ("template", "row", "expected"),
    [
        (
            SPACED,
            {"messages": turns("a", "b", "b", "a")},
            "user: a</s>assistant: «b</s>»user: b</s>assistant: «a</s>»",
        ),
        (SPACED, {"messages": turns("a", "b", "c")}, "user: a</s>assistant: «b</s>»"),
        (SPACED, {"prompt": turns("a", "b")}, "user: a</s>assistant: «b</s>»"),
        (SPACED, {"prompt": "a", "completion": "b", "answer": 1}, "user: a</s>assistant: «b</s>»"),
        (
            SPACED,
            {"prompt": turns("a"), "completion": [{"role": "assistant", "content": "b"}]},
            "user: a</s>assistant: «b</s>»",
        ),
        (
            SPACED,
            {"question": "a", "answer": "So\n#### 1,000"},
            "user: a</s>assistant: «So\n#### 1,000</s>»",
        ),
        (
            SPACED,
            {"problem": "a", "solution": "So \\boxed{1}", "answer": 1},
            "user: a</s>assistant: «So \\boxed{1}</s>»",
        ),
        (
            SPACED,
            {"instruction": "a", "input": "b", "output": "c"},
            "user: a\n\nb</s>assistant: «c</s>»",
        ),
        (tiny.TEMPLATE, {"prompt": "a", "response": "b"}, "user: a</s>assistant:« b</s>»"),
        (
            DROPS_EARLIER_THINKING,
            {"messages": turns("a", "<think>x</think>b", "c", "<think>y</think>d")},
            "user: a</s>assistant: «b</s>»user: c</s>assistant: «<think>y</think>d</s>»",
        ),
        (
            NO_END_TOKEN,
            {"messages": turns("a", "b", "c", "d")},
            "user: a|assistant: «b»|user: c|assistant: «d</s>»",
        ),
        (
            DROPS_ALL_THINKING,
            {"prompt": "a", "completion": "<think>x</think>b"},
            "user: a</s>assistant: <think>«x</think>b</s>»",
        ),
        (None, {"prompt": "a", "completion": " b"}, "a« b</s>»"),
        (None, {"prompt": "a", "completion": " b</s>"}, "a« b</s>»"),
    ],
)
def test_only_the_assistants_tokens_are_trained(tmp_path, template, row, expected):
    """In `expected`, « and » enclose the trained tokens."""
    tiny.write_tokenizer(tiny.write_model(tmp_path), template=template)
    tokenizer = Tokenizer(tmp_path)
    tasks = load_tasks(validate(rljax.recipe("sft")), data=[row])
    limits = demonstrations.LengthLimits(prompt=99, reply=99, context=99)
    encoded = demonstrations.encode_split(tokenizer, tasks, "train", limits, pytest.fail)
    prompt = tokenizer.decode_verbatim(encoded.prompts[0].token_ids)
    reply = mark_trained_tokens(encoded.replies[0, 0], tokenizer)
    assert prompt + reply == f"<s>{expected}"


def ids_and_masks(model):
    """Encodes ROWS turn by turn, with no template. A mask marks the assistant's tokens."""
    tokenizer = Tokenizer(model, chat_template=False)

    def encode(text):
        return tokenizer.encode([text])[0][1:]  # Without the BOS token.

    all_ids = []
    masks = []
    for row in ROWS:
        ids = [tiny.BOS]
        mask = [False]
        for turn in row["messages"]:
            header = encode(f"{turn['role']}:")
            content = encode(f" {turn['content']}</s>")
            ids += header + content
            mask += [False] * len(header) + [turn["role"] == "assistant"] * len(content)
        all_ids.append(ids)
        masks.append(mask)
    return np.array(all_ids), np.array(masks)


def test_the_losses_are_a_plain_models_and_a_resume_is_exact(model, tmp_path, capsys):
    plain = PlainModel(model)
    rows = zip(*ids_and_masks(model), strict=True)
    losses = [-plain.logprobs(ids)[mask[1:]] for ids, mask in rows]
    changes = {"data.shuffle": False, "steps": 4}
    whole = tmp_path / "whole"
    history = rljax.train(sft_config(model, whole, changes), data=ROWS, eval_data=ROWS)
    before, first_step, *_, last_step = history
    assert before["eval_loss"] == pytest.approx(np.concatenate(losses).mean(), rel=1e-5)
    assert first_step["loss"] == pytest.approx(np.concatenate(losses[:2]).mean(), rel=1e-5)
    assert last_step["eval_loss"] < before["eval_loss"]
    assert "Warning" not in capsys.readouterr().out

    config = sft_config(model, tmp_path / "resumed", changes)
    for _ in rljax.Trainer(config, data=ROWS, eval_data=ROWS):
        break
    rljax.train(config, data=ROWS, eval_data=ROWS)
    tiny.assert_same_run(whole, tmp_path / "resumed")

    expected = {"eval_loss": last_step["eval_loss"], "eval_prompts": 4}
    assert rljax.evaluate(whole, data=ROWS) == pytest.approx(expected, rel=1e-5)
    with_answer = [{"question": "a", "answer": "So\n#### 1"}]  # It can also be sampled and scored.
    assert {"eval_loss", "eval_accuracy"} <= rljax.evaluate(whole, data=with_answer).keys()


def test_what_cannot_be_imitated_is_reported(model, tmp_path, capsys):
    config = sft_config(model, tmp_path, {"rollout.top_k": 3})
    rljax.Trainer(config, data=[*ROWS, {"prompt": "a", "completion": "b" * 99}])
    printed = capsys.readouterr().out
    assert "Dropped 1 of 5 rows" in printed
    assert "rollout.top_k has no effect" in printed
    with pytest.raises(rljax.RljaxError, match="nothing to imitate in row 5"):
        rljax.Trainer(config, data=[*ROWS, {"prompt": "a"}])
    with pytest.raises(rljax.RljaxError, match="no rewards"):
        rljax.Trainer(config, data=ROWS, rewards=tiny.low_ids)


@pytest.mark.slow
def test_the_loss_and_gradient_equal_transformers(tmp_path):
    import torch
    import transformers

    # One unclipped step of SGD at a rate of 1 moves each weight by minus its gradient.
    model = tiny.write_model(tmp_path / "model", vocab_size=tiny.KNOWN_TOKENS)
    changes = {"steps": 1, "rollout.prompts": 4, "optimizer.max_grad_norm": 1e9}
    config = sft_config(model, tmp_path / "run", changes)
    (line,) = rljax.train(config, data=ROWS, optimizer=optax.sgd(1.0))
    rljax.export(tmp_path / "run", tmp_path / "export")
    after = safetensors.numpy.load_file(tmp_path / "export/model.safetensors")

    reference = transformers.AutoModelForCausalLM.from_pretrained(model)
    ids, mask = map(torch.tensor, ids_and_masks(model))
    loss = reference(ids, labels=torch.where(mask, ids, -100)).loss
    loss.backward()
    assert line["loss"] == pytest.approx(loss.item(), rel=1e-6)
    for name, weight in reference.named_parameters():
        np.testing.assert_allclose(weight.detach().numpy() - after[name], weight.grad, atol=2e-6)
