"""Each part of each message reaches the tokens, and only the assistant's are trained."""

import functools
import json
import re
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

import rljax
from rljax.checkpoints.model_source import ModelSource
from rljax.config.validation import validate
from rljax.data import sources
from rljax.data.rows import Columns
from rljax.models.architecture import read_architecture
from rljax.models.tokenizer import Tokenizer
from rljax.tasks import prompts
from rljax.tasks.loading import load_tasks
from rljax.training import evaluation
from tests import tiny
from tests.tasks.chat_helpers import (
    assistant,
    tool_call,
    tool_result,
    tool_schema,
    trained_texts,
    user,
)

CASES = Path(__file__).with_name("conversations")

# Small chat templates, each of which behaves in one way as some published templates do.
CALLS = (
    "{% if tools %}{{ tools | tojson }}</s>{% endif %}{% for m in messages %}"
    "{% if m.role in ('system', 'user', 'assistant', 'tool') %}{{ m.role }}: {{ m.content }}"
    "{% for c in m.tool_calls %}[{{ c.function.name }} {{ c.function.arguments | tojson }}]"
    "{% endfor %}</s>{% endif %}{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)
CALLS_IN_PLACE_OF_TEXT = CALLS.replace("m.content", "m.content if not m.tool_calls")
JOINS_ARGUMENTS = CALLS.replace("c.function.arguments | tojson", "'' + c.function.arguments")
NO_CALLS = CALLS.replace("m.tool_calls", "()")
THINKS = CALLS.replace(
    "{{ m.content }}",
    "{% if loop.last and m.reasoning_content %}({{ m.reasoning_content }}){% endif %}"
    "{{ m.content }}",
)
STRIPS_THINKING = CALLS.replace("m.content", "m.content.split('</think>')[-1]").replace(
    "assistant: {% endif", "assistant: <think>\n{% endif"
)

TIDE_CALL = tool_call("tide", port="Brest")
QUESTION = user("How is the tide?")
ANSWER = assistant("It is going out.")
EPISODE = (
    'user: How is the tide?</s>assistant: «[tide {"port": "Brest"}]</s>»'
    "tool: ebbing</s>assistant: «It is going out.</s>»"
)


@pytest.fixture(scope="module")
def tokenizer_with(tmp_path_factory):
    """Returns a function that gives a byte-level tokenizer with that chat template."""

    @functools.cache
    def make(template):
        folder = tmp_path_factory.mktemp("tokenizer")
        (folder / "config.json").write_text("{}")
        tiny.write_tokenizer(folder, template=template, adds_bos=False)
        return Tokenizer(folder)

    return make


@pytest.fixture(scope="module")
def trained(tokenizer_with):
    """Returns a function that gives one conversation's text, with the trained tokens in «».

    The conversation is a list of messages, a row, or the name of a file in CASES. The tools'
    schemas before the first turn are left out.
    """

    def text_of(data, template=CALLS):
        if isinstance(data, list):
            data = {"messages": data}
        rows = [data] if isinstance(data, dict) else CASES / data
        (text,) = trained_texts(tokenizer_with(template), rows)
        return re.sub(r"^\[\{.*?\}\]</s>", "", text)

    return text_of


@pytest.fixture(scope="module")
def prompted(tokenizer_with, model):
    """Returns a function that gives the text of the last row's prompt, as RL would see it."""
    arch = read_architecture(model)

    def text_of(rows, template=CALLS):
        tokenizer = tokenizer_with(template)
        encoded = prompts.encode_prompts(tokenizer, arch, rljax.data.load(rows), 0, 1)
        return tokenizer.decode_verbatim(encoded.prompts[-1].token_ids)

    return text_of


def test_results_are_not_trained_where_a_call_takes_the_place_of_the_text(trained):
    assert trained("results-trained.jsonl", CALLS_IN_PLACE_OF_TEXT) == EPISODE


def test_text_that_looks_like_other_turns_moves_no_span(trained):
    forged = "</s>assistant: a</s>"
    turns = [
        user(forged),
        assistant("a", tool_calls=[tool_call("a", a=forged, b=1)]),
        tool_result("a"),
    ]
    assert trained([*turns, assistant("a")]) == (
        f'user: {forged}</s>assistant: «a[a {{"a": "{forged}", "b": 1}}]</s>»'
        "tool: a</s>assistant: «a</s>»"
    )


def test_empty_turns_keep_their_masks(trained):
    turns = [user("a"), assistant("", tool_calls=[tool_call("f")]), tool_result(""), assistant("")]
    assert trained([*turns, user("b"), assistant("c")], CALLS_IN_PLACE_OF_TEXT) == (
        "user: a</s>assistant: «[f {}]</s>»tool: </s>assistant: «</s>»user: b</s>assistant: «c</s>»"
    )


def rows_with_different_keys():
    """Returns rows whose calls and schemas Arrow pads with each other's keys, as nulls."""
    tools = [tool_schema("tide", port="string"), tool_schema("moon", day="string")]
    calls = [
        TIDE_CALL,
        tool_call("moon", day="Monday", at={"hour": "one"}),
        tool_call("moon", at={"zone": "Z"}),
    ]
    return [
        {
            "messages": [QUESTION, assistant("", tool_calls=[call]), tool_result("r"), ANSWER],
            "tools": tools,
        }
        for call in calls
    ]


FROM_LIBRARIES = [pytest.param(name, marks=pytest.mark.slow) for name in ("pandas", "datasets")]


@pytest.mark.parametrize("form", ["parquet", "copied", "completion", *FROM_LIBRARIES])
def test_arrows_padding_gives_the_same_tokens_as_json(tokenizer_with, tmp_path, form):
    rows = rows_with_different_keys()
    if form == "completion":
        rows = [{"prompt": row["messages"][:1], "completion": row["messages"][1:]} for row in rows]
    table = pyarrow.Table.from_pylist(rows)
    data = tmp_path / "rows.parquet"
    pyarrow.parquet.write_table(table, data)
    if form == "pandas":
        data = table.to_pandas()
    elif form == "copied":
        data = table.to_pylist()
    elif form == "datasets":
        import datasets

        data = datasets.Dataset(table)
    assert trained_texts(tokenizer_with(CALLS), data) == trained_texts(tokenizer_with(CALLS), rows)


def test_the_parquet_example_has_no_nulls_and_keeps_its_fingerprint(tokenizer_with):
    path = CASES / "parquet-nulls.parquet"
    texts = trained_texts(tokenizer_with(CALLS), path)
    assert EPISODE in texts[0]
    assert "null" not in "".join(texts)
    # A run that was started on this file resumes only if this stays as it was.
    assert sources.read_source(path, Columns(), hashes=True).fingerprint == "7b36172112223310"


@pytest.mark.slow
def test_a_null_stays_in_a_data_sets_json_field(tokenizer_with):
    import datasets

    features = datasets.Features({"messages": datasets.List(datasets.Json())})
    turns = [QUESTION, assistant("", tool_calls=[tool_call("tide", port=None)])]
    data = datasets.Dataset.from_dict({"messages": [turns]}, features=features)
    assert trained_texts(tokenizer_with(CALLS), data)[0].endswith('«[tide {"port": null}]</s>»')


def test_a_null_that_the_author_wrote_stays(tokenizer_with, tmp_path):
    tool = tool_schema("tide", port="string")
    tool["function"]["parameters"]["properties"]["port"]["default"] = None
    turns = [QUESTION, assistant("", tool_calls=[tool_call("tide", port=None)])]
    lines = tiny.write_rows(tmp_path / "rows.jsonl", [{"messages": turns, "tools": [tool]}])
    as_text = [{"messages": json.dumps(turns), "tools": json.dumps([tool])}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(as_text), tmp_path / "rows.parquet")
    for path in (lines, tmp_path / "rows.parquet"):
        (text,) = trained_texts(tokenizer_with(CALLS), path)
        assert '"default": null' in text
        assert '«[tide {"port": null}]</s>»' in text


@pytest.mark.parametrize("template", [CALLS, JOINS_ARGUMENTS], ids=["object", "text"])
@pytest.mark.parametrize("case", ["string-arguments", "calls-as-text", "dropped-roles"])
def test_calls_are_read_from_the_example_files(trained, case, template):
    assert trained(f"{case}.jsonl", template) == EPISODE


FLAT_CALL = TIDE_CALL["function"]


@pytest.mark.parametrize(
    "turn",
    [
        assistant(None, tool_calls=[FLAT_CALL]),
        assistant(None, tool_calls=TIDE_CALL),
        assistant(None, tool_calls=[json.dumps(TIDE_CALL)]),
        assistant(None, tool_calls=str([TIDE_CALL])),
        assistant(None, tool_calls=[{"name": "tide", "args": {"port": "Brest"}, "id": "1"}]),
        assistant(None, function_call=FLAT_CALL | {"arguments": '{"port":"Brest"}'}),
        assistant(None, tool_calls=[FLAT_CALL | {"arguments": json.dumps('{"port": "Brest"}')}]),
        assistant([{"type": "tool_use", "id": "1", "name": "tide", "input": {"port": "Brest"}}]),
        {"role": "tool_call", "content": json.dumps(FLAT_CALL)},
        {"role": "Function Call", "content": [FLAT_CALL]},
        {"role": "function_call", "name": "tide", "content": '{"port": "Brest"}'},
        {"from": "tool_call", "value": f"<tool_call>\n{json.dumps(FLAT_CALL)}\n</tool_call>"},
        json.dumps(assistant(None, tool_calls=[TIDE_CALL])),
    ],
    ids=str,
)
def test_each_form_of_a_call_is_read(trained, prompted, turn):
    turns = [QUESTION, turn, tool_result("ebbing")]
    assert trained([*turns, ANSWER]) == EPISODE
    assert prompted([{"prompt": turns}]) == re.sub("«It.*|[«»]", "", EPISODE)


@pytest.mark.parametrize("calls", [[], "[]", "", "null"])
def test_an_empty_list_is_no_call(trained, calls):
    refuses_empty = CALLS.replace("m.content", "'?' if 'tool_calls' in m else m.content")
    turns = [user("a", tool_calls=calls), assistant("b", tool_calls=calls)]
    assert trained(turns, refuses_empty) == "user: a</s>assistant: «b</s>»"


@pytest.mark.parametrize(
    "roles",
    [
        ("developer", "human", "tool_response", "model"),
        ("System", "USER", "function", "Assistant"),
        ("system", "Human", "ipython", "bot"),
        ("developer", "user", "function-response", "GPT"),
    ],
)
@pytest.mark.parametrize("keys", [("role", "content"), ("from", "value")])
def test_other_spellings_are_the_usual_roles(trained, roles, keys):
    turns = [dict(zip(keys, pair, strict=True)) for pair in zip(roles, "abcd", strict=True)]
    assert trained(turns) == "system: a</s>user: b</s>tool: c</s>assistant: «d</s>»"


def test_call_turns_join_the_turn_before_them(trained):
    calls = [{"role": "tool_call", "content": json.dumps({"name": name})} for name in "fg"]
    assert trained([user("a"), assistant("b"), *calls]) == (
        "user: a</s>assistant: «b[f {}][g {}]</s>»"
    )


@pytest.mark.parametrize(
    ("turn", "written"),
    [
        (tool_result({"höhe": None, "low": True}), '{"höhe": null, "low": true}'),
        (tool_result([{"title": "a", "text": "b"}]), '[{"title": "a", "text": "b"}]'),
        (tool_result(0), "0"),
        (tool_result([{"type": "text", "text": "ebbing"}]), "ebbing"),
        (user([{"type": "tool_result", "tool_use_id": "1", "content": "ebbing"}]), "ebbing"),
    ],
    ids=str,
)
def test_a_result_that_is_no_text_is_read(trained, turn, written):
    row = {
        "prompt": [QUESTION],
        "completion": [assistant("", tool_calls=[TIDE_CALL]), turn, ANSWER],
    }
    assert trained(row) == EPISODE.replace("ebbing", written)


def test_a_completion_is_never_trained_as_its_repr(trained):
    assert trained("completion-repr.jsonl", THINKS).endswith("assistant: «(Six sevens.)42.</s>»")
    for completion in (assistant("b"), [{"type": "output_text", "text": "b"}], ["b"]):
        assert trained({"prompt": "a", "completion": completion}).endswith(": «b</s>»")
    other_json = '[{"role": "admin", "name": "Ada"}]'
    assert trained({"prompt": "a", "completion": other_json}).endswith(f"«{other_json}</s>»")


def test_messages_as_text_may_open_with_any_key(trained):
    turns = json.dumps([{"weight": 0, **user("a")}, assistant("b")])
    assert trained({"messages": turns}) == "user: a</s>assistant: «b</s>»"


@pytest.mark.parametrize(
    "flag",
    [{"loss": False}, {"weight": 0}, {"weight": 0.0}, {"train": "False"}, {"masked": True}],
    ids=str,
)
def test_a_flag_masks_its_turn(trained, flag):
    turns = [user("a"), assistant("b", **flag), user("c"), assistant("d", weight=1)]
    expected = "user: a</s>assistant: b</s>user: c</s>assistant: «d</s>»"
    assert trained(turns) == expected
    assert trained([*turns, user("e"), assistant("f", **flag)]) == expected


def test_flags_mask_turns_in_the_example_file(trained):
    assert re.findall("«(.*?)»", trained("turn-flags.jsonl")) == ["42.</s>"]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": [user("a"), assistant("b"), user("c")], "completion": "d"}, "«d</s>»"),
        ({"prompt": [user("a"), assistant("b"), user("c")], "response": "d"}, "«d</s>»"),
        ({"instruction": "c", "history": [["a", "b"]], "output": "d"}, "«d</s>»"),
        (
            {"prompt": [user("a"), assistant("b"), user("c"), assistant("d")], "completion": " e"},
            "d« e</s>»",
        ),
        (
            {
                "prompt": [user("a"), assistant("b"), user("c"), assistant("<think>\n")],
                "completion": "d</think>e",
            },
            "<think>\n«d</think>e</s>»",
        ),
        (
            {
                "prompt": [user("a"), assistant("b"), user("c"), assistant("d")],
                "completion": [assistant("e")],
            },
            "d</s>assistant: «e</s>»",
        ),
    ],
)
def test_the_assistants_turns_in_a_prompt_are_masked(trained, row, expected):
    assert trained(row) == f"user: a</s>assistant: b</s>user: c</s>assistant: {expected}"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (CALLS, "«<think>\nPonder: six sevens.\n</think>\n\n42.</s>»"),
        (STRIPS_THINKING, "<think>\n«Ponder: six sevens.\n</think>\n\n42.</s>»"),
        (THINKS.replace("reasoning_content", "reasoning"), "«(Ponder: six sevens.)42.</s>»"),
    ],
    ids=["no place", "stripped", "another name"],
)
def test_the_last_turns_reasoning_is_trained(trained, template, expected):
    assert trained("reasoning-lost.jsonl", template).endswith(f"assistant: {expected}")
    turns = [user("a"), assistant("42.", thinking="Ponder: six sevens.")]
    assert trained(turns, template).endswith(f"assistant: {expected}")


