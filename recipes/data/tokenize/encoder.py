"""Text to token ids, with spans of the text carried over to spans of the tokens."""

from __future__ import annotations

import bisect
import functools
import re
from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from recipes.data.examples import Span

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Encoder:
    """It adds no token of its own, so BOS stands once: where the template or the caller puts it."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        controls = {id_: token.content for id_, token in tokenizer.added_tokens_decoder.items() if token.special}
        self.control_ids = frozenset(controls)
        spellings = sorted(filter(str.strip, controls.values()), key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, spellings)) or "(?!)")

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
