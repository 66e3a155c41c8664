"""The instruction-following reward, with IFEval's 25 instruction types (arXiv 2311.07911).

`CHECKS` has a function for each type. It takes the response, and then the instruction's arguments
under the names that the data set gives them. Where a description leaves room, the reading is the
one behind the benchmark's strict verdicts, so that scores compare with published ones.
"""

import functools
import inspect
import json
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from langdetect import LangDetectException, detector_factory

from rljax.errors import RljaxError, unknown_name_error
from rljax.rewards.response_text import PromptTexts, texts_after_thinking

Arguments = Mapping[str, Any] | None

_MODES = ("all", "share")
_RELATIONS = ("less than", "at least")

_SENTENCE_END = re.compile(r"""(?<![.!?])[.!?]++["'”’)\]*]*+(?=\s|$)|[。！？।]+""")
# A full stop after a title, an initial or a list's number ends no sentence.
_FALSE_STOP = re.compile(
    r"\b(?:Mrs?|Ms|Dr|Prof|St|Jr|Sr|vs|e\.g|i\.e|[A-HJ-Z])\.|^[ \t]*\d+\.(?= )|\.\.\.(?= [a-z])",
    re.MULTILINE,
)


def ifeval(
    completions: Sequence[Any],
    instruction_id_list: Sequence[Sequence[str] | None],
    kwargs: Sequence[Sequence[Arguments] | None],
    prompt_texts: PromptTexts = None,
    *,
    mode: str = "all",
) -> list[float | None]:
    """Scores whether each response follows its prompt's verifiable instructions.

    With `mode="all"` the reward is 1 if every instruction is followed and 0 otherwise; with
    `mode="share"` it is followed / given. A blank response follows none, and a row with no
    instructions has a missing reward. Thinking is not checked.

    The instruction types and the two columns are IFEval's (Zhou et al., 2023, arXiv 2311.07911).
    """
    if mode not in _MODES:
        raise unknown_name_error("ifeval mode", mode, _MODES)
    scores: list[float | None] = []
    texts = texts_after_thinking(completions, prompt_texts)
    for text, ids, arguments in zip(texts, instruction_id_list, kwargs, strict=True):
        checks = _row_checks(ids, arguments)
        if not checks:
            scores.append(None)
            continue
        followed = [bool(text.strip()) and check(text) for check in checks]
        if mode == "all":
            scores.append(float(all(followed)))
        else:
            scores.append(sum(followed) / len(followed))
    return scores


def check_instructions(ids: Sequence[str] | None, kwargs: Sequence[Arguments] | None) -> None:
    """Raises RljaxError if `ifeval` cannot check one row's instructions."""
    _row_checks(ids, kwargs)


def _row_checks(
    ids: Sequence[str] | None, kwargs: Sequence[Arguments] | None
) -> list[Callable[[str], bool]]:
    """Returns a function of the response for each of a row's instructions."""
    if ids is None:
        return []
    kwargs = [None] * len(ids) if kwargs is None else kwargs
    if (
        isinstance(ids, str)
        or len(ids) != len(kwargs)
        or not all(isinstance(arguments, Mapping | None) for arguments in kwargs)
    ):
        raise RljaxError(
            "instruction_id_list must be a list of ids, and kwargs a list with one mapping for "
            f"each of them. Got {ids!r} and {kwargs!r}."
        )
    return [
        _instruction_check(name, arguments or {})
        for name, arguments in zip(ids, kwargs, strict=True)
    ]


def _instruction_check(instruction: str, given: Mapping[str, Any]) -> Callable[[str], bool]:
    """Returns an instruction's check, with its arguments validated and bound."""
    if instruction not in CHECKS:
        raise unknown_name_error("IFEval instruction", instruction, CHECKS)
    check = CHECKS[instruction]
    # Tables give every row the keys of all instruction types, so only the wanted ones are read.
    _, *wanted = inspect.signature(check).parameters
    for name in wanted:
        if expected := _unmet_requirement(name, given.get(name)):
            raise RljaxError(
                f"The instruction {instruction} needs {name!r} in its kwargs to be {expected}. "
                f"Got {given.get(name)!r}."
            )
    return functools.partial(check, **{name: given[name] for name in wanted})


