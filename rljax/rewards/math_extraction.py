"""Finds the final answer in a response.

This runs with no time limit, so the patterns are bounded or possessive.
"""

import re

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*+(?:\{|(?P<bare>[^\s$]++))")
_BRACE = re.compile(r"\\.|[{}]")
_MARKER = re.compile(
    r"""(?:
        (?<!\#)\#{4}(?!\ *+(?:[a-z]{2}|\d++[.)]\ ++[a-z]).*+\n\s*+\S)  # But not a heading.
      | <answer> | ^A: | \bfinal\ answer(?=\ *+\n)
      | \banswer\ *+(?:is\b|[:=])
    )[\s:]*+""",
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)

_PIECE = r"""(?:
    \d++\ \d++/\d++ | \d++(?:\.\d++)?e[-+]?\d++ | \d++ | [.,:](?=\d)
  | \ ?(?:percent|thousand|million|billion)\b
  | \\[a-zA-Z]++ | \\[%$!,{}] | \{[^{}\n]{0,80}+\} | [{}^_%°π√∞]
  | sqrt | pi\b | (?<![a-zA-Z'’])[a-zA-Z](?![a-zA-Z'’])         # A variable, but not a word.
  | [(\[](?:\\[a-zA-Z]++|sqrt|pi|(?![a-zA-Z]{2})[^()\[\]\n]){1,80}+[)\]]
)"""
_TERM = rf"(?:(?<![\w)])[-−])?[$€£]?[-−]?{_PIECE}++"
_JOIN = r"(?:\ *+(?:[-−+*/=<>×÷·≈±≤≥]|<=|>=|\\(?:times|cdot|div|pm))\ *+|\ x\ (?=\d)|\ (?=\\))"
_EXPRESSION = re.compile(
    rf"""
    \$\$(?P<display>[^$]{{1,500}}+)\$\$
  | \\[(\[](?P<bracketed>(?:[^\\]|\\[^()\[\]]){{1,500}}+)\\[)\]]
  | (?<![\\\d])\$(?P<inline>[^\s$](?:(?!\ [a-z]{{3,}}+\ )[^$\n]){{0,500}}+)(?<![\s\\])\$(?!\d)
  | (?P<bare>{_TERM}(?:{_JOIN}[-−]?{_TERM})*+)
    """,
    re.VERBOSE,
)
_BARE_LATEX = re.compile(
    r"(?=.*\\)(?:\\(?:begin|end)\{\w++\}|\\[a-zA-Z]++|\\[^()\[\]]|(?![a-zA-Z]{2})[^$\\])++"
)
_HAS_VALUE = re.compile(r"[\dπ∞]|\\(?:pi|infty)")
_LIST_SEPARATOR = re.compile(r",? (?:and|or) |, ?")
# Such as "23 + 45", which may only repeat the question. "3/4" is a number.
_UNFINISHED_SUM = re.compile(
    r"(?=.*?[\d)] *+(?:[-−+*×÷·x]|/ |\\(?:times|cdot|div)) *+[$(]*+\d)"
    r"(?:[-−+*×÷·/\d\s.,$()]|(?<=[\d ])x(?= ?\d)|\\(?:times|cdot|div))++"
)
_MAX_EXPRESSION_LENGTH = 1000


def final_answer(text: str, *, in_words: bool = False) -> str:
    """The last box, else what follows the last marker, else the last expression, else "".

    With `in_words` the answer sought is a word or an option's letter, not a value.
    """
    if (box := last_box(text)) is not None:
        return box
    text = re.sub(r"(?<=[\d)])\*\*(?=[\d(])", "^", text)
    text = re.sub(r"\*\*|`|<<[^<>]{0,100}+>>", "", text)  # Markdown, and GSM8K's calculator.
    end = len(text)
    for marker in reversed(list(_MARKER.finditer(text))):
        rest, end = text[marker.end() : end].partition("</answer>")[0], marker.start()
        sentence = re.split(r"\n|[.!](?<!\\!)\s", rest, maxsplit=1)[0]
        if in_words:
            return sentence
        if _BARE_LATEX.fullmatch(sentence):
            return _result_of(sentence)
        if (found := _leading_expressions(rest) or _last_expression(rest)) is not None:
            return _result_of(found)
    if in_words:
        return text
    return _result_of(_last_expression(text) or "")


def marked_answer(text: str) -> str | None:
    """The final answer of a text that has a box or a marker."""
    return (final_answer(text) or None) if last_box(text) or _MARKER.search(text) else None


def last_box(text: str) -> str | None:
    """What the last box holds, "" if the text ends inside it, or None if no box is filled."""
    end = len(text)
    for box in reversed(list(_BOX.finditer(text))):
        content = box["bare"] or _until_closing_brace(text[box.end() : end])
        if content is None or content.strip():
            return content or ""
        end = box.start()
    return None


def _until_closing_brace(text: str) -> str | None:
    depth = 1
    for brace in _BRACE.finditer(text):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[: brace.start()]
    return None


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
    """The last one with a number in it, or else the last one that is set as math."""
    matches = list(_EXPRESSION.finditer(text))
    found = [m for m in matches if _HAS_VALUE.search(m[0])] or [m for m in matches if not m["bare"]]
    return _content(found[-1]) if found else None


def _result_of(expression: str) -> str:
    """Drops the working from "23 + 45 = 68", and all of a sum that has no result."""
    if len(expression) > _MAX_EXPRESSION_LENGTH:
        return ""
    sides = [side.strip() for side in expression.split("=")]
    return "=".join(side for side in sides if not _UNFINISHED_SUM.fullmatch(side))
