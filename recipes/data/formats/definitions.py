"""The formats that rows come in: the fields that each needs, and the function that builds its example."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from recipes.core.run import PAIR_COLUMNS
from recipes.data.examples import Document, Example, MarkedText
from recipes.data.formats import chats, pairs, token_rows
from recipes.data.formats.columns import Cells


@dataclass(frozen=True)
class Format:
    """One shape of row, and how to make an example of it."""

    name: str
    needs: tuple[str, ...]  # the fields that a row must have
    build: Callable[[Cells], Example]
    is_pair: bool = False
    # The names under which people know this format, keyed by the columns that give them away, joined by "+".
    known_as: Mapping[str, str] = field(default_factory=dict)
    # The fields beyond `needs` that `dataset.prompt` or `dataset.completion` may build.
    may_build: tuple[str, ...] = ()


def _read_document(cells: Cells) -> Document:
    return Document(cells["text"].text())


def _read_segments(cells: Cells) -> MarkedText:
    """Join a row's segments into one text, in which the segments whose label is true carry loss."""
    text = ""
    spans = []
    for segment in cells["segments"].items():
        piece = segment.at("text").text()
        label = segment.at("label").number()
        if label is None:
            raise segment.error('is not a segment such as {"label": true, "text": "Hello"}')
        if label and piece:
            spans.append((len(text), len(text) + len(piece)))
        text += piece
    return MarkedText(text, tuple(spans))


CHAT_AND_REFERENCE = Format("messages", ("messages", "completion"), chats.read_chat_and_reference)
ONLY_A_PROMPT = Format("prompts", ("prompt",), chats.read_prompt_alone)
TEXT = Format("text", ("text",), _read_document)
# Where a row fits several formats, the first that suits the recipe is taken.
FORMATS = (
    Format("tokenized", ("input_ids",), token_rows.read_token_sequence),
    Format("tokenized_pairs", PAIR_COLUMNS, token_rows.read_token_pair, is_pair=True),
    Format(
        "messages",
        ("messages",),
        chats.read_conversation,
        known_as={"conversations": "sharegpt", "contents": "gemini"},
        may_build=("completion",),
    ),
    Format(
        "prompt_completion",
        ("prompt", "completion"),
        chats.read_prompt_and_completion,
        known_as={"question": "question_answer", "instruction+response": "dolly", "instruction": "alpaca"},
    ),
    Format(
        "pairs",
        ("chosen", "rejected"),
        pairs.read_pair,
        is_pair=True,
        known_as={"response_j": "stack_exchange_pairs", "preferred_output": "openai_pairs"},
        may_build=("prompt",),
    ),
    Format("chat_and_rejected", ("messages", "rejected"), pairs.read_chat_and_rejected, is_pair=True),
    Format("reply_and_rejected", ("prompt", "completion", "rejected"), pairs.read_reply_and_rejected, is_pair=True),
    Format("gemini_pairs", ("messages", "scored"), pairs.read_scored_pair, is_pair=True),
    Format("segments", ("segments",), _read_segments),
    TEXT,
)
