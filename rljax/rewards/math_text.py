"""Compares answers that need no algebra: plain numbers, words, options and identical text."""

import re
import unicodedata
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

MAX_ANSWER_LENGTH = 1000
VULGAR_FRACTIONS = "¼½¾⅐⅑⅒⅓⅔⅕⅖⅗⅘⅙⅚⅛⅜⅝⅞"
SUPERSCRIPTS = "⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺"

_TEXT = r"\\(?:text(?:bf|rm|it|normal)?|math(?:rm|bf|it)|mbox)\s*+"
_FROM_SUPERSCRIPTS = str.maketrans(SUPERSCRIPTS, "0123456789-+")


def _as_ascii(match: re.Match[str]) -> str:
    return unicodedata.normalize("NFKC", match[0])


def _as_fraction(match: re.Match[str]) -> str:
    top, bottom = _as_ascii(match).split("⁄")
    return rf"\frac{{{top}}}{{{bottom}}}"


def _as_power(match: re.Match[str]) -> str:
    exponent = match[0].translate(_FROM_SUPERSCRIPTS)
    return f"^{exponent}" if len(exponent) == 1 else f"^{{{exponent}}}"


def _as_e_notation(match: re.Match[str]) -> str:
    """Leaves 2\\mathrm{e}-1 and "2 e-1" as they are, since that e may be Euler's number."""
    is_braced = re.search(r"[-+\d]\}", match["exponent"])
    is_certain = "." in match["mantissa"] or "E" in match[0] or is_braced
    if not is_certain or match[0].count("{") != match[0].count("}"):
        return match[0]
    return match["mantissa"] + "E" + re.sub(r"[{} ]", "", match["exponent"])


_RULES: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    # Spacing, delimiters and currency.
    ("，", ", "),
    ("[！-～℃℉Ⓐ-Ⓙ]", _as_ascii),
    (r"−|(?<![\d ])–(?=\d)", "-"),
    (r"(?:,\\!|\{,\})\s*+", ","),
    (r"(?<=\d)\\,(?=\d{3})", ""),
    (r"(?<!\\)\\(?:[,;:! ]|q?quad\b|displaystyle)|~|\s", " "),
    (r"\\?[$€£¥₹]|\\(?:left|right|[bB]igg?[lr]?)\b|(?<!\\)\\[()\[\]]", ""),
    (r"^ *\*\*|\*\*[. ]*$|(?<=\d) ?\(\)", ""),
    (r"\\[dtc]frac", r"\\frac"),
    (r" ++", " "),
    (r"^ |(?<!\.)\.? ?$", ""),
    (r"^(?:USD?|EUR|GBP|Rs\.?|≈|\\approx|about|approximately) ?(?=[-\d])", ""),
    # Text inside math.
    (r"\\(?:SI|qty)\{([^{}]*+)\}", r"\1 \\text"),
    (rf"^{_TEXT}\{{ ?([Oo]ption|[Cc]hoice) ?\}} ?", r"\1 "),
    (rf"^{_TEXT}\{{ ?([^{{}}]*+)\}}$", r"\1"),
    (rf"^(?:{_TEXT}|\\num)\{{ ?([-+]?\d[\d.,]*+(?:[eE][-+]?\d+)?) ?\}}", r"\1"),
    (rf"{_TEXT}\{{ ?(percent|thousand|million|billion|and|or) ?\}}", r" \1 "),
    (r"\\?%|(?<![a-z])percent\b", r"\\%"),
    (r"\( ?\\% ?\)", r"\\%"),
    (r"(?:\{\})?\^ ?(?:\\circ|\{ ?\\circ ?\})|\\degree\b|º", "°"),
    (r"^(?:negative|minus) ", "-"),
    # Fractions.
    (f"[{VULGAR_FRACTIONS}]", _as_fraction),
    (r"[÷⁄∕]|(?<=\d) over (?=\d)", "/"),
    (r"\\frac ?\{ ?(\d++) ?\} ?\{ ?(\d++) ?\}", r"\\frac{\1}{\2}"),
    (r"^(-?)\{? ?(\d++) ?\\over ?(\d++) ?\}?$", r"\1\\frac{\2}{\3}"),
    # Powers and scientific notation.
    (r"(?<=\d)(?=m[²³])", " "),
    (f"[{SUPERSCRIPTS}]++", _as_power),
    (r"(?<![\d.])10 ?(?:\^|\*\*) ?(?:\( ?([-+]?\d++) ?\)|([-+]?\d++)(?!\.))", r"10^{\1\2}"),
    (r"(?<=[\d.]) ?[xX*] ?(?=10\^)", r"\\times "),
    (
        rf"(?P<mantissa>(?<![\d.])[\d.]++) ?(?:{_TEXT}\{{)?[eE]"
        r"(?P<exponent>(?:[-+]\}|(?:\} ?)?\{?[-+]?)\d++\}?)",
        _as_e_notation,
    ),
    # Symbols, as LaTeX spells them.
    (r"√ ?(\d++)", r"\\sqrt{\1}"),
    (r"√|(?<![\\a-z])sqrt", r"\\sqrt"),
    (r"\\sqrt ?\(([^()]*+)\)", r"\\sqrt{\1}"),
    (r"(?<![\\a-z])(?=(?:sin|cos|tan|log|ln|exp)[ (])", r"\\"),
    (r"π|(?<![\\a-z])pi\b", r"\\pi "),
    ("[×·⋅]", r"\\times "),
    ("±", r"\\pm "),
    ("∞", r"\\infty "),
    ("≤", r"\\le "),
    ("≥", r"\\ge "),
    ("≈", r"\\approx "),
    (r"  ++", " "),
]
_REWRITES = [(re.compile(pattern), replacement) for pattern, replacement in _RULES]

