"""Each kind of answer, in generated spellings, as the response and as the reference.

Every right answer is paired with a wrong one in the same spelling. The expected scores are
model-labelled.
"""

import itertools
import random
from decimal import Decimal

import pytest

from rljax.rewards import math_answer

# The ways in which a response states its answer. All but the last have a box or a marker.
TEMPLATES = (
    r"\boxed{%s}",
    r"Hence $\boxed{%s}$.",
    "The answer is %s.",
    "Final answer: %s",
    "**Answer:** %s",
    "#### %s",
    "<answer>%s</answer>",
    "We add 3 and 4.\n\nSo it comes to %s.",
)
MARKED_TEMPLATES = TEMPLATES[:-1]


def assert_scores(cases):
    """Checks triples of a response, a reference and a score, and shows all that differ."""
    responses, references, expected = zip(*cases, strict=True)
    scores = math_answer(responses, references)
    wrong = [case for case, score in zip(cases, scores, strict=True) if score != case[2]]
    assert not wrong, "\n".join(map(repr, wrong[:40]))
    assert set(expected) == {0, 1}


def pairings(spellings, templates=TEMPLATES):
    """Yields each spelling in each template, with a random spelling for the reference."""
    generator = random.Random(0)
    for spelling, template in itertools.product(spellings, templates):
        yield generator, template, spelling, generator.choice(spellings)


