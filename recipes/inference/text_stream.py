"""Turns a reply's tokens into text while they arrive."""

from __future__ import annotations

from transformers import PreTrainedTokenizerBase

_INCOMPLETE_CHARACTER = "\N{REPLACEMENT CHARACTER}"  # what the first bytes of a longer character decode to


class TextStream:
    """Gives pieces of text that add up to what decoding all the tokens at once gives.

    A token's text can depend on the token before it, as a space does in SentencePiece. So the tokens of each piece are
    decoded after those of the piece before.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._previous: list[int] = []  # the tokens of the last piece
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
