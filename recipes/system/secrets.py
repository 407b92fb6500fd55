"""Keeps access tokens and other secrets out of everything that a run writes."""

from __future__ import annotations

import os
import re
from typing import Any

HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}\b")
_SECRET_NAME = re.compile(r"(^|_)(token|secret|password|api_?key)$", re.IGNORECASE)
_TOKENIZER_TOKEN = re.compile(r"(^|_)(bos|eos|pad|unk|sep|mask|start|stop|end|special|new|think)_token$")
_SHORTEST_TOKEN = 8  # a shorter value of HF_TOKEN would match ordinary text
HIDDEN = "<hidden>"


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


def hide_in_tree(tree: Any) -> Any:
    """Return a copy of nested dictionaries and lists without hub tokens, or the text under keys such as `api_key`."""
    if isinstance(tree, str):
        return hide_in_text(tree)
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
