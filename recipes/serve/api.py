"""The two routes, and what guards them. No request can name a file, a model to load or code to run."""

from __future__ import annotations

import asyncio
import functools
import hmac
import ipaddress
import socket
from contextlib import suppress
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
from recipes.inference.parsing import teach_parsing
from recipes.inference.responder import Responder, token_limit
from recipes.run_folder.finished_run import FinishedRun
from recipes.serve.requests import ChatRequest

_MOST_BYTES, _MOST_BYTES_WITH_IMAGES = 4 << 20, 32 << 20
_BASE = "base"
_LEAST_TOKEN_LIMIT = 1024


class Api:
    def __init__(self, run: FinishedRun, models: Models, key: str, *, takes_classes: bool) -> None:
        self._run, self._models, self._key, self.notes = run, models, key, list[str]()
        name = run.exports_to.resolve().name
        self.names: dict[str, Side] = {"tuned" if name == _BASE else name: "tuned"}
        try:
            models.add_base()
            self.names[_BASE] = "base"
        except UserError as error:
            self.notes.append(f"the base model is not served: {first_line(error)}")
        vision = models.take_images() if run.learnt_images else None
        with models.using("tuned") as model:
            self.device, config = model.device, model.config
        tokenizer = models.tokens.tokenizer
        self._responder = Responder(run, tokenizer, vision, takes_classes=takes_classes)
        self.notes += self._responder.notes()
        prompter, is_known = self._responder.prompter, functools.partial(get_response_template, tokenizer, config)
        self._finds_calls = not run.learnt_plain_text and teach_parsing(prompter, run.stop_token_ids, is_known)
        self._server = ChatServer(self, tokenizer, config)

    def serve(self, listener: socket.socket) -> None:
        app = FastAPI(openapi_url=None)
        app.add_exception_handler(HTTPException, _in_openais_shape)
        app.get("/v1/models")(self._list)
        app.post("/v1/chat/completions")(self._complete)
        for middleware in MIDDLEWARE:
            app.add_middleware(middleware)
        app.add_middleware(
            _Guard, key=self._key, most_bytes=_MOST_BYTES_WITH_IMAGES if self._models.vision else _MOST_BYTES
        )
        uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=2)).run([listener])

    def generate(self, side: Side, prompt: PromptIds, *, freely: bool, **arguments: Any) -> torch.Tensor:
        """The server calls this, for one request at a time."""
        with self._models.using(side) as model:
            if not freely:
                arguments |= self._responder.generation_arguments(model, prompt, samples="temperature" in arguments)
            return model.generate(**arguments)

    async def _list(self) -> dict[str, Any]:
        models = [{"id": name, "object": "model", "created": 0, "owned_by": "tunewright"} for name in self.names]
        return {"object": "list", "data": models}

    async def _complete(self, request: Request) -> Any:
        try:
            asked = ChatRequest.model_validate_json(await request.body())
        except ValidationError as error:
            problem = error.errors()[0]
            raise HTTPException(
                400, f"{'.'.join(map(str, problem['loc'][:2])) or 'the body'}: {problem['msg']}"
            ) from None
        name = asked.model or next(iter(self.names))
        if (side := (self.names | {"tuned": "tuned"}).get(name)) is None:
            raise HTTPException(404, f"the model {name[:80]} is not served here. Ask for {' or '.join(self.names)}.")
        if asked.tools and not self._finds_calls:
            raise HTTPException(400, "the calls of this model's template cannot be parsed, so leave out `tools`.")
        ids = await asyncio.to_thread(self._ids, asked)
        limit = self._models.max_positions
        if limit and len(ids) >= limit:
            raise HTTPException(400, f"the prompt has {len(ids):,} tokens, and the model has {limit:,} positions.")
        inputs = {"input_ids": torch.tensor([ids]), "attention_mask": torch.ones(1, len(ids), dtype=torch.long)}
        if vision := self._models.vision:
            inputs |= await asyncio.to_thread(vision.inputs, inputs["input_ids"], ids.images)
        generation = asked.generation(token_limit(self._run, _LEAST_TOKEN_LIMIT), limit and limit - len(ids))
        generation |= {"side": side, "prompt": ids, "freely": side == "base" or bool(asked.tools)}
        try:
            return await self._server.respond(request.state.request_id, name, inputs, generation, dict(asked))
        except (ValueError, KeyError, RuntimeError) as error:  # such as a call that is not JSON
            raise HTTPException(500, f"no reply could be made: {first_line(error)}") from error

    def _ids(self, asked: ChatRequest) -> PromptIds:
        try:
            chat = asked.chat()
            if images_in(chat) and not self._models.vision:
                raise BrokenRow("this run was trained on text, and is served without images.")
            text = Document(text_in(chat))
            if ids := self._responder.prompter.with_images(text if self._run.learnt_plain_text else chat):
                return ids
            raise BrokenRow("the prompt is empty.")
        except (BrokenRow, TunewrightError) as error:
            raise HTTPException(400, str(error)) from None


class _Guard:
    """Comes before anything reads a request's body."""

    def __init__(self, app: Any, key: str, most_bytes: int) -> None:
        self._app, self._key, self._most_bytes = app, key, most_bytes

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "http" and (refusal := self._refusal(Request(scope))):
            await _in_openais_shape(None, refusal)(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _refusal(self, request: Request) -> HTTPException | None:
        headers = request.headers
        given = headers.get("authorization", "").encode("latin-1")
        if self._key and not hmac.compare_digest(given, f"Bearer {self._key}".encode()):
            return HTTPException(401, "the API key is missing or wrong. Send it as `Authorization: Bearer KEY`.")
        # Any web page can have its visitor's browser post here, or give its own name this machine's address.
        if not self._key and ("origin" in headers or not _is_local(request.url.hostname)):
            return HTTPException(403, "without api_key=, only programs on this machine are served, and no web page.")
        if "transfer-encoding" in headers:
            return HTTPException(411, "send the request with a Content-Length.")
        if int(headers.get("content-length", 0)) > self._most_bytes:
            return HTTPException(413, f"a request may have {self._most_bytes:,} bytes.")
        return None


def _is_local(host: str | None) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host or "").is_loopback
    return host == "localhost"


def _in_openais_shape(_: object, error: Any) -> JSONResponse:
    kind = "server_error" if error.status_code >= 500 else "invalid_request_error"
    return JSONResponse({"error": {"message": error.detail, "type": kind, "code": None}}, error.status_code)
