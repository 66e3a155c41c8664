"""Generated conversations under every chat template in TRL's package.

Each part of a conversation is a word that occurs nowhere else. So what is expected comes from
searching transformers' own rendering for those words, and owes nothing to rljax's marks.
"""

import importlib.util
import itertools
import json
import os
import random
import re
from pathlib import Path
from typing import NamedTuple

import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers

import rljax
from rljax.models import hub
from rljax.models.tokenizer import Tokenizer
from tests.tasks.chat_helpers import (
    assistant,
    tool_call,
    tool_result,
    tool_schema,
    trained_texts,
    user,
)

pytestmark = pytest.mark.slow

TRL = importlib.util.find_spec("trl")
TEMPLATES = sorted(Path(TRL.origin).parent.glob("chat_templates/*.jinja")) if TRL else []
CASES = Path(__file__).with_name("conversations")
CONVERSATIONS = int(os.environ.get("RLJAX_TEST_CONVERSATIONS", "4"))
WORD = re.compile(r"w\d+x")
# These write a later call with neither a header nor the end of the results before it.
OPEN_ONLY_THE_FIRST_CALL = ("deepseekv3", "deepseekv3_training")

# The tokens at which each family stops sampling. The first is its EOS.
END_TOKENS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<｜end▁of▁sentence｜>"],
    "diffusion_gemma|gemma4": ["<turn|>", "<|tool_response>"],
    "gemma": ["<end_of_turn>"],
    "glm": ["<|endoftext|>", "<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "idefics|smolvlm": ["<end_of_utterance>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["</assistant>"],
    "llama": ["<|eot_id|>", "<|eom_id|>"],
    "llava|mistral": ["</s>"],
    "muse": ["<|eot|>"],
    "olmo": ["<|endoftext|>", "<|im_end|>"],
    "phi3|phi4_mini": ["<|endoftext|>", "<|end|>"],
    "": ["<|im_end|>"],
}
CONTROL_TOKEN = re.compile(r"<[|｜][\w▁]+[|｜]?>|<\w+\|>|<start_of_turn>|\[/?INST\]")


class GeneratedChat(NamedTuple):
    messages: list  # In the form that templates read.
    tools: list | None
    words: list  # Those of each message, apart from its thinking.
    thinking: dict  # By message.
    trained: list  # The numbers of the messages to train.


def generate_chat(seed):
    """Returns a random chat. Even seeds give plain chats, and odd ones give chats with calls."""
    rng = random.Random(seed)
    new_words = (f"w{number}x" for number in itertools.count(10))
    messages = []
    words = []
    thinking = {}
    has_calls = seed % 2 == 1

    def add(message, *message_words):
        messages.append(message)
        words.append(message_words)

    def add_text(role, **keys):
        first = next(new_words)
        second = next(new_words)
        form = rng.choice(["{} {}", '{}\n\n"é" {}.', " {}, {}\n"])
        add({"role": role, "content": form.format(first, second), **keys}, first, second)

    def assistant_keys():
        keys = {"loss": False} if rng.random() < 0.2 else {}
        if seed % 4 > 1 and rng.random() < 0.7:
            keys["reasoning_content"] = thinking[len(messages)] = next(new_words)
        return keys

    if rng.random() < 0.4:
        add_text("system")
    for _ in range(rng.randint(1, 3)):
        add_text("user")
        for _ in range(rng.randint(1, 2) if has_calls else 0):
            count = 2 if rng.random() < 0.15 else 1
            values = [next(new_words) for _ in range(count)]
            numbers = [7000 + len(messages) * 10 + index for index in range(count)]
            calls = [
                tool_call("tide", port=value, depth=number) | {"id": f"call{number}0"}
                for value, number in zip(values, numbers, strict=True)
            ]
            said = [next(new_words)] if rng.random() < 0.15 else []
            turn = assistant("".join(said), tool_calls=calls, **assistant_keys())
            add(turn, *said, *values, *map(str, numbers))
            for call in calls:
                word = next(new_words)
                add(tool_result(word, name="tide", tool_call_id=call["id"]), word)
        add_text("assistant", **assistant_keys())
    messages[-1].pop("loss", None)
    trained = [
        index
        for index, message in enumerate(messages)
        if message["role"] == "assistant" and "loss" not in message
    ]
    tools = (
        [tool_schema("tide", port="string", depth="integer")] if has_calls and seed % 3 else None
    )
    return GeneratedChat(
        messages=messages, tools=tools, words=words, thinking=thinking, trained=trained
    )