_NUMBER = re.compile(
    r"""(?P<sign>[-+]?)\ ?
    (?: (?P<decimal>(?:(?:[1-9]\d{0,2}(?:[,\ ]\d{3})+|\d+)(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d{1,3})?)
        (?:\ ?\\(?:times|cdot)\ ?10\^\{\ ?(?P<exponent>[-+]?\ ?\d{1,3})\ ?\})?
      | (?:(?P<whole>\d+)(?:\ |(?=\\)))?
        (?: (?P<top>\d+)\ ?/\ ?(?P<bottom>\d+)
          | \\frac\ ?(?P<latex_top>\d|\{\d+\})\ ?(?P<latex_bottom>\d|\{\d+\}) )
    )\ *(?P<suffix>\\%|thousand|million|billion)?""",
    re.VERBOSE | re.ASCII,
)
_SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9}
# The left of "x = 5", but not of "x = 3, y = 5" or "x >= 5".
_LEFT_SIDE = re.compile(r"^(?:(?!\b(?:or|and)\b|,(?!\d{3}))[^<>;])*(?<!!)= ?")
_WORDS = re.compile(r"\(?([a-zA-Z]{2,}(?:[ '-][a-zA-Z]+)*|[A-Z])\)?")

_FONT = r"\\(?:text(?:[a-z]{2}|normal|circled)?|math(?:rm|bf|it|sf|tt)|mbox|boldsymbol|underline)"
# A letter, with or without its brackets, in a font or in bold.
_STYLED_LETTER = re.compile(
    rf"(?:{_FONT} ?\{{|\{{\\(?:rm|bf) |\*\*) ?(\([A-J]\)|[A-J]\)?) ?(?:\}}|\*\*)"
)
_BRACKETED_LETTER = re.compile(
    r"""(?<![\w}^])(?:[(\[<【「“‘"']|\\?\{|\\l(?:angle|brack)\b)\ ?(?:\(([A-J])\)|([A-J]))\ ?
    (?:[)\]>】」”’"']|\\?\}|\\r(?:angle|brack)\b)""",
    re.VERBOSE,
)
_LOWERCASE_LETTER = re.compile(r"(?<![\w}])(?:[(\[] ?[a-j] ?[)\]]|(?<!\S)[a-j]\))")
_MOST_WRAPPERS = 3
# "D", "(D) 27" or "option D: granite", but not "A) this or B) that".
_OPTION = re.compile(
    rf"""(?:(?i:option|choice)\ )?(?:{_TEXT}\{{\ ?)?\(?(?P<letter>[A-J])
    (?: \)?\}}?$ | (?:\)[:.]?|[:.])(?:\ ?\}}\ ?|\ |(?=\\text))(?![\ ,&+*/=]|or\b|and\b|\([A-J]\))
      | \)?(?:\ [-–]|,)\ (?=[a-zA-Z][a-z]{{2}}) | \ (?=\(\w\w|because\b|since\b) )
    (?!.*(?: (?:\ |\()[A-J][):] | (?:\b(?:or|and|maybe|perhaps|possibly)|,)\ \(?[A-J]\b
           | \ is\ (?:wrong|incorrect) ))
    (?P<value>.*)""",
    re.VERBOSE,
)
_TRUTH_VALUES = {"yes": "true", "no": "false"}
_TIMES = re.compile(r"\\(?:cdot|times)|[ *]")
_BASE = re.compile(r"([0-9A-F]+)_\{?(\d+)\}?")


class _Number(NamedTuple):
    value: Fraction
    is_decimal: bool
    is_percentage: bool


def tidy(answer: str) -> str:
    """Drops an answer's spacing and currency sign, and spells its symbols in LaTeX."""
    is_whole_number = answer.isascii() and answer.isdigit()  # Most are, and need no rewriting.
    if len(answer) <= MAX_ANSWER_LENGTH and not is_whole_number:
        for pattern, replacement in _REWRITES:
            answer = pattern.sub(replacement, answer)
    return answer.strip()


def is_words(answer: str) -> bool:
    """Whether a tidy answer is words or an option's letter."""
    return _WORDS.fullmatch(answer) is not None


