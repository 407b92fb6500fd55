"""Finds the number or the formula that a text gives as its result.

An "amount" here is a number with all that belongs to it, such as `-$5`, `3/4`, `2 + 3` or `2.5 million`.
"""

from __future__ import annotations

import re

from recipes.answers.numerals import CURRENCY, DECIMAL, SCALE, normalize_spelling

MAX_FORMULA_LENGTH = 500  # characters
_ENDING_WORD_COUNT = 3  # a number among this many last words counts as the text's ending
_ANSWER_TAGS = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_BOX_START = re.compile(r"\\(?:boxed|fbox) ?\{")
_AFTER_HASHES = re.compile(r"#### ?(?P<line>.+)")
_HEADING = re.compile(r"\d+(?:[.):]| -)? ?[A-Z][a-z]|\d+[.):] \D")  # such as 1. Add, 1 - Add, 2 Solve
_WORDS_IN_LATEX = re.compile(r"\\(?:text\w*|math(?:rm|bf)|mbox) ?\{([^{}]*)\}")
# As in Pandoc, two dollar signs enclose a formula only if they touch it and no digit follows the second.
# This tells a formula from two prices.
_DELIMITED_FORMULA = re.compile(
    r"\$\$([^$]+)\$\$ | \$(?=\S)([^$\n]+)(?<=\S)\$(?!\d) | \\\((.{1,500}?)\\\) | \\\[((?s:.){1,500}?)\\\]", re.VERBOSE
)
_LATEX_COMMAND = re.compile(r"\\(?:begin|end)\{\w+\}|\\[a-zA-Z]+")
_SIGN_OF_PROSE = re.compile(
    r"""[^-+*/^=<>≤≥≠±÷|&,.%°π√¤()\[\]{}\\_\da-zA-Z\ ]   # a character that no formula has
    | [a-zA-Z]{3} | (?<!\S)[a-zA-Z]{2}(?!\S)             # a word, as against the variables in 2xy""",
    re.VERBOSE,
)
_NAME = r"[a-zA-Z][a-zA-Z\d]*(?:(?:[-_.][a-zA-Z\d]+)|[_^]\{[^{}]*\}|\^\d+)*"  # as team_20, GPT-4 and cm^2 are
_UNKNOWN = re.compile(r"\\?[a-zA-Z]+(?:_\{?\w+\}?)?(?:\(\w+\))?")  # what is solved for: x, x_1, \theta, f(2)

# A LaTeX argument in braces, nested up to three deep.
_BRACE_GROUP = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\}"
# One number, fraction, root or pi, with an optional exponent.
_TERM = rf"""(?:
      (?<![\w.])(?=\.)\.\d+ | (?=\d){DECIMAL}(?:[.,:]\d+)*            # with the rest of a time, a version or a list
    | \\frac\ ?(?:{_BRACE_GROUP}|\d)\ ?(?:{_BRACE_GROUP}|\d)
    | (?:\\sqrt|√)(?:\[\d\])?(?:{_BRACE_GROUP}|\ ?\d+|\(\d+\))
    | \\pi\b | π
)(?:[eE][-+]?\d+)?(?:\^(?:{_BRACE_GROUP}|[-+]?\d+|\([-+]?\d+\)))?"""
# What joins two terms into one amount.
_OPERATOR = r"""(?:
      [-+*/÷] | \ [-+*/÷]\                 # 3/4 and 2 + 3, but not 5 -3
    | \ (?=\d+/\d) | \ ?(?=[\\√π])         # 1 1/2 and 2\pi
)"""
# What follows a number and changes its meaning, such as `million` or `pm`. Any other word there is the number's unit.
_SUFFIX = (
    rf"(?:\ (?i:{SCALE})\b | \ ?% | [kKMBxy]\b | \ ?[ap]\.?m\b | \ ?(?:pi\b|[\N{{GREEK SMALL LETTER ALPHA}}-ω](?!\w)))"
)
# Names are matched too, so that their digits are not taken for amounts.
_NAME_OR_AMOUNT = re.compile(
    rf"""{_NAME} | (?P<amount>
        (?:(?<![\da-zA-Z)])[-+])? (?:{CURRENCY}-?)? {_TERM} (?:{_OPERATOR}{_TERM})*+ {_SUFFIX}?
    )""",
    re.VERBOSE,
)
# What stands before the last digits of a formula such as x/2 or sqrt(2).
_FORMULA_START = re.compile(r"(?:\S*[\w)][/*^+÷]|\w\(|[≤≥≠±] ?)\Z")
# The unit after an amount, and perhaps a remark in brackets.
_UNIT = re.compile(r"(?: ?[^\W\d_][^\W\d]*[./]?| ?[$€£°]|\^\{?[23]\}?)*+(?: \(.*\))?")


def final_answer(text: str) -> str | None:
    """Return the result that a text gives, if that is a number or a formula. The text must be without its thought.

    The result is what the text marks: in `<answer>` tags, in its last box, or after GSM8K's `####`. Otherwise it is the
    last number, with all that belongs to it. So `3/4`, `10:30` and `2 + 3` are never taken for their last digits.
    """
    text = normalize_spelling(text)
    tagged_answers = _ANSWER_TAGS.findall(text)
    if tagged_answers:
        text = tagged_answers[-1]

    marked = _find_marked_text(text)
    if marked is not None:
        return _answer_in_marked_text(marked)
    return _answer_in_unmarked_text(_strip_decoration(text))


