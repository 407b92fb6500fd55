"""Describes a tokenizer in a GGUF file's metadata, in llama.cpp's terms."""

from __future__ import annotations

import json
from collections.abc import Container, Iterator
from typing import Any

import gguf
from gguf import TokenType

from recipes.core.errors import UserError
from recipes.export.gguf.families import USE_THE_CONVERTER
from recipes.models.vocabulary import AddedTokens

_SENTENCEPIECE_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"

# The parts of the regular expressions with which well-known tokenizers cut text into words.
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_MARKS = r" ?[^\s\p{L}\p{N}]+"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = rf"{_CONTRACTION}|{_WORD_PREFIX}\p{{L}}+"
_LOWER_WORD = rf"{_WORD_PREFIX}{_UPPER}*{_LOWER}+"
_UPPER_WORD = rf"{_WORD_PREFIX}{_UPPER}+{_LOWER}*"
# llama.cpp has its pre-tokenizers built in, and a file only names one. These are the names, by the tokenizer's steps.
_PRE_TOKENIZERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (rf"{_WORDS}|\p{{N}}{{1,3}}|{_MARKS}[\r\n]*|{_BLANKS}",): "llama-bpe",
    (rf"{_WORDS}|\p{{N}}|{_MARKS}[\r\n]*|{_BLANKS}",): "qwen2",
    (rf"{_LOWER_WORD}|{_UPPER_WORD}|\p{{N}}|{_MARKS}[\r\n/]*|{_BLANKS}",): "tekken",
    (
        rf"{_LOWER_WORD}{_CONTRACTION}?|{_UPPER_WORD}{_CONTRACTION}?|\p{{N}}{{1,3}}|{_MARKS}[\r\n/]*|{_BLANKS}",
    ): "gpt-4o",
}