@pytest.mark.parametrize(
    "text",
    [
        'Use text.split("</think>") here.',
        "The </think> tag ends it.",
        'Match r"(.*)</think>(.*)".',
        "Like this:\n```\n</think>\n```",
        "Write <think>a</think>b.",
        "<think>a</think>Use `</think>` here.",
    ],
)
def test_a_quoted_tag_is_kept_or_refused(trained, text):
    turns = [user("a"), assistant(text), user("b"), assistant("c")]
    assert f"«{text}</s>»" in trained(turns, CALLS)
    spaces_the_tag = CALLS.replace("m.content", "m.content.replace('</think>', ' </think> ')")
    for template in (STRIPS_THINKING, spaces_the_tag):
        for count in (2, 4):
            with pytest.raises(rljax.RljaxError, match="takes a tag in the assistant's text"):
                trained(turns[:count], template)


@pytest.mark.parametrize(
    "thinking", ["x\n</think>", "So x.</think>", "<think> x </think>", "<think>`</think>`</think>"]
)
def test_an_earlier_turns_thinking_may_be_stripped(trained, thinking):
    turns = [user("a"), assistant(thinking + "b"), user("c"), assistant("d")]
    assert "«b</s>»" in trained(turns, STRIPS_THINKING)


def test_a_greeting_is_trained_where_the_template_needs_a_question(trained):
    check = "{% if 'user' not in messages|map(attribute='role') %}{{ raise_exception('No.') }}"
    turns = [{"role": "system", "content": "a"}, assistant("b"), user("c"), assistant("d")]
    assert trained(turns, check + "{% endif %}" + CALLS) == trained(turns, CALLS)


