"""Writes a reply as OpenAI's chat API does: as one JSON object, or as a stream of server-sent events."""

from __future__ import annotations

import json
import secrets
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

from starlette.responses import Response

from recipes.serve.errors import ApiError, as_api_error
from recipes.serve.reading import Call
from recipes.serve.replying import Delta, PendingReply
from recipes.serve.requests import ChatRequest

_RETRY_AFTER_SECONDS = 1


def json_response(body: Any, status: int = 200) -> Response:
    """Return a response of JSON. It is written in ASCII, in which even half of a surrogate pair can be sent."""
    return Response(json.dumps(body), status, media_type="application/json")


def error_response(error: ApiError) -> Response:
    """Return the response for an error."""
    response = json_response(error.as_json(), error.status)
    if error.status == 429:
        response.headers["Retry-After"] = str(_RETRY_AFTER_SECONDS)
    return response


async def whole_completion(reply: PendingReply, request: ChatRequest, model_name: str) -> dict[str, Any]:
    """Generate the reply, and return it as one object."""
    async with aclosing(reply.deltas()) as generated:
        deltas = [delta async for delta in generated]

    message: dict[str, Any] = {"role": "assistant", "content": "".join(delta.content for delta in deltas)}
    thought = "".join(delta.reasoning_content for delta in deltas)
    if thought:
        message["reasoning_content"] = thought
    if deltas[-1].calls:
        message["tool_calls"] = _tool_calls(deltas[-1].calls)

    choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": deltas[-1].finish_reason}
    if request.logprobs:
        choice["logprobs"] = {"content": [entry for delta in deltas for entry in delta.log_probs]}
    return _heading("chat.completion", model_name) | {"choices": [choice], "usage": _usage(reply)}


async def completion_events(reply: PendingReply, request: ChatRequest, model_name: str) -> AsyncGenerator[str]:
    """Generate the reply, and yield it as events. An error is an event too, since the status has been sent by then."""
    heading = _heading("chat.completion.chunk", model_name)
    opening = {"index": 0, "delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
    yield _event(heading | {"choices": [opening]})
    try:
        async with aclosing(reply.deltas()) as deltas:
            async for delta in deltas:
                if delta != Delta():
                    yield _event(heading | {"choices": [_choice_of_chunk(delta)]})
    except Exception as error:
        yield _event(as_api_error(error).as_json())
        return

    if request.stream_options and request.stream_options.include_usage:
        yield _event(heading | {"choices": [], "usage": _usage(reply)})
    yield "data: [DONE]\n\n"


def _choice_of_chunk(delta: Delta) -> dict[str, Any]:
    """Return a delta as the choice of a streamed chunk."""
    added: dict[str, Any] = {}
    if delta.reasoning_content:
        added["reasoning_content"] = delta.reasoning_content
    if delta.content:
        added["content"] = delta.content
    if delta.calls:
        added["tool_calls"] = [{"index": index, **call} for index, call in enumerate(_tool_calls(delta.calls))]

    choice = {"index": 0, "delta": added, "logprobs": None, "finish_reason": delta.finish_reason}
    if delta.log_probs:
        choice["logprobs"] = {"content": delta.log_probs}
    return choice


def _tool_calls(calls: Sequence[Call]) -> list[dict[str, Any]]:
    """Return the calls in OpenAI's shape. Each id has nine letters and digits, as Mistral's templates demand."""
    return [{"id": secrets.token_hex(5)[:9], "type": "function", "function": call._asdict()} for call in calls]


def _heading(kind: str, model_name: str) -> dict[str, Any]:
    return {"id": f"chatcmpl-{secrets.token_hex(12)}", "object": kind, "created": int(time.time()), "model": model_name}


def _usage(reply: PendingReply) -> dict[str, int]:
    return {
        "prompt_tokens": reply.prompt_tokens,
        "completion_tokens": reply.reply_tokens,
        "total_tokens": reply.prompt_tokens + reply.reply_tokens,
    }


def _event(body: Any) -> str:
    return f"data: {json.dumps(body)}\n\n"
