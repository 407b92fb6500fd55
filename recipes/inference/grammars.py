"""Holds replies to a rule in llguidance's dialect of Lark, such as the one that `json_rule` makes of a schema."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence

import llguidance
import llguidance.hf
import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from recipes.answers.json_text import MARGIN
from recipes.answers.thoughts import Preamble
from recipes.core.errors import RunError, UserError, first_line
from recipes.system.transfer import to_device

# Where the text is forced, llguidance would also force its own split into tokens, which a model may not have learnt.
_GRAMMAR_OPTIONS = '%llguidance {"no_forcing": true}'
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)


class Grammars:
    """Makes constraints for the replies of one model. Building this takes up to a second, and threads may share it."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, stops: Sequence[int]) -> None:
        self._stops = list(stops)
        size = max(tokenizer.get_vocab().values()) + 1
        try:
            self._tokenizer = llguidance.hf.from_tokenizer(tokenizer, n_vocab=size, eos_token=self._stops)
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
            "start: MARGIN? preamble answer MARGIN?",
            f"MARGIN: /{MARGIN}/",
            *self._preamble_rules(preamble),
            f"answer: {rule}",
        ]
        if preamble.is_open:  # the thought takes any white space itself
            lines[1] = "start: preamble answer MARGIN?"
        matcher = llguidance.LLMatcher(self._tokenizer, "\n".join(lines), log_level=0, limits=_LIMITS)
        if matcher.is_error():
            raise UserError(f"the schema cannot be enforced: {first_line(matcher.get_error())[:300]}")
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
            return ['preamble: ""']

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
        return [f"preamble: {self.text_rule(preamble.opener)} {rest} | {self.text_rule(preamble.instead)}", thought]


class GrammarConstraint:
    """Holds one reply to a grammar. It raises `RunError` if the grammar proves too complex to follow."""

    def __init__(self, matcher: llguidance.LLMatcher, stops: list[int]) -> None:
        self._matcher = matcher
        self._stops = stops
        self._has_ended = False

    def restrict(self, scores: Tensor) -> None:
        """Set the score of each token that may not come next to minus infinity."""
        allowed = self._allowed_tokens(scores.shape[-1])
        if not allowed.any():
            raise RunError("the reply cannot be completed to fit its schema with any of the model's tokens.")
        scores.masked_fill_(to_device(torch.from_numpy(~allowed), scores.device), -torch.inf)

    def advance(self, token: int) -> None:
        """Add the token that was chosen to the reply. Tokens after its end are padding."""
        if self._has_ended:
            return
        if token not in self._stops:
            self._matcher.consume_token(token)
            self._raise_if_failed()
        elif self._matcher.is_accepting():
            self._has_ended = True
        else:
            raise RunError("the reply ended before it fitted its schema.")

    def _allowed_tokens(self, width: int) -> NDArray[numpy.bool_]:
        """Return for each of `width` tokens whether it may come next. Those that the tokenizer lacks may not."""
        bits = numpy.frombuffer(self._matcher.compute_bitmask(), numpy.uint8)
        self._raise_if_failed()
        allowed = numpy.unpackbits(bits, count=width, bitorder="little").view(numpy.bool_)
        allowed[self._stops] = self._matcher.is_accepting()  # also a stop token that is ordinary text
        return allowed

    def _raise_if_failed(self) -> None:
        if self._matcher.is_error():
            cause = first_line(self._matcher.get_error())[:300]
            raise RunError(f"the reply could not be held to its schema ({cause}). Simplify the schema.")