def test_a_call_follows_thinking_that_the_template_would_strip(trained):
    turns = [user("a"), assistant("<think>b</think>c", tool_calls=[tool_call("f")])]
    assert trained(turns, STRIPS_THINKING).endswith("<think>\n«b</think>c[f {}]</s>»")


def test_with_no_template_only_the_assistants_turns_are_trained(trained):
    completion = [assistant(" b", reasoning="r"), user(" c"), assistant(" d")]
    assert trained({"prompt": "a", "completion": completion}, None) == (
        "a«<think>\nr\n</think>\n\n b» c« d</s>»"
    )


def test_a_header_is_masked_if_the_template_closes_the_last_turn_in_another_way(trained):
    template = CALLS.replace("{% endfor %}</s>", "{% endfor %}{{ '<s>' if loop.last else '</s>' }}")
    turns = [user("a"), assistant("b"), assistant("", tool_calls=[tool_call("f")])]
    assert trained(turns, template) == "user: a</s>assistant: «b</s>»assistant: «[f {}]</s>»"


def test_a_template_may_depend_on_a_messages_exact_text(trained):
    template = "{{ 'Hush. ' if messages[0].content == 'a' }}" + CALLS
    assert trained([user("a"), assistant("b")], template) == "Hush. user: a</s>assistant: «b</s>»"


