"""transformers' chat server, around a model of ours. Its own command loads only whole models, by name."""

from __future__ import annotations

import json
import queue
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing
from types import SimpleNamespace
from typing import Any

from starlette.responses import JSONResponse
from transformers.cli.serving.chat_completion import ChatCompletionHandler
from transformers.cli.serving.model_manager import EngineClient
from transformers.cli.serving.utils import (
    CancelOnDisconnect,
    GenerateRunner,
    GenerationState,
    RequestIdMiddleware,
    get_response_template,
)

__all__ = ["MIDDLEWARE", "ChatServer", "get_response_template"]
MIDDLEWARE = (RequestIdMiddleware, CancelOnDisconnect)  # the innermost first


class ChatServer:
    """It queues requests, streams their tokens, parses calls, and stops generating for a client that has gone."""

    def __init__(self, model: Any, tokenizer: Any, config: Any) -> None:
        """`model` needs `device` and `generate`."""
        results: queue.Queue[Any] = queue.Queue()
        runner = GenerateRunner(model, tokenizer, lambda *result: results.put(result))
        requests = SimpleNamespace(put=lambda message: getattr(runner, message[0])(*message[1:]))
        loader = SimpleNamespace(load_config=lambda _: (config, None), load_processor=lambda _: tokenizer)
        self._engine = EngineClient("run", loader, connection=(requests, results, 0))
        self._handler = ChatCompletionHandler(None, GenerationState())

    async def respond(
        self, request_id: str, name: str, inputs: Mapping[str, Any], generation: dict[str, Any], body: Mapping[str, Any]
    ) -> Any:
        """Unlike OpenAI's server, transformers' leaves the stop string in a reply, and does not say [DONE]."""
        stops, tools = generation.get("stop_strings") or (), body.get("tools")

        def generate_streaming(*arguments: Any, **options: Any) -> tuple[Any, Any]:
            pieces, streamer = self._engine.generate_streaming(*arguments, **options)
            pieces.put_nowait = _holding_back(pieces.put_nowait, stops) if stops else pieces.put_nowait
            return pieces, streamer

        engine = SimpleNamespace(
            model_id=name,
            processor=self._engine.processor,
            model_config=self._engine.model_config,
            generate_streaming=generate_streaming,
            generate_non_streaming=self._engine.generate_non_streaming,
        )
        if body.get("stream"):
            stream = self._handler._streaming(request_id, engine, inputs, generation, tools, body.get("stream_options"))
            stream.body_iterator = _ending_in_done(stream.body_iterator)
            return stream
        reply = json.loads((await self._handler._non_streaming(request_id, engine, inputs, generation, tools)).body)
        message = reply["choices"][0]["message"]
        message["content"] = _before_stop(message.get("content") or "", stops)
        return JSONResponse(reply)


async def _ending_in_done(events: AsyncGenerator[str]) -> AsyncGenerator[str]:
    async with aclosing(events):
        async for event in events:
            yield event
    yield "data: [DONE]\n\n"


def _holding_back(put: Callable[[Any], None], stops: Sequence[str]) -> Callable[[Any], None]:
    held, has_stopped = "", False

    def filtered(item: Any) -> None:
        nonlocal held, has_stopped
        if type(item) is not str:
            text, held = held, ""
        elif has_stopped:
            return
        else:
            held += item
            text = _before_stop(held, stops)
            has_stopped = len(text) < len(held)
            end = len(text) if has_stopped else max(0, len(text) - max(map(len, stops)) + 1)
            text, held = text[:end], text[end:]
        if text:
            put(text)
        if type(item) is not str:
            put(item)

    return filtered


def _before_stop(text: str, stops: Sequence[str]) -> str:
    return text[: min((at for stop in stops if (at := text.find(stop)) >= 0), default=len(text))]