def ends_on_an_answer(text: str) -> bool:
    """Return whether a text marks a final answer or has one among its last words, and not just a number in prose."""
    if final_answer(text) is None:
        return False
    text = normalize_spelling(text)
    if _ANSWER_TAGS.search(text) or _find_marked_text(text) is not None:
        return True
    return any(final_answer(word) for word in text.split()[-_ENDING_WORD_COUNT:])


def _find_marked_text(text: str) -> str | None:
    """Return what is in the text's last LaTeX box, or else the first `####` line that gives a number, or else None.

    The last box counts, since a reply may correct itself. The first `####` counts, since a model that has not learnt
    to stop goes on to questions of its own, each with another `####`.
    """
    boxes = list(_BOX_START.finditer(text))
    if boxes:
        return _text_up_to_closing_brace(text, boxes[-1].end())

    for hashes in _AFTER_HASHES.finditer(text):
        line = hashes["line"].strip()
        is_markdown_heading = _HEADING.match(line) and text[hashes.end() :].strip()
        if _leading_amount(line) and not is_markdown_heading:
            return line
    return None


def _text_up_to_closing_brace(text: str, start: int) -> str:
    """Return the text from `start`, just after a `{`, up to the matching `}`. Return "" if the text ends first."""
    depth = 1
    for brace in re.finditer("[{}]", text[start:]):
        if brace[0] == "{":
            depth += 1
        else:
            depth -= 1
        if depth == 0:
            return text[start : start + brace.start()]
    return ""


def _answer_in_marked_text(marked: str) -> str | None:
    """Return the answer in the text of a box or a `####` line, or None if that text has no number or formula.

    All of the text is the answer, except for a unit. So `18 dollars` gives 18, but `3 or 4` and `not 5` stay whole.
    """
    text = _result_of_equation(_strip_decoration(marked))
    has_words = bool(_WORDS_IN_LATEX.search(marked)) or not _is_formula(text) or " (" in text
    amount = _leading_amount(text)
    if amount and has_words and _UNIT.fullmatch(text, len(amount)):
        return amount
    if _is_formula(text) or _find_amounts(text):
        return text
    return None


def _answer_in_unmarked_text(text: str) -> str | None:
    """Return the last amount or formula in a text that marks no answer, or None if the text has neither."""
    if _is_formula(text):
        return _result_of_equation(text)

    amounts = _find_amounts(text)
    last_amount_end = amounts[-1].end() if amounts else 0

    # A formula between delimiters, as in $x^2 + 1$, wins if it holds the last amount or comes after it.
    for delimited in reversed(list(_DELIMITED_FORMULA.finditer(text))):
        formula = "".join(delimited.groups("")).strip().rstrip(".")
        if delimited.end() > last_amount_end and _is_formula(formula):
            return _result_of_equation(formula)
    if not amounts:
        return None

    # The last amount may be only the end of a formula, as the 2 of x/2 is.
    start = amounts[-1].start()
    formula_start = _FORMULA_START.search(text, max(0, start - MAX_FORMULA_LENGTH), start)
    if formula_start:
        start = formula_start.start()
    return text[start:last_amount_end]


def _result_of_equation(formula: str) -> str:
    """Return the right side of `x = 5` or of `3 + 4 = 7`. An equation such as `x + y = 1` is returned whole."""
    *left_sides, result = [side.strip() for side in formula.split("=")]
    for side in left_sides:
        is_arithmetic = not re.search(r"[a-zA-Z<>!]|, ", _LATEX_COMMAND.sub("", side))
        if not is_arithmetic and not _UNKNOWN.fullmatch(side):
            return formula
    return result


def _strip_decoration(text: str) -> str:
    """Return the text without LaTeX's type styles, a final full stop, or the brackets or stars around a lone number."""
    text = _WORDS_IN_LATEX.sub(r" \1", text)
    text = re.sub(" +", " ", text).strip().rstrip(".")
    return re.sub(r"\A[(*_](-?[\d.]+)[)*_]\Z", r"\1", text)


def _leading_amount(text: str) -> str | None:
    """Return the amount that the text begins with, such as `3/4` of "3/4 cup", or None if it begins otherwise."""
    match = _NAME_OR_AMOUNT.match(text)
    if match is None:
        return None
    return match["amount"]


def _find_amounts(text: str) -> list[re.Match[str]]:
    """Return a match for each amount in the text. The digits in a name such as GPT-4 are no amount."""
    return [match for match in _NAME_OR_AMOUNT.finditer(text) if match["amount"]]


def _is_formula(text: str) -> bool:
    """Return whether all of the text is mathematics: it has a number, and no words or LaTeX delimiters."""
    if len(text) > MAX_FORMULA_LENGTH or not re.search(r"\d|\\pi|π|\\infty", text):
        return False
    is_a_name = re.fullmatch(r"[a-zA-Z][\w.-]*", text)
    has_delimiters = re.search(r"\\[(\[]", text)
    if is_a_name or has_delimiters:
        return False
    without_commands = _LATEX_COMMAND.sub(r"\\", text)  # a lone backslash stands for each, so that none is a word
    return not _SIGN_OF_PROSE.search(without_commands)