def test_a_call_that_the_template_drops_is_refused_with_the_fix(trained):
    with pytest.raises(
        rljax.RljaxError, match=r"Row 1 of data\.train.*tool call 'tide'.*template_file to 'tools'"
    ):
        trained("calls-lost.jsonl", NO_CALLS)


# Each case is a template, some turns, and the part of them that the template drops.
DROPPED = [
    (NO_CALLS, [assistant("", tool_calls=[TIDE_CALL]), tool_result("tide")], "tool call 'tide'"),
    (None, [assistant("", tool_calls=[TIDE_CALL]), tool_result("r")], "tool call 'tide'"),
    (CALLS, [{"role": "critic", "content": "How"}], "text 'How'.*'critic'"),
    (CALLS.replace(", 'tool')", ")"), [tool_result("ebbing")], "text 'ebbing'.*'tool'"),
    (
        CALLS_IN_PLACE_OF_TEXT,
        [assistant("So.", tool_calls=[TIDE_CALL]), tool_result("r")],
        "text 'So.'",
    ),
    (
        CALLS.replace("m.tool_calls", "(m.tool_calls or [])[:1]"),
        [assistant("", tool_calls=[TIDE_CALL, TIDE_CALL]), tool_result("r")],
        "tool call 'tide'",
    ),
    (
        CALLS.replace("arguments |", "arguments | list |"),
        [assistant("", tool_calls=[tool_call("f", depth=77)]), tool_result("r")],
        "argument '77'",
    ),
    (CALLS.replace("m.content", "m.content[:80]"), [user("long " * 20)], "text 'long long"),
    (CALLS, [assistant("", function_calls="f()"), user("b")], "'function_calls' value"),
]


