"""Finds the final answer in a response.

This runs with no time limit, on texts of any length. So it searches backwards for plain strings,
and runs its patterns, which are bounded or possessive, only near what it finds.
"""

import heapq
import re
from collections.abc import Iterator

_BOX = re.compile(r"\\(?:boxed|fbox)\s*+\{")
_BARE_BOX = re.compile(r"\\boxed\s++(?![a-zA-Z]{2}|[aI]\s)([^\s${]++)")
_BRACE = re.compile(r"\\.|[{}]")
_SPACING = r"(?:[\s$*]|\\[()\[\],; ]|\\q?quad|\\text\{|\})*+"
_UNIT_BEFORE_OR = rf"(?:(?!or\b)[a-z%°/]{{1,12}}+(?:\^\d)?{_SPACING},?\ ?(?=or\b))?"
_BETWEEN_BOXES = re.compile(
    rf"{_SPACING}{_UNIT_BEFORE_OR}(?:(?:[,;，和或]|and\b/?|\(?or\b){_SPACING})++"
    rf"(?:[a-zA-Z](?:_\{{?\d\}}?)? ?={_SPACING})?",
    re.IGNORECASE,
)
_SIGN = re.compile(r"(?:[=$]|\\[(\[]|\bis) ?[-−]\Z")  # Not a subtraction, or a list's dash.
_MARKER = re.compile(
    r"""(?:
        (?<!\#)\#{4}(?!\ *+(?:[a-z]{2}|\d++[.)]\ ++[a-z]).*+\n\s*+\S)  # But not a heading.
      | (?<=<)answer> | (?<=\n)A: | \AA: | (?<=final\ )answer(?=[*\ ]*+\n)
      | (?<=correct\ )(?:option|choice)\ is\b
      | \banswer[*\ ]*+(?:is\b|[:=])
    )(?:[\s:]|\*\*)*+""",
    re.IGNORECASE | re.VERBOSE,
)
# "I hope this answer is useful" states no answer. "This answer is wrong" does take one back.
_REMARK = re.compile(
    r"th(?:is|at) answer is (?!wrong|incorrect|not)[a-z]{2}"
    r"|.{5}answer is (?:useful|helpful|correct|clear|accurate|reasonable|consistent|based"
    r"|verified|confirmed)\b",
    re.IGNORECASE | re.DOTALL,
)