def split_option(answer: str, *, any_case: bool = False) -> tuple[str, str]:
    """Returns an option's letter and its text, either of which may be empty.

    "(c) 27" may be the third part of a question, so it is an option only with `any_case`.
    """
    if len(answer) > MAX_ANSWER_LENGTH or not re.search("[A-Ja-j]", answer):
        return "", answer
    text = answer
    lowercase = _LOWERCASE_LETTER.match(re.sub(r"^(?i:option|choice) ", "", answer))
    if lowercase and (any_case or lowercase[0] == answer):
        text = _LOWERCASE_LETTER.sub(lambda letter: letter[0].upper(), answer)
    match = _OPTION.fullmatch(text) or _OPTION.fullmatch(_with_plain_letters(text))
    if not match:
        return "", answer
    # The next letter goes on with the list of options. Another may be a person's initial.
    has_next_option = f" {chr(ord(match['letter']) + 1)}. " in match["value"]
    if has_next_option or re.search(r"\([A-J]\)", _with_plain_letters(match["value"])):
        return "", answer
    return match["letter"], match["value"]


def _with_plain_letters(text: str) -> str:
    """Writes each option's letter with no font, and with round brackets in place of any others."""
    for _ in range(_MOST_WRAPPERS):
        text = _STYLED_LETTER.sub(r"\1", text)
        text = _BRACKETED_LETTER.sub(r"(\1\2)", text)
    return text


def option_letters(answer: str) -> str:
    """Returns the letters of a tidy answer such as "A, C" or "CA", or "" for any other answer."""
    letters = re.sub(rf"{_FONT}|\band\b|\\?[{{}}]|[(),;、和 ]", "", answer[:MAX_ANSWER_LENGTH])
    return letters if re.fullmatch("[A-J]+", letters) else ""


def lists_options(prompt: str) -> bool:
    """Returns whether a prompt has lettered options, and not only points called A and B."""
    label = r"(?m)^\W{{0,3}}{0}[.:、．]|(?<![\w(])[(（]?{0}[)）]"
    if all(re.search(label.format(letter), prompt) for letter in "AB"):
        return True
    return re.search(r"\bA[.:] .{1,200} B[.:] .{1,200} C[.:] ", prompt) is not None


def is_product(given: str, word: str) -> bool:
    """Whether a reference such as "pq" is a product of the variables that are given."""
    factors = [factor for factor in _TIMES.split(given) if factor]
    is_spaced = len(factors) > 1 and all(len(factor) == 1 for factor in factors)
    # As a product of letters, "east" would be "seat". Variables are neighbours, in order.
    is_in_order = word in "abcd mn pqr uvw xyz xz ac"
    return sorted("".join(factors)) == sorted(word) and (is_spaced or is_in_order)


def compare(given: str, reference: str) -> bool | None:
    """Whether two tidy answers are equal, or None if it takes algebra to tell."""
    if given == reference:
        return True
    if not given or max(len(given), len(reference)) > MAX_ANSWER_LENGTH:
        return False
    if words := _WORDS.fullmatch(reference):
        actual_words = given.strip("()!").lower()
        expected_words = words[1].lower()
        return _TRUTH_VALUES.get(actual_words, actual_words) == _TRUTH_VALUES.get(
            expected_words, expected_words
        )
    if numeral := _BASE.fullmatch(reference):  # math-verify would ignore the base.
        other = _BASE.fullmatch(given)
        return other.groups() == numeral.groups() if other else given == numeral[1]
    if (expected := _number(reference)) is None:
        return None
    if all(listed := [_number(each) for each in given.split(", ")]):  # So 1, 250 isn't 1,250.
        return all(_equal_numbers(each, expected) for each in listed if each)
    if (actual := _number(_LEFT_SIDE.sub("", given))) is None:
        return None if re.search(r"[\d\\]", given) else False
    return _equal_numbers(actual, expected)


def rounds_to(decimal: Any, exact: Any) -> bool:
    """Agreement to six decimal places and to about six significant digits."""
    return bool(abs(decimal - exact) * 2_000_000 <= min(1, 10 * abs(exact)))


def _number(text: str) -> _Number | None:
    if not (match := _NUMBER.fullmatch(text)):
        return None
    if match["decimal"]:
        value = Fraction(re.sub("[, ]", "", match["decimal"]))
        value *= Fraction(10) ** int((match["exponent"] or "0").replace(" ", ""))
    else:
        top, bottom = (
            int((match[k] or match[f"latex_{k}"]).strip("{}")) for k in ("top", "bottom")
        )
        if bottom == 0:
            return None
        value = int(match["whole"] or 0) + Fraction(top, bottom)
    value *= _SCALES.get(match["suffix"], 1) * (-1 if match["sign"] == "-" else 1)
    return _Number(value, bool(match["decimal"]), match["suffix"] == r"\%")


def _equal_numbers(a: _Number, b: _Number) -> bool:
    pairs = [(a.value, b.value)]
    if a.is_percentage != b.is_percentage:  # 45% may be meant as 45 or as 0.45.
        pairs.append((a.value / 100, b.value) if a.is_percentage else (a.value, b.value / 100))
    if a.is_decimal == b.is_decimal:
        return any(x == y for x, y in pairs)
    # No decimal is exactly 1/3, so one may be rounded. A whole number may not.
    return any(x == y or (x % 1 != 0 != y % 1 and rounds_to(x, y)) for x, y in pairs)
