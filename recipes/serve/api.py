"""The server's two routes, and their guard. No request can name a file, a model to load or code to run."""

from __future__ import annotations

import asyncio
import functools
import hmac
import ipaddress
import socket
from typing import Any

import torch
import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from recipes.compat.serving import MIDDLEWARE, ChatServer, get_response_template
from recipes.core.errors import TunewrightError, UserError, first_line
from recipes.data.examples import BrokenRow, Document, images_in
from recipes.data.formats.prompts import text_in
from recipes.images.references import PromptIds
from recipes.inference.models import Models, Side
from recipes.inference.parsing import set_response_template
from recipes.inference.responder import Responder, default_token_limit
from recipes.run_folder.finished_run import FinishedRun
from recipes.serve.requests import ChatRequest

_MAX_REQUEST_BYTES = 4 * 2**20
_MAX_REQUEST_BYTES_WITH_IMAGES = 32 * 2**20
_BASE_MODEL_NAME = "base"
_MIN_TOKEN_LIMIT = 1024


class Api:
    """OpenAI's routes /v1/models and /v1/chat/completions, for a run's tuned model and its base model."""

    def __init__(self, run: FinishedRun, models: Models, key: str, *, takes_classes: bool) -> None:
        """Load the tuned model. Clients must send `key`, unless it is empty."""
        self._run = run
        self._models = models
        self._key = key
        self.notes: list[str] = []

        tuned_name = run.exports_to.resolve().name
        if tuned_name == _BASE_MODEL_NAME:
            tuned_name = "tuned"
        self.names: dict[str, Side] = {tuned_name: "tuned"}  # the names by which clients ask for a model
        try:
            models.add_base()
            self.names[_BASE_MODEL_NAME] = "base"
        except UserError as error:
            self.notes.append(f"the base model is not served: {first_line(error)}")

        vision = models.enable_vision() if run.learnt_images else None
        with models.using("tuned") as model:
            self.device = model.device  # `ChatServer` reads it
            config = model.config
        tokenizer = models.tokens.tokenizer
        self._responder = Responder(run, tokenizer, vision, takes_classes=takes_classes)
        self.notes += self._responder.notes()

        self._can_parse_calls = False
        if not run.learnt_plain_text:
            known_template = functools.partial(get_response_template, tokenizer, config)
            self._can_parse_calls = set_response_template(self._responder.prompter, run.stop_token_ids, known_template)
        self._server = ChatServer(self, tokenizer, config)

    def serve(self, listener: socket.socket) -> None:
        """Answer requests on the listening socket until the process is interrupted."""
        app = FastAPI(openapi_url=None)
        app.add_exception_handler(HTTPException, _error_response)
        app.get("/v1/models")(self._list_models)
        app.post("/v1/chat/completions")(self._complete_chat)
        for middleware in MIDDLEWARE:
            app.add_middleware(middleware)
        max_bytes = _MAX_REQUEST_BYTES_WITH_IMAGES if self._models.vision else _MAX_REQUEST_BYTES
        app.add_middleware(_Guard, key=self._key, max_bytes=max_bytes)
        uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=2)).run([listener])

    def generate(self, side: Side, prompt: PromptIds, *, freely: bool, **arguments: Any) -> torch.Tensor:
        """Run transformers' `generate` on the base or the tuned model, held to the run's classes unless `freely`.

        `ChatServer` calls this, for one request at a time.
        """
        with self._models.using(side) as model:
            if not freely:
                arguments |= self._responder.generation_arguments(model, prompt, samples="temperature" in arguments)
            return model.generate(**arguments)

    async def _list_models(self) -> dict[str, Any]:
        """Answer GET /v1/models with the names of the models that are served."""
        models = [{"id": name, "object": "model", "created": 0, "owned_by": "tunewright"} for name in self.names]
        return {"object": "list", "data": models}

    async def _complete_chat(self, request: Request) -> Any:
        """Answer POST /v1/chat/completions: check the request, build its prompt, and have `ChatServer` reply."""
        body = _parse_body(await request.body())
        name = body.model or next(iter(self.names))
        side = self._side_named(name)
        if body.tools and not self._can_parse_calls:
            raise HTTPException(400, "the calls of this model's template cannot be parsed, so leave out `tools`.")

        ids = await asyncio.to_thread(self._prompt_ids, body)
        positions_left = self._positions_left(ids)
        inputs = {"input_ids": torch.tensor([ids]), "attention_mask": torch.ones(1, len(ids), dtype=torch.long)}
        if self._models.vision:
            inputs |= await asyncio.to_thread(self._models.vision.inputs, inputs["input_ids"], ids.images)

        arguments = body.generation_arguments(default_token_limit(self._run, _MIN_TOKEN_LIMIT), positions_left)
        arguments |= {"side": side, "prompt": ids, "freely": side == "base" or bool(body.tools)}  # for `generate` above
        try:
            return await self._server.respond(request.state.request_id, name, inputs, arguments, dict(body))
        except (ValueError, KeyError, RuntimeError) as error:  # such as a tool call that is not JSON
            raise HTTPException(500, f"no reply could be made: {first_line(error)}") from error

    def _side_named(self, name: str) -> Side:
        """Return which model a request's `model` field means, or raise a 404. The name "tuned" always works."""
        if name == "tuned":
            return "tuned"
        if name not in self.names:
            raise HTTPException(404, f"the model {name[:80]} is not served here. Ask for {' or '.join(self.names)}.")
        return self.names[name]

    def _positions_left(self, prompt: PromptIds) -> int | None:
        """Return how many tokens fit after the prompt, or None if the model has no limit. Raise a 400 if none do."""
        limit = self._models.max_positions
        if not limit:
            return None
        if len(prompt) >= limit:
            raise HTTPException(400, f"the prompt has {len(prompt):,} tokens, and the model has {limit:,} positions.")
        return limit - len(prompt)

    def _prompt_ids(self, body: ChatRequest) -> PromptIds:
        """Return the tokens and images of the request's prompt. Raise a 400 if no prompt can be made from it."""
        try:
            chat = body.chat()
            if images_in(chat) and not self._models.vision:
                raise BrokenRow("this run was trained on text, and is served without images.")
            prompt = Document(text_in(chat)) if self._run.learnt_plain_text else chat
            ids = self._responder.prompter.with_images(prompt)
        except (BrokenRow, TunewrightError) as error:
            raise HTTPException(400, str(error)) from None
        if not ids:
            raise HTTPException(400, "the prompt is empty.")
        return ids