_FUNCTION = r"(?:sqrt|(?:arc)?(?:sin|cos|tan)h?|cot|log|ln|exp|pi)(?![a-z])"
_PIECE = rf"""(?:
    \d++\ \d++/\d++ | \d++(?:\.\d++)?e[-+]?\d++ | \d++ | [.,:](?=\d)
  | \ ?(?:percent|thousand|million|billion|trillion|squared|cubed|factorial)\b
  | \ (?:hundred|halves|(?:hundred|four|fif|ten)ths|thirds)\b | (?<=\d\ )[xyz]{{2,3}}\b
  | \\[a-zA-Z]++ | \\[%$!,{{}}] | \{{[^{{}}\n]{{0,80}}+\}} | [{{}}^_%°π√∞²³]
  | {_FUNCTION} | (?<=\d)[a-zA-Z]++
  | (?<=[\d)])!(?!!*+\ ++[A-Z])                                 # Unless it ends a sentence.
  | (?<![a-zA-Z'’])[a-zA-Z](?![a-zA-Z'’])                       # A variable, but not a word.
  | [(\[](?:\\[a-zA-Z]++|{_FUNCTION}|(?![a-zA-Z]{{2}})[^()\[\]\n]){{1,80}}+[)\]]
)"""
# These make it another value, or none.
_BEFORE = r"\b(?:negative|minus|not|(?:less|greater)\ than)\ (?=[$\d])"
_TERM = rf"(?:{_BEFORE}|square\ root\ of\ |(?<![\w)])[-−])?[$€£]?[-−]?{_PIECE}++"
_JOIN = rf"""(?:
    \ *+(?:[-−+*/=<>×÷·≈±≤≥^]|<=|>=|\\(?:times|cdot|div|pm))\ *+
  | \ (?:x|times|over|plus|minus|root|choose|divided\ by|to\ the\ power\ of)\ (?=\d|{_FUNCTION})
  | \ (?=[\\√π]|{_FUNCTION}|[xyz]{{1,3}}\b(?!-)|[b-fjknp-r]\b)
)"""
_EXPRESSION = re.compile(
    rf"""
    \$\$(?P<display>[^$]{{1,500}}+)\$\$
  | \\[(\[](?P<bracketed>(?:[^\\]|\\[^()\[\]]){{1,500}}+)\\[)\]]
  | (?<![\\\d])\$(?P<inline>[^\s$](?:(?!\ [a-z]{{3,}}+\ )[^$\n]){{0,500}}+)(?<![\s\\])\$(?!\d)
  | \$\ (?P<spaced>\\[^$\n]{{1,500}}+)\$
  | (?P<bare>{_TERM}(?:{_JOIN}[-−]?{_TERM})*+)
    """,
    re.VERBOSE,
)
# A sentence with no word in it is one expression, and goes to the grader whole.
_NO_WORDS = re.compile(
    rf"""(?:\\(?:begin|end|text\w*+|mathrm)\{{[^{{}}]*+\}} | \\[a-zA-Z]++ | \\[^()\[\]]
      | {_FUNCTION} | (?<=\d)[a-zA-Z]++ | (?:[xyz]{{2,3}}|abc?|pq)\b
      | (?![a-zA-Z]{{2}})[^$\\])++""",
    re.VERBOSE,
)
_VALUES = (*"0123456789π∞", "\\pi", "\\infty")
_HAS_VALUE = re.compile("|".join(map(re.escape, _VALUES)))
_OR = re.compile(r",? or (?:maybe |perhaps |possibly )?")
_LIST_SEPARATOR = re.compile(rf"{_OR.pattern}|,? and |, ?")
# Such as "23 + 45", which may only repeat the question. "3/4" is a number.
_UNFINISHED_SUM = re.compile(
    r"(?=.*?[\d)] *+(?:[-−+*×÷·x]|/ |\\(?:times|cdot|div)) *+[$(]*+\d)"
    r"(?:[-−+*×÷·/\d\s.,$()]|(?<=[\d ])x(?= ?\d)|\\(?:times|cdot|div))++"
)
_MAX_EXPRESSION_LENGTH = 1000
_NEAR = 1200  # Characters: more than the longest expression.


def final_answer(text: str, *, in_words: bool = False) -> str:
    """The last boxes, else what follows the last marker, else the last expression, else "".

    With `in_words` the answer sought is a word or an option's letter, not a value.
    """
    if (box := last_box(text)) is not None:
        return box
    for rest in _after_markers(text):
        near = _plain(rest[: 2 * _NEAR])
        sentence = re.split(r"\n|\.\s|(?<!\\)!\s++(?=[A-Z])", near, maxsplit=1)[0].strip()
        if in_words:
            return sentence
        if _NO_WORDS.fullmatch(sentence):
            return _result_of(sentence)
        if (found := _leading_expressions(near) or _last_expression(rest)) is not None:
            return _result_of(found)
    return _plain(text[: 2 * _NEAR]) if in_words else _result_of(_last_expression(text) or "")


def marked_answer(text: str) -> str | None:
    """The final answer of a text that has a box or a marker."""
    if last_box(text) is None and next(_after_markers(text), None) is None:
        return None
    return final_answer(text) or final_answer(text, in_words=True) or None


