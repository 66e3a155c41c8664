"""The formats of Gemma 4 and Mistral: their parsers, and whole episodes under their templates."""

import json
import time

import pytest

from rljax import RljaxError
from rljax.models import hub
from rljax.rewards import in_process
from rljax.tools.parsing import GEMMA_4, MISTRAL, ToolCall, Turn
from tests.tools import scripted
from tests.tools.scripted import EpisodeHarness, results

add = in_process(scripted.add)
echo = in_process(scripted.echo)

QUOTE = '<|"|>'
GEMMA_TOKENS = [
    *("<eos>", "<|turn>", "<turn|>", "<|tool>", "<tool|>", "<|tool_call>", "<tool_call|>", QUOTE),
    *("<|tool_response>", "<tool_response|>", "<|channel>", "<channel|>", "<|think|>"),
]
MISTRAL_TOKENS = [
    *("</s>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]"),
]
# A template with the quirks of Mistral 7B's: it writes the calls as one JSON list, drops the text
# beside them, and insists on ids of nine characters.
LIKE_MISTRAL_7B = (
    "{% macro checked(id) %}{{ id if id | length == 9 else raise_exception('Bad id.') }}"
    "{% endmacro %}{{ tools | tojson }}{% for m in messages %}"
    "{% if m.role == 'user' %}[INST] {{ m.content }}[/INST]"
    "{% elif m.role == 'tool' %}"
    "[TOOL_RESULTS] {{ checked(m.tool_call_id) }}: {{ m.content }}[/TOOL_RESULTS]"
    "{% elif m.tool_calls %}[TOOL_CALLS] [{% for c in m.tool_calls %}"
    '{{ (c.function | tojson)[:-1] }}, "id": "{{ checked(c.id) }}"}{{ ", " * (not loop.last) }}'
    "{% endfor %}]</s>{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
)
PUBLISHED = [
    "gemma4",
    *(f"gemma4_v{revision}" for revision in range(2, 11)),
    *("mistral_medium_3_5", "mistral_medium_3_5_v2", "mistral_large_4", "mistral_large_4_v2"),
]
EMPTY_THINKING = "<|channel>thought\n<channel|>"


def gemma_call(name, **arguments):
    def written(value):
        return QUOTE + value + QUOTE if isinstance(value, str) else value

    pairs = ",".join(f"{key}:{written(value)}" for key, value in arguments.items())
    return f"<|tool_call>call:{name}{{{pairs}}}<tool_call|>"


def mistral_call(name, **arguments):
    return f"[TOOL_CALLS]{name}[ARGS]{json.dumps(arguments)}"


def mistral_list(*calls):
    return f"[TOOL_CALLS] {json.dumps(calls)}"


def mistral_listed_call(name, **arguments):
    return mistral_list({"name": name, "arguments": arguments})


each_format = pytest.mark.parametrize(
    ("token_format", "call"),
    [(GEMMA_4, gemma_call), (MISTRAL, mistral_call), (MISTRAL, mistral_listed_call)],
    ids=["gemma", "mistral", "mistral_list"],
)


def test_gemmas_values_nest():
    arguments = "a:{b c:[1, -2.5e3,{},[]],'d':'x,y:}'},e:[true,false,null,None],f:''"
    text = f"So: <|tool_call>call:f{{{arguments}}}<tool_call|>".replace("'", QUOTE)
    expected = {"a": {"b c": [1, -2500, {}, []], "d": "x,y:}"}, "e": [True, False, None, None]}
    assert GEMMA_4.parse_turn(text, []) == Turn("So:", [ToolCall("f", expected | {"f": ""})])


@each_format
def test_an_argument_may_quote_any_tag(token_format, call):
    texts = [*GEMMA_TOKENS, *MISTRAL_TOKENS, "\n<think>", "</think>", "<|tool_call>call:f{"]
    texts += [f"Write {call('f', a='x', b='y')} or {call('f', a=1)}.", f"{QUOTE}a{QUOTE} b"]
    turn = token_format.parse_turn("".join(call("echo", text=text) for text in texts), [])
    assert turn == Turn("", [ToolCall("echo", {"text": text}) for text in texts])


@each_format
def test_a_call_in_thinking_or_a_mentioned_tag_is_only_text(token_format, call):
    yes, no = call("yes", text="</think>"), call("no")
    opening, closing = token_format.thinking_tokens
    for preceding_text, text in [
        ("", f"{opening}{no}{closing}{yes}"),
        ("", f"{yes} Hm. {opening}{no}"),
        ("", f"<think>{no}</think>{yes}"),
        ("", f"Hm. <think>{no}</think>{yes}"),
        ("", f"I know <think> and {token_format.call_token} as tags. {yes}"),
        (token_format.thinking_header + "\n", f"{no}{closing}{yes}"),
    ]:
        turn = token_format.parse_turn(text, [], preceding_text)
        assert turn == Turn(text.replace(yes, "").strip(), [ToolCall("yes", {"text": "</think>"})])