def _parse_body(body: bytes) -> ChatRequest:
    """Parse the JSON of a chat request. If it is invalid, raise a 400 that names the first field at fault."""
    try:
        return ChatRequest.model_validate_json(body)
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(str(part) for part in problem["loc"][:2])
        raise HTTPException(400, f"{field or 'the body'}: {problem['msg']}") from None


class _Guard:
    """ASGI middleware that refuses a request that is unauthorised or too large, before anything reads its body."""

    def __init__(self, app: Any, key: str, max_bytes: int) -> None:
        self._app = app
        self._key = key
        self._max_bytes = max_bytes

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        """Answer a refused HTTP request with its error, and pass anything else on to the app."""
        if scope["type"] == "http":
            refusal = self._refusal(Request(scope))
            if refusal:
                response = _error_response(None, refusal)
                await response(scope, receive, send)
                return
        await self._app(scope, receive, send)

    def _refusal(self, request: Request) -> HTTPException | None:
        """Return the error with which to refuse a request, judged by its headers alone, or None if it may pass."""
        headers = request.headers
        authorization = headers.get("authorization", "").encode("latin-1")
        if self._key and not hmac.compare_digest(authorization, f"Bearer {self._key}".encode()):
            return HTTPException(401, "the API key is missing or wrong. Send it as `Authorization: Bearer KEY`.")
        # Any web page can make its visitor's browser post here, or point its own host name at this machine's address.
        if not self._key and ("origin" in headers or not _is_loopback(request.url.hostname)):
            return HTTPException(403, "without api_key=, only programs on this machine are served, and no web page.")
        if "transfer-encoding" in headers:
            return HTTPException(411, "send the request with a Content-Length.")
        if int(headers.get("content-length", 0)) > self._max_bytes:
            return HTTPException(413, f"a request may have {self._max_bytes:,} bytes.")
        return None


def _is_loopback(host: str | None) -> bool:
    """Return whether the host is "localhost" or a loopback address."""
    try:
        return ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return host == "localhost"


def _error_response(_: object, error: Any) -> JSONResponse:
    """Return an `HTTPException` as a JSON response in the shape of OpenAI's errors. The first argument is unused."""
    error_type = "server_error" if error.status_code >= 500 else "invalid_request_error"
    return JSONResponse({"error": {"message": error.detail, "type": error_type, "code": None}}, error.status_code)
