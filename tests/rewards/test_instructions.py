"""The IFEval reward."""

import json

import pytest

from rljax.errors import RljaxError
from rljax.rewards.instructions import CHECKS, check_instructions, ifeval

ENGLISH = "The weather is fine today, so we will walk to the market."
GERMAN = "Das Wetter ist heute schön, deshalb gehen wir zu Fuß zum Markt."

# An instruction, its arguments, responses that follow it and responses that don't.
CASES = [
    (
        "change_case:capital_word_frequency",
        {"capital_relation": "at least", "capital_frequency": 2},
        ["A BIG dog", "NASA's NEW plan"],
        ["a WELL-KNOWN Dog, 42", "DON'T go"],
    ),
    ("change_case:english_capital", {}, [ENGLISH.upper()], [ENGLISH, GERMAN.upper()]),
    ("change_case:english_lowercase", {}, [ENGLISH.lower()], [ENGLISH, GERMAN.lower()]),
    ("combination:repeat_prompt", {"prompt_to_repeat": "Say hi."}, ["say hi. Hi"], ["Ok. Say hi."]),
    (
        "combination:two_responses",
        {},
        ["a\n******\nb"],
        ["a", "a******a", "a******b******c", "a****** ******b"],
    ),
    ("detectable_content:number_placeholders", {"num_placeholders": 2}, ["[a] [b]"], ["[a] [b"]),
    (
        "detectable_content:postscript",
        {"postscript_marker": "P.P.S"},
        ["Bye\nP.P.S. Call", "Bye\np. p. s call"],
        ["Bye\nP.S. Call", "pipes"],
    ),
    ("detectable_format:constrained_response", {}, ["Well. My answer is no."], ["No."]),
    (
        "detectable_format:json_format",
        {},
        ['{"a": 1}', "```JSON\n[1]\n```"],
        ['Here: {"a": 1}', "[" * 100_000],
    ),
    (
        "detectable_format:multiple_sections",
        {"section_spliter": "Day", "num_sections": 2},
        ["Day 1 go. Day 2 rest."],
        ["Day 1 go. Day two rest."],
    ),
    (
        "detectable_format:number_bullet_lists",
        {"num_bullets": 2},
        ["**Title**\n* a\n  - b"],
        ["* a", "* a\n* b\n* c"],
    ),
    (
        "detectable_format:number_highlighted_sections",
        {"num_highlights": 2},
        ["*a* and **b**"],
        ["**a** and * *", "* a\n* b\n* c\n* d"],
    ),
    ("detectable_format:title", {}, ["<<Joy>>\ntext"], ["<< >>", "<<a\nb>>"]),
    ("keywords:existence", {"keywords": ["c++", "cat"]}, ["Cats like C++"], ["cats like C"]),
    ("keywords:forbidden_words", {"forbidden_words": ["rock"]}, ["rocket"], ["a Rock."]),
    (
        "keywords:frequency",
        {"keyword": "go", "relation": "less than", "frequency": 2},
        ["go on"],
        ["Go, go"],
    ),
    (
        "keywords:letter_frequency",
        {"letter": "#", "let_relation": "at least", "let_frequency": 2},
        ["#a #b"],
        ["#a"],
    ),
    ("language:response_language", {"language": "de"}, [GERMAN], [ENGLISH, "123"]),
    (
        "length_constraints:nth_paragraph_first_word",
        {"num_paragraphs": 2, "nth_paragraph": 2, "first_word": "elm"},
        ['One.\n\n"Elm," I said.'],
        ["Elm.\n\nOak.", "One.\n\nElms.", "One.\n\nElm.\n\nThree."],
    ),
    (
        "length_constraints:number_paragraphs",
        {"num_paragraphs": 2},
        ["a\n***\nb", "a *** b ***"],
        ["a\n\nb", "a *** *** b"],
    ),
    (
        "length_constraints:number_sentences",
        {"relation": "less than", "num_sentences": 3},
        ["Dr. J. Lee paid 3.50 dollars. Why?!", "1. Go home.\n2. Sleep."],
        ['He said "Go." So did I. And then', "Yes! No? Maybe."],
    ),
    (
        "length_constraints:number_words",
        {"relation": "at least", "num_words": 3},
        ["one two three"],
        ["one - two"],
    ),
    ("punctuation:no_comma", {}, ["a b"], ["a, b", " \n"]),
    ("startend:end_checker", {"end_phrase": "Any more?"}, ['"Hi. any more?"\n'], ["Any more? No"]),
    ("startend:quotation", {}, [' "a\nb" '], ['"', '"a" b']),
]