class GgufVocabulary:
    """Translates a BPE tokenizer, either byte-level or in SentencePiece's style, to GGUF metadata."""

    def __init__(self, tokens: AddedTokens, stop_ids: list[int], prompt: list[int], *, is_chat: bool) -> None:
        """Raise a `UserError` for any other kind of tokenizer.

        `prompt` is any prompt that the model might be given. It shows which token a prompt begins with.
        """
        tokenizer = tokens.tokenizer
        self._tokenizer = tokenizer
        self._stop_ids = stop_ids
        self._adds_bos = prompt[0] == tokenizer.bos_token_id and tokenizer.encode("a")[0] == tokenizer.bos_token_id
        self._text_follows_control_token = is_chat and prompt[0] in tokenizer.added_tokens_decoder

        definition = {}
        if tokenizer.is_fast:
            definition = json.loads(tokenizer.backend_tokenizer.to_str())
        self._bpe = definition.get("model", {})
        # None for a tokenizer in SentencePiece's style.
        self._pre_tokenizer = _PRE_TOKENIZERS.get(tuple(_pre_tokenizer_steps(definition.get("pre_tokenizer"))))
        if self._bpe.get("type") != "BPE" or not (self._pre_tokenizer or self._bpe["byte_fallback"]):
            raise UserError(f"format=gguf does not know this model's kind of tokenizer. {USE_THE_CONVERTER}")

    def add_metadata(self, writer: gguf.GGUFWriter, vocab_size: int) -> None:
        """Add the tokens, their merges, the special tokens and the chat template to the GGUF file's metadata.

        `vocab_size` is the number of the model's embeddings. Those that have no token get a padding name.
        """
        tokenizer = self._tokenizer
        token_by_id = {token_id: token for token, token_id in tokenizer.get_vocab().items()}
        added_by_id = tokenizer.added_tokens_decoder
        types = []
        tokens = []
        for token_id in range(vocab_size):
            types.append(self._token_type(token_id, token_by_id.get(token_id), added_by_id.get(token_id)))
            tokens.append(token_by_id.get(token_id, f"[PAD{token_id}]"))

        if self._pre_tokenizer:
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre(self._pre_tokenizer)
            writer.add_token_types(types)
            writer.add_token_list(tokens)
            writer.add_token_merges([" ".join(pair) for pair in self._bpe["merges"]])
        else:
            writer.add_tokenizer_model("llama")
            writer.add_tokenizer_pre("default")
            writer.add_token_types(types)
            self._add_sentencepiece_tokens(writer, tokens, added_by_id)

        self._add_special_token_ids(writer, vocab_size)
        writer.add_add_bos_token(self._adds_bos)
        writer.add_add_eos_token(False)
        writer.add_chat_template(tokenizer.get_chat_template())

    def _add_sentencepiece_tokens(self, writer: gguf.GGUFWriter, tokens: list[str], added_ids: Container[int]) -> None:
        """Add the tokens of a tokenizer in SentencePiece's style, with scores that stand in for its merges."""
        # llama.cpp joins the two neighbours whose union scores highest, so an earlier merge gets a higher score.
        merges = self._bpe["merges"]
        ranks: dict[str, int] = {}
        for rank, pair in enumerate(merges):
            ranks.setdefault("".join(pair), rank)
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])

        # llama.cpp looks for added tokens in the raw text, so they are written with real spaces.
        spellings = []
        for token_id, token in enumerate(tokens):
            if token_id in added_ids:
                spellings.append(token.replace(_SENTENCEPIECE_SPACE, " "))
            else:
                spellings.append(token)
        writer.add_token_list(spellings)

        # llama.cpp puts SentencePiece's space at the start and after every control token, or nowhere. So do what the
        # tokenizer does at the place where a prompt's text begins.
        probe = "a"
        if self._text_follows_control_token:
            probe = self._tokenizer.eos_token + probe
        writer.add_add_space_prefix(_SENTENCEPIECE_SPACE in "".join(self._tokenizer.tokenize(probe)))

    def _add_special_token_ids(self, writer: gguf.GGUFWriter, vocab_size: int) -> None:
        """Add the ids of the tokenizer's special tokens, and of up to two more tokens that end a reply.

        The end token stays the tokenizer's `eos_token`, since templates write it. llama.cpp also stops on an "end of
        turn" and an "end of message" token, so the run's other stop tokens take those two roles.
        """
        tokenizer = self._tokenizer
        ids_by_role = {
            "bos": tokenizer.bos_token_id,
            "eos": tokenizer.eos_token_id,
            "unk": tokenizer.unk_token_id,
            "pad": tokenizer.pad_token_id,
        }
        other_stops = [stop for stop in self._stop_ids if stop != tokenizer.eos_token_id]
        ids_by_role.update(zip(("eot", "eom"), other_stops, strict=False))
        for role, token_id in ids_by_role.items():
            if token_id is not None and token_id < vocab_size:
                getattr(writer, f"add_{role}_token_id")(token_id)

    def _token_type(self, token_id: int, token: str | None, added_token: Any) -> TokenType:
        """Return llama.cpp's type for one token.

        `token` is None if no token has this id. `added_token` is the tokenizer's `AddedToken` for it, or None.
        """
        if token is None:
            return TokenType.UNUSED
        is_sentencepiece = not self._pre_tokenizer
        is_special = added_token is not None and added_token.special
        if is_special or token_id in self._stop_ids:
            if is_sentencepiece and token == self._bpe["unk_token"]:
                return TokenType.UNKNOWN
            return TokenType.CONTROL
        if is_sentencepiece and len(token) == len("<0x00>") and token.startswith("<0x"):
            return TokenType.BYTE
        if added_token is not None:
            return TokenType.USER_DEFINED
        return TokenType.NORMAL


def _pre_tokenizer_steps(pre_tokenizer: dict[str, Any] | None) -> Iterator[str]:
    """Yield each step with which a pre-tokenizer from tokenizer.json cuts text: its regular expression, or its type."""
    if not pre_tokenizer:
        return
    step_type = pre_tokenizer["type"]
    if step_type == "ByteLevel" and not pre_tokenizer["use_regex"]:  # it only maps bytes to characters
        return

    regex = pre_tokenizer.get("pattern", {}).get("Regex")
    if step_type == "Sequence":
        for step in pre_tokenizer["pretokenizers"]:
            yield from _pre_tokenizer_steps(step)
    elif regex:
        yield regex
    elif pre_tokenizer.get("add_prefix_space"):
        yield f"{step_type} with a space"
    else:
        yield step_type