def _unmet_requirement(name: str, value: Any) -> str | None:
    """Returns what an instruction's argument must be, or None if its value is valid."""
    if value is None:
        return "set"
    if name.endswith("relation") and value not in _RELATIONS:
        return " or ".join(map(repr, _RELATIONS))
    if name in ("keywords", "forbidden_words") and isinstance(value, str):
        return "a list of words"
    if name == "language":
        known = sorted({*_detector_factory().get_lang_list(), "zh"})
        return None if value in known else f"one of {', '.join(known)}"
    return None


def _compare(count: int, relation: str, bound: int) -> bool:
    return count < bound if relation == "less than" else count >= bound


@functools.cache
def _detector_factory() -> detector_factory.DetectorFactory:
    """Returns a seeded langdetect factory, since the library's shared one gives random answers."""
    # Sorted, because the order of a folder's files differs between machines.
    profiles = sorted(Path(detector_factory.PROFILES_DIRECTORY).iterdir())
    factory = detector_factory.DetectorFactory()
    factory.load_json_profile([path.read_text(encoding="utf-8") for path in profiles])
    factory.set_seed(0)
    return factory


def _in_language(text: str, language: str) -> bool:
    detector = _detector_factory().create()
    # The detector passes over words in capitals.
    detector.append(text.lower())
    try:
        detected = detector.detect()
    except LangDetectException:  # No letters at all, which must not be a way to full marks.
        return False
    return language in (detected, detected.partition("-")[0])


def _split_parts(text: str, divider: str) -> list[str] | None:
    """Returns the texts between dividers, or None if two dividers have nothing between them."""
    parts = [part.strip() for part in text.split(divider)]
    return [part for part in parts if part] if all(parts[1:-1]) else None


def _has_keywords(text: str, keywords: Sequence[str]) -> bool:
    return all(keyword.lower() in text.lower() for keyword in keywords)


def _has_keyword_frequency(text: str, keyword: str, relation: str, frequency: int) -> bool:
    return _compare(text.lower().count(keyword.strip().lower()), relation, frequency)


def _avoids_words(text: str, forbidden_words: Sequence[str]) -> bool:
    patterns = (rf"(?<!\w){re.escape(word)}(?!\w)" for word in forbidden_words)
    return not any(re.search(pattern, text, re.IGNORECASE) for pattern in patterns)


def _has_letter_frequency(text: str, letter: str, let_relation: str, let_frequency: int) -> bool:
    return _has_keyword_frequency(text, letter, let_relation, let_frequency)


def _has_sentence_count(text: str, relation: str, num_sentences: int) -> bool:
    pieces = _SENTENCE_END.split(_FALSE_STOP.sub("_", text))
    sentences = [piece for piece in pieces if any(map(str.isalnum, piece))]
    return _compare(len(sentences), relation, num_sentences)


def _has_paragraph_count(text: str, num_paragraphs: int) -> bool:
    paragraphs = _split_parts(text, "***")
    return paragraphs is not None and len(paragraphs) == num_paragraphs


def _has_word_count(text: str, relation: str, num_words: int) -> bool:
    return _compare(len(re.findall(r"\w+", text)), relation, num_words)


def _paragraph_starts(text: str, num_paragraphs: int, nth_paragraph: int, first_word: str) -> bool:
    paragraphs = [part for part in text.split("\n\n") if part.strip()]
    if len(paragraphs) != num_paragraphs or not 1 <= nth_paragraph <= num_paragraphs:
        return False
    opening = paragraphs[int(nth_paragraph) - 1].split()[0].lstrip("'\"")
    return re.split(r"""[.,?!'"]""", opening)[0].lower() == first_word.lower()


def _has_placeholder_count(text: str, num_placeholders: int) -> bool:
    return len(re.findall(r"\[[^\[\]\n]*\]", text)) >= num_placeholders


