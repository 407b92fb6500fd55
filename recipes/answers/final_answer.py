"""Finds the number or the formula that a text gives as its result."""

from __future__ import annotations

import re

from recipes.answers.numerals import CURRENCY, DECIMAL, SCALE, respelt

_LONGEST_FORMULA = 500  # characters
_LAST_WORDS = 3
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_BOX = re.compile(r"\\(?:boxed|fbox) ?\{")
_AFTER_HASHES = re.compile(r"#### ?(?P<line>.+)")
_HEADING = re.compile(r"\d+(?:[.):]| -)? ?[A-Z][a-z]|\d+[.):] \D")  # 1. Add, 1 - Add, 2 Solve
_WORDS_IN_LATEX = re.compile(r"\\(?:text\w*|math(?:rm|bf)|mbox) ?\{([^{}]*)\}")
# As in Pandoc, dollars enclose a formula only if they touch it and no digit follows, which tells it from two prices.
_DELIMITED = re.compile(
    r"\$\$([^$]+)\$\$ | \$(?=\S)([^$\n]+)(?<=\S)\$(?!\d) | \\\((.{1,500}?)\\\) | \\\[((?s:.){1,500}?)\\\]", re.VERBOSE
)
_COMMAND = re.compile(r"\\(?:begin|end)\{\w+\}|\\[a-zA-Z]+")
_SIGN_OF_PROSE = re.compile(
    r"""[^-+*/^=<>≤≥≠±÷|&,.%°π√¤()\[\]{}\\_\da-zA-Z\ ]   # a character that no formula has
    | [a-zA-Z]{3} | (?<!\S)[a-zA-Z]{2}(?!\S)             # a word, as against the variables in 2xy""",
    re.VERBOSE,
)
_NAME = r"[a-zA-Z][a-zA-Z\d]*(?:(?:[-_.][a-zA-Z\d]+)|[_^]\{[^{}]*\}|\^\d+)*"  # as team_20, GPT-4 and cm^2 are
_UNKNOWN = re.compile(r"\\?[a-zA-Z]+(?:_\{?\w+\}?)?(?:\(\w+\))?")  # what is solved for: x, x_1, \theta, f(2)

_GROUP = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\}"
_TERM = rf"""(?:
      (?<![\w.])(?=\.)\.\d+ | (?=\d){DECIMAL}(?:[.,:]\d+)*            # with the rest of a time, a version or a list
    | \\frac\ ?(?:{_GROUP}|\d)\ ?(?:{_GROUP}|\d) | (?:\\sqrt|√)(?:\[\d\])?(?:{_GROUP}|\ ?\d+|\(\d+\)) | \\pi\b | π
)(?:[eE][-+]?\d+)?(?:\^(?:{_GROUP}|[-+]?\d+|\([-+]?\d+\)))?"""
_JOINT = r"""(?:
      [-+*/÷] | \ [-+*/÷]\                 # 3/4 and 2 + 3, but not 5 -3
    | \ (?=\d+/\d) | \ ?(?=[\\√π])         # 1 1/2 and 2\pi
)"""
# What follows a number and changes its meaning. Any other word there is its unit.
_SUFFIX = (
    rf"(?:\ (?i:{SCALE})\b | \ ?% | [kKMBxy]\b | \ ?[ap]\.?m\b | \ ?(?:pi\b|[\N{{GREEK SMALL LETTER ALPHA}}-ω](?!\w)))"
)
_IN_PROSE = re.compile(
    rf"""{_NAME} | (?P<amount>
        (?:(?<![\da-zA-Z)])[-+])? (?:{CURRENCY}-?)? {_TERM} (?:{_JOINT}{_TERM})*+ {_SUFFIX}?
    )""",
    re.VERBOSE,
)
_OPENS_A_FORMULA = re.compile(r"(?:\S*[\w)][/*^+÷]|\w\(|[≤≥≠±] ?)\Z")  # before the last digits of x/2 or sqrt(2)
_UNIT = re.compile(r"(?: ?[^\W\d_][^\W\d]*[./]?| ?[$€£°]|\^\{?[23]\}?)*+(?: \(.*\))?")  # and perhaps a remark


