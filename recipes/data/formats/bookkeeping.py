"""Tells a cell that only keeps the books, such as an id, from one that could change what is asked or learnt."""

from __future__ import annotations

import datetime
import functools
import re
from collections.abc import Mapping
from enum import Enum, auto
from typing import Any

from recipes.data.formats.cells import snake_case


class Role(Enum):
    """What a column's name says of it, and when that makes it bookkeeping."""

    RECORD = auto()  # an id, a date or a link: whatever it holds
    ORIGIN = auto()  # where the row came from: unless it holds prose
    SOURCE = auto()  # the same, or else the text to work on: if it holds a name
    MEASURE = auto()  # if it is a number
    SUBJECT = auto()  # what the row is about: beside a reply, since beside plain text it may be the reply
    UNKNOWN = auto()


# The first pattern that matches the whole of a name in snake case gives its role.
_ROLES = {
    r"(is|has|should|was|train|target)_.*": Role.UNKNOWN,
    r"meta(data)?|extra_info|unused|(created|updated|modified|published|posted)(_.*)?": Role.RECORD,
    r"(n|num)_.*|index_level|.*(chosen|rejected).*_(score|rating|reward)|(score|rating|reward)_.*": Role.MEASURE,
    r"(lang|language)_.*|(.*_)?(model|file|dataset|source|author|user)_name|(chosen|rejected)_model": Role.ORIGIN,
}
_LAST_WORDS = {
    Role.RECORD: "id ids uid uuid guid qid pmid doi pk hash checksum md sha url urls uri link links permalink href "
    "website date time timestamp datetime ts at update author authors annotator reviewer creator username license "
    "licence meta metadata",
    Role.ORIGIN: "idx index no nr number path file filename day year origin dataset corpus subset split set dump repo "
    "site publisher title by model generator version revision lang language locale ref",
    Role.SOURCE: "source sources src task",
    Role.MEASURE: "n num row line page count length len size tokens words chars turns seed temperature latency ms "
    "seconds duration cost column unnamed start end offset",
    Role.SUBJECT: "category categories subcategory topic topics domain subject tag tags keywords type kind genre "
    "difficulty level ability skill group section channel name email country region city",
}
_ROLES |= {rf"(.*_)?({'|'.join(words.split())})": role for role, words in _LAST_WORDS.items()}
_OF_A_LABEL = {"answer", "label", "class", "category", "intent", "correct", "gold"}
_LIKE_AN_ID = re.compile(
    r"""(https?://|www\.)\S+ | [\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12} | [\da-f]{24,} | [a-z]{1,8}-\d{4,}
    | \d{4}-\d\d-\d\d([T\ ][\d:.+Z\ -]+)? | \d\d?[./]\d\d?[./]\d{4}(\ [\d:]+)?""",
    re.VERBOSE | re.IGNORECASE,
)
_WORDS_IN_A_TAG, _LETTERS_IN_A_TAG = 12, 24  # the second is for scripts without spaces
_SENTENCE_ENDS = (".", "?", "!", "。", "\N{FULLWIDTH QUESTION MARK}", "\N{FULLWIDTH EXCLAMATION MARK}")


def is_bookkeeping(column: Any, value: Any, *, has_reply: bool) -> bool:
    match _role_of(column, has_reply):
        case Role.RECORD:
            return True
        case Role.MEASURE:
            return is_number(value)
        case Role.SOURCE:
            return _is_a_tag(value) and _is_a_name(str(value))
        case Role.ORIGIN:
            return _is_a_tag(value)
        case Role.SUBJECT if has_reply:
            return _is_a_tag(value)
    return isinstance(value, datetime.date) or (isinstance(value, str) and bool(_LIKE_AN_ID.fullmatch(value.strip())))


def is_number(value: Any) -> bool:
    if isinstance(value, str):
        return bool(re.fullmatch(r"\s*-?(0|[1-9]\d*)(\.\d+)?\s*", value))
    return type(value) in (int, float)


@functools.lru_cache(1024)
def words_of(column: Any) -> tuple[str, ...]:
    return tuple(re.findall("[a-z]+", snake_case(column)))


@functools.lru_cache(1024)
def _role_of(column: Any, has_reply: bool) -> Role:
    words = words_of(column)
    if str(column).strip() in ("", "#", "№"):
        return Role.MEASURE
    if not has_reply and _OF_A_LABEL.intersection(words[:-1]):  # label_id may be the reply
        return Role.UNKNOWN
    return next((role for names, role in _ROLES.items() if re.fullmatch(names, "_".join(words))), Role.UNKNOWN)


def _is_a_tag(value: Any) -> bool:
    """As against a sentence or a passage."""
    if isinstance(value, list | tuple):
        return all(map(_is_a_tag, value))
    if not isinstance(value, str):
        return not isinstance(value, Mapping | bool)
    text = value.strip()
    if " " not in text and text.isascii():
        return "\n" not in text
    is_short = len(text.split()) <= _WORDS_IN_A_TAG and (" " in text or len(text) <= _LETTERS_IN_A_TAG)
    return is_short and "\n" not in text and not text.endswith(_SENTENCE_ENDS)


def _is_a_name(text: str) -> bool:
    """As `cn_k12`, `support chat` and `World Health Organization` are, and `The cat sleeps` and `f(x)` are not."""
    words = text.split()
    if len(words) <= 2:
        return not re.search(r"\w\(|[=;{]", text) or bool(_LIKE_AN_ID.fullmatch(text))
    return 2 * sum(word[0].islower() for word in words) < len(words) - 1 or text.startswith("[")
