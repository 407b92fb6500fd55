"""Has the scheduler generate a request's reply, and turns the tokens into the parts of a message as they arrive.

A streamed response sends these parts and a whole one joins them, so the two cannot differ.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any, Literal

from recipes.inference.responder import Responder
from recipes.inference.sampling import TokenChooser
from recipes.inference.text_stream import TextStream
from recipes.serve.errors import ApiError
from recipes.serve.jobs import Job, Token
from recipes.serve.preparing import Form, PreparedRequest
from recipes.serve.reading import Call, Ending, Piece
from recipes.serve.scheduler import Scheduler
from recipes.serve.text_filters import StopFilter

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass
class Delta:
    """What is added to a message."""

    content: str = ""
    reasoning_content: str = ""
    calls: Sequence[Call] = ()
    log_probs: list[dict[str, Any]] = field(default_factory=list)  # one for each token, in OpenAI's shape
    finish_reason: FinishReason | None = None  # of the last delta


class PendingReply:
    """The reply to one request. Iterating over `deltas` generates it, and closing that iterator drops the work."""

    def __init__(
        self, prepared: PreparedRequest, scheduler: Scheduler, responder: Responder, stop_ids: Sequence[int]
    ) -> None:
        self.prompt_tokens = len(prepared.prompt)
        self.reply_tokens = 0
        self._prepared = prepared
        self._scheduler = scheduler
        self._responder = responder
        self._stop_ids = stop_ids
        self._stop_filter = StopFilter(prepared.request.stop_strings)
        self._ending = Ending()
        self._was_cut = False

    async def deltas(self) -> AsyncGenerator[Delta]:
        """Yield the parts of the message. The last has the calls, and the reason why the reply ended."""
        async with aclosing(self._generate(self._prepared.form)) as deltas:
            async for delta in deltas:
                yield delta

        if self._prepared.second_form and self._breaks_strict_tools():
            async with aclosing(self._generate(self._prepared.second_form)) as deltas:
                async for delta in deltas:
                    yield delta
            # The client has had the thought of the first reply.
            self._ending.pieces = [piece for piece in self._ending.pieces if piece.field == "content"]
        yield self._last_delta()

    async def _generate(self, form: Form) -> AsyncGenerator[Delta]:
        """Generate one reply of that form, and yield a delta for each token. Keep what its reader finds at the end."""
        tokenizer = self._responder.prompter.tokenizer
        text_stream = TextStream(tokenizer, self._prepared.prompt)
        stop_text = None
        async with aclosing(self._tokens(form)) as tokens:
            async for token in tokens:
                self.reply_tokens += 1
                if token.id in self._stop_ids:
                    stop_text = tokenizer.decode([token.id])
                    break
                delta = self._delta_of(form.reader.read(text_stream.add(token.id)))
                if self._prepared.request.logprobs:
                    delta.log_probs.append(self._log_probs_of(token))
                yield delta
                if self._stop_filter.has_stopped or form.reader.has_enough:
                    stop_text = ""
                    break

        yield self._delta_of(form.reader.read(text_stream.flush()))
        self._ending = form.reader.finish(stop_text)
        self._was_cut = stop_text is None

    async def _tokens(self, form: Form) -> AsyncGenerator[Token]:
        """Submit a job, and yield its tokens up to the request's limit. The job is cancelled when this is closed."""
        prepared = self._prepared
        arrived: asyncio.Queue[Token | ApiError] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def deliver(token: Token | ApiError) -> None:
            loop.call_soon_threadsafe(arrived.put_nowait, token)

        job = Job(
            side=prepared.side,
            prompt=prepared.prompt,
            max_new_tokens=prepared.max_new_tokens - self.reply_tokens,
            stop_ids=self._stop_ids,
            chooser=TokenChooser(prepared.request.sampling(), prepared.prompt, form.constraint),
            deliver=deliver,
            top_log_probs=prepared.request.likeliest_count,
            needs_class=form.needs_class,
        )
        self._scheduler.submit(job)
        try:
            for _ in range(job.max_new_tokens):
                token = await arrived.get()
                if isinstance(token, ApiError):
                    raise token
                yield token
        finally:
            self._scheduler.cancel(job)

    def _breaks_strict_tools(self) -> bool:
        """Return whether the reply has a call that cannot be parsed, or one whose `strict` schema it does not fit."""
        if self._was_cut or self._stop_filter.has_stopped:
            return False
        if self._ending.broken_calls:
            return True
        rules = self._prepared.strict_rules
        strict_calls = [call for call in self._ending.calls if call.name in rules]
        return not all(self._responder.grammars().matches(rules[call.name], call.arguments) for call in strict_calls)

    def _last_delta(self) -> Delta:
        """Return the rest of the message. A call that cannot be parsed is a part of the answer."""
        delta = self._delta_of([*self._ending.pieces, Piece("content", self._ending.broken_calls)])
        delta.content += self._stop_filter.held
        if self._stop_filter.has_stopped:
            delta.finish_reason = "stop"
        elif self._ending.calls:
            delta.calls = self._ending.calls
            delta.finish_reason = "tool_calls"
        elif self._was_cut:
            delta.finish_reason = "length"
        else:
            delta.finish_reason = "stop"
        return delta

    def _delta_of(self, pieces: Sequence[Piece]) -> Delta:
        """Return the pieces as one delta, whose answer ends before any stop string."""
        delta = Delta()
        for piece in pieces:
            if piece.field == "content":
                delta.content += self._stop_filter.passed(piece.text)
            else:
                delta.reasoning_content += piece.text
        return delta

    def _log_probs_of(self, token: Token) -> dict[str, Any]:
        """Return a token with its log-probability and those of the likeliest tokens, in OpenAI's shape."""
        likeliest = [self._described(other, log_prob) for other, log_prob in token.likeliest]
        return self._described(token.id, token.log_prob) | {"top_logprobs": likeliest}

    def _described(self, token: int, log_prob: float) -> dict[str, Any]:
        """Return a token's text, log-probability and bytes. The bytes may be a part of a character."""
        spelling = self._responder.grammars().bytes_of(token)
        return {"token": spelling.decode(errors="backslashreplace"), "logprob": log_prob, "bytes": list(spelling)}
