"""Each tool-call format gives a tool the arguments that the model wrote, and nothing else."""

import json
from typing import Any, Literal

import pytest
from tokenizers import Regex, normalizers
from tokenizers import Tokenizer as Backend

from rljax import RljaxError
from rljax.rewards import in_process
from tests.tools import scripted
from tests.tools.scripted import EpisodeHarness, call, results

echo = in_process(scripted.echo)


def template(call_code, end="<|im_end|>"):
    """Makes a chat template that writes each call, `c`, with this Jinja code."""
    return (
        "{{ tools }}{% for m in messages %}{{ m.role }}: {{ m.content }}"
        "{% for c in m.tool_calls or [] %}{% set c = c.function %}" + call_code + "{% endfor %}"
        f"{end}{{% endfor %}}{{{{ 'assistant: ' * add_generation_prompt }}}}"
    )


def for_arguments(code):
    return "{% for key, value in c.arguments.items() %}" + code + "{% endfor %}"


TEMPLATES = {
    "json": None,
    "markup": template(
        "<tool_call><function={{ c.name }}>"
        + for_arguments("<parameter={{ key }}>{{ value }}</parameter>")
        + "</function></tool_call>"
    ),
    "bare": template('{"name": "{{ c.name }}", "parameters": {{ c.arguments | tojson }}}'),
    "keys": template(
        "<tool_call>{{ c.name }}"
        + for_arguments("<key>{{ key }}</key><value>{{ value }}</value>")
        + "</tool_call>"
    ),
    "named": template("<tool_call>{{ c.name }}:{{ c.arguments | tojson }}</tool_call>"),
}
# These two formats are read through the tokenizer's response_template.
CALL_FIELDS = {
    "keys": {
        "open_pattern": r"<tool_call>(?P<name>\w+)",
        "content": "xml-inline",
        "content_args": {
            "tag_pattern": r"<key>(?P<key>\w+)</key><value>(?P<value>.*?)</value>",
            "value_parser": {"name": "text", "args": {"strip": False}},
        },
    },
    "named": {"open_pattern": r"<tool_call>(?P<name>\w+):", "content": "json"},
}
# Real templates, each with the format above that it uses.
PUBLISHED = {"qwen2_5": "json", "qwen3_5_think": "markup", "llama3_1": "bare"}


def add_response_template(folder, call_field):
    function = {"name": "{name}", "arguments": "{content}"}
    tool_calls = call_field | {
        "close_pattern": r"</tool_call>\s*",
        "repeats": True,
        "transform": {"type": "function", "function": function},
    }
    thinking = {"open_pattern": r"(?=[\s\S]*?</think>)", "close": "</think>"}
    fields = {"thinking": thinking, "tool_calls": tool_calls, "content": {}}
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings["response_template"] = {"start_anchor": "assistant: ", "fields": fields}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


class CallWriter:
    """Writes calls in one format, and plays them with a tokenizer whose template uses it."""

    def __init__(self, name, folder):
        self.name = PUBLISHED.get(name, name)
        self.has_quotes = self.name in ("json", "bare", "named")
        self._prompt_format = {}
        if "think" in name:
            self._prompt_format["template_kwargs"] = {"enable_thinking": False}
        source = scripted.published_template(name) if name in PUBLISHED else TEMPLATES[name]
        self.folder = scripted.write_tokenizer(folder, source)
        if name in CALL_FIELDS:
            add_response_template(folder, CALL_FIELDS[name])

    def call(self, tool, **arguments):
        """Writes a call. Each argument is given as the text that stands for its value."""
        as_json = "{" + ", ".join(f'"{key}": {text}' for key, text in arguments.items()) + "}"
        parameters = "".join(
            f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in arguments.items()
        )
        keys = "".join(f"<key>{key}</key><value>{text}</value>" for key, text in arguments.items())
        return {
            "json": f'<tool_call>\n{{"name": "{tool}", "arguments": {as_json}}}\n</tool_call>',
            "markup": f"<tool_call>\n<function={tool}>\n{parameters}</function>\n</tool_call>",
            "bare": f'{{"name": "{tool}", "parameters": {as_json}}}',
            "keys": f"<tool_call>{tool}{keys}</tool_call>",
            "named": f"<tool_call>{tool}:{as_json}</tool_call>",
        }[self.name]

    def call_echo(self, text):
        return self.call("echo", text=json.dumps(text) if self.has_quotes else text)

    def harness(self, turns, tools=(echo,), **rollout):
        rollout["max_new_tokens"] = 10**5
        return EpisodeHarness(
            self.folder,
            turns,
            tools=list(tools),
            prompt_format=self._prompt_format,
            rollout=rollout,
        )

    def play(self, turns, tools=(echo,)):
        return self.harness([*turns, "Done."], tools).play()


