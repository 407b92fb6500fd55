"""A tokenizer in llama.cpp's terms."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

import gguf
from gguf import TokenType

from recipes.core.errors import UserError
from recipes.export.gguf.families import ELSEWHERE
from recipes.models.vocabulary import AddedTokens

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_CONTRACTION, _BEFORE = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_MARKS, _BLANKS = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = rf"{_CONTRACTION}|{_BEFORE}\p{{L}}+"
_CASED = rf"{_BEFORE}{_UPPER}*{_LOWER}+", rf"{_BEFORE}{_UPPER}+{_LOWER}*"
# llama.cpp has the ways of cutting text into words built in, and a file only names one.
_SPLITTERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (rf"{_WORDS}|\p{{N}}{{1,3}}|{_MARKS}[\r\n]*|{_BLANKS}",): "llama-bpe",
    (rf"{_WORDS}|\p{{N}}|{_MARKS}[\r\n]*|{_BLANKS}",): "qwen2",
    (rf"{_CASED[0]}|{_CASED[1]}|\p{{N}}|{_MARKS}[\r\n/]*|{_BLANKS}",): "tekken",
    (rf"{_CASED[0]}{_CONTRACTION}?|{_CASED[1]}{_CONTRACTION}?|\p{{N}}{{1,3}}|{_MARKS}[\r\n/]*|{_BLANKS}",): "gpt-4o",
}


class GgufVocabulary:
    """Byte-level BPE, or SentencePiece's."""

    def __init__(self, tokens: AddedTokens, stops: list[int], prompt: list[int], *, is_chat: bool) -> None:
        """The prompt is any that the model might be given."""
        self._tokenizer, self._stops = tokens.tokenizer, stops
        self._opens_with_bos = prompt[0] == self._tokenizer.bos_token_id == self._tokenizer.encode("a")[0]
        # llama.cpp puts SentencePiece's space at the start and after every control token, or nowhere.
        self._before_text = self._tokenizer.eos_token * (is_chat and prompt[0] in self._tokenizer.added_tokens_decoder)
        rules = json.loads(self._tokenizer.backend_tokenizer.to_str()) if self._tokenizer.is_fast else {}
        self._model = rules.get("model", {})
        self._splitter = _SPLITTERS.get(tuple(_steps(rules.get("pre_tokenizer"))))
        if self._model.get("type") != "BPE" or not (self._splitter or self._model["byte_fallback"]):
            raise UserError(f"format=gguf does not know this model's kind of tokenizer. {ELSEWHERE}")

    def describe(self, writer: gguf.GGUFWriter, size: int) -> None:
        tokenizer = self._tokenizer
        known = {number: token for token, number in tokenizer.get_vocab().items()}
        added = {number: token.special for number, token in tokenizer.added_tokens_decoder.items()}
        types = [self._type(number, known.get(number), added.get(number)) for number in range(size)]
        spellings = [known.get(number, f"[PAD{number}]") for number in range(size)]
        writer.add_tokenizer_model("gpt2" if self._splitter else "llama")
        writer.add_tokenizer_pre(self._splitter or "default")
        writer.add_token_types(types)
        if self._splitter:
            writer.add_token_list(spellings)
            writer.add_token_merges([" ".join(pair) for pair in self._model["merges"]])
        else:  # llama.cpp joins the neighbours whose union scores highest, and finds added tokens in the text as it is
            ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(self._model["merges"])))}
            writer.add_token_scores([-float(ranks.get(token, len(self._model["merges"]))) for token in spellings])
            writer.add_token_list(
                [one.replace(_SPACE, " ") if at in added else one for at, one in enumerate(spellings)]
            )
            writer.add_add_space_prefix(_SPACE in "".join(tokenizer.tokenize(f"{self._before_text}a")))

        # Templates write `eos_token`, so that stays. llama.cpp also stops on the ends of a turn and of a message.
        others = [stop for stop in self._stops if stop != tokenizer.eos_token_id]
        special = {kind: getattr(tokenizer, f"{kind}_token_id") for kind in ("bos", "eos", "unk", "pad")}
        for kind, number in (special | dict(zip(("eot", "eom"), others, strict=False))).items():
            if number is not None and number < size:
                getattr(writer, f"add_{kind}_token_id")(number)
        writer.add_add_bos_token(self._opens_with_bos)
        writer.add_add_eos_token(False)
        writer.add_chat_template(tokenizer.get_chat_template())

    def _type(self, number: int, token: str | None, is_special: bool | None) -> TokenType:
        if token is None:
            return TokenType.UNUSED
        if is_special or number in self._stops:
            return TokenType.UNKNOWN if token == self._model["unk_token"] and not self._splitter else TokenType.CONTROL
        if not self._splitter and len(token) == len("<0x00>") and token.startswith("<0x"):
            return TokenType.BYTE
        return TokenType.NORMAL if is_special is None else TokenType.USER_DEFINED


def _steps(splitter: dict[str, Any] | None) -> Iterator[str]:
    if not splitter or (splitter["type"] == "ByteLevel" and not splitter["use_regex"]):
        return
    if splitter["type"] == "Sequence":
        for step in splitter["pretokenizers"]:
            yield from _steps(step)
    else:
        yield splitter.get("pattern", {}).get("Regex") or splitter["type"] + " with a space" * (
            splitter.get("add_prefix_space") or 0
        )
