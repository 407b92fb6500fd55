"""Keeps access tokens and other secrets out of everything that a run writes."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}\b")
_SECRET_NAME = re.compile(
    r"(^|[_-])(token|secret|password|passwd|authorization|(api|access|secret|private)[_-]?key)$", re.IGNORECASE
)
_TOKENIZER_TOKEN = re.compile(r"(^|_)(bos|eos|pad|unk|sep|mask|start|stop|end|special|new|think)_token$")
_SHORTEST_TOKEN = 8  # a shorter value of HF_TOKEN would match ordinary text
HIDDEN = "<hidden>"

_URL_PASSWORD = re.compile(r"(?P<before>://[^\s/:@]*:)(?P<value>[^\s/]+)(?=@)")
_QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
_INTERPOLATION = r"\$\{[^{}]*\}"
# Each of these finds a name, up to where its value starts. The second pattern of a pair then finds that value.
_NAMED_VALUES = (
    # A whole override: `plugins.x.api_key=VALUE`.
    (re.compile(r"\A\+{0,2}(?P<name>[\w./@-]+)="), re.compile(r".+", re.DOTALL)),
    # An entry of a dictionary, whose value may have spaces: `{api_key: VALUE, ...}`.
    (
        re.compile(r"""[{,]\s*['"]?(?P<name>[\w.-]+)['"]?\s*:\s*"""),
        re.compile(rf"{_QUOTED}|{_INTERPOLATION}|(?:\\.|[^,{{}}])+"),
    ),
    # In a sentence or in a URL's query: `api_key=VALUE`, `api_key: VALUE` or `Authorization: Bearer VALUE`.
    (
        re.compile(r"""(?<![\w.-])(?P<name>[\w.-]+)['"]?\s*[:=]\s*(?:(?:Bearer|Basic) )?"""),
        re.compile(rf"""{_QUOTED}|{_INTERPOLATION}|[^\s,&{{}}\]'"]+"""),
    ),
)
# A value that only points to a secret, as `${oc.env:KEY}` does, or that is none, as in "loss per token: 0.31".
_NO_SECRET = re.compile(r"""['"]?(\$\{[\w.:]+\}|null|true|false|\d{1,3}(\.\d+)?\.?)['"]?""")


def hide_in_text(text: str) -> str:
    """Return the text with `<hidden>` for the value of HF_TOKEN and for anything that looks like a hub token."""
    token = os.environ.get("HF_TOKEN", "").strip()
    if len(token) >= _SHORTEST_TOKEN:
        text = text.replace(token, HIDDEN)
    return HUB_TOKEN.sub(HIDDEN, text)


def is_secret_name(key: str) -> bool:
    """Return whether a dotted key names a secret, as `hub_token` and `api_key` do, and `eos_token` does not."""
    name = key.rpartition(".")[2]
    return bool(_SECRET_NAME.search(name)) and not _TOKENIZER_TOKEN.search(name)


def hide_in_typed_text(text: str, known_secrets: Iterable[str] = ()) -> str:
    """Return an argument of a command, or a user's note, with `<hidden>` for each secret in it.

    Those are hub tokens, the passwords of URLs, values that follow a name such as `api_key`, and `known_secrets`.
    """
    text = hide_in_text(text)
    for secret in sorted(known_secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_TOKEN:
            text = text.replace(secret, HIDDEN)
    text = _URL_PASSWORD.sub(rf"\g<before>{HIDDEN}", text)
    for name_pattern, value_pattern in _NAMED_VALUES:
        text = _hide_named_values(text, name_pattern, value_pattern)
    return text


def _hide_named_values(text: str, name_pattern: re.Pattern[str], value_pattern: re.Pattern[str]) -> str:
    """Return the text with `<hidden>` for the value after each name of a secret that `name_pattern` finds."""
    for name in reversed(list(name_pattern.finditer(text))):  # from the end, so that the earlier positions stay valid
        value = value_pattern.match(text, name.end())
        if value and is_secret_name(name["name"]) and not _NO_SECRET.fullmatch(value[0]):
            text = text[: value.start()] + HIDDEN + text[value.end() :]
    return text


def secrets_in(tree: Any) -> Iterator[str]:
    """Yield each text in nested dictionaries and lists that is under a key such as `api_key`."""
    if isinstance(tree, list):
        for item in tree:
            yield from secrets_in(item)
    elif isinstance(tree, dict):
        for key, value in tree.items():
            if isinstance(value, str) and is_secret_name(str(key)):
                yield value
            else:
                yield from secrets_in(value)


def _is_url_with_secret(text: str) -> bool:
    """Return whether the whole text is a URL, and has a password or a secret in its query."""
    return bool(re.fullmatch(r"[\w+.-]+://\S+", text)) and hide_in_typed_text(text) != text


def hide_in_tree(tree: Any) -> Any:
    """Return a copy of nested dictionaries and lists without their secrets.

    Those are hub tokens, the text under keys such as `api_key`, and any value that is a URL with a secret in it.
    """
    if isinstance(tree, str):
        return HIDDEN if _is_url_with_secret(tree) else hide_in_text(tree)
    if isinstance(tree, list):
        return [hide_in_tree(item) for item in tree]
    if not isinstance(tree, dict):
        return tree

    cleaned = {}
    for key, value in tree.items():
        if isinstance(value, str) and is_secret_name(str(key)):
            cleaned[key] = HIDDEN
        else:
            cleaned[key] = hide_in_tree(value)
    return cleaned