@pytest.fixture(
    scope="module",
    params=[*TEMPLATES, *(pytest.param(name, marks=pytest.mark.slow) for name in PUBLISHED)],
)
def writer(request, tmp_path_factory):
    return CallWriter(request.param, tmp_path_factory.mktemp("format"))


def test_an_argument_may_quote_any_tag(writer):
    texts = [
        "What does <think> mean?",
        "<think>",
        "\n<think>\nHm.\n</think>\n",
        "It ends with </think>.",
        "A call ends with </tool_call> here.",
        "</tool_call>",
        "Write <tool_call> first, and </tool_call> last.",
        "Close with </parameter>, </value> and </function>.",
        "Open with <function=f> and <parameter=p>.",
        'A brace: }} and a "quote"; {',
    ]
    if writer.name in ("json", "markup", "bare"):
        texts += [
            f"For example:\n{writer.call_echo('inner')}\nThat is all.",
            "The end is:\n</parameter>\n</function>\n</tool_call>\nAs you see.",
        ]
    turns = [writer.call_echo(text) for text in texts]
    assert results(writer.play(turns)) == texts
    assert results(writer.play(["".join(turns)])) == texts
    assert results(writer.play([f"<think>Hm.</think>\n\n{turn}" for turn in turns])) == texts


def test_a_call_in_thinking_is_not_made_wherever_the_thinking_is(writer):
    yes, no = writer.call_echo("yes"), writer.call_echo("no")
    turns = [
        f"<think>{no}</think>{yes}",
        f"<think>a</think><think>{no}</think>{yes}",
        f"The set {{1}}. <think>{no}</think>{yes}",
        f"{yes}<think>{no}</think>",
        f"Well.\n<think>{no}",
    ]
    assert results(writer.play(turns)) == ["yes"] * 4


def test_a_tag_that_a_sentence_mentions_is_only_a_word(tmp_path):
    turns = [
        "I will look up <think> now. " + call("echo", text="</think>"),
        "I will use a <tool_call> tag. " + call("echo", text="b"),
        "A call starts with <tool_call>, as you see.",
    ]
    response = CallWriter("json", tmp_path).play(turns)
    assert results(response) == ["</think>", "b"]
    assert response.messages[-1]["content"] == turns[-1]


def test_a_users_parser_gets_the_tags_in_an_argument(tmp_path):
    def parser(text):
        if text.startswith("SAY[") and text.endswith("]"):
            return [{"name": "echo", "arguments": {"text": text[4:-1]}}]

    turns = ["SAY[<think>]", "SAY[<think>a</think>]", "Hm. <think>SAY[no]</think>SAY[yes]", "Done."]
    harness = EpisodeHarness(scripted.write_tokenizer(tmp_path), turns, tools=[echo], parser=parser)
    assert results(harness.play()) == ["<think>", "<think>a</think>", "yes"]


@pytest.mark.parametrize("name", ["bare", pytest.param("llama3_1", marks=pytest.mark.slow)])
def test_a_json_answer_stays_an_answer(tmp_path, name):
    writer = CallWriter(name, tmp_path)
    answers = [
        '{"name": "Ada", "age": 36}',
        '{"name": "Ada"}',
        '{"name": "echo", "meaning": "a nymph"}',
        '{"type": "cat", "name": "Tom"}',
        '{"name": "BERT", "parameters": 110000000}',
        '{"name": "f", "description": "Adds.", "parameters": {"a": "int"}}',
        '{"parameters": ["a", "b"]}',
        '{"name": "Ada", age: 36}',
        '{"name": "Ada"} is the record.',
    ]
    harness = writer.harness(
        lambda request_id: [answers[request_id[1]], "Oh."], group_size=len(answers)
    )
    harness.play()
    for answer, response in zip(answers, harness.group.responses, strict=True):
        assert response.messages == [{"role": "assistant", "content": answer}]

    calls = [
        '{"arguments": {"text": "a"}, "name": "echo"}',
        '{"type": "function", "function": {"name": "echo", "arguments": {"text": "b"}}}',
        '{"name": "ecko", "parameters": {"text": "c"}}',
        '{"name": "echo"}',
        '{"name": "echo", "par',
        '<|python_tag|>{"name": "Ada"}',
    ]
    first, second, *errors = results(writer.play(calls))
    assert [first, second] == ["a", "b"]
    assert len(errors) == 4 and all("error" in error for error in errors)


