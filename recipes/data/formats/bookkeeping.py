"""Tells a cell that only keeps the books, such as an id, from one that could change what is asked or learnt."""

from __future__ import annotations

import datetime
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum, auto
from typing import Any

from recipes.data.formats.cells import is_blank, parsed, snake_case, verdict_in
from recipes.data.formats.messages import is_message


class Role(Enum):
    """What a column's name says of it."""

    METADATA = auto()  # bookkeeping, whatever it holds
    ORIGIN = auto()  # which row this is and where it came from: bookkeeping, unless it holds prose
    MEASURE = auto()  # bookkeeping if it is a number
    SUBJECT = auto()  # what the row is about: bookkeeping beside a reply, but beside plain text it may be the reply
    UNKNOWN = auto()


_LAST_WORDS = {
    Role.METADATA: "meta metadata unused",
    Role.ORIGIN: "id ids uid uuid guid qid pmid doi idx index hash checksum md sha url urls uri link links permalink "
    "href path file filename date time timestamp datetime at on by created updated modified update published year "
    "source sources src origin dataset corpus subset split set dump repo site publisher title author authors "
    "annotator reviewer creator username model generator license licence version revision lang language locale ref",
    Role.MEASURE: "n no nr num number row line page count length len size tokens words chars turns seed temperature "
    "latency ms seconds duration cost column level unnamed start end offset",
    Role.SUBJECT: "category categories subcategory topic topics domain subject tag tags keywords type kind task genre "
    "difficulty level ability skill group section channel name country region city",
}
_ROLES = {word: role for role, words in _LAST_WORDS.items() for word in words.split()}
_OF_AN_ANSWER = {"answer", "label", "class", "category", "intent", "correct", "target", "gold"}
_OF_A_PAIR = {"chosen", "rejected"}
_LIKE_AN_ID = re.compile(
    r"https?://\S+ | [\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12} | [\da-f]{24,} | \d{4}-\d\d-\d\d([T ][\d:.+Z -]+)?",
    re.VERBOSE | re.IGNORECASE,
)
_WORDS_IN_A_TAG, _LETTERS_IN_A_TAG = 12, 24  # the second is for scripts without spaces


def is_bookkeeping(column: Any, value: Any, *, has_reply: bool) -> bool:
    role = _role_of(column, has_reply)
    if role is Role.METADATA or isinstance(value, datetime.date):
        return True
    if role is Role.MEASURE:
        return is_number(value)
    if role is Role.ORIGIN or (role is Role.SUBJECT and has_reply):
        return _is_a_tag(value)
    return isinstance(value, str) and bool(_LIKE_AN_ID.fullmatch(value.strip()))


def only_repeats(value: Any, texts: Sequence[str]) -> bool:
    """Whether a cell says nothing beyond these texts of its row: it is a part of them, or it is made of them all."""
    if verdict_in(value) is not None:  # a 0 is in many texts
        return False
    if isinstance(value, str) and all(part.strip() in value for text in texts for part in text.split("\n\n")):
        return True
    return all(any(_has_words(text, piece) for text in texts) for piece in _pieces(value))


def is_number(value: Any) -> bool:
    if isinstance(value, str):
        return bool(re.fullmatch(r"\s*-?(0|[1-9]\d*)(\.\d+)?\s*", value))
    return type(value) in (int, float)


def words_of(column: Any) -> list[str]:
    return re.findall("[a-z]+", snake_case(column))


@functools.lru_cache(1024)
def _role_of(column: Any, has_reply: bool) -> Role:
    words = words_of(column)
    if not words:
        return Role.MEASURE if str(column).strip() in ("", "#", "№") else Role.UNKNOWN
    if words[0] in ("meta", "metadata") or words == ["extra", "info"]:
        return Role.METADATA
    if words[0] in ("n", "num") or words == ["index", "level"] or (words[1:] and _OF_A_PAIR.intersection(words)):
        return Role.ORIGIN if words[-1] == "model" else Role.MEASURE  # as a side's score is, once the pair is ranked
    if words[1:] and words[0] in ("language", "lang"):  # language_score
        return Role.ORIGIN
    if _OF_AN_ANSWER.intersection(words[:-1]) and not has_reply:  # label_id
        return Role.UNKNOWN
    if words[-1] == "name" and _ROLES.get(words[0]) is Role.ORIGIN:  # model_name
        return Role.ORIGIN
    return _ROLES.get(words[-1], Role.UNKNOWN)


def _is_a_tag(value: Any) -> bool:
    """As against a sentence or a passage."""
    if isinstance(value, list | tuple):
        return all(map(_is_a_tag, value))
    if not isinstance(value, str):
        return not isinstance(value, Mapping)
    words = value.split()
    if len(words) < 2:
        return value.isascii() or len(value) <= _LETTERS_IN_A_TAG or bool(_LIKE_AN_ID.match(value))
    return len(words) <= _WORDS_IN_A_TAG and "\n" not in value.strip() and not words[-1].endswith((".", "?", "!"))


def _pieces(value: Any) -> Iterator[str]:
    """The texts inside a value, without the roles of any messages."""
    if isinstance(value, str):
        value = parsed(value) or value
    if isinstance(value, Mapping):
        is_role = ("role", "from").__contains__ if is_message(value) else ().__contains__
        value = [item for key, item in value.items() if not is_role(key)]
    if isinstance(value, list | tuple):
        for item in value:
            yield from _pieces(item)
    elif not is_blank(value):
        yield str(value).strip()


def _has_words(text: str, words: str) -> bool:
    """Whether they stand in the text, and not merely inside longer words."""
    at = text.find(words)
    while at >= 0:
        beside = text[max(at - 1, 0) : at] + text[at + len(words) : at + len(words) + 1]
        if not any(letter.isascii() and letter.isalnum() for letter in beside):
            return True
        at = text.find(words, at + 1)
    return False
