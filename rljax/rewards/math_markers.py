"""Finds the words that announce an answer, such as "####" and "the answer is".

A response often says "the answer is" once more after it has given its answer, to remark on it:
"We can check that the answer is sensible." Such a remark doesn't replace the answer.
"""

import heapq
import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

_NEEDLES = ("answer", "Answer", "ANSWER", "option is", "choice is", "####", "A:", "答案", "故选")
_MARKER = re.compile(
    r"""(?:
        (?<!\#)\#{4}(?!\ *+(?:[a-z]{2}|\d++[.)]\ ++[a-z]).*+\n\s*+\S)  # But not a heading.
      | (?<=<)answer> | (?<=\n)A: | \AA: | (?<=final\ )answer(?=[*\ ]*+\n)
      | (?<=correct\ )(?:option|choice)\ (?P<option_is>is)\b
      | (?:答案[是为：:]|故选)[：:\s*]*+(?=[(（]?(?-i:[A-J]++)(?![a-z]))  # Only before an option.
      | \banswer[*\ ]*+(?:(?P<answer_is>is)\b|[:=])
    )(?:[\s:]|\*\*)*+""",
    re.IGNORECASE | re.VERBOSE,
)
# "I hope this answer is useful" states no answer. "This answer is wrong" does take one back.
_NEVER_A_MARKER = re.compile(
    r"th(?:is|at) answer is (?!wrong|incorrect|not)[a-z]{2}"
    r"|.{5}answer is (?:useful|helpful|correct|clear|accurate|reasonable|consistent|based"
    r"|verified|confirmed)\b",
    re.IGNORECASE | re.DOTALL,
)
_SUPPOSES = re.compile(
    r"\b(?:if|whether|unless|suppos\w+|assum\w+|(?:might|may) (?:think|say|guess|expect))"
    r"(?: that)? (?:the|our|my|your) (?:final |correct )?\Z",
    re.IGNORECASE,
)
_INTRODUCES_A_CHECK = re.compile(
    r"\b(?:(?:check|verif|confirm|test|explain|justif|validat)\w*|(?:explanation|reason)\w*)"
    r"(?: of| for| on)? (?:the|this|that|our|my|your) (?:final )?\Z",
    re.IGNORECASE,
)
_TAKES_BACK = re.compile(
    r"""(?<!\bno\ )(?<!\bnot\ )(?<!\bany\ )(?<!nothing\ )\b(?:
        wrong | incorrect | (?<!common\ )(?:mistake\w*|error) | oops | correction
      | miscalculated | instead
      | actually(?!\ (?:right|correct|true)) | no(?=[,.!]|\ wait) | forgot | redo | impossible
      | too\ (?:high|low|big|small|large|many|few) | off\ by | should\ (?:be|have\ been)\ \S*\d
      | (?:not|isn't)\ (?:\w+ly\ )?(?:right|correct|valid|sensible|reasonable|possible)
      | or\ (?:maybe|perhaps|possibly) | alternatively
      | ^(?:different|higher|lower|doubled|halved|supposed|meant)(?!\ (?:than|from))
    )\b""",
    re.IGNORECASE | re.VERBOSE,
)
_JUDGES_THE_ANSWER = re.compile(
    r"""(?:(?:[a-z]+ly|not|also|very|quite)\ )*+
    (?: sensible|plausible|right|correct|valid|sound|fine|good|unique|final|complete|certain
      | obvious|logical|reasonable|consistent|surprising|expected|justified|in\ (?:line|agreement)
      | as\ (?:expected|above|stated) | the\ (?:same|only|best) | what\ (?:we|i|the)
      | [a-z]+(?:ed|en)\ (?:by|on|in|from|above) )\b""",
    re.IGNORECASE | re.VERBOSE,
)
# "But the answer is…" and "the final answer is…" lead to another answer, unless they only judge.
_LEADS_TO_ANOTHER = re.compile(
    r"(?:\b(?:but|however|or|wait|hmm+|again|though)\W+(?:\w+ )?(?:the|our|my)|\bfinal) \Z",
    re.IGNORECASE,
)
_MOST_REMARKS = 8
_WORDS_BEFORE = 40  # Characters.
_NEAR = 600


class Marker(NamedTuple):
    """`start` is the marker's place in the text, and `rest` is what follows, up to the next one."""

    start: int
    rest: str
    is_prose: bool  # As "the answer is", and unlike a label such as "Answer:".


def backwards(text: str, *needles: str) -> Iterator[int]:
    """Yields each place where one of the needles starts, from the last."""

    def places(needle: str) -> Iterator[int]:
        place = len(text)
        while (place := text.rfind(needle, 0, place + len(needle) - 1)) >= 0:
            yield place

    return heapq.merge(*map(places, needles), reverse=True)


def all_markers(text: str) -> Iterator[Marker]:
    """Yields the text's markers, from the last."""
    end = len(text)
    for start in backwards(text, *_NEEDLES):
        match = _MARKER.match(text, start)
        if match and not _NEVER_A_MARKER.match(text, max(start - 5, 0)):
            rest = text[match.end() : end].partition("</answer>")[0]
            yield Marker(start, rest, is_prose=bool(match["answer_is"] or match["option_is"]))
            end = start


def markers_without_remarks(text: str, states_answer: Callable[[str], bool]) -> Iterator[Marker]:
    """Yields the markers from the last, without those that only remark on an earlier answer.

    `states_answer` tells whether the text after a marker starts with an answer.
    """
    markers = all_markers(text)
    remarks: list[Marker] = []
    for marker in markers:
        if len(remarks) < _MOST_REMARKS and _is_remark(text, marker, states_answer):
            remarks.append(marker)
            continue
        if remarks and states_answer(marker.rest) and not _is_taken_back(text, remarks):
            remarks = []
        return itertools.chain(remarks, [marker], markers)
    return iter(remarks)


def is_judgement(predicate: str) -> bool:
    """Returns whether the words after "the answer is" judge the answer, as "sensible" does."""
    return _JUDGES_THE_ANSWER.match(predicate) is not None


def _is_remark(text: str, marker: Marker, states_answer: Callable[[str], bool]) -> bool:
    before = text[max(marker.start - _WORDS_BEFORE, 0) : marker.start]
    if not marker.is_prose:
        sentence = re.split(r"\n|\.\s", marker.rest[:_NEAR], maxsplit=1)[0]
        is_only_an_answer = len(sentence.split()) <= 2  # As in "To confirm the answer: 20 jars."
        return _INTRODUCES_A_CHECK.search(before) is not None and not is_only_an_answer
    return _SUPPOSES.search(before) is not None or not states_answer(marker.rest)


def _is_taken_back(text: str, remarks: list[Marker]) -> bool:
    """Returns whether the words around the remarks say that the earlier answer was wrong."""
    for remark in remarks:
        before = text[max(remark.start - _NEAR, 0) : remark.start]
        if _LEADS_TO_ANOTHER.search(before[-_WORDS_BEFORE:]) and not is_judgement(remark.rest):
            return True
        since_answer = re.split("(?i)answer|####", before)[-1]
        if _TAKES_BACK.search(since_answer) or _TAKES_BACK.search(remark.rest, 0, _NEAR):
            return True
    return False