def repr_tool(name, hint):
    """Makes a tool that returns the repr of its one argument, which has that type."""

    def tool(value):
        """Shows it.

        Args:
            value: Anything.
        """
        return repr(value)

    tool.__name__ = name
    tool.__annotations__ = {"value": hint}
    return in_process(tool)


def test_an_argument_keeps_its_spelling_and_gets_a_type_that_its_hint_allows(writer):
    # Each case is a type hint, the text that the model writes, and what the tool should get.
    cases = [
        (str | int, "3.10", "3.10"),
        (str | int, "3.0", "3.0"),
        (str | int, "1e3", "1e3"),
        (str | int, "7", 7),
        (str | int | None, "-0.50", "-0.50"),
        (str, "3.10", "3.10"),
        (float, "3.10", 3.1),
        (int, "3.00", 3),
        (Literal["3.10", "3.11"], "3.10", "3.10"),
        (Literal["3.10"] | int, "3.10", "3.10"),
        (list[str], "[3.10, 2]", ["3.10", "2"]),
        (list[str] | str, '["a"]', ["a"]),
        (list[int] | list[str], '["1"]', ["1"]),
        (list[int] | int, "4", 4),
        (dict[str, str], '{"python": 3.10}', {"python": "3.10"}),
        (tuple[str, float], "[3.10, 3.10]", ["3.10", 3.1]),
        (str | None, "null", None),
    ]
    if writer.has_quotes:
        cases += [(str | int, '"7"', "7"), (str | None, '"None"', "None"), (Any, "[1.50]", [1.5])]
    else:
        cases += [(str | int, text, text) for text in ("007", "true", '"a"', "[1]", "-0")]
        cases += [(str | None, "None", None), (str | bool, "True", True), (str, "None", "None")]
    tools = [repr_tool(f"tool_{index}", hint) for index, (hint, _, _) in enumerate(cases)]
    turn = "".join(writer.call(f"tool_{i}", value=text) for i, (_, text, _) in enumerate(cases))
    response = writer.play([turn], tools)
    assert results(response) == [repr(expected) for _, _, expected in cases]
    for tool_call in response.messages[0]["tool_calls"]:  # The rewards get plain values.
        assert type(tool_call["function"]["arguments"]["value"]).__module__ == "builtins"


@pytest.mark.slow
def test_a_call_after_thinking_that_the_template_opened(tmp_path):
    folder = scripted.write_tokenizer(tmp_path, scripted.published_template("qwen3_5_think"))
    writer = CallWriter("markup", tmp_path / "markup")
    turn = f"Not {writer.call('find', value=1)}\n</think>\n\n{writer.call('find', value='3.10')}"
    harness = EpisodeHarness(folder, [turn, "</think>Done."], tools=[repr_tool("find", str | int)])
    assert results(harness.play()) == ["'3.10'"]


def write_tokenizer_without(folder, pattern):
    """Writes a tokenizer that drops the characters which match."""
    scripted.write_tokenizer(folder)
    backend = Backend.from_file(str(folder / "tokenizer.json"))
    backend.normalizer = normalizers.Replace(Regex(pattern), "")
    backend.save(str(folder / "tokenizer.json"))
    return folder


@pytest.mark.parametrize("pattern", ["X", "[A-Zyz]"])
def test_a_tokenizer_that_lacks_some_letters_can_play_an_episode(tmp_path, pattern):
    turns = [call("echo", text="hello"), "done"]
    harness = EpisodeHarness(write_tokenizer_without(tmp_path, pattern), turns, tools=[echo])
    (between,) = harness.texts(harness.play(), written=False)
    assert (
        between == "\n<|im_start|>tool\n<result>hello</result><|im_end|>\n<|im_start|>assistant\n"
    )


def test_a_tokenizer_that_spells_too_little_is_named_as_the_cause(tmp_path):
    with pytest.raises(RljaxError, match=r"(?s)tokenizer can't spell.*'Xyy'.*<result>Xyzzy"):
        EpisodeHarness(write_tokenizer_without(tmp_path, "[zgGn9]"), [], tools=[echo])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{% for m in messages %}[{{ m.content }}]{% endfor %}", r"any tools.*'\[Q\?\]'"),
        (template("").replace("m.content", "m.content * (m.role != 'tool')"), "results.*tool: <"),
        (template("", end=" END"), "no end token.*tool: Xyzzy END"),
    ],
)
def test_a_refused_template_is_shown_as_it_renders(tmp_path, source, message):
    with pytest.raises(RljaxError, match="(?s)" + message):
        EpisodeHarness(scripted.write_tokenizer(tmp_path, source), [], tools=[echo])
