"""Puts the server together, and runs its two threads: the model on the main one, and HTTP on another."""

from __future__ import annotations

import signal
import socket
import threading
from dataclasses import dataclass

import uvicorn
from starlette.types import ASGIApp

from recipes.core.errors import UserError, first_line
from recipes.inference.models import Models, Side
from recipes.inference.responder import Responder
from recipes.inference.schemas import Schema
from recipes.run_folder.finished_run import FinishedRun
from recipes.serve.api import build_app
from recipes.serve.preparing import Preparer
from recipes.serve.replying import PendingReply
from recipes.serve.requests import ChatRequest
from recipes.serve.scheduler import Scheduler
from recipes.serve.sharing import can_share_batches

_MAX_REQUEST_BYTES = 4 * 2**20
_MAX_REQUEST_BYTES_WITH_IMAGES = 32 * 2**20
_BASE_MODEL_NAME = "base"
_BATCH_SIZE_WITHOUT_GPU = 32
_SECONDS_TO_CLOSE = 2  # for clients to receive the end of their responses


@dataclass(frozen=True)
class ServerOptions:
    """The command's options that the server needs."""

    key: str  # which clients must send, unless it is empty
    batch_size: int | None  # the most replies that are generated at once. None goes by the device
    queue: int  # how many more requests may wait
    takes_classes: bool
    schema: Schema | None  # for a request that asks for no form of its own


class Server:
    """OpenAI's chat API for a run's tuned model and its base model."""

    def __init__(self, run: FinishedRun, models: Models, options: ServerOptions) -> None:
        """Load the tuned model. `notes` then has what the user should know of how it answers."""
        self._stop_ids = run.stop_token_ids
        self.notes: list[str] = []
        self.names: dict[str, Side] = {_tuned_name(run): "tuned"}  # the names by which clients ask for a model
        try:
            models.add_base()
            self.names[_BASE_MODEL_NAME] = "base"
        except UserError as error:
            self.notes.append(f"the base model is not served: {first_line(error)}")

        vision = models.enable_vision() if run.learnt_images else None
        self._responder = Responder(
            run, models.tokens.tokenizer, vision, takes_classes=options.takes_classes, schema=options.schema
        )
        self.notes += self._responder.notes()
        if options.schema is not None:
            self._responder.grammars()  # refuses now, and not at each request, a tokenizer that it cannot work with
        with models.using("tuned") as model:
            self._preparer = Preparer(run, models, self._responder, model.config)
            can_share = can_share_batches(model)
        if not can_share:
            self.notes.append("requests cannot share a batch in this kind of model, so they are answered in turn")

        limit = models.running_limit(options.batch_size, without_gpu=_BATCH_SIZE_WITHOUT_GPU)
        self._scheduler = Scheduler(models, self._responder, limit, can_share=can_share)
        self._app = build_app(
            self.names,
            self._prepare_reply,
            key=options.key,
            max_bytes=_MAX_REQUEST_BYTES_WITH_IMAGES if vision else _MAX_REQUEST_BYTES,
            max_requests=limit.prompts + options.queue,
        )

    def run(self, listener: socket.socket) -> None:
        """Answer requests on the listening socket until Ctrl-C or SIGTERM."""
        http_server = _HttpServer(self._app, self._scheduler)
        http_thread = threading.Thread(target=http_server.run, args=([listener],), daemon=True)

        def stop(*_: object) -> None:
            """Ask for the end. An exception could arrive while this thread holds a lock that the other one needs."""
            http_server.should_exit = True
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # so that a second Ctrl-C need not wait for a long prompt

        signal.signal(signal.SIGINT, stop)
        signal.signal(signal.SIGTERM, stop)
        http_thread.start()
        self._scheduler.run()
        http_thread.join(_SECONDS_TO_CLOSE)

    def _prepare_reply(self, request: ChatRequest, side: Side) -> PendingReply:
        prepared = self._preparer.prepare(request, side)
        return PendingReply(prepared, self._scheduler, self._responder, self._stop_ids)


class _HttpServer(uvicorn.Server):
    """Closes the scheduler as soon as it takes no more requests, so that the open ones get their error and end."""

    def __init__(self, app: ASGIApp, scheduler: Scheduler) -> None:
        super().__init__(uvicorn.Config(app, log_level="error", lifespan="off", ws="none"))
        self._scheduler = scheduler

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._scheduler.close()
        await super().shutdown(sockets)

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        try:
            super().run(sockets)
        finally:  # also if it has failed, or the model's thread would wait for ever
            self._scheduler.close()


def _tuned_name(run: FinishedRun) -> str:
    """Return the name of the run's folder, unless the base model has that name."""
    name = run.exports_to.resolve().name
    if name == _BASE_MODEL_NAME:
        return "tuned"
    return name
