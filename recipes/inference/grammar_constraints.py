"""The constraints that follow a reply through a grammar with llguidance's matcher."""

from __future__ import annotations

import json
import re
from collections import defaultdict

import numpy
import torch
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray
from torch import Tensor

from recipes.core.errors import RunError, first_line
from recipes.system.transfer import to_device

# An escape in a JSON string, or as much of one as the text ends with. A surrogate pair is one escape.
_ESCAPE = re.compile(rb"\\ud[89ab]..\\u....|\\ud[89ab]..(?:\\(?:u.{0,3})?)?\Z|\\u.{0,4}|\\.?", re.DOTALL)
_START_OF_ESCAPE = re.compile(rb"\\(?:u|\Z)")
_CONTINUATION_BYTES = range(0x80, 0xC0)  # of UTF-8


class GrammarConstraint:
    """Holds one reply to a grammar. It raises `RunError` if the grammar proves too complex to follow."""

    def __init__(self, matcher: LLMatcher, stops: list[int]) -> None:
        self._matcher = matcher
        self._stops = stops
        self._has_ended = False

    def restrict(self, scores: Tensor) -> None:
        """Set the score of each token that may not come next to minus infinity."""
        allowed = self._allowed_by_grammar(scores.shape[-1])
        self._raise_if_failed()
        allowed[self._stops] = self._matcher.is_accepting()  # also a stop token that is ordinary text
        if not allowed.any():
            raise RunError("the reply cannot be completed to fit its schema with any of the model's tokens.")
        scores.masked_fill_(to_device(torch.from_numpy(~allowed), scores.device), -torch.inf)

    def advance(self, token: int) -> None:
        """Add the token that was chosen to the reply. Tokens after its end are padding."""
        if self._has_ended:
            return
        if token not in self._stops:
            self._consume(token)
            self._raise_if_failed()
        elif self._matcher.is_accepting():
            self._has_ended = True
        else:
            raise RunError("the reply ended before it fitted its schema.")

    def _consume(self, token: int) -> None:
        self._matcher.consume_token(token)

    def _allowed_by_grammar(self, width: int) -> NDArray[numpy.bool_]:
        """Return for each of `width` tokens whether it may come next. Those that the tokenizer lacks may not."""
        bits = numpy.frombuffer(self._matcher.compute_bitmask(), numpy.uint8)
        return numpy.unpackbits(bits, count=width, bitorder="little").view(numpy.bool_)

    def _raise_if_failed(self) -> None:
        if self._matcher.is_error():
            cause = first_line(self._matcher.get_error())[:300]
            raise RunError(f"the reply could not be held to its schema ({cause}). Simplify the schema.")


class TokenBytes:
    """The bytes of a tokenizer's tokens, with the indexes that an `EscapingConstraint` needs."""

    def __init__(self, tokenizer: LLTokenizer) -> None:
        self.of_token = [
            b"" if tokenizer.is_special_token(token) else tokenizer.decode_bytes([token])
            for token in range(tokenizer.vocab_size)
        ]
        self.token_of_byte = {text[0]: token for token, text in enumerate(self.of_token) if len(text) == 1}
        self.first_bytes = numpy.array([text[0] if text else -1 for text in self.of_token])
        self.opens_escape = numpy.array([bool(_START_OF_ESCAPE.search(text)) for text in self.of_token])

    @property
    def has_single_bytes(self) -> bool:
        """Whether the tokenizer can write a character byte by byte."""
        return all(byte in self.token_of_byte for byte in _CONTINUATION_BYTES)


class EscapingConstraint(GrammarConstraint):
    r"""Also lets a reply write the grammar's characters beyond ASCII as escapes, as `json.dumps` does: \u00e9 for é.

    llguidance matches a schema's keys and enums only as plain characters. So the matcher is given the character in
    place of its escape, and a token that ends inside an escape is held back from it until the escape is complete.
    """

    def __init__(self, matcher: LLMatcher, stops: list[int], characters: set[str], vocabulary: TokenBytes) -> None:
        super().__init__(matcher, stops)
        self._vocabulary = vocabulary
        self._held = b""
        self._characters = {json.dumps(char)[1:-1].encode(): char.encode() for char in characters}  # by the escape
        # For each beginning of an escape, the characters that it may become, grouped by their first byte.
        self._completions: dict[bytes, dict[bytes, list[bytes]]] = defaultdict(lambda: defaultdict(list))
        for escape, character in self._characters.items():
            for length in range(1, len(escape)):
                self._completions[escape[:length]][character[:1]].append(character)

    def _consume(self, token: int) -> None:
        """Pass the matcher a token with its escapes undone, or hold the token back if it ends inside an escape."""
        text = self._vocabulary.of_token[token]
        if not self._held and not self._vocabulary.opens_escape[token]:
            super()._consume(token)
            return

        plain, partial = self._unescaped(self._held + text)
        if text and partial:
            self._held += text
            return
        self._held = b""
        self._matcher.consume_tokens(self._as_tokens(plain + partial))
        if not text:  # a control token
            super()._consume(token)

    def _allowed_by_grammar(self, width: int) -> NDArray[numpy.bool_]:
        """Return the tokens that the matcher allows, and those that it would allow with their escapes undone."""
        plain, partial = self._unescaped(self._held)
        if not self._held:
            allowed = super()._allowed_by_grammar(width)
            candidates = self._vocabulary.opens_escape
        else:
            allowed = self._allowed_after(plain + partial, width)
            next_bytes = {escape[len(partial)] for escape in self._characters if escape.startswith(partial)}
            candidates = numpy.isin(self._vocabulary.first_bytes, list(next_bytes))

        for token in numpy.flatnonzero(candidates[:width] & ~allowed[: len(candidates)]).tolist():
            allowed[token] = self._may_continue_with(self._held + self._vocabulary.of_token[token])
        return allowed

    def _allowed_after(self, text: bytes, width: int) -> NDArray[numpy.bool_]:
        """Return the tokens that the matcher would allow after this text, and leave the matcher where it is."""
        if not self._matches(text):
            return numpy.zeros(width, numpy.bool_)
        self._matcher.consume_tokens(self._as_tokens(text))
        allowed = super()._allowed_by_grammar(width)
        self._matcher.rollback(len(text))
        return allowed

    def _may_continue_with(self, text: bytes) -> bool:
        """Return whether the matcher would take this text with its escapes undone, the last one perhaps completed."""
        plain, partial = self._unescaped(text)
        if not self._matches(plain):
            return False
        if not partial:
            return True
        for first_byte, characters in self._completions[partial].items():
            if self._matches(plain + first_byte) and any(self._matches(plain + char) for char in characters):
                return True
        return self._matches(plain + partial)

    def _unescaped(self, text: bytes) -> tuple[bytes, bytes]:
        """Return the text with the escapes of the grammar's characters undone, and any part of one that ends it."""
        escapes = _ESCAPE.findall(text)
        partial = b""
        if escapes and escapes[-1] in self._completions and text.endswith(escapes[-1]):
            partial = escapes[-1]
        plain = _ESCAPE.sub(lambda match: self._characters.get(match[0], match[0]), text.removesuffix(partial))
        return plain, partial

    def _matches(self, text: bytes) -> bool:
        """Return whether the matcher would take this text next."""
        if not self._vocabulary.token_of_byte.keys() >= set(text):
            return False
        return self._matcher.validate_tokens(self._as_tokens(text)) == len(text)

    def _as_tokens(self, text: bytes) -> list[int]:
        return [self._vocabulary.token_of_byte[byte] for byte in text]
