"""Normalizes answers, and compares those that need no algebra: numbers, words and options."""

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
    """Rewrites a number with an exponent as 2E-1, unless its e may be Euler's number.

    So 2\\mathrm{e}-1 and "2 e-1" stay as they are.
    """
    is_braced = re.search(r"[-+\d]\}", match["exponent"])
    is_certain = "." in match["mantissa"] or "E" in match[0] or is_braced
    if not is_certain or match[0].count("{") != match[0].count("}"):
        return match[0]
    return match["mantissa"] + "E" + re.sub(r"[{} ]", "", match["exponent"])


# The normalization of an answer: patterns with their replacements, applied in order.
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
_MAX_WRAPPERS = 3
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
_NUMERAL_WITH_BASE = re.compile(r"([0-9A-F]+)_\{?(\d+)\}?")


class _Number(NamedTuple):
    value: Fraction
    is_decimal: bool
    is_percentage: bool


def normalize_answer(answer: str) -> str:
    """Normalizes an answer: drops spacing and currency signs, and spells symbols in LaTeX."""
    is_whole_number = answer.isascii() and answer.isdigit()  # Most are, and need no rewriting.
    if len(answer) <= MAX_ANSWER_LENGTH and not is_whole_number:
        for pattern, replacement in _REWRITES:
            answer = pattern.sub(replacement, answer)
    return answer.strip()


def is_words(answer: str) -> bool:
    """Returns whether a normalized answer is words or an option's letter."""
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
    for _ in range(_MAX_WRAPPERS):
        text = _STYLED_LETTER.sub(r"\1", text)
        text = _BRACKETED_LETTER.sub(r"(\1\2)", text)
    return text


def option_letters(answer: str) -> str:
    """Returns the letters of a normalized answer such as "A, C" or "CA", or "" for any other."""
    letters = re.sub(rf"{_FONT}|\band\b|\\?[{{}}]|[(),;、和 ]", "", answer[:MAX_ANSWER_LENGTH])
    return letters if re.fullmatch("[A-J]+", letters) else ""


def lists_options(prompt: str) -> bool:
    """Returns whether a prompt has lettered options, and not only points called A and B."""
    label = r"(?m)^\W{{0,3}}{0}[.:、．]|(?<![\w(])[(（]?{0}[)）]"
    if all(re.search(label.format(letter), prompt) for letter in "AB"):
        return True
    return re.search(r"\bA[.:] .{1,200} B[.:] .{1,200} C[.:] ", prompt) is not None


def is_product(given: str, word: str) -> bool:
    """Returns whether a reference such as "pq" is the product of the variables in `given`."""
    factors = [factor for factor in _TIMES.split(given) if factor]
    is_spaced = len(factors) > 1 and all(len(factor) == 1 for factor in factors)
    # As a product of letters, "east" would be "seat". Variables are neighbours, in order.
    is_in_order = word in "abcd mn pqr uvw xyz xz ac"
    return sorted("".join(factors)) == sorted(word) and (is_spaced or is_in_order)


def compare_without_algebra(given: str, reference: str) -> bool | None:
    """Returns whether two normalized answers are equal, or None if it takes algebra to tell."""
    if given == reference:
        return True
    if not given or max(len(given), len(reference)) > MAX_ANSWER_LENGTH:
        return False
    if words := _WORDS.fullmatch(reference):
        return _canonical_words(given.strip("()!")) == _canonical_words(words[1])
    if numeral := _NUMERAL_WITH_BASE.fullmatch(reference):  # math-verify would ignore the base.
        other = _NUMERAL_WITH_BASE.fullmatch(given)
        return other.groups() == numeral.groups() if other else given == numeral[1]
    expected = _parse_number(reference)
    if expected is None:
        return None
    listed = [_parse_number(item) for item in given.split(", ")]  # So 1, 250 isn't 1,250.
    if all(listed):
        return all(_equal_numbers(number, expected) for number in listed if number)
    actual = _parse_number(_LEFT_SIDE.sub("", given))
    if actual is None:
        may_be_expression = re.search(r"[\d\\]", given)
        return None if may_be_expression else False
    return _equal_numbers(actual, expected)


def rounds_to(decimal: Any, exact: Any) -> bool:
    """Returns whether two numbers agree to six decimal places and about six significant digits."""
    return bool(abs(decimal - exact) * 2_000_000 <= min(1, 10 * abs(exact)))


def _canonical_words(words: str) -> str:
    """Returns words in lower case, with "true" for "yes" and "false" for "no"."""
    return _TRUTH_VALUES.get(words.lower(), words.lower())


def _parse_number(text: str) -> _Number | None:
    """Returns the exact value of a decimal or a fraction, or None for any other text."""
    if not (match := _NUMBER.fullmatch(text)):
        return None
    if match["decimal"]:
        value = Fraction(re.sub("[, ]", "", match["decimal"]))
        value *= Fraction(10) ** int((match["exponent"] or "0").replace(" ", ""))
    else:
        top = int((match["top"] or match["latex_top"]).strip("{}"))
        bottom = int((match["bottom"] or match["latex_bottom"]).strip("{}"))
        if bottom == 0:
            return None
        value = int(match["whole"] or 0) + Fraction(top, bottom)
    value *= _SCALES.get(match["suffix"], 1)
    if match["sign"] == "-":
        value = -value
    return _Number(value, is_decimal=bool(match["decimal"]), is_percentage=match["suffix"] == r"\%")


def _equal_numbers(actual: _Number, expected: _Number) -> bool:
    """Compares two numbers exactly, but allows for percentages and for a rounded fraction."""
    readings = [(actual.value, expected.value)]
    # 45% may be meant as 45 or as 0.45.
    if actual.is_percentage and not expected.is_percentage:
        readings.append((actual.value / 100, expected.value))
    elif expected.is_percentage and not actual.is_percentage:
        readings.append((actual.value, expected.value / 100))
    if any(first == second for first, second in readings):
        return True
    if actual.is_decimal == expected.is_decimal:
        return False
    # No decimal is exactly 1/3, so one may be rounded. A whole number may not.
    return any(
        first % 1 != 0 and second % 1 != 0 and rounds_to(first, second)
        for first, second in readings
    )
