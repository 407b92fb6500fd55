"""The errors that a client is sent, in the shape of OpenAI's."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from recipes.core.errors import TunewrightError, UserError, described, is_lack_of_memory
from recipes.data.examples import BrokenRow
from recipes.images.references import BadImage

LONGEST_NAME_SHOWN = 80  # in characters, of a name that an error repeats from the request


class ApiError(Exception):
    """An HTTP status, a code for programs, a message for people, and the request's field that is at fault, if any."""

    def __init__(self, status: int, code: str, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message
        self.field = field

    def as_json(self) -> dict[str, Any]:
        """Return the body of the response."""
        if self.status >= 500:
            kind = "server_error"
        elif self.status == 429:
            kind = "rate_limit_error"
        else:
            kind = "invalid_request_error"
        return {"error": {"message": self.message, "type": kind, "param": self.field, "code": self.code}}


def bad_field(field: str, problem: str, code: str = "invalid_value") -> ApiError:
    """Return the error for a request with a field that cannot be honoured. Its message begins with that field."""
    return ApiError(400, code, f"{field}: {problem}", field)


@contextmanager
def blaming(field: str) -> Iterator[None]:
    """Turn a reader's or a schema's refusal in the block into the error of the request's field that was being read."""
    try:
        yield
    except BrokenRow as error:
        raise bad_field(field, str(error)) from None
    except UserError as error:
        raise bad_field(field, str(error), "invalid_json_schema") from None


def server_stopping() -> ApiError:
    """Return the error for a request that Ctrl-C or SIGTERM cuts off."""
    return ApiError(503, "server_stopping", "the server is stopping.")


def as_api_error(error: Exception) -> ApiError:
    """Return what a client is told of any error. The result refers to no traceback, which would keep tensors alive."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, BrokenRow | BadImage):
        return bad_field("messages", str(error))
    if is_lack_of_memory(error):
        return ApiError(503, "out_of_memory", "the server ran out of memory. Try again, or lower its batch_size=.")
    cause = str(error) if isinstance(error, TunewrightError) else described(error)
    return ApiError(500, "generation_failed", f"no reply could be made: {cause}")
