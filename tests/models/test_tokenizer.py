"""BOS, end tokens and decoding, with and without a chat template."""

import pytest

from rljax.models.tokenizer import Tokenizer
from tests import tiny

MESSAGES = [{"role": "user", "content": "hi"}]
WITHOUT_BOS = tiny.TEMPLATE.replace("{{ bos_token }}", "")


@pytest.mark.parametrize("prompt", [MESSAGES, "hi", "<s>user: hi</s>assistant:"])
@pytest.mark.parametrize(
    ("adds_bos", "template"), [(True, tiny.TEMPLATE), (False, tiny.TEMPLATE), (True, WITHOUT_BOS)]
)
def test_exactly_one_bos(tmp_path, prompt, adds_bos, template):
    tiny.write_tokenizer(tiny.write_model(tmp_path), adds_bos=adds_bos, template=template)
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.decode(tokenizer.encode([prompt])[0]) == "<s>user: hi</s>assistant:"


@pytest.mark.parametrize(("adds_bos", "expected"), [(True, "<s>hi"), (False, "hi")])
def test_a_model_with_no_template_gets_plain_text(tmp_path, adds_bos, expected):
    tiny.write_tokenizer(tiny.write_model(tmp_path), adds_bos=adds_bos, template=None)
    tokenizer = Tokenizer(tmp_path)
    assert [tokenizer.decode(ids) for ids in tokenizer.encode(["hi", MESSAGES])] == [expected] * 2


def test_the_template_can_be_turned_off(model):
    tokenizer = Tokenizer(model, chat_template=False)
    assert tokenizer.render("hi") == "hi"
    assert tokenizer.render(MESSAGES) == "hi"


def test_end_tokens_come_from_both_files(tmp_path):
    assert Tokenizer(tiny.write_model(tmp_path, end_tokens=[9])).end_tokens == (2, 9)


def test_special_tags_survive_decoding(model):
    tokenizer = Tokenizer(model, chat_template=False)
    (ids,) = tokenizer.encode(["a<think>é</think> b .</s>"])
    assert tokenizer.decode(ids[1:]) == "a<think>é</think> b ."