def test_every_instruction_type_has_a_case():
    assert sorted(case[0] for case in CASES) == sorted(CHECKS)
    assert len(CHECKS) == 25


@pytest.mark.parametrize(
    ("name", "arguments", "good", "bad"), CASES, ids=[case[0] for case in CASES]
)
def test_an_instruction_accepts_good_responses_and_refuses_bad_ones(name, arguments, good, bad):
    count = len(good + bad)
    scores = ifeval(good + bad, [[name]] * count, [[arguments]] * count)
    assert scores == [1.0] * len(good) + [0.0] * len(bad)


def test_modes_messages_and_unused_keys():
    row = (
        [[{"role": "assistant", "content": "no quotes"}]],
        [["punctuation:no_comma", "startend:quotation"]],
        [[{"num_words": None, "relation": None}, None]],
    )
    assert ifeval(*row) == [0.0]
    assert ifeval(*row, mode="share") == [0.5]
    with pytest.raises(RljaxError, match="Did you mean 'share'"):
        ifeval(*row, mode="shares")


def test_reasoning_is_not_checked():
    responses = ["<think>Hm, well</think>\nFine", "<think>Hm</think>a, b", "<think>Never ends"]
    assert ifeval(responses, [["punctuation:no_comma"]] * 3, [[{}]] * 3) == [1.0, 0.0, 0.0]


def test_no_instructions_is_a_missing_reward():
    assert ifeval(["a", "a"], [None, []], [None, []]) == [None, None]


def test_language_verdicts_repeat():
    # Unseeded, langdetect wavers between languages on this text.
    scores = ifeval(
        ["hello"] * 20, [["language:response_language"]] * 20, [[{"language": "fi"}]] * 20
    )
    assert len(set(scores)) == 1


@pytest.mark.parametrize(
    ("ids", "kwargs", "message"),
    [
        (["punctuation:no_commas"], [{}], "Did you mean 'punctuation:no_comma'"),
        (["punctuation:no_comma"], [], "one mapping for each"),
        ("punctuation:no_comma", None, "list of ids"),
        (["keywords:existence"], [{"keywords": None}], "'keywords'"),
        (["keywords:existence"], [{"keywords": "cat"}], "a list of words"),
        (["language:response_language"], [{"language": "German"}], "one of af"),
        (["length_constraints:number_words"], [{"relation": "over", "num_words": 1}], "at least"),
    ],
)
def test_bad_rows_are_errors_even_for_a_blank_response(ids, kwargs, message):
    with pytest.raises(RljaxError, match=message):
        ifeval([""], [ids], [kwargs])
    with pytest.raises(RljaxError, match=message):
        check_instructions(ids, kwargs)


def test_agrees_with_the_benchmark(public_data):
    agreed = []
    for line in (public_data / "ifeval_even_keys.jsonl").read_text(encoding="utf-8").splitlines():
        row = json.loads(line)
        columns = zip(row["instruction_id_list"], row["kwargs"], row["followed"], strict=True)
        for name, arguments, followed in columns:
            scores = ifeval([row["response"]], [[name]], [[arguments]])
            if followed is not None:
                agreed.append(scores == [float(followed)])
    print(f"{sum(agreed)} of {len(agreed)} verdicts agree")
    assert sum(agreed) / len(agreed) >= 0.99