def last_box(text: str) -> str | None:
    """What the last box holds, "" if the text ends inside it, or None if no box is filled.

    Boxes with only "and", "or" or commas between them are one list: a hedge isn't its last guess.
    """
    found: list[str] = []
    end = len(text)
    for box in filter(None, (_BOX.match(text, at) for at in _backwards(text, "\\boxed", "\\fbox"))):
        content = _until_closing_brace(text, box.end(), end)
        if content is None and not found:
            return ""
        is_joined = content and _BETWEEN_BOXES.fullmatch(text, box.end() + len(content) + 1, end)
        if found and not is_joined:
            break
        if content and content.strip():
            is_negated = _SIGN.search(text, max(box.start() - 5, 0), box.start())
            found.append(f"-({content})" if is_negated else content)
        end = box.start()
    if found:
        return ", ".join(dict.fromkeys(reversed(found)))
    bare = (_BARE_BOX.match(text, at) for at in _backwards(text, "\\boxed"))
    return next((box[1] for box in bare if box), None)


def _backwards(text: str, *needles: str) -> Iterator[int]:
    """Where any of them starts, from the last."""

    def places(needle: str) -> Iterator[int]:
        place = len(text)
        while (place := text.rfind(needle, 0, place + len(needle) - 1)) >= 0:
            yield place

    return heapq.merge(*map(places, needles), reverse=True)


def _after_markers(text: str) -> Iterator[str]:
    """What follows each marker up to the next one, from the last."""
    end = len(text)
    for at in _backwards(
        text, "answer", "Answer", "ANSWER", "option is", "choice is", "####", "A:"
    ):
        if (marker := _MARKER.match(text, at)) and not _REMARK.match(text, max(at - 5, 0)):
            yield text[marker.end() : end].partition("</answer>")[0]
            end = at


def _until_closing_brace(text: str, start: int, end: int) -> str | None:
    depth = 1
    for brace in _BRACE.finditer(text, start, end):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[start : brace.start()]
    return None


def _plain(text: str) -> str:
    """Without Markdown, or GSM8K's calculator."""
    return re.sub(
        r"\*\*|`|<<[^<>]{0,100}+>>", "", re.sub(r"(?<=[\dxyzn)])\*\*(?=[\d(])", "^", text)
    )


def _content(expression: re.Match) -> str:
    return next(group for group in expression.groups() if group)


def _leading_expressions(text: str) -> str | None:
    """The expression that the text starts with. "3 or 4" is kept whole: a hedge is not 3."""
    found, position = [], 0
    while expression := _EXPRESSION.match(text, position):
        if expression["bare"] and len(expression[0]) == 1 and not _HAS_VALUE.match(expression[0]):
            break  # "I" or "a" begins a sentence.
        found.append(_content(expression))
        if not (separator := _LIST_SEPARATOR.match(text, expression.end())):
            break
        position = separator.end()
    return ", ".join(found) or None


def _last_expression(text: str) -> str | None:
    """The last one with a number in it, or else that is set as math. "5 or 6" is kept whole."""
    last = next(_backwards(text, *_VALUES), None)
    if last is None and (last := next(_backwards(text, "$", "\\)", "\\]"), None)) is None:
        return None
    earliest = max(last - _NEAR, 0)
    start = max(text.rfind("\n\n", earliest, last), earliest)
    matches = list(_EXPRESSION.finditer(_plain(text[start : last + _NEAR])))
    found = [m for m in matches if _HAS_VALUE.search(m[0])] or [m for m in matches if not m["bare"]]
    hedged = found[-1:]
    for earlier in found[-2::-1]:
        if not _OR.fullmatch(earlier.string, earlier.end(), hedged[0].start()):
            break
        hedged.insert(0, earlier)
    return ", ".join(map(_content, hedged)) or None


def _result_of(expression: str) -> str:
    """Drops the working from "23 + 45 = 68", and all of a sum that has no result."""
    if len(expression) > _MAX_EXPRESSION_LENGTH:
        return ""
    sides = [side.strip() for side in expression.split("=")]
    return "=".join(side for side in sides if not _UNFINISHED_SUM.fullmatch(side))
