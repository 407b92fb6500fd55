"""Turns a reply's tokens into text while they arrive."""

from __future__ import annotations

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

_INCOMPLETE_CHARACTER = "\N{REPLACEMENT CHARACTER}"  # what the first bytes of a longer character decode to


class TextStream:
    """Gives pieces of text that add up to what decoding all the tokens at once gives.

    A token's text can depend on the token before it, as a space does in SentencePiece. So the tokens of each piece are
    decoded after those of the piece before.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, prompt: Sequence[int] = ()) -> None:
        """Begin a text. If it goes on from a `prompt`, it keeps the space that its first token may begin with."""
        self._tokenizer = tokenizer
        self._previous = list(prompt[-1:])  # the tokens of the last piece
        if _INCOMPLETE_CHARACTER in self._decode(self._previous):
            self._previous = []
        self._pending: list[int] = []

    def add(self, token: int) -> str:
        """Return the text that this token completes. It is empty in the middle of a character."""
        self._pending.append(token)
        text = self._pending_text()
        if not text or text.endswith(_INCOMPLETE_CHARACTER):
            return ""
        self._previous = self._pending
        self._pending = []
        return text

    def flush(self) -> str:
        """Return the text of the tokens that `add` has held back. Call this when the reply has ended."""
        text = self._pending_text()
        self._pending = []
        return text

    def _pending_text(self) -> str:
        return self._decode(self._previous + self._pending)[len(self._decode(self._previous)) :]

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)
