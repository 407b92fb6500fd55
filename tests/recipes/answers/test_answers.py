"""Which part of a reply is its answer, and when two answers are the same."""

from decimal import Decimal
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from recipes.answers.comparing import final_answers_match
from recipes.answers.final_answer import ends_on_an_answer, final_answer
from recipes.answers.thoughts import split_thought

pytestmark = pytest.mark.quick

RIGHT = [
    (r"\boxed{5 \text{ million}}", "5000000"),
    (r"\boxed{12\text{ V}}", "12"),
    (r"\boxed{x \approx 3.14}", "3.14"),
    (r"\boxed{\text{4:30 p.m.}}", "4:30 p.m."),
    (r"\boxed{x^2 + y^2 = 1}", "y^2 + x^2 = 1"),
    ("300 K", "300"),
    ("18!", "18"),
    ("*18*", "18"),
    ("It is (18)", "18"),
    ("It is negative 5", "-5"),
    ("It is 3/ 4", "0.75"),
    ("#### 18 (9 eggs * 2)", "18"),
    ("#### 18.\n\nQuestion: Tom has 3", "18"),
    ("#### 1 - Add\nSo\n#### 18", "18"),
    ("48/2 = <<48/2=24>>24 clips\n#### 72", "72"),
    ("#### 1,080", "1080"),
    ("#### -3\nQuestion: what is 5 and 6?\n#### 11", "-3"),
    ("#### 18 dollars\nThat took 3 steps.", "18"),
    ("#### Step one\nIt takes 4 or so, and then 9.", "9"),
    ("#### 1. Add\nSo 12", "12"),
    ("#### 2 Solve it\nSo 12", "12"),
    (r"So it is \boxed{12}, in 3 steps", "12"),
    (r"\boxed{4} oops, \boxed{9}", "9"),
    (r"\boxed{1{,}200}", "1200"),
    (r"\boxed{10,\!000 \text{ cm}^2}", "10000"),
    (r"\boxed{\$5.50}", "5.5"),
    (r"\boxed{\textbf{42}}", "42"),
    (r"\boxed{x = -\dfrac{3}{4}}", "-0.75"),
    (r"\boxed{45^\circ}", "45"),
    ("<answer>7</answer> in 2 steps", "7"),
    ("She pays $18.00.", "18"),
    ("It costs $5 or $6", "6"),
    ("The answer is **1,234**.", "1234"),
    ("a loss of -$5", "-5"),
    ("a loss of $-5", "-5"),
    ("about .5", "1/2"),
    ("so...5", "5"),
    ("It is 18 cm².", "18"),
    ("18km", "18"),
    ("答案是１８个", "18"),
    ("It takes 1½ hours", "1.5"),
    ("1.234,5 €", "1234.5"),
    ("1,23,456", "123456"),
    ("2.5 million people", "2500000"),
    ("2^10", "1024"),
    ("3 + 4 = 7", "7"),
    ("- apples\n- 5", "5"),
    ("It rose by 25%.", "#### 25"),
    ("25 percent", "0.25"),
    ("at 10:30", "10:30"),
    (r"So $\sqrt{8}$ it is", r"2\sqrt{2}"),
    (r"\boxed{\frac{\pi}{2}}", "π/2"),
    (r"\boxed{1 + x^2}", "x^2+1"),
    (r"\boxed{\left( 3, \frac{1}{2} \right)}", "(3, 0.5)"),
    (r"\boxed{3i + 2}", "2+3i"),
]
WRONG = [
    (r"\boxed{x=1, x=3}", r"\boxed{x=2, x=3}"),
    (r"\boxed{x^2+y^2=1}", r"\boxed{x+y=1}"),
    (r"\boxed{x>=3}", r"\boxed{x<=3}"),
    (r"\boxed{x=2 \text{ or } x=3}", "3"),
    (r"\boxed{\text{4:30 p.m.}}", r"\boxed{\text{4:30 a.m.}}"),
    *(
        (rf"\boxed{{{inside}}}", "5")
        for inside in ("x != 5", "x ≤ 5", "±5", r"\text{not 5}", "sqrt(5)", "5 pi", "5θ", "5!")
    ),
    *((f"It is {end}", "5") for end in ("(1+2)/5", "x/5", "sqrt(5)", "10 ^ 5", "6 ÷ 5", "5k", "5 Million", "\u20115")),
    (r"\boxed{\frac{1}{3}}", r"\boxed{\frac{1}{2}}"),
    ("3/4", "1/4"),
    ("It is 3/4", "4"),
    ("9e-5", "2e-5"),
    (r"\boxed{6e2}", r"\boxed{6e9}"),
    ("1e-20", "2e-20"),
    ("0.333333333333", "1/3"),
    ("-5", "5"),
    ("about 1 200", "200"),
    ("It is 3,5", "5"),
    ("1, 2, 3", "3"),
    ("pages 10-12", "12"),
    ("pages 3-5", "4-6"),
    ("at 10:30", "20:60"),
    ("on 2024-01-05", "2023-02-05"),
    ("version 1.2.3", "2.2.3"),
    ("It is 2 + 3", "5"),
    ("It is 2 + 3", "3"),
    ("It is 2.5 million", "2.5"),
    ("0.25%", "25%"),
    (r"It is \sqrt{2}", "2"),
    (r"It is 3\pi", "3"),
    (r"So $x^2 + 1$", "1"),
    (r"\boxed{2x}", "2"),
    (r"\boxed{2xz}", "2xy"),
    (r"\boxed{3 \text{ or } 4}", "4"),
    (r"\boxed{\sqrt{3}}", r"\sqrt{2}"),
    (r"\boxed{(2, 1)}", "(1, 2)"),
    (r"\boxed{52_9}", r"\boxed{52_8}"),
    (r"5 is wrong, so \boxed{\text{none}}", "5"),
    (r"It is \boxed{12", "12"),
    ("team_20", "20"),
    ("1/0", "0"),
    ("none", "0"),
]


