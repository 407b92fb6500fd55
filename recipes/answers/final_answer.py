"""Finds the number or the formula that a text gives as its result."""

from __future__ import annotations

import re
from collections.abc import Iterator

from recipes.answers.numerals import CURRENCY, DECIMAL, SCALE, respelt

_LONGEST_FORMULA = 500  # characters
_LAST_WORDS = 3
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_BOX = re.compile(r"\\(?:boxed|fbox) ?\{")
_AFTER_HASHES = re.compile(r"#### ?(?P<line>.+)")
_WORDS_IN_LATEX = re.compile(r"\\(?:text\w*|math(?:rm|bf)|mbox) ?\{([^{}]*)\}")
# As in Pandoc, dollars enclose a formula only if they touch it and no digit follows, which tells it from two prices.
_DELIMITED = re.compile(
    r"\$\$([^$]+)\$\$|\$(?=\S)([^$\n]+)(?<=\S)\$(?!\d)|\\\((.{1,500}?)\\\)|\\\[((?s:.){1,500}?)\\\]"
)
_NOT_OF_A_FORMULA = re.compile(r"[^-+*/^=<>|!&,.%°π√¤()\[\]{}\\_\da-zA-Z ]|[a-zA-Z]{3}|(?<!\S)[a-zA-Z]{2}(?!\S)")
_COMMAND = re.compile(r"\\(?:begin|end)\{\w+\}|\\[a-zA-Z]+")
_NAME = r"[a-zA-Z][a-zA-Z\d]*(?:(?:[-_.][a-zA-Z\d]+)|[_^]\{[^{}]*\}|\^\d+)*"  # as team_20, GPT-4 and cm^2 are

_GROUP = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\}"
_TERM = rf"""(?:
      (?<![\w.])(?=\.)\.\d+ | (?=\d){DECIMAL}(?:[.,:]\d+)*            # with the rest of a time, a version or a list
    | \\frac\ ?(?:{_GROUP}|\d)\ ?(?:{_GROUP}|\d) | (?:\\sqrt|√)(?:\[\d\])?(?:{_GROUP}|\ ?\d+|\(\d+\)) | \\pi\b | π
)(?:[eE][-+]?\d+)?(?:\^(?:{_GROUP}|[-+]?\d+|\([-+]?\d+\)))?"""
_JOINT = r"(?:[-+*/] | \ [-+*/]\ | \ (?=\d+/\d) | \ ?(?=[\\√π]))"
_IN_PROSE = re.compile(
    rf"""{_NAME} | (?P<amount>
        (?:(?<![\da-zA-Z)])[-+])? (?:{CURRENCY}-?)? {_TERM} (?:{_JOINT}{_TERM})*+ (?:\ (?:{SCALE})\b)? (?:\ ?%)?
    )""",
    re.VERBOSE,
)


def final_answer(text: str) -> str | None:
    """Return the result that a text gives, if that is a number or a formula. The text must be without its thought.

    It is what the text marks: in `<answer>` tags, in its last box, or after GSM8K's `####`. Otherwise it is the last
    number, with all that belongs to it. So `3/4`, `10:30` and `2 + 3` are never taken for their last digits.
    """
    text = _in_last_tags(respelt(text))
    marked = _marked(text)
    answer = _last_amount(_unwrapped(text)) if marked is None else _only_amount(_unwrapped(marked))
    return answer and answer.rpartition("=")[2].strip()


def ends_on_an_answer(text: str) -> bool:
    """Whether the text marks a final answer or has one among its last words, as against a number inside prose."""
    if final_answer(text) is None:
        return False
    text = respelt(text)
    is_marked = bool(_TAGGED.search(text)) or _marked(text) is not None
    return is_marked or any(map(final_answer, text.split()[-_LAST_WORDS:]))


def _in_last_tags(text: str) -> str:
    return [text, *_TAGGED.findall(text)][-1]


def _marked(text: str) -> str | None:
    """Return what is in the last box, since a reply may correct itself, or else what follows the first `####`.

    A model that has not learnt to stop goes on to questions of its own, each with another `####`.
    """
    if boxes := list(_BOX.finditer(text)):
        return _up_to_closing_brace(text, boxes[-1].end())
    return next(_lines_after_hashes(text.rstrip()), None)


def _up_to_closing_brace(text: str, start: int) -> str:
    """A box that was cut short holds nothing."""
    depth = 1
    for brace in re.finditer("[{}]", text[start:]):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return text[start : start + brace.start()]
    return ""


def _lines_after_hashes(text: str) -> Iterator[str]:
    """Yield those that give a number. A Markdown heading such as `#### 1. Add` has words, and text below it."""
    for hashes in _AFTER_HASHES.finditer(text):
        line, is_last = hashes["line"].strip(), hashes.end() == len(text)
        is_a_heading = not is_last and re.match(r"\d+[.):](?!\d)|\d+ [A-Z]", line)
        opening = _IN_PROSE.match(line)
        if opening and opening["amount"] and not is_a_heading:
            yield line


def _unwrapped(text: str) -> str:
    return _WORDS_IN_LATEX.sub(r" \1", text).replace("  ", " ").strip().rstrip(".")


def _only_amount(marked: str) -> str | None:
    """A mark around several numbers, as in `3 or 4`, gives none of them alone."""
    return marked if len(_amounts_in(marked)) > 1 else _last_amount(marked)


def _amounts_in(text: str) -> list[re.Match[str]]:
    return [found for found in _IN_PROSE.finditer(text) if found["amount"]]


def _last_amount(text: str) -> str | None:
    if _is_formula(text):
        return text
    amounts = _amounts_in(text)
    after_last = amounts[-1].end() if amounts else 0
    for delimited in reversed(list(_DELIMITED.finditer(text))):
        inside = "".join(delimited.groups("")).strip().rstrip(".")
        if delimited.end() > after_last and _is_formula(inside):
            return inside
    return amounts[-1]["amount"] if amounts else None


def _is_formula(text: str) -> bool:
    """Whether all of it is mathematics, with a number in it and without words."""
    if len(text) > _LONGEST_FORMULA or not re.search(r"\d|\\pi|π|\\infty", text):
        return False
    is_a_name = re.fullmatch(r"[a-zA-Z][\w.-]*", text)
    has_delimiters = re.search(r"\\[(\[]", text)
    return not (is_a_name or has_delimiters or _NOT_OF_A_FORMULA.search(_COMMAND.sub("\\\\", text)))