@each_format
def test_a_number_keeps_its_spelling(token_format, call):
    properties = {"a": {"type": "string"}, "b": {"type": "number"}}
    schemas = [{"function": {"name": "f", "parameters": {"properties": properties}}}]
    text = call("f", a=7, b=7).replace("7", "3.10")
    assert token_format.parse_turn(text, schemas).calls == [ToolCall("f", {"a": "3.10", "b": 3.1})]


@each_format
def test_a_malformed_call_is_an_error(token_format, call):
    whole = call("f", a="x", b=7)
    cut_off = range(len(token_format.call_token), len(whole.removesuffix("<tool_call|>")))
    values = ["", "seven", "1+1", "NaN", "1e999", "9" * 5000, "[" * 5000, "[" * 99 + "]" * 99]
    broken = [whole[:end] for end in cut_off] + [whole.replace("7", value) for value in values]
    for text in [*broken, whole.replace("f", "")]:
        first, second = token_format.parse_turn(whole + text, []).calls
        assert second.error and not first.error, text


def test_mistral_keeps_an_id_that_its_template_accepts():
    text = "[TOOL_CALLS]f[CALL_ID]abcDEF123[ARGS]{}"
    text += mistral_list(*({"name": "f", "id": id_} for id_ in ["123abcDEF", "short", 123456789]))
    ids = [call.id for call in MISTRAL.parse_turn(text, []).calls]
    assert ids == ["abcDEF123", "123abcDEF", "", ""]