@pytest.mark.parametrize(("reply", "reference"), RIGHT)
def test_a_right_answer_matches(reply, reference):
    assert final_answers_match(reply, reference) is True


@pytest.mark.parametrize(("reply", "reference"), WRONG)
def test_a_wrong_answer_does_not_match(reply, reference):
    assert final_answers_match(reply, reference) is False


@pytest.mark.parametrize("reference", ["yes", "team_20", "B2", "GPT-4", r"In 3 steps: \boxed{\text{Evelyn}}", ""])
def test_a_reference_that_is_no_number_is_not_scored(reference):
    assert final_answers_match(reference, reference) is None


def test_a_number_inside_prose_is_no_answer():
    assert ends_on_an_answer("It takes 12 hours.")
    assert ends_on_an_answer(r"So \boxed{12} is what we were asked for.")
    assert not ends_on_an_answer("In 1969 they went to the moon.")


@pytest.mark.parametrize(
    "piece", ["9", "1,", "1 ", "1+", "{", r"\frac{", r"\boxed{", "$a", r"\(", "<answer>", "a-", "9^"]
)
def test_a_reply_that_repeats_itself_is_read_to_its_end(piece):
    assert final_answer(piece * 5000 + "\n#### 7") in ("7", None)
    assert final_answers_match(piece * 5000, "7") is False


def spellings(value):
    """Return ways to write a fraction's absolute value, including decimal ones if a decimal is exact."""
    above = abs(value.numerator)
    below = value.denominator
    whole, rest = divmod(above, below)
    written = [
        f"{above}/{below}",
        f"{2 * above} / {2 * below}",
        rf"\frac{{{above}}}{{{below}}}",
        rf"\dfrac{{{3 * above}}}{{{3 * below}}}",
        f"{whole} {rest}/{below}",
        rf"{whole}\frac{{{rest}}}{{{below}}}",
    ]
    if 10**6 % below == 0:
        decimal = Decimal(above) / below
        digits, _, exponent = f"{decimal:e}".partition("e")
        raised = str(int(exponent)).translate(str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹"))
        written += [f"{decimal:f}", f"{decimal:.8f}", f"{decimal:e}", f"{decimal:E}", f"€{decimal:,f}"]
        written += [
            f"{decimal:,f}".replace(",", mark) for mark in (",", "{,}", r"\,", "\N{NARROW NO-BREAK SPACE}", "'")
        ]
        written += [rf"{digits} \times 10^{{{exponent}}}", f"{digits}\N{MULTIPLICATION SIGN}10{raised}"]
    return written


FRAMES = [
    "{}",
    "The answer is {}.",
    "First 3, then {} apples",
    r"\boxed{{{}}} in 2 steps",
    "So ${}$.",
    "8 - 1\n#### {}",
    r"\boxed{{1}} no, \[ \boxed{{x = {}}} \]",
    "It is **{}**",
    "<answer>{}</answer>",
]
values = st.builds(Fraction, st.integers(-(10**7), 10**7) | st.integers(-9, 9), st.sampled_from([1, 2, 3, 7, 8, 10**6]))


def draw_reply(draw, value):
    """Return a reply whose answer is `value`, in a random spelling and a random frame of text."""
    signs = ["-", "\N{MINUS SIGN}"] if value < 0 else ["", "+"]
    sign = draw(st.sampled_from(signs))
    return draw(st.sampled_from(FRAMES)).format(sign + draw(st.sampled_from(spellings(value))))


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(values, values, st.data())
def test_equal_values_match_in_any_spelling_and_unequal_ones_never_do(value, another, data):
    reference = draw_reply(data.draw, value)
    assert final_answers_match(draw_reply(data.draw, value), reference) is True
    for other in {another, -value, 10 * value, value + Fraction(1, 10**6), Fraction(value.denominator)} - {value}:
        assert final_answers_match(draw_reply(data.draw, other), reference) is False


@pytest.mark.parametrize(
    ("prompt", "reply", "thought", "answer"),
    [
        ("", " yes ", "", " yes "),
        ("", "<think>\nhm\n</think>\n\nyes", "hm", "yes"),
        ("", "<think>\n\n</think>\n\nyes", "", "yes"),
        ("", "<think>\nmaybe 7, or", "maybe 7, or", ""),
        ("", "Sure.<think>maybe 7", "maybe 7", "Sure."),
        ("assistant\n<think>\n", "hm</think>yes", "hm", "yes"),
        ("assistant\n<think>\n", "maybe 7", "maybe 7", ""),
        ("assistant\n<think>\n\n</think>\n\n", "7", "", "7"),
        ("", "<|channel>thought\nhm\n<channel|>yes", "hm", "yes"),
        ("", "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>yes", "hm", "yes"),
        ("", "<|channel|>final<|message|>yes", "", "yes"),
    ],
)
def test_a_thought_is_never_the_answer(prompt, reply, thought, answer):
    assert split_thought(reply, prompt) == (thought, answer)
