"""Keeps tokens out of everything that a run writes."""

from __future__ import annotations

import os
import re
from typing import Any

HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}\b")
_SECRET_NAME = re.compile(r"(^|_)(token|secret|password|api_?key)$", re.IGNORECASE)
_TOKENIZER_TOKEN = re.compile(r"(^|_)(bos|eos|pad|unk|sep|mask|start|stop|end|special|new|think)_token$")
HIDDEN = "<hidden>"


def hide_in_text(text: str) -> str:
    token = os.environ.get("HF_TOKEN", "").strip()
    return HUB_TOKEN.sub(HIDDEN, text.replace(token, HIDDEN) if len(token) >= 8 else text)


def is_secret_name(key: str) -> bool:
    name = key.rpartition(".")[2]
    return bool(_SECRET_NAME.search(name)) and not _TOKENIZER_TOKEN.search(name)


def hide_in_tree(tree: Any) -> Any:
    """A copy without hub tokens, and without the text under keys such as `api_key`."""
    if isinstance(tree, dict):
        return {
            key: HIDDEN if isinstance(value, str) and is_secret_name(str(key)) else hide_in_tree(value)
            for key, value in tree.items()
        }
    if isinstance(tree, list):
        return [hide_in_tree(item) for item in tree]
    return hide_in_text(tree) if isinstance(tree, str) else tree