def write_tokenizer(folder, template, end_tokens):
    special = list(dict.fromkeys(["<s>", *end_tokens, *CONTROL_TOKEN.findall(template)]))
    vocabulary = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(models.BPE({text: i for i, text in enumerate(vocabulary)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(special)
    backend.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    settings |= {"bos_token": "<s>", "eos_token": end_tokens[0]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    ids = [vocabulary.index(token) for token in end_tokens]
    (folder / "config.json").write_text(json.dumps({"eos_token_id": ids}))


def open_template(path, folder):
    """Returns a tokenizer with the template at `path`, and its family's end tokens."""
    end_tokens = next(ends for name, ends in END_TOKENS.items() if re.match(name, path.stem))
    # A rendering at midnight would otherwise differ from the one just before it.
    template = re.sub(r"strftime_now\(.*?\)", "'today'", path.read_text())
    write_tokenizer(folder, template, end_tokens)
    return Tokenizer(folder), end_tokens


def reference_text(reference_tokenizer, messages, tools, *, add_generation_prompt=False):
    """Returns transformers' rendering, with arguments as objects or as text, or None."""
    as_text = json.loads(json.dumps(messages))
    for message in as_text:
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    for form in (messages, as_text):
        try:
            return reference_tokenizer.apply_chat_template(
                form, tools=tools, tokenize=False, add_generation_prompt=add_generation_prompt
            )
        except Exception:
            continue
    return None


def reason_to_refuse(reference_tokenizer, chat):
    """Returns a pattern for the error that the conversation must give, or None."""
    text = reference_text(reference_tokenizer, chat.messages, chat.tools)
    if text is None:
        return "refuses the prompt|drops|won't see"
    if chat.tools and text == reference_text(reference_tokenizer, chat.messages, None):
        return "won't see"
    if any(word not in text for words in chat.words for word in words):
        return "drops the"
    for index in chat.trained:
        places = [text.index(word) for word in chat.words[index]]
        others = [word for words in chat.words[index + 1 :] for word in words]
        if any(min(places) < text.index(word) < max(places) for word in others):
            return "inside another turn|can't tell"
    return None


def check_trained_text(reference_tokenizer, chat, marked, end_tokens):
    """Checks that the spans in «» hold the trained turns' words, from header to end token."""
    text = re.sub("[«»]", "", marked)
    # The offsets in `text`, which lacks the two marks of each span.
    spans = [
        (match.start() - 2 * order, match.end() - 2 * order - 2)
        for order, match in enumerate(re.finditer("«.*?»", marked, re.DOTALL))
    ]
    assert len(spans) == len(chat.trained)
    span_of = dict(zip(chat.trained, spans, strict=True))
    last = len(chat.messages) - 1

    for index, words in enumerate(chat.words):
        thought = chat.thinking.get(index)
        if thought and (index == last or thought in text):
            words = (thought, *words)
        for word in words:
            holders = [turn for turn, (start, end) in span_of.items() if word in text[start:end]]
            assert word in text, word
            assert holders == ([index] if index in span_of else []), word

    if not chat.thinking:
        reference = reference_text(reference_tokenizer, chat.messages, chat.tools)
        assert reference.startswith(text.removesuffix(end_tokens[0]))
    ending = re.compile("|".join(map(re.escape, end_tokens)))
    for index, (start, end) in span_of.items():
        # A turn starts where sampling would, apart from how the template opens the thinking.
        prompt_text = reference_text(
            reference_tokenizer, chat.messages[:index], chat.tools, add_generation_prompt=True
        )
        anchor = max(chat.words[index - 1], key=prompt_text.rfind)
        header = prompt_text.rpartition(anchor)[2]
        given = text[:start].rpartition(anchor)[2]
        # Gemma 4 moves the text of a turn that calls a tool past the result, with no header after.
        if not WORD.search(header):
            assert header.startswith(given)
            assert header == given or re.search("think|thought", header[len(given) :] + given[-9:])
        # It ends with the first end token, unless the template has none before the next turn.
        words_end = max(text.rindex(word, start, end) for word in chat.words[index])
        next_start = len(text) if index == last else text.index(chat.words[index + 1][0])
        stop = ending.search(text, words_end, next_start)
        if stop:
            assert end == stop.end()
        else:
            assert text[:end].endswith("<|end|>")
            assert index < last


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_a_conversation_is_trained_as_written_or_refused(path, tmp_path):
    tokenizer, end_tokens = open_template(path, tmp_path)
    reference_tokenizer = hub.transformers().AutoTokenizer.from_pretrained(tmp_path)
    first_seed = TEMPLATES.index(path) * CONVERSATIONS  # Each template gets other conversations.
    for seed in range(first_seed, first_seed + CONVERSATIONS):
        chat = generate_chat(seed)
        row = {"messages": chat.messages, "tools": chat.tools}
        reason = reason_to_refuse(reference_tokenizer, chat)
        try:
            (marked,) = trained_texts(tokenizer, [row])
        except rljax.RljaxError as error:
            thought = chat.thinking.get(len(chat.messages) - 1)
            if not reason and path.stem in OPEN_ONLY_THE_FIRST_CALL and "can't tell" in str(error):
                assert sum("tool_calls" in message for message in chat.messages) > 1
                continue
            if thought and re.search("drops the thinking|already written a thinking", str(error)):
                assert thought not in reference_text(reference_tokenizer, chat.messages, chat.tools)
                continue
            assert reason and re.search(reason, str(error)), (seed, error)
        else:
            assert reason is None, (seed, reason, marked)
            check_trained_text(reference_tokenizer, chat, marked, end_tokens)


LLAMA_CALL = '{"name": "tide", "parameters": {"port": "Brest"}}<|eot_id|>'
QWEN_CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "Brest"}}\n</tool_call><|im_end|>'
QWEN3_5_CALL = (
    "\n</think>\n\n<tool_call>\n<function=tide>\n<parameter=port>\nBrest\n</parameter>\n"
    "</function>\n</tool_call><|im_end|>"
)
THOUGHT = "Ponder: six sevens.\n</think>\n\n42."


@pytest.mark.parametrize(
    ("name", "case", "expected"),
    [
        ("llama3_1", "results-trained", [LLAMA_CALL, "It is going out.<|eot_id|>"]),
        ("llama3_2", "results-trained", [LLAMA_CALL, "It is going out.<|eot_id|>"]),
        ("qwen2_5", "string-arguments", [QWEN_CALL, "It is going out.<|im_end|>"]),
        ("qwen2_5", "calls-as-text", [QWEN_CALL, "It is going out.<|im_end|>"]),
        ("qwen2_5", "dropped-roles", [QWEN_CALL, "It is going out.<|im_end|>"]),
        (
            "qwen3_5_think",
            "string-arguments",
            [QWEN3_5_CALL, "\n</think>\n\nIt is going out.<|im_end|>"],
        ),
        ("qwen2_5", "reasoning-lost", [f"<think>\n{THOUGHT}<|im_end|>"]),
        ("deepseek_r1_distill", "reasoning-lost", [f"{THOUGHT}<｜end▁of▁sentence｜>"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_example_files_under_published_templates(name, case, expected, tmp_path):
    (path,) = [path for path in TEMPLATES if path.stem == name]
    tokenizer, _ = open_template(path, tmp_path)
    (marked,) = trained_texts(tokenizer, CASES / f"{case}.jsonl")
    assert re.findall("«(.*?)»", marked, re.DOTALL) == expected


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "deepseek_r1_distill"])
def test_a_greeting_a_quoted_tag_and_thinking_with_only_its_closing_tag(name, tmp_path):
    (path,) = [path for path in TEMPLATES if path.stem == name]
    tokenizer, (end,) = open_template(path, tmp_path)

    def trained(*messages):
        return trained_texts(tokenizer, [{"messages": list(messages)}])[0]

    later = [user("More."), assistant("Ok.")]
    assert f"«Hello!{end}»" in trained(
        {"role": "system", "content": "S"}, assistant("Hello!"), *later
    )
    assert f"{THOUGHT}{end}»" in trained(user("Q"), assistant(THOUGHT))
    assert "Ponder" not in trained(user("Q"), assistant(THOUGHT), *later)
    for rest in ([], later):
        with pytest.raises(rljax.RljaxError, match="takes a tag"):
            trained(user("Q"), assistant('Use text.split("</think>") here.'), *rest)