def final_answer(text: str) -> str | None:
    """Return the result that a text gives, if that is a number or a formula. The text must be without its thought.

    It is what the text marks: in `<answer>` tags, in its last box, or after GSM8K's `####`. Otherwise it is the last
    number, with all that belongs to it. So `3/4`, `10:30` and `2 + 3` are never taken for their last digits.
    """
    text = _in_last_tags(respelt(text))
    marked = _marked(text)
    if marked is not None:
        return _whole_of(marked)
    return _last_amount(_unwrapped(text))


def ends_on_an_answer(text: str) -> bool:
    """Whether the text marks a final answer or has one among its last words, as against a number inside prose."""
    if final_answer(text) is None:
        return False
    text = respelt(text)
    is_marked = bool(_TAGGED.search(text)) or _marked(text) is not None
    return is_marked or any(map(final_answer, text.split()[-_LAST_WORDS:]))


def _in_last_tags(text: str) -> str:
    tagged = _TAGGED.findall(text)
    return tagged[-1] if tagged else text


def _marked(text: str) -> str | None:
    """Return what is in the last box, since a reply may correct itself, or else what follows the first `####`.

    A model that has not learnt to stop goes on to questions of its own, each with another `####`.
    """
    boxes = list(_BOX.finditer(text))
    if boxes:
        return _up_to_closing_brace(text, boxes[-1].end())
    for hashes in _AFTER_HASHES.finditer(text):
        line = hashes["line"].strip()
        is_a_heading = _HEADING.match(line) and text[hashes.end() :].strip()
        if _opening_amount(line) and not is_a_heading:
            return line
    return None


def _up_to_closing_brace(text: str, start: int) -> str:
    """A box that was cut short holds nothing."""
    depth = 1
    for brace in re.finditer("[{}]", text[start:]):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return text[start : start + brace.start()]
    return ""


def _whole_of(marked: str) -> str | None:
    """All that is marked is the answer, but for a unit. So `3 or 4` and `not 5` are no plain numbers."""
    text = _right_of_equals(_unwrapped(marked))
    has_words = bool(_WORDS_IN_LATEX.search(marked)) or not _is_formula(text) or " (" in text
    amount = _opening_amount(text)
    if amount and has_words and _UNIT.fullmatch(text, len(amount)):
        return amount
    if _is_formula(text) or _amounts_in(text):
        return text
    return None


def _last_amount(text: str) -> str | None:
    if _is_formula(text):
        return _right_of_equals(text)
    amounts = _amounts_in(text)
    after_last = amounts[-1].end() if amounts else 0
    for delimited in reversed(list(_DELIMITED.finditer(text))):
        inside = "".join(delimited.groups("")).strip().rstrip(".")
        if delimited.end() > after_last and _is_formula(inside):
            return _right_of_equals(inside)
    if not amounts:
        return None
    start = amounts[-1].start()
    opening = _OPENS_A_FORMULA.search(text, max(0, start - _LONGEST_FORMULA), start)
    return text[opening.start() if opening else start : after_last]


def _right_of_equals(formula: str) -> str:
    """Return the result of `x = 5` or of `3 + 4 = 7`. An equation such as `x + y = 1` is an answer as a whole."""
    *sides, result = map(str.strip, formula.split("="))
    for side in sides:
        is_a_sum = not re.search(r"[a-zA-Z<>!]|, ", _COMMAND.sub("", side))
        if not (is_a_sum or _UNKNOWN.fullmatch(side)):
            return formula
    return result


def _unwrapped(text: str) -> str:
    """The text without LaTeX's type styles, a full stop, or the brackets or stars around a lone number."""
    text = re.sub(" +", " ", _WORDS_IN_LATEX.sub(r" \1", text)).strip().rstrip(".")
    return re.sub(r"\A[(*_](-?[\d.]+)[)*_]\Z", r"\1", text)


def _opening_amount(text: str) -> str | None:
    found = _IN_PROSE.match(text)
    return found["amount"] if found else None


def _amounts_in(text: str) -> list[re.Match[str]]:
    return [found for found in _IN_PROSE.finditer(text) if found["amount"]]


def _is_formula(text: str) -> bool:
    """Whether all of it is mathematics, with a number in it and without words."""
    if len(text) > _LONGEST_FORMULA or not re.search(r"\d|\\pi|π|\\infty", text):
        return False
    is_a_name = re.fullmatch(r"[a-zA-Z][\w.-]*", text)
    has_delimiters = re.search(r"\\[(\[]", text)
    return not (is_a_name or has_delimiters or _SIGN_OF_PROSE.search(_COMMAND.sub("\\\\", text)))
