"""Validates a chat request. Only the fields that are named here reach the template or the model."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, PositiveInt

from recipes.data.examples import Chat, with_read_images
from recipes.data.formats.chats import read_conversation
from recipes.data.formats.columns import Cells, Column
from recipes.images.sources import ImageReader

_Stop = Annotated[str, Field(min_length=1, max_length=200)]


class ChatRequest(BaseModel):
    """The body of a request to /v1/chat/completions, with the field names of OpenAI's API."""

    model: str | None = None
    messages: list[dict[str, Any]] = Field(min_length=1)
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    # The server cannot do what these fields ask for, so it accepts only the values that change nothing.
    tool_choice: Literal["auto", "none"] | None = None
    n: Literal[1] | None = None
    logprobs: Literal[False] | None = None
    frequency_penalty: Annotated[float, Field(ge=0, le=0)] | None = None
    presence_penalty: Annotated[float, Field(ge=0, le=0)] | None = None
    logit_bias: Annotated[dict[str, Any], Field(max_length=0)] | None = None
    response_format: dict[Literal["type"], Literal["text"]] | None = None
    generation_config: None = None

    def chat(self) -> Chat:
        """Return the request's messages, tools and images as a `Chat`, read in the way that a training row is."""
        tools = None if self.tool_choice == "none" else self.tools
        row = {"messages": self.messages, "tools": tools, "template_arguments": self.chat_template_kwargs}
        chat = read_conversation(Cells(row, {name: Column(name) for name in row}, []))
        return with_read_images(chat, ImageReader(opens_files=False).read)

    def generation_arguments(self, default_limit: int, positions_left: int | None) -> dict[str, Any]:
        """Return the arguments for `generate`. Without a temperature, the reply is greedy, as in `chat` and `predict`.

        `default_limit` applies if the request sets no token limit, and `positions_left` caps either.
        """
        max_new_tokens = self.max_completion_tokens or self.max_tokens or default_limit
        if positions_left:
            max_new_tokens = min(max_new_tokens, positions_left)
        stop_strings = [self.stop] if isinstance(self.stop, str) else self.stop

        arguments = {"max_new_tokens": max_new_tokens, "stop_strings": stop_strings or None, "seed": self.seed}
        if self.temperature:
            return arguments | {"do_sample": True, "temperature": self.temperature, "top_p": self.top_p, "top_k": 0}
        return arguments
