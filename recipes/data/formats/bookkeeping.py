"""Tell a bookkeeping cell, such as an id or a date, from a cell that could change what is asked or learnt."""

from __future__ import annotations

import datetime
import functools
import re
from collections.abc import Mapping
from enum import Enum, auto
from typing import Any

from recipes.data.formats.cells import snake_case


class ColumnRole(Enum):
    """What a column is for, going by its name. Each comment says when such a column counts as bookkeeping."""

    RECORD = auto()  # An id, a date or a link. Always bookkeeping.
    ORIGIN = auto()  # Where the row came from. Bookkeeping unless it holds prose.
    SOURCE = auto()  # Either an origin or the text to work on. Bookkeeping if it holds a name.
    MEASURE = auto()  # A count, a size or a score. Bookkeeping if it holds a number.
    SUBJECT = auto()  # What the row is about. Bookkeeping beside a reply; beside plain text it may be the reply.
    UNKNOWN = auto()


def _ending_in(words: str) -> str:
    """Return a pattern for the snake-case names whose last word is one of the space-separated `words`."""
    return rf"(.*_)?({'|'.join(words.split())})"


# The first pattern that matches the whole of a name in snake case gives the column's role.
_ROLE_BY_PATTERN = {
    r"(is|has|should|was|train|target)_.*": ColumnRole.UNKNOWN,
    r"meta(data)?|extra_info|unused|(created|updated|modified|published|posted)(_.*)?": ColumnRole.RECORD,
    r"(n|num)_.*|index_level|.*(chosen|rejected).*_(score|rating|reward)|(score|rating|reward)_.*": ColumnRole.MEASURE,
    r"(lang|language)_.*|(.*_)?(model|file|dataset|source|author|user)_name|(chosen|rejected)_model": ColumnRole.ORIGIN,
    _ending_in(
        "id ids uid uuid guid qid pmid doi pk hash checksum md sha url urls uri link links permalink href "
        "website date time timestamp datetime ts at update author authors annotator reviewer creator username license "
        "licence meta metadata"
    ): ColumnRole.RECORD,
    _ending_in(
        "idx index no nr number path file filename day year origin dataset corpus subset split set dump repo "
        "site publisher title by model generator version revision lang language locale ref"
    ): ColumnRole.ORIGIN,
    _ending_in("source sources src task"): ColumnRole.SOURCE,
    _ending_in(
        "n num row line page count length len size tokens words chars turns seed temperature latency ms "
        "seconds duration cost column unnamed start end offset"
    ): ColumnRole.MEASURE,
    _ending_in(
        "category categories subcategory topic topics domain subject tag tags keywords type kind genre "
        "difficulty level ability skill group section channel name email country region city"
    ): ColumnRole.SUBJECT,
}
_LABEL_WORDS = {"answer", "label", "class", "category", "intent", "correct", "gold"}
_LOOKS_LIKE_AN_ID = re.compile(
    r"""(https?://|www\.)\S+ | [\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12} | [\da-f]{24,} | [a-z]{1,8}-\d{4,}
    | \d{4}-\d\d-\d\d([T\ ][\d:.+Z\ -]+)? | \d\d?[./]\d\d?[./]\d{4}(\ [\d:]+)?""",
    re.VERBOSE | re.IGNORECASE,
)
_MAX_WORDS_IN_A_TAG = 12
_MAX_LETTERS_IN_A_TAG = 24  # for scripts that are written without spaces
_SENTENCE_ENDS = (".", "?", "!", "。", "\N{FULLWIDTH QUESTION MARK}", "\N{FULLWIDTH EXCLAMATION MARK}")


def is_bookkeeping(column: Any, value: Any, *, has_reply: bool) -> bool:
    """Return whether a cell only describes its row, as an id, a date or a source's name does.

    The column's name decides first. Under an unknown name, only a date, a link or an id is bookkeeping.
    """
    match _role_of(column, has_reply):
        case ColumnRole.RECORD:
            return True
        case ColumnRole.MEASURE:
            return is_number(value)
        case ColumnRole.SOURCE:
            return _is_a_tag(value) and _is_a_name(str(value))
        case ColumnRole.ORIGIN:
            return _is_a_tag(value)
        case ColumnRole.SUBJECT if has_reply:
            return _is_a_tag(value)

    if isinstance(value, str):
        return bool(_LOOKS_LIKE_AN_ID.fullmatch(value.strip()))
    return isinstance(value, datetime.date)


def is_number(value: Any) -> bool:
    """Return whether a value is an int, a float, or text that spells a plain decimal. `007` and `True` are not."""
    if isinstance(value, str):
        return bool(re.fullmatch(r"\s*-?(0|[1-9]\d*)(\.\d+)?\s*", value))
    return type(value) in (int, float)


@functools.lru_cache(1024)
def words_of(column: Any) -> tuple[str, ...]:
    """Split a column's name into lower-case words: `answerKey2` gives `answer` and `key`."""
    return tuple(re.findall("[a-z]+", snake_case(column)))


@functools.lru_cache(1024)
def _role_of(column: Any, has_reply: bool) -> ColumnRole:
    """Return the role that a column's name suggests. `has_reply` says that another column holds the row's reply."""
    if str(column).strip() in ("", "#", "№"):
        return ColumnRole.MEASURE

    words = words_of(column)
    if not has_reply and _LABEL_WORDS.intersection(words[:-1]):  # label_id may be the reply
        return ColumnRole.UNKNOWN

    name = "_".join(words)
    for pattern, role in _ROLE_BY_PATTERN.items():
        if re.fullmatch(pattern, name):
            return role
    return ColumnRole.UNKNOWN


def _is_a_tag(value: Any) -> bool:
    """Return whether a value is a short label or a list of short labels, rather than a sentence or a passage."""
    if isinstance(value, list | tuple):
        return all(map(_is_a_tag, value))
    if not isinstance(value, str):
        return not isinstance(value, Mapping | bool)

    text = value.strip()
    if "\n" in text:
        return False
    if " " not in text:
        if text.isascii():
            return True
        if len(text) > _MAX_LETTERS_IN_A_TAG:
            return False
    return len(text.split()) <= _MAX_WORDS_IN_A_TAG and not text.endswith(_SENTENCE_ENDS)


def _is_a_name(text: str) -> bool:
    """Return whether a short text reads as a name, rather than as a sentence or as code.

    `cn_k12`, `support chat` and `World Health Organization` are names. `The cat sleeps` and `f(x)` are not.
    """
    words = text.split()
    if len(words) <= 2:
        looks_like_code = re.search(r"\w\(|[=;{]", text)
        return not looks_like_code or bool(_LOOKS_LIKE_AN_ID.fullmatch(text))

    lower_case_words = sum(word[0].islower() for word in words)
    is_mostly_capitalized = 2 * lower_case_words < len(words) - 1
    return is_mostly_capitalized or text.startswith("[")
