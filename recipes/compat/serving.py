"""What `serve` needs of transformers' parser of replies, beyond its public names."""

from __future__ import annotations

from typing import Any

from transformers.cli.serving.utils import get_response_template

__all__ = ["get_response_template", "unparsed_text"]


def unparsed_text(parser: Any) -> str:
    """Return the text that a `ResponseParser` holds back because it may be the start of a marker."""
    return parser._buffer[parser._pos :]