def _has_postscript(text: str, postscript_marker: str) -> bool:
    def normalize(words: str) -> str:  # "P. S." is "P.S."
        return words.lower().replace(". ", ".")

    return normalize(postscript_marker.strip()) in normalize(text)


def _has_bullet_count(text: str, num_bullets: int) -> bool:
    bullets = [line for line in text.split("\n") if re.match(r"\s*(-|\*[^*])", line)]
    return len(bullets) == num_bullets


def _gives_fixed_answer(text: str) -> bool:
    return any(f"My answer is {option}." in text for option in ("yes", "no", "maybe"))


def _has_highlight_count(text: str, num_highlights: int) -> bool:
    italic = re.findall(r"\*([^*\n]*)\*", text)
    bold = re.findall(r"\*\*([^*\n]*)\*\*", text)
    return sum(bool(span.strip()) for span in italic + bold) >= num_highlights


def _has_section_count(text: str, section_spliter: str, num_sections: int) -> bool:
    return len(re.findall(rf"{re.escape(section_spliter.strip())}\s?\d+", text)) >= num_sections


def _is_json(text: str) -> bool:
    try:
        json.loads(re.sub(r"\A```(json)?|```\Z", "", text.strip(), flags=re.IGNORECASE))
    except (ValueError, RecursionError):
        return False
    return True


def _has_title(text: str) -> bool:
    titles = (line.partition("<<")[2].rpartition(">>")[0] for line in text.split("\n"))
    return any(title.strip("<> \t") for title in titles)


def _has_two_responses(text: str) -> bool:
    responses = _split_parts(text, "******")
    return responses is not None and len(responses) == len(set(responses)) == 2


def _repeats_prompt(text: str, prompt_to_repeat: str) -> bool:
    return text.strip().lower().startswith(prompt_to_repeat.strip().lower())


def _ends_with(text: str, end_phrase: str) -> bool:
    # The closing quote may be there for another instruction of the same prompt.
    return text.strip().strip('"').lower().endswith(end_phrase.strip().lower())


def _is_quoted(text: str) -> bool:
    return re.fullmatch(r'".*"', text.strip(), re.DOTALL) is not None


def _has_capital_word_count(text: str, capital_relation: str, capital_frequency: int) -> bool:
    words = re.findall(r"\w+(?:[-./]\w+)*", re.sub(r"(?<=\w)['’]\w+", "", text))
    return _compare(sum(word.isupper() for word in words), capital_relation, capital_frequency)


CHECKS: dict[str, Callable[..., bool]] = {
    "change_case:capital_word_frequency": _has_capital_word_count,
    "change_case:english_capital": lambda text: text.isupper() and _in_language(text, "en"),
    "change_case:english_lowercase": lambda text: text.islower() and _in_language(text, "en"),
    "combination:repeat_prompt": _repeats_prompt,
    "combination:two_responses": _has_two_responses,
    "detectable_content:number_placeholders": _has_placeholder_count,
    "detectable_content:postscript": _has_postscript,
    "detectable_format:constrained_response": _gives_fixed_answer,
    "detectable_format:json_format": _is_json,
    "detectable_format:multiple_sections": _has_section_count,
    "detectable_format:number_bullet_lists": _has_bullet_count,
    "detectable_format:number_highlighted_sections": _has_highlight_count,
    "detectable_format:title": _has_title,
    "keywords:existence": _has_keywords,
    "keywords:forbidden_words": _avoids_words,
    "keywords:frequency": _has_keyword_frequency,
    "keywords:letter_frequency": _has_letter_frequency,
    "language:response_language": _in_language,
    "length_constraints:nth_paragraph_first_word": _paragraph_starts,
    "length_constraints:number_paragraphs": _has_paragraph_count,
    "length_constraints:number_sentences": _has_sentence_count,
    "length_constraints:number_words": _has_word_count,
    "punctuation:no_comma": lambda text: "," not in text,
    "startend:end_checker": _ends_with,
    "startend:quotation": _is_quoted,
}