def superscript(number):
    return str(number).translate(str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹"))


# Each spells a number from its mantissa m and its exponent e.
SCIENTIFIC = (
    lambda m, e: f"{m}e{e}",
    lambda m, e: f"{m}E{e}",
    lambda m, e: f"{m}e{e:+03}",
    lambda m, e: f"{m}e{e}".replace("-", "−"),
    lambda m, e: rf"{m}\mathrm{{e}}{{{e}}}",
    lambda m, e: rf"{m} \times 10^{{{e}}}",
    lambda m, e: rf"{m}\cdot10^{{{e}}}",
    lambda m, e: f"{m} × 10^{e}",
    lambda m, e: f"{m} x 10^{e}",
    lambda m, e: f"{m}*10^({e})",
    lambda m, e: f"{m} * 10**{e}",
    lambda m, e: f"{m}×10{superscript(e)}",
    lambda m, e: f"{Decimal(m).scaleb(e):f}",
)


def test_scientific_notation():
    cases = []
    for generator, template, spell, spell_reference in pairings(SCIENTIFIC):
        mantissa = generator.choice(["2", "5", "2.5", "6.02"])
        exponent = generator.choice([-19, -7, -3, -1, 4, 12])
        reference = spell_reference(mantissa, exponent)
        cases += [
            (template % spell(mantissa, exponent), reference, 1),
            (template % spell(mantissa, -exponent), reference, 0),
            (template % spell(mantissa, exponent - 1), reference, 0),
            (template % spell("7", exponent), reference, 0),
        ]
    assert_scores(cases)


def test_e_inside_an_expression_is_a_power_of_ten_or_eulers_number():
    assert_scores(
        [
            (r"\boxed{(5e-3, 2E-1)}", "(0.005, 0.2)", 1),
            (r"\boxed{(5e-3, 2E-1)}", "(0.005, 0.02)", 0),
            (r"\boxed{10^{-3}}", "1e-3", 1),
            (r"\boxed{1/2e-3}", "500", 1),
            (r"\boxed{-1 + 2e}", "2e-1", 1),
            (r"\boxed{2\mathrm{e}-1}", "0.2", 0),
            (r"\boxed{2.5e^{-6}}", "2.5e-6", 0),
        ]
    )


# Each row has one unit's spellings.
UNITS = (
    ("J", "joules", r"\text{J}", r"\mathrm{N\cdot m}"),
    ("kJ", "kilojoules", r"\mathrm{kJ}"),
    ("N", "newtons", "Newtons", r"{\rm N}"),
    ("W", "watts", r"\text{ W}"),
    ("V", "volts", r"\mathrm{V}"),
    ("mA", "milliamps", r"\text{mA}"),
    ("Hz", "hertz", r"\mathrm{s}^{-1}"),
    ("kPa", "kilopascals"),
    ("eV", r"\mathrm{eV}"),
    ("K", "kelvin"),
    ("°C", r"^\circ C", r"^{\circ}\text{C}", "℃", "degrees Celsius"),
    ("°F", r"^\circ\mathrm{F}", "degrees Fahrenheit"),
    ("Ω", "\u2126", r"\Omega", "ohms"),
    ("kΩ", r"k\Omega", r"\mathrm{k}\Omega", r"\text{k}\,\Omega", r"\mathrm{k\Omega}"),
    ("μm", "\u00b5m", r"\mu m", r"\mu\text{m}", r"\mathrm{\mu m}", "micrometers"),
    ("μF", r"\mu F", r"\mu\mathrm{F}", "uF"),
    ("Å", r"\AA", "angstroms"),
    ("m", "meters", "metres", r"\text{m}"),
    ("cm^2", "cm²", r"\text{cm}^{2}", "square centimeters", "sq cm"),
    ("m/s", "m s^-1", r"\mathrm{m\,s^{-1}}", "meters per second", r"\text{m}/\text{s}"),
    ("m/s^2", "m/s²", r"\mathrm{m/s^2}", "m·s⁻²", r"\frac{\text{m}}{\text{s}^2}"),
    ("km/h", "kph", "kilometers per hour"),
    ("J/(mol K)", "J/mol·K", r"\mathrm{J\,mol^{-1}\,K^{-1}}"),
    ("mL", "ml", "milliliters", "cm^3"),
)
# Each has a right value and a wrong one.
VALUES = (("12", "13"), ("0.75", "0.57"), ("3/4", "3/5"), ("2.5e-6", "2.5e-5"), ("-4", "4"))


def test_units():
    generator = random.Random(0)
    cases = []
    for spellings in UNITS:
        other_spellings = generator.choice([other for other in UNITS if other != spellings])
        for unit, template in itertools.product(
            spellings, [TEMPLATES[0], *generator.sample(TEMPLATES, 2)]
        ):
            value, wrong_value = generator.choice(VALUES)
            reference_unit = generator.choice(spellings)
            reference = generator.choice(["%s %s", r"%s\,%s", "%s (%s)"]) % (value, reference_unit)
            cases += [
                (template % f"{value} {unit}", value, 1),
                (template % f"{value} {unit}", reference, 1),
                (template % value, reference, 1),
                (template % f"{wrong_value} {unit}", value, 0),
                (template % f"{wrong_value} {unit}", reference, 0),
                (template % f"{value} {unit}", f"{value} {generator.choice(other_spellings)}", 0),
            ]
    assert_scores(cases)


def test_a_hedge_with_units_earns_nothing():
    cases = [("The answer is 120 minutes or 2 hours.", "120 min", 1)]
    for unit, template in itertools.product(("J", "kΩ", "m/s^2", "marbles"), TEMPLATES[1:]):
        for guess in (5, 6):
            cases.append((template % f"5 {unit} or 6 {unit}", f"{guess} {unit}", 0))
    for unit in ("J", "N"):
        cases.append(("The answer is 5 J or 5 N.", f"5 {unit}", 0))
        cases.append((r"\boxed{5 J or 5 N}", f"5 {unit}", 0))
    cases.append((r"\boxed{5} kJ/mol or \boxed{6} kJ/mol", "6 kJ/mol", 0))
    assert_scores(cases)


def test_a_variable_is_not_a_unit():
    products = ("3 x", "2t", "2m", "2N", "2 ab", r"3\mu", r"3\omega", "2L-h", "2g(h)", "5K")
    cases = [(rf"\boxed{{{product}}}", product[0], 0) for product in products]
    cases += [(rf"\boxed{{{product[0]}}}", product, 0) for product in products]
    cases += [
        (r"\boxed{2\pi h}", r"2\pi", 0),
        (r"\boxed{\frac{\sqrt3}{4}}", r"\frac{\sqrt{3}}{4} s^2", 0),
        (r"\boxed{\frac12}", r"\frac{1}{2} mgh", 0),
        (r"\boxed{N + N}", "2 N", 1),
        (r"\boxed{5m}", "5 meters", 1),
        (r"\boxed{12V}", "12", 1),
        (r"\boxed{154 pm}", "154", 1),
        (r"\boxed{4 pm}", "4 am", 0),
        (r"\boxed{9.8N}", "9.8", 1),
        (r"\boxed{2\sqrt{3} m}", r"\sqrt{12}", 1),
        (r"\boxed{4\pi cm^2}", r"4\pi", 1),
        (r"\boxed{3 cm, 4 cm}", "4, 3", 1),
        (r"\boxed{12}\,\text{J}", "12 joules", 1),
        (r"\boxed{12}\,\text{N}", "12 joules", 0),
        (r"\boxed{12 N}", "So the answer is 12 kJ.", 0),
    ]
    assert_scores(cases)


def test_a_reference_that_names_what_it_counts():
    forms = ("%s marbles", "%s (marbles)", "%s(marbles)", "%s [red marbles]", r"%s \text{ (eggs)}")
    forms += ("%s (in dollars)", "%s dollars per hour", "$%s/hour", "%s sq. ft.", "%s in total")
    forms += ("%s USD", "USD %s", "%s years old", "%s (%%)", "%s рублей", "%s个")
    forms += ("%s ($)", "%s T-shirts", "%s DVDs", "%s (boys and girls)", "about %s")
    cases = []
    for form, template in itertools.product(forms, TEMPLATES):
        cases += [(template % "11", form % 11, 1), (template % "12", form % 11, 0)]
    for form in forms:
        cases += [(TEMPLATES[0] % (form % 11), "11", 1), (TEMPLATES[0] % (form % 12), "11", 0)]
    for remark in ("(or 12)", "(maybe twelve)", "(at least)", "(squared)", "(thousand)", "(x)"):
        cases.append((rf"\boxed{{11 {remark}}}", "11", 0))
    assert_scores(cases)


OPTIONS = (
    *("%s", "(%s)", "[%s]", "[[%s]]", "[ %s ]", r"\{%s\}", "<%s>", "【%s】", "（%s）", '"%s"'),
    *(r"[\mathrm{%s}]", r"\text{[%s]}", r"\left[\text{%s}\right]", r"(\textbf{%s})", "%s)"),
    *(r"\mathbf{(%s)}", r"\textbf{\text{%s}}", r"\mathsf{%s}", r"\textcircled{%s}", "$[%s]$"),
    *("Option [%s]", "[%s] granite", r"\textbf{[%s]}\ 27"),
)


def test_bracketed_options():
    cases = []
    for generator, template, spelling, reference_spelling in pairings(OPTIONS, MARKED_TEMPLATES):
        right, wrong = generator.sample("ABCDE", 2)
        reference = reference_spelling % right
        cases.append((template % (spelling % right), reference, 1))
        cases.append((template % (spelling % wrong), reference, 0))
        hedge = generator.choice([" or ", ", ", " and ", " / ", " maybe "])
        cases.append((template % hedge.join([spelling % right, spelling % wrong]), right, 0))
    cases += [(r"\boxed{[c]}", "C", 1), (r"\boxed{[C]}", "(c)", 1), ("Answer: c) neon", "C", 1)]
    cases += [(r"\boxed{[C, D]}", "C", 0), ("Answer: (c) neon (d) iron", "C", 0)]
    assert_scores(cases)


FRACTIONS = (
    *("%d/%d", "%d / %d", "%d/ %d", "%d /%d", "%d  /  %d", "%d\u00a0/\u00a0%d", "%d⁄%d"),
    *("$%d / %d$", r"\frac{%d}{%d}", r"\dfrac { %d } { %d }", "%d over %d"),
)


def test_spaced_fractions():
    cases = []
    for generator, template, spelling, reference_spelling in pairings(FRACTIONS):
        top, bottom = generator.choice([(7, 8), (14, 16), (22, 7), (5, 12)])
        reference = reference_spelling % (top, bottom)
        response = template % (spelling % (top, bottom))
        cases += [(response, reference, 1), (response, top, 0), (response, bottom, 0)]
        cases.append((template % (spelling % (top + 1, bottom)), reference, 0))
    for template in TEMPLATES:
        cases += [(template % "-7 / 8", "-0.875", 1), (template % "-7 / 8", "0.875", 0)]
        cases += [(template % "2 1 / 2", "2.5", 1), (template % "2 1 / 2", "0.5", 0)]
        cases += [
            (template % "2½", "5 / 2", 1),
            (template % "⅞", "7 / 8", 1),
            (template % "⅝", "7 / 8", 0),
        ]
        cases += [(template % "x = 7 / 8", "0.875", 1), (template % "7 / 8 or 5 / 8", "7/8", 0)]
    for question in ("What is 7 / 8?", "Calculate 7 / 8.", "7 / 8 =", "Answer: 1 / 2 + 3 / 8"):
        cases.append((question, "0.875", 0))
    cases.append(("The answer is 24 / 6.", "4", 0))
    assert_scores(cases)


STATEMENTS = ("The answer is %s.", "Answer: %s", "#### %s", "So the answer is therefore **%s**.")
REMARKS = (
    "We can check that the answer is sensible: there were 2 shelves.",
    "The answer is plausible, since 2 shelves were full.",
    "Note that the answer is unique for 2 shelves.",
    "The answer is the same with 2 shelves.",
    "Our answer is supported by step 2.",
    "The answer is not surprising, given step 2.",
    "But let us make sure the answer is right. There were 2 shelves. The answer is fine.",
    "If the answer is 2, the shelves are left empty.",
    "Checking the answer: 2 shelves are full.",
)
REMARKS_ON_A_NUMBER = (
    "The answer is a multiple of 2.",
    "The answer is greater than 2.",
    "The answer is not 2.",
    "The answer is 2 more than the last one.",
    "The answer is divisible by 2, as it should be.",
    "The answer is in dollars, to 2 places.",
)
CORRECTIONS = (
    "No, the answer is %s.",
    "Wait. The answer is actually %s.",
    "On reflection the answer is probably %s.",
    "That was a mistake.\nAnswer: %s",
)


def test_a_remark_on_the_answer_does_not_replace_it():
    cases = []
    for statement, (right, wrong) in itertools.product(
        STATEMENTS, [("18", "2"), ("C", "D"), ("east", "west")]
    ):
        if statement.startswith("#") and right == "east":
            continue  # That is a heading.
        remarks = REMARKS + REMARKS_ON_A_NUMBER if right == "18" else REMARKS
        for remark in remarks:
            response = f"{statement % right}\n{remark}"
            cases += [(response, right, 1), (response, wrong, 0)]
        for correction in CORRECTIONS:
            cases.append((f"{statement % right}\n{correction % wrong}", right, 0))
            cases.append((f"{statement % right}\n{correction % wrong}\n{REMARKS[0]}", right, 0))
        cases.append((f"{statement % right}\n{CORRECTIONS[0] % wrong}\n{REMARKS[0]}", wrong, 1))
    for later in (
        "The answer is too low, so we take 20.",
        "The answer is the sum of both, which is 20.",
        "So the answer is that she has 20.",
        "But the answer is supposed to be 20.",
        "Or the answer is near 20.",
        "The answer is different: 20.",
        "To confirm the final answer: 20.",
        "Checking the answer: that is wrong, and it comes to 20.",
    ):
        cases += [(f"The answer is 18. {later}", "18", 0), (f"The answer is 18. {later}", "20", 1)]
    cases.append(("The answer is 18. The answer is either 18 or 20.", "18", 0))
    cases.append(("The answer is 18. No, the answer is not 18.", "18", 0))
    assert_scores(cases)


@pytest.mark.parametrize("items", ["3,8", "8, 3", "1, 2, 3", r"\frac12, \sqrt2"])
def test_a_pair_or_an_interval_is_not_a_set(items):
    sets = [rf"\{{{items}\}}", rf"\left\{{ {items} \right\}}", items.replace(",", r" \text{ or }")]
    ordered = [f"({items})", rf"\left( {items} \right)"]
    if items == "3,8":
        ordered += ["[3,8]", "(3,8]", "3 < x < 8", r"x \in (3,8)"]
    cases = [(rf"\boxed{{{sets[0]}}}", sets[1], 1), (rf"\boxed{{{items}}}", sets[0], 1)]
    cases += [(rf"\boxed{{{items}}}", ordered[0], 1), (rf"\boxed{{{ordered[1]}}}", items, 1)]
    for a_set, other in itertools.product(sets, ordered):
        cases += [(rf"\boxed{{{other}}}", a_set, 0), (rf"\boxed{{{a_set}}}", other, 0)]
    assert_scores(cases)


def test_sets_inside_other_answers():
    assert_scores(
        [
            (r"\boxed{\{(1,2),(4,3)\}}", r"\{\{1,2\},\{3,4\}\}", 0),
            (r"\boxed{\{(1,2),(4,3)\}}", "(4,3), (1,2)", 1),
            (r"\boxed{(-3,3)}", r"\pm 3", 0),
            (r"\boxed{3 < x < 8}", "3, 8", 0),
            (r"\boxed{x = 3, x = 8}", "(3,8)", 0),
            (r"\boxed{x = 3, y = 8}", "(3,8)", 1),
            (r"\boxed{3 < x < 8}", "(3,8)", 1),
        ]
    )


@pytest.mark.parametrize(
    ("response", "right", "wrong"),
    [
        (r"\boxed{20\%\text{ increase}}", r"20\%\text{ rise}", r"20\%\text{ decrease}"),
        (r"\boxed{5\text{ km north}}", r"5\text{ km}", r"5\text{ km south}"),
        ("The answer is 5 km north.", "5 km north", "5 km north-east"),
        (r"\boxed{4\text{ AM}}", "4:00 a.m.", r"4\text{ PM}"),
        (r"\boxed{4:30\text{ PM}}", r"\text{4:30 p.m.}", r"\text{4:30 a.m.}"),
        ("The answer is 4:30 PM.", r"\text{4:30 p.m.}", r"4:30\text{ AM}"),
        ("Answer: She needs 5 boxes for 60 eggs.", "5", "60"),
        ("Answer: She needs 5 boxes to hold 60 eggs.", "5", "60"),
        ("Answer: After 3 days in town, she has 12 left.", "12", "3"),
        ("Answer: The 3 boys in the class have 12 pens.", "12", "3"),
        ("Answer: She pays 5 for each of 3 pens, so 15 in all.", "15", "5"),
        ("Answer: Buying 5 pens at the shop costs 15.", "15", "5"),
        ("Answer: Add 3 and 4 to get 7.", "7", "4"),
        ("Answer: To buy 5 kg of rice, she has to pay $15.", "15", "5"),
        ("Answer: The sum of 23 and 45 is 68.", "68", "45"),
        ("**Final Answer:** Janet makes **$18** per day from 9 eggs.", "18", "9"),
        ("Answer: She has **18** eggs and 9 hens.", "18", "9"),
        (r"\boxed{A, B}", "AB", "ABC"),
        (r"\boxed{BA}", "AB", "AC"),
        ("The answer is A and C.", "A, C", "A"),
        (r"\boxed{yes}", "true", "false"),
        (r"\boxed{\text{False}}", "no", "yes"),
        ("答案是 B", "B", "A"),
        ("A 不对，所以答案为：B。", "B", "A"),
    ],
)
def test_words_around_an_answer(response, right, wrong):
    assert_scores([(response, right, 1), (response, wrong, 0)])


def test_letters_are_options_only_if_the_prompt_lists_options():
    responses = [r"\boxed{A, B}", r"\boxed{BA}", r"\boxed{A \text{ or } B}", r"\boxed{AB}"]
    for prompt, scores in [
        ("Which are prime?\n\nA. 2\nB. 3\nC. 4", [1, 1, 0, 1]),
        ("Take matrices A and B. Which product has det(A) det(B) as its trace?", [0, 0, 0, 1]),
    ]:
        assert math_answer(responses, ["AB"] * 4, [prompt] * 4) == scores
