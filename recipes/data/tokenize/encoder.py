"""Turn text into token ids, and spans of that text into spans of the tokens."""

from __future__ import annotations

import bisect
import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from recipes.data.examples import MarkedText, Span

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_START = itemgetter(0)  # of a span
_END = itemgetter(1)


class Encoder:
    """Tokenizes text without adding tokens of its own, so BOS stands once: where the template or the caller puts it."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        controls = {id_: token.content for id_, token in tokenizer.added_tokens_decoder.items() if token.special}
        self.control_ids = frozenset(controls)
        self._control_pattern = _pattern_for_any(controls.values())

    def controls_in(self, texts: Iterable[str]) -> set[str]:
        """Return the control tokens, such as `<|im_end|>`, that any of the texts spell."""
        return set(self._control_pattern.findall("\0".join(texts)))

    def ids(self, text: str) -> list[int]:
        """Return the token ids of a text, without BOS or EOS."""
        if self._backend is None:
            return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return self._backend.encode(text, add_special_tokens=False).ids

    def with_spans(self, text: str, spans: Sequence[Span]) -> tuple[list[int], list[Span]]:
        """Return a text's token ids, and its spans of characters converted to spans of tokens.

        At inference a prompt is tokenized alone. So where it can be helped, no token straddles the start of a span.
        """
        if self._backend is None:  # only fast tokenizers give offsets
            return self.ids(text), [(len(self.ids(text[:start])), len(self.ids(text[:end]))) for start, end in spans]

        ids, offsets = self._encode_in_pieces(text, cuts=[])
        cuts = [start for start, _ in spans if _needs_a_cut(text, offsets, start)]
        if cuts:
            cut_ids, cut_offsets = self._encode_in_pieces(text, cuts)
            # SentencePiece puts a space before each piece. The cuts are kept only if they leave the text as it is.
            if self._decode(cut_ids) == self._decode(ids):
                ids = cut_ids
                offsets = cut_offsets

        token_spans = []
        for start, end in spans:
            first_token = bisect.bisect_right(offsets, start, key=_END)
            if _begins_before(offsets, first_token, start) and ids[first_token] in self.control_ids:
                first_token += 1  # some control tokens swallow the spaces after them
            token_spans.append((first_token, bisect.bisect_left(offsets, end, key=_START)))
        return ids, token_spans

    def each_with_spans(self, texts: Sequence[MarkedText]) -> Iterator[tuple[list[int], list[Span]]]:
        """Yield `with_spans` of each of a chat's texts, reusing the tokens of the prefix shared with the text before.

        No token reaches across a control token. So the tokens before a control token stay the same whatever follows.
        """
        prefix = ""
        prefix_ids: list[int] = []
        for marked in texts:
            text = marked.text
            first_reply_start = marked.spans[0][0]
            can_reuse = text.startswith(prefix) and self._boundary_pattern.match(text, len(prefix), first_reply_start)
            if not can_reuse:
                prefix = ""
                prefix_ids = []

            # Grow the prefix up to the last control token before the first reply.
            boundaries = list(self._boundary_pattern.finditer(text, len(prefix), first_reply_start))
            if boundaries:
                prefix_end = boundaries[-1].start()
                prefix_ids += self.ids(text[len(prefix) : prefix_end])
                prefix = text[:prefix_end]

            ids, spans = self.with_spans(text[len(prefix) :], shift_spans(marked.spans, -len(prefix)))
            yield prefix_ids + ids, shift_spans(spans, len(prefix_ids))

    @functools.cached_property
    def _boundary_pattern(self) -> re.Pattern[str]:
        """A pattern for the control tokens that the tokenizer matches as they are spelt, whatever precedes them.

        A text can be split before one without changing its tokens. For a slow tokenizer the pattern matches nothing.
        """
        spellings = []
        if self._backend:
            for token in self._tokenizer.added_tokens_decoder.values():
                if token.special and not (token.lstrip or token.normalized or token.single_word):
                    spellings.append(token.content)
        return _pattern_for_any(spellings)

    def _encode_in_pieces(self, text: str, cuts: list[int]) -> tuple[list[int], list[Span]]:
        """Tokenize the pieces of a text between `cuts` separately. Return all ids, and their offsets in the text."""
        ids: list[int] = []
        offsets: list[Span] = []
        for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True):
            piece = self._backend.encode(text[start:end], add_special_tokens=False)
            ids += piece.ids
            if start:
                offsets += shift_spans(piece.offsets, start)
            else:
                offsets += piece.offsets
        return ids, offsets

    def _decode(self, ids: list[int]) -> str:
        return self._backend.decode(ids, skip_special_tokens=False)

    @functools.cached_property
    def _backend(self) -> Any:
        """A copy of the fast tokenizer's backend, or None for a slow tokenizer.

        The copy never pads or truncates, whatever tokenizer.json says, and trims no space off the offsets.
        """
        if not self._tokenizer.is_fast:
            return None
        original = self._tokenizer.backend_tokenizer
        backend = type(original).from_str(original.to_str())
        backend.post_processor = None
        backend.encode_special_tokens = original.encode_special_tokens
        backend.no_padding()
        backend.no_truncation()
        return backend


def shift_spans(spans: Sequence[Span], by: int) -> list[Span]:
    return [(start + by, end + by) for start, end in spans]


def _needs_a_cut(text: str, offsets: list[Span], position: int) -> bool:
    """Return whether the text before `position` could get other tokens on its own than it has in the whole text."""
    token = bisect.bisect_right(offsets, position, key=_END)
    if _begins_before(offsets, token, position):
        return True
    # GPT-2's rules keep a blank line whole at the end of a text, and split it before a word.
    return position > 1 and text[position - 2 : position].isspace()


def _begins_before(offsets: list[Span], token: int, position: int) -> bool:
    """Return whether there is a token with the index `token`, and it begins before the character at `position`."""
    return token < len(offsets) and offsets[token][0] < position


def _pattern_for_any(spellings: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that matches any of the non-blank spellings, the longest first. With none, it never matches."""
    longest_first = sorted((spelling for spelling in spellings if spelling.strip()), key=len, reverse=True)
    if not longest_first:
        return re.compile("(?!)")
    return re.compile("|".join(map(re.escape, longest_first)))
