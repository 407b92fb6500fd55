"""The server's routes. No request can name a file, a model to load or code to run."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from recipes.inference.models import Side
from recipes.serve.errors import LONGEST_NAME_SHOWN, ApiError, as_api_error
from recipes.serve.guard import Guard
from recipes.serve.replying import PendingReply
from recipes.serve.requests import ChatRequest, parse_request
from recipes.serve.responses import completion_events, error_response, json_response, whole_completion

# Checks a request to the tuned or the base model, and returns its reply, of which nothing is generated yet.
PrepareReply = Callable[[ChatRequest, Side], PendingReply]


def build_app(
    names: Mapping[str, Side], prepare: PrepareReply, *, key: str, max_bytes: int, max_requests: int
) -> Starlette:
    """Return the app that serves the models in `names`, of which the first is the default."""
    models = _ModelRoutes(names)
    routes = [
        Route("/v1/models", models.list_all),
        Route("/v1/models/{name:path}", models.show_one),
        Route("/v1/chat/completions", _ChatRoute(models, prepare, max_requests), methods=["POST"]),
    ]
    middleware = [Middleware(Guard, key=key, max_bytes=max_bytes)]
    if key:  # a page that knows the key may ask. Its browser first sends a preflight, which has no key
        middleware.insert(0, Middleware(CORSMiddleware, allow_origins=["*"], allow_methods=["*"], allow_headers=["*"]))
    return Starlette(routes=routes, middleware=middleware, exception_handlers={HTTPException: _no_such_route})


class _ModelRoutes:
    """Answers GET /v1/models and /v1/models/NAME."""

    def __init__(self, names: Mapping[str, Side]) -> None:
        self._names = names
        self.default_name = next(iter(names))

    def side_named(self, name: str) -> Side:
        """Return which model a name means, or raise a 404. The name "tuned" always works."""
        if name == "tuned":
            return "tuned"
        if name not in self._names:
            message = f"the model {name[:LONGEST_NAME_SHOWN]} is not served here. Ask for {' or '.join(self._names)}."
            raise ApiError(404, "model_not_found", message, "model")
        return self._names[name]

    async def list_all(self, request: Request) -> Response:
        """Return the models that are served."""
        return json_response({"object": "list", "data": [_model_object(name) for name in self._names]})

    async def show_one(self, request: Request) -> Response:
        """Return the model that the path names."""
        name = request.path_params["name"]
        try:
            self.side_named(name)
        except ApiError as error:
            return error_response(error)
        return json_response(_model_object(name))


class _ChatRoute:
    """Answers POST /v1/chat/completions, for at most `max_requests` at once."""

    def __init__(self, models: _ModelRoutes, prepare: PrepareReply, max_requests: int) -> None:
        self._models = models
        self._prepare = prepare
        self._max_requests = max_requests
        self._open_requests = 0
        self._preparing = ThreadPoolExecutor(1)  # parses and tokenizes, so that streams need not wait for that

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Answer one request, unless too many are open."""
        if self._open_requests >= self._max_requests:
            message = f"the server has {self._max_requests} requests open, which is its limit. Try again shortly."
            await error_response(ApiError(429, "rate_limit_exceeded", message))(scope, receive, send)
            return

        self._open_requests += 1
        try:
            with suppress(ClientDisconnect):
                body = await Request(scope, receive).body()
                await self._answer_until_client_leaves(body, scope, receive, send)
        finally:
            self._open_requests -= 1

    async def _answer_until_client_leaves(self, body: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        """Answer a request whose body has been read. The next message from its client says that it has left."""
        async with asyncio.TaskGroup() as tasks:
            answering = tasks.create_task(self._answer(body, scope, receive, send))
            leaving = asyncio.ensure_future(receive())
            # Whichever ends first ends the other.
            answering.add_done_callback(lambda _: leaving.cancel())
            leaving.add_done_callback(lambda _: answering.cancel())

    async def _answer(self, body: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        """Send the reply to a request, or its error."""
        try:
            request, reply = await asyncio.wrap_future(self._preparing.submit(self._read, body))
            name = request.model or self._models.default_name
            if request.stream:
                async with aclosing(completion_events(reply, request, name)) as events:
                    await StreamingResponse(events, media_type="text/event-stream").stream_response(send)
                return
            response = json_response(await whole_completion(reply, request, name))
        except Exception as error:
            response = error_response(as_api_error(error))
        await response(scope, receive, send)

    def _read(self, body: bytes) -> tuple[ChatRequest, PendingReply]:
        """Return the request in a body, and its reply, of which nothing is generated yet."""
        request = parse_request(body)
        side = self._models.side_named(request.model or self._models.default_name)
        return request, self._prepare(request, side)


def _model_object(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": 0, "owned_by": "tunewright"}


async def _no_such_route(request: Request, error: Any) -> Response:
    """Answer a request with a path or a method that the server does not have."""
    message = "this server has GET /v1/models, GET /v1/models/NAME and POST /v1/chat/completions."
    return error_response(ApiError(error.status_code, "unknown_url", message))
