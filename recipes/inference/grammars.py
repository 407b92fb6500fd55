"""Holds replies to a rule in llguidance's dialect of Lark, such as the one that `json_rule` makes of a schema."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Sequence

import llguidance
from transformers import PreTrainedTokenizerBase

from recipes.answers.json_text import MARGIN
from recipes.answers.thoughts import Preamble
from recipes.core.errors import UserError, first_line
from recipes.inference.grammar_constraints import EscapingConstraint, GrammarConstraint, TokenBytes

# Where the text is forced, llguidance would also force its own split into tokens, which a model may not have learnt.
_GRAMMAR_OPTIONS = '%llguidance {"no_forcing": true}'
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)


class Grammars:
    """Makes constraints for the replies of one model. Building this takes up to a second, and threads may share it."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, stops: Sequence[int]) -> None:
        self._stops = list(stops)
        try:
            self._tokenizer = llguidance.LLTokenizer(_definition_of(tokenizer), eos_token=self._stops)
        except ValueError as error:
            raise UserError(
                f"replies cannot be held to a schema with this model's tokenizer ({first_line(error)[:200]}). "
                "Add schema=false."
            ) from None
        # These match no text of a grammar, and so never appear inside a JSON string.
        self._control_tokens = {
            text: token
            for text, token in tokenizer.get_added_vocab().items()
            if self._tokenizer.is_special_token(token)
        }

    def constraint(self, rule: str, preamble: Preamble) -> GrammarConstraint:
        """Return a constraint for one reply: what `preamble` allows, an answer that matches `rule`, and a stop."""
        lines = [
            _GRAMMAR_OPTIONS,
            "start: preamble answer MARGIN?",
            f"MARGIN: /{MARGIN}/",
            *self._preamble_rules(preamble),
            f"answer: {rule}",
        ]
        matcher = llguidance.LLMatcher(self._tokenizer, "\n".join(lines), log_level=0, limits=_LIMITS)
        if matcher.is_error():
            raise UserError(f"the schema cannot be enforced: {first_line(matcher.get_error())[:300]}")

        beyond_ascii = {character for character in set(rule) if not character.isascii()}
        if beyond_ascii and self._token_bytes.has_single_bytes:
            return EscapingConstraint(matcher, self._stops, beyond_ascii, self._token_bytes)
        return GrammarConstraint(matcher, self._stops)

    def text_rule(self, text: str) -> str:
        """Return the Lark expression for a fixed text, in which the model's control tokens may stand."""
        parts = []
        for piece in self._split_at_control_tokens(text):
            if piece in self._control_tokens:
                parts.append(f"<[{self._control_tokens[piece]}]>")
            else:
                parts.append(json.dumps(piece, ensure_ascii=False))
        return " ".join(parts)

    @functools.cached_property
    def _token_bytes(self) -> TokenBytes:
        return TokenBytes(self._tokenizer)

    def matches(self, rule: str, text: str) -> bool:
        """Return whether the whole of a text matches the Lark expression `rule`."""
        matcher = llguidance.LLMatcher(self._tokenizer, f"start: {rule}", log_level=0, limits=_LIMITS)
        tokens = self._tokenizer.tokenize_bytes(text.encode(errors="surrogatepass"))
        return matcher.consume_tokens(tokens) and matcher.is_accepting()

    def bytes_of(self, token: int) -> bytes:
        """Return the bytes that a token stands for. There are none for a number that the tokenizer lacks."""
        if token >= self._tokenizer.vocab_size:
            return b""
        return self._tokenizer.decode_bytes([token])

    def _split_at_control_tokens(self, text: str) -> list[str]:
        """Return a text's control tokens and the pieces between them, in order."""
        present = sorted((token for token in self._control_tokens if token in text), key=len, reverse=True)
        if not present:
            return [text]
        pieces = re.split(f"({'|'.join(map(re.escape, present))})", text)
        return [piece for piece in pieces if piece]

    def _preamble_rules(self, preamble: Preamble) -> list[str]:
        """Return the Lark rules that define `preamble`: all that may come before the answer."""
        if not preamble.closer:
            return ["preamble: MARGIN?"]

        first_piece, *other_pieces = self._split_at_control_tokens(preamble.closer)
        if preamble.must_be_empty:
            thought = f"thought: MARGIN? {self.text_rule(first_piece)}"
        elif first_piece in self._control_tokens:
            thought = f"thought: /(?s:.*)/ {self.text_rule(first_piece)}"
        else:
            thought = f"thought[lazy]: /(?s:.*)/ {self.text_rule(first_piece)}"
        rest = " ".join(["thought", *map(self.text_rule, other_pieces), "MARGIN?"])
        if preamble.is_open:
            return [f"preamble: {rest}", thought]
        with_thought = f"{self.text_rule(preamble.opener)} {rest}"
        return [f"preamble: MARGIN? ({with_thought} | {self.text_rule(preamble.instead)})", thought]


def _definition_of(tokenizer: PreTrainedTokenizerBase) -> str:
    """Return the tokenizer as the JSON that llguidance reads. Raise `ValueError` if it has no such form."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError("it is not built on the tokenizers library")
    definition = json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
    decoder = definition["decoder"] or {}
    if decoder.get("type") == "Metaspace":  # llguidance knows SentencePiece only by the decoder that Llama 2 has
        spaces = {"type": "Replace", "pattern": {"String": decoder["replacement"]}, "content": " "}
        definition["decoder"] = {"type": "Sequence", "decoders": [spaces, {"type": "ByteFallback"}]}
    return json.dumps(definition)