@each_format
def test_a_long_turn_is_parsed_in_linear_time(token_format, call):
    whole = call("f", a="x")
    thinking = "".join(token_format.thinking_tokens)
    pieces = [whole, whole[:-15], thinking + whole, "a <think>", f" {token_format.call_token} a"]
    start_time = time.process_time()
    for piece in [*pieces, " ", "\n", QUOTE]:
        repeated = piece * (100_000 // len(piece))
        for prefix in ("", token_format.call_token, whole.partition("x")[0]):
            token_format.parse_turn(prefix + repeated, [])
    assert time.process_time() - start_time < 10


def write_tokenizer(folder, name):
    template = LIKE_MISTRAL_7B if name == "like_mistral_7b" else scripted.published_template(name)
    is_gemma = name.startswith("gemma")
    return scripted.write_tokenizer(
        folder,
        template,
        control_tokens=["<|begin_of_text|>", *(GEMMA_TOKENS if is_gemma else MISTRAL_TOKENS)],
        # The published config lists <|tool_response> too, but a converted model's may not.
        end_tokens=["<eos>", "<turn|>"] if is_gemma else ["</s>"],
    )


def play(folder, turns, **options):
    """Plays turns that have their own end tokens, and returns the harness and the response."""
    harness = EpisodeHarness(folder, lambda _: turn_ids, tools=[add, echo], **options)
    turn_ids = [harness.tokenizer.encode_plain(turn) for turn in turns]
    return harness, harness.play()


def scripted_turns(name, text):
    """Returns a turn that calls `add` and `echo`, one that calls `add`, and an answer."""
    calls = [("add", {"a": 1, "b": 2}), ("echo", {"text": text}), ("add", {"a": 3, "b": 4})]
    if name == "like_mistral_7b":
        first, second, third = (
            {"name": tool, "arguments": arguments, "id": f"abcdefgh{index}"}
            for index, (tool, arguments) in enumerate(calls)
        )
        return [mistral_list(first, second) + "</s>", mistral_list(third) + "</s>", "7.</s>"]
    if name.startswith("mistral"):
        first, second, third = (mistral_call(tool, **arguments) for tool, arguments in calls)
        return [f"[THINK]Hm.[/THINK]{first}{second}</s>", f"Then:{third}</s>", "7.</s>"]
    first, second, third = (gemma_call(tool, **arguments) for tool, arguments in calls)
    # These two revisions give the results turns of their own.
    end = "<turn|>" if name in ("gemma4_v2", "gemma4_v6") else "<|tool_response>"
    return [first + second + end, third + end, "7.<turn|>"]


@pytest.mark.parametrize(
    "name", ["like_mistral_7b", *(pytest.param(name, marks=pytest.mark.slow) for name in PUBLISHED)]
)
def test_an_episode_is_the_templates_rendering(tmp_path, name):
    folder = write_tokenizer(tmp_path, name)
    harness, response = play(folder, scripted_turns(name, ""), rollout={"max_new_tokens": 10**4})
    assert results(response) == ["3", "", "7"]
    reference = hub.transformers().AutoTokenizer.from_pretrained(folder)
    messages = [{"role": "user", "content": "Q?"}, *response.messages]
    expected = reference.apply_chat_template(messages, tools=[add, echo], return_dict=False)
    ids = [*harness.group.prompt.token_ids, *response.token_ids]
    # The larger Gemmas open a new turn with empty thinking, which they leave out of earlier turns.
    ids = reference.encode(reference.decode(ids).replace(EMPTY_THINKING, ""))
    assert ids == expected[: len(ids)]
    assert reference.decode(expected[len(ids) :]) in ("", "\n")


@pytest.mark.parametrize(
    "name",
    [
        "like_mistral_7b",
        pytest.param("gemma4_v10", marks=pytest.mark.slow),
        pytest.param("mistral_large_4_v2", marks=pytest.mark.slow),
    ],
)
def test_a_result_cannot_write_a_control_token(tmp_path, name):
    folder = write_tokenizer(tmp_path, name)
    tokens = GEMMA_TOKENS if name.startswith("gemma") else MISTRAL_TOKENS

    def added_control_tokens(text):
        harness, response = play(folder, scripted_turns(name, text))
        assert results(response)[1] == text and text in harness.texts(response, written=False)[0]
        added = response.token_ids[~response.written]
        return added[added <= len(tokens)].tolist()

    assert added_control_tokens(" ".join(tokens)) == added_control_tokens("plain")


def test_a_call_without_a_valid_id_gets_a_new_one(tmp_path):
    turns = [mistral_listed_call("add", a=1, b=2), "[TOOL_CALLS] [{", "Done."]
    folder = write_tokenizer(tmp_path, "like_mistral_7b")
    harness, response = play(folder, [turn + "</s>" for turn in turns])
    result, error = harness.texts(response, written=False)
    assert result == "[TOOL_RESULTS] call00000: 3[/TOOL_RESULTS]"
    assert error.startswith("[TOOL_RESULTS] call00001: {'error': ")


@pytest.mark.slow
def test_gemmas_result_is_opened_once_however_the_model_ends_its_call(tmp_path):
    call = gemma_call("add", a=1, b=2)
    turns = [call + "<|tool_response>", call + "<turn|>", call + "<eos>", call + "STOP"]
    turns += ["<|tool_call>call:add{a:<|tool_response>", "Done.<turn|>"]
    folder = write_tokenizer(tmp_path, "gemma4_v5")
    harness, response = play(folder, turns, rollout={"stop": ("STOP",)})
    result = f"response:add{{value:{QUOTE}3{QUOTE}}}<tool_response|>"
    *added, error = harness.texts(response, written=False)
    assert added == [result] + ["<|tool_response>" + result] * 3
    assert error.startswith("response:") and "a value is missing" in error


@pytest.mark.slow
def test_gemmas_turn_is_closed_before_an_environments_reply(tmp_path):
    class Asking:
        def reset(self):
            self.replies = [None, "Sure?", "Sure?"]

        def respond(self, text):
            return self.replies.pop()

    turns = ["A.<turn|>", "B.<|tool_response>", "C.<turn|>"]
    folder = write_tokenizer(tmp_path, "gemma4_v5")
    harness, response = play(folder, turns, environment_factory=Asking)
    reply = "\n<|turn>user\nSure?<turn|>\n<|turn>model\n"
    assert harness.texts(response, written=False) == [reply, "<turn|>" + reply]


@pytest.mark.slow
def test_gemmas_template_may_open_the_thinking_after_a_result(tmp_path):
    yes, no = gemma_call("echo", text="yes"), gemma_call("echo", text="no")
    thinking = f"Not {no}\n<channel|>"
    turns = [f"<|channel>thought\n{thinking}{yes}", thinking + yes, f"{thinking}Done."]
    harness, response = play(
        write_tokenizer(tmp_path, "gemma4_v10"),
        [turn + "<|tool_response>" for turn in turns],
        prompt_format={"template_kwargs": {"enable_thinking": True}},
    )
    assert results(response) == ["yes", "yes"]
    assert harness.texts(response, written=False)[0].endswith("<|channel>thought\n")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mistral", "mistral_v2", "mistral_v3"])
def test_mistrals_first_templates_have_no_tools(tmp_path, name):
    with pytest.raises(RljaxError, match=r"any tools\. Set model\.template_file"):
        EpisodeHarness(write_tokenizer(tmp_path, name), [], tools=[add])
