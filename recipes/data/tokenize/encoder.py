"""Text to token ids, with spans of the text carried over to spans of the tokens."""

from __future__ import annotations

import bisect
import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from recipes.data.examples import Marked, Span

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Encoder:
    """It adds no token of its own, so BOS stands once: where the template or the caller puts it."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        controls = {id_: token.content for id_, token in tokenizer.added_tokens_decoder.items() if token.special}
        self.control_ids = frozenset(controls)
        self._control = _any_of(controls.values())

    def controls_in(self, texts: Iterable[str]) -> set[str]:
        return set(self._control.findall("\0".join(texts)))

    def ids(self, text: str) -> list[int]:
        if self._backend is None:
            return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return self._backend.encode(text, add_special_tokens=False).ids

    def with_spans(self, text: str, spans: Sequence[Span]) -> tuple[list[int], list[Span]]:
        """At inference a prompt is tokenized alone, so where it can be helped no token straddles a span's start."""
        if self._backend is None:  # only fast tokenizers give offsets
            return self.ids(text), [(len(self.ids(text[:start])), len(self.ids(text[:end]))) for start, end in spans]
        ids, offsets = self._pieces(text, [])
        firsts = [bisect.bisect_right(offsets, start, key=itemgetter(1)) for start, _ in spans]
        cuts = [
            start
            for first, (start, _) in zip(firsts, spans, strict=True)
            # GPT-2's rules keep a blank line whole at the end of a text, and split it before a word.
            if _straddles(offsets, first, start) or (start > 1 and text[start - 2 : start].isspace())
        ]
        if cuts:
            cut_ids, cut_offsets = self._pieces(text, cuts)
            # SentencePiece would put a space before each piece.
            if self._backend.decode(cut_ids, False) == self._backend.decode(ids, False):
                ids, offsets = cut_ids, cut_offsets
        found = []
        for start, end in spans:
            first = bisect.bisect_right(offsets, start, key=itemgetter(1))
            first += _straddles(offsets, first, start) and ids[first] in self.control_ids  # some swallow spaces
            found.append((first, bisect.bisect_left(offsets, end, key=itemgetter(0))))
        return ids, found

    def each_with_spans(self, texts: Sequence[Marked]) -> Iterator[tuple[list[int], list[Span]]]:
        """As `with_spans` for each of a chat's texts, without tokenizing again what one shares with the one before.

        No token reaches across a control token, so the tokens before one hold whatever follows it.
        """
        shared, shared_ids = "", list[int]()
        for marked in texts:
            first_reply = marked.spans[0][0]
            if not (marked.text.startswith(shared) and self._border.match(marked.text, len(shared), first_reply)):
                shared, shared_ids = "", []
            borders = [border.start() for border in self._border.finditer(marked.text, len(shared), first_reply)]
            if borders:
                shared_ids += self.ids(marked.text[len(shared) : borders[-1]])
                shared = marked.text[: borders[-1]]
            ids, spans = self.with_spans(marked.text[len(shared) :], _shifted(marked.spans, -len(shared)))
            yield shared_ids + ids, _shifted(spans, len(shared_ids))

    @functools.cached_property
    def _border(self) -> re.Pattern[str]:
        """Finds the control tokens that are matched as they are spelt, whatever stands before them."""
        tokens = self._tokenizer.added_tokens_decoder.values() if self._backend else ()
        plain = [one for one in tokens if one.special and not (one.lstrip or one.normalized or one.single_word)]
        return _any_of(token.content for token in plain)

    def _pieces(self, text: str, cuts: list[int]) -> tuple[list[int], list[Span]]:
        ids: list[int] = []
        offsets: list[Span] = []
        for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True):
            piece = self._backend.encode(text[start:end], add_special_tokens=False)
            ids += piece.ids
            offsets += [(start + first, start + last) for first, last in piece.offsets] if start else piece.offsets
        return ids, offsets

    @functools.cached_property
    def _backend(self) -> Any:
        """A copy that never pads or truncates, whatever tokenizer.json says, and trims no space off the offsets."""
        if not self._tokenizer.is_fast:
            return None
        original = self._tokenizer.backend_tokenizer
        backend = type(original).from_str(original.to_str())
        backend.post_processor, backend.encode_special_tokens = None, original.encode_special_tokens
        backend.no_padding()
        backend.no_truncation()
        return backend


def _straddles(offsets: list[Span], token: int, position: int) -> bool:
    return token < len(offsets) and offsets[token][0] < position


def _any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(filter(str.strip, spellings), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _shifted(spans: Sequence[Span], by: int) -> list[Span]:
    return [(start + by, end + by) for start, end in spans]
