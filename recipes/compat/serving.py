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
    """Queues requests, streams their tokens, parses tool calls, and stops generating for a client that has gone."""

    def __init__(self, model: Any, tokenizer: Any, config: Any) -> None:
        """Connect transformers' engine client directly to a runner in this process.

        `model` needs only `device` and `generate`.
        """
        results: queue.Queue[Any] = queue.Queue()
        runner = GenerateRunner(model, tokenizer, lambda *result: results.put(result))

        def call_runner(message: Sequence[Any]) -> Any:
            """Stand in for the client's queue of requests, each of which is a method's name and its arguments."""
            method, *arguments = message
            return getattr(runner, method)(*arguments)

        requests = SimpleNamespace(put=call_runner)
        loader = SimpleNamespace(load_config=lambda _: (config, None), load_processor=lambda _: tokenizer)
        self._engine = EngineClient("run", loader, connection=(requests, results, 0))
        self._handler = ChatCompletionHandler(None, GenerationState())

    async def respond(
        self, request_id: str, name: str, inputs: Mapping[str, Any], generation: dict[str, Any], body: Mapping[str, Any]
    ) -> Any:
        """Generate a reply to the tokenized `inputs`, and return it as an HTTP response, streamed if `body` asks so.

        transformers' server leaves the stop string in a reply, and does not end a stream with [DONE]. Both are changed
        here to what OpenAI's server does.
        """
        stops = generation.get("stop_strings") or ()
        tools = body.get("tools")
        engine = self._engine_for_request(name, stops)
        if body.get("stream"):
            stream = self._handler._streaming(request_id, engine, inputs, generation, tools, body.get("stream_options"))
            stream.body_iterator = _ending_in_done(stream.body_iterator)
            return stream

        response = await self._handler._non_streaming(request_id, engine, inputs, generation, tools)
        reply = json.loads(response.body)
        message = reply["choices"][0]["message"]
        message["content"] = _before_stop(message.get("content") or "", stops)
        return JSONResponse(reply)

    def _engine_for_request(self, name: str, stops: Sequence[str]) -> SimpleNamespace:
        """Return a stand-in for the engine that has this model name, and cuts streamed text at any of the `stops`."""

        def generate_streaming(*arguments: Any, **options: Any) -> tuple[Any, Any]:
            pieces, streamer = self._engine.generate_streaming(*arguments, **options)
            if stops:
                pieces.put_nowait = _StopFilter(pieces.put_nowait, stops).put
            return pieces, streamer

        return SimpleNamespace(
            model_id=name,
            processor=self._engine.processor,
            model_config=self._engine.model_config,
            generate_streaming=generate_streaming,
            generate_non_streaming=self._engine.generate_non_streaming,
        )


class _StopFilter:
    """Passes streamed text on up to the first stop string, even one that arrives in several pieces."""

    def __init__(self, pass_on: Callable[[Any], None], stops: Sequence[str]) -> None:
        self._pass_on = pass_on
        self._stops = stops
        self._longest_stop = max(len(stop) for stop in stops)
        self._held = ""
        self._has_stopped = False

    def put(self, item: Any) -> None:
        """Take the stream's next item, and pass on all text that can no longer turn out to begin a stop string.

        Any item other than plain text, such as the mark of the stream's end, is passed on after the held text.
        """
        if type(item) is not str:
            self._release(len(self._held))
            self._pass_on(item)
            return
        if self._has_stopped:
            return

        text = self._held + item
        self._held = _before_stop(text, self._stops)
        self._has_stopped = len(self._held) < len(text)
        if self._has_stopped:
            self._release(len(self._held))
        else:
            self._release(max(0, len(self._held) - self._longest_stop + 1))

    def _release(self, count: int) -> None:
        """Pass on the first `count` characters of the held text."""
        released = self._held[:count]
        self._held = self._held[count:]
        if released:
            self._pass_on(released)


async def _ending_in_done(events: AsyncGenerator[str]) -> AsyncGenerator[str]:
    """Yield a stream's server-sent events, and then the [DONE] event that OpenAI's clients expect."""
    async with aclosing(events):
        async for event in events:
            yield event
    yield "data: [DONE]\n\n"


def _before_stop(text: str, stops: Sequence[str]) -> str:
    """Return the text up to the earliest of the stop strings, or all of it if it has none."""
    end = len(text)
    for stop in stops:
        index = text.find(stop)
        if index >= 0:
            end = min(end, index)
    return text[:end]