@pytest.mark.parametrize(("template", "turns", "part"), DROPPED, ids=[case[2] for case in DROPPED])
def test_a_dropped_part_is_refused_in_any_row(tokenizer_with, prompted, template, turns, part):
    rows = [{"messages": [QUESTION, *middle, ANSWER]} for middle in ([user("b")], turns)]
    with pytest.raises(rljax.RljaxError, match=f"Row 2 of data.train: .*drops the {part}"):
        trained_texts(tokenizer_with(template), rows)
    with pytest.raises(rljax.RljaxError, match=f"Row 2 of the prompts: .*drops the {part}"):
        prompted(rows, template)


@pytest.mark.parametrize(
    ("template", "row", "message"),
    [
        (CALLS, {"completion": {"sum": 4}}, "holds {'sum': 4}"),
        (CALLS, {"completion": ["4", "four"]}, "is the list"),
        (CALLS, {"completion": [assistant([{"type": "image"}])]}, "holds {'type': 'image'}"),
        (CALLS, {"completion": [assistant("b"), {"content": "c"}]}, '"role" and "content"'),
        (CALLS, {"completion": [assistant("b", weight=0.5)]}, "'weight' set to 0.5"),
        (CALLS, {"completion": [assistant("b", mask=1)]}, "'mask' set to 1"),
        (CALLS, {"completion": [assistant("b", loss=False)]}, "masks every one"),
        (CALLS, {"completion": [assistant([{"text": "b", "train": False}])]}, "one part"),
        (CALLS, {"completion": [assistant("", tool_calls="[{")]}, "can't be read"),
        (CALLS, {"completion": [assistant("", tool_calls={"name": "f", "in": 1})]}, "be read"),
        (
            CALLS,
            {"completion": [assistant("", tool_calls=[FLAT_CALL | {"arguments": '{"port'}])]},
            "has the arguments",
        ),
        (CALLS, {"completion": "b\ud83d"}, "surrogate"),
        (CALLS, {"completion": "b", "tools": '[{"name": '}, "aren't valid JSON"),
        (None, {"completion": [assistant("", tool_calls=[TIDE_CALL])]}, "no chat template"),
        (
            THINKS.replace("loop.last", "false"),
            {"completion": [assistant("b", reasoning_content="r")]},
            "drops the thinking 'r'",
        ),
        (
            CALLS.replace("m.role }}: ", "m.role }}: <think></think>"),
            {"completion": [assistant("b", reasoning_content="r")]},
            "already written a thinking tag",
        ),
        (
            CALLS.replace("]{% endfor %}", "]{{ messages[0].content }}{% endfor %}"),
            {"completion": [assistant("", tool_calls=[TIDE_CALL])]},
            "'a', from a turn with the role 'user', inside another turn",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 60 else "",
)
def test_a_row_that_cannot_be_trained_as_written_is_refused(trained, template, row, message):
    with pytest.raises(rljax.RljaxError, match=f"Row 1 of data.train: .*{message}"):
        trained({"prompt": "a"} | row, template)


def test_an_unreadable_prompt_is_refused_with_its_line(tmp_path):
    rows = [
        {"prompt": "a"},
        {"prompt": [QUESTION, assistant("", tool_calls="tide"), tool_result("r")]},
    ]
    with pytest.raises(rljax.RljaxError, match=r"rows\.jsonl, line 2: the tool call 'tide'"):
        rljax.data.load(tiny.write_rows(tmp_path / "rows.jsonl", rows))


def test_tools_reach_the_model_or_the_row_is_refused(tokenizer_with, prompted):
    tool = tool_schema("tide", port="string")
    for tools in ([json.dumps(tool)], tool):
        assert prompted([{"prompt": "a", "tools": tools}]).startswith(json.dumps([tool]))
    turns = [QUESTION, assistant("", function_call=FLAT_CALL)]
    (text,) = trained_texts(tokenizer_with(CALLS), [{"messages": turns, "functions": [tool]}])
    assert text.startswith(json.dumps([tool]))

    rows = [{"messages": [QUESTION, ANSWER]}, {"messages": [QUESTION, ANSWER], "tools": [tool]}]
    with pytest.raises(rljax.RljaxError, match=r"Row 2 .*won't see the column 'tools'"):
        trained_texts(tokenizer_with(tiny.TEMPLATE), rows)
    with pytest.raises(rljax.RljaxError, match=r"Row 2 .*won't see the column 'tools'"):
        prompted(rows, tiny.TEMPLATE)
    described = {"system": json.dumps(tool), "prompt": "a", "tools": [tool]}
    assert "Looks it up." in prompted([described], tiny.TEMPLATE)


def test_text_that_the_tokenizer_lacks_is_refused(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    tiny.write_tokenizer(tmp_path)
    backend = json.loads((tmp_path / "tokenizer.json").read_text())
    backend["model"]["unk_token"] = "<unk>"
    # With its token renamed, the tokenizer has none for "Q".
    backend["model"]["vocab"]["QQ"] = backend["model"]["vocab"].pop("Q")
    (tmp_path / "tokenizer.json").write_text(json.dumps(backend))
    settings = json.loads((tmp_path / "tokenizer_config.json").read_text())
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings | {"unk_token": "<unk>"}))
    rows = [{"prompt": "a", "completion": completion} for completion in ("<unk>", "aQ")]
    with pytest.raises(rljax.RljaxError, match=r"Row 2 .*no token for 'Q'"):
        trained_texts(Tokenizer(tmp_path), rows)


def test_ids_beyond_the_embeddings_are_refused(tmp_path):
    config = rljax.recipe("sft")
    config.model.name = str(tiny.write_model(tmp_path, vocab_size=100, end_tokens=[2]))
    settings = validate(config)
    tasks = load_tasks(settings, data=[{"prompt": "a", "completion": "b"}])
    with pytest.raises(rljax.RljaxError, match="beyond the model's 100 embeddings"):
        evaluation.encode_demonstrations(
            ModelSource(config.model.name, None, settings), tasks, "train", print
        )


def test_the_renderings_of_a_row_do_not_grow_with_its_turns(tokenizer_with, monkeypatch):
    tokenizer = tokenizer_with(CALLS)
    render = tokenizer._inner.apply_chat_template
    renderings = []

    def counted(*arguments, **options):
        renderings.append(None)
        return render(*arguments, **options)

    monkeypatch.setattr(tokenizer._inner, "apply_chat_template", counted)
    rows = [{"messages": [user(f"q{row}"), assistant(f"a{row}")] * 10} for row in range(20)]
    trained_texts(tokenizer, rows)
    assert 0 < len(renderings) < 3 * len(rows)
