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

SPACED = tiny.TEMPLATE.replace("assistant:", "assistant: ")
FORGETS = SPACED.replace(
    "m.content", "(m.content if loop.last else m.content.split('</think>')[-1])"
)
STRIPS = SPACED.replace("m.content", "m.content.split('</think>')[-1]").replace(
    "t: {%", "t: <think>{%"
)
UNCLOSED = SPACED.replace("</s>", "|")


def turns(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(texts)]


ROWS = [{"messages": turns("a", "bc", "d" * n, "e" * (5 - n))} for n in range(1, 5)]


def config_for(model, folder, changes=None):
    config = rljax.recipe("sft")
    own = tiny.settings(
        model, folder, {"rollout.max_new_tokens": 64, "eval.max_new_tokens": 24} | (changes or {})
    )
    config.update_from_flattened_dict(
        {k: v for k, v in own.items() if k not in ("selection.keep", "rollout.group_size")}
    )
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
            {"prompt": turns("a"), "completion": turns("", "b")[1:]},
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
            FORGETS,
            {"messages": turns("a", "<think>x</think>b", "c", "<think>y</think>d")},
            "user: a</s>assistant: «b</s>»user: c</s>assistant: «<think>y</think>d</s>»",
        ),
        (
            UNCLOSED,
            {"messages": turns("a", "b", "c", "d")},
            "user: a|assistant: «b»|user: c|assistant: «d</s>»",
        ),
        (
            STRIPS,
            {"prompt": "a", "completion": "<think>x</think>b"},
            "user: a</s>assistant: <think>«x</think>b</s>»",
        ),
        (None, {"prompt": "a", "completion": " b"}, "a« b</s>»"),
        (None, {"prompt": "a", "completion": " b</s>"}, "a« b</s>»"),
    ],
)
def test_only_the_assistants_tokens_are_trained(tmp_path, template, row, expected):
    tiny.write_tokenizer(tiny.write_model(tmp_path), template=template)
    tokenizer, tasks = Tokenizer(tmp_path), load_tasks(validate(rljax.recipe("sft")), data=[row])
    encoded = demonstrations.encode_split(
        tokenizer, tasks, "train", demonstrations.LengthLimits(99, 99, 99), pytest.fail
    )
    text = tokenizer.decode_verbatim(encoded.prompts[0].token_ids) + mark_trained_tokens(
        encoded.replies[0, 0], tokenizer
    )
    assert text == f"<s>{expected}"


def masked(model):
    """Each row's ids and trained places, from its pieces."""
    encode = Tokenizer(model, chat_template=False).encode
    for row in ROWS:
        ids, mask = [tiny.BOS], [False]
        for turn in row["messages"]:
            for text, is_own in (
                (f"{turn['role']}:", False),
                (f" {turn['content']}</s>", turn["role"] == "assistant"),
            ):
                ids, mask = ids + (own := encode([text])[0][1:]), mask + [is_own] * len(own)
        yield ids, np.array(mask)


def test_the_losses_are_a_plain_models_and_a_resume_is_exact(model, tmp_path, capsys):
    plain = PlainModel(model)
    losses = [-plain.logprobs(ids)[mask[1:]] for ids, mask in masked(model)]
    changes = {"data.shuffle": False, "steps": 4}
    first, second, *_, last = rljax.train(
        config_for(model, tmp_path / "whole", changes), data=ROWS, eval_data=ROWS
    )
    assert first["eval_loss"] == pytest.approx(np.concatenate(losses).mean(), rel=1e-5)
    assert second["loss"] == pytest.approx(np.concatenate(losses[:2]).mean(), rel=1e-5)
    assert last["eval_loss"] < first["eval_loss"] and "Warning" not in capsys.readouterr().out
    for _ in rljax.Trainer(
        config := config_for(model, tmp_path / "parts", changes), data=ROWS, eval_data=ROWS
    ):
        break
    rljax.train(config, data=ROWS, eval_data=ROWS)
    tiny.assert_same_run(tmp_path / "whole", tmp_path / "parts")
    assert rljax.evaluate(tmp_path / "whole", data=ROWS) == pytest.approx(
        {"eval_loss": last["eval_loss"], "eval_prompts": 4}, rel=1e-5
    )
    worked = [{"question": "a", "answer": "So\n#### 1"}]
    assert {"eval_loss", "eval_accuracy"} <= rljax.evaluate(tmp_path / "whole", data=worked).keys()


def test_what_cannot_be_imitated_is_reported(model, tmp_path, capsys):
    config = config_for(model, tmp_path, {"rollout.top_k": 3})
    rljax.Trainer(config, data=[*ROWS, {"prompt": "a", "completion": "b" * 99}])
    printed = capsys.readouterr().out
    assert "Dropped 1 of 5 rows" in printed and "rollout.top_k has no effect" in printed
    with pytest.raises(rljax.RljaxError, match="nothing to imitate in row 5"):
        rljax.Trainer(config, data=[*ROWS, {"prompt": "a"}])
    with pytest.raises(rljax.RljaxError, match="no rewards"):
        rljax.Trainer(config, data=ROWS, rewards=tiny.low_ids)


@pytest.mark.slow
def test_the_loss_and_gradient_equal_transformers(model, tmp_path):
    import torch
    import transformers

    model = tiny.write_model(tmp_path / "model", vocab_size=tiny.KNOWN_TOKENS)
    changes = {"steps": 1, "rollout.prompts": 4, "optimizer.max_grad_norm": 1e9}
    (line,) = rljax.train(
        config_for(model, tmp_path / "run", changes), data=ROWS, optimizer=optax.sgd(1.0)
    )
    rljax.export(tmp_path / "run", tmp_path / "export")
    after = safetensors.numpy.load_file(tmp_path / "export/model.safetensors")

    theirs = transformers.AutoModelForCausalLM.from_pretrained(model)
    ids, mask = (torch.tensor(np.array(x)) for x in zip(*masked(model), strict=True))
    (loss := theirs(ids, labels=torch.where(mask, ids, -100)).loss).backward()
    assert line["loss"] == pytest.approx(loss.item(), rel=1e-6)
    for name, weight in theirs.named_parameters():
        np.testing.assert_allclose(weight.detach().numpy() - after[name], weight.grad, atol=2e-6)
