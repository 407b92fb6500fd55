"""Refuses a request that is unauthorised or too large, before anything reads its body."""

from __future__ import annotations

import hmac
import ipaddress

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from recipes.serve.errors import ApiError
from recipes.serve.responses import error_response


class Guard:
    """ASGI middleware that judges a request by its headers alone. Clients must send `key`, unless it is empty."""

    def __init__(self, app: ASGIApp, key: str, max_bytes: int) -> None:
        self._app = app
        self._key = key
        self._max_bytes = max_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Answer a refused request with its error, and pass any other on to the app."""
        refusal = self._refusal(Request(scope))
        if refusal:
            await error_response(refusal)(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _refusal(self, request: Request) -> ApiError | None:
        """Return the error with which to refuse a request, or None if it may pass."""
        headers = request.headers
        authorization = headers.get("authorization", "").encode("latin-1")
        if self._key and not hmac.compare_digest(authorization, f"Bearer {self._key}".encode()):
            message = "the API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            return ApiError(401, "invalid_api_key", message)
        # Any web page can make its visitor's browser post here, or point its own host name at this machine's address.
        if not self._key and ("origin" in headers or not _is_loopback(request.url.hostname)):
            message = "without api_key=, only programs on this machine are served, and no web page."
            return ApiError(403, "api_key_required", message)
        if "transfer-encoding" in headers:
            return ApiError(411, "length_required", "send the request with a Content-Length.")
        if int(headers.get("content-length", 0)) > self._max_bytes:
            return ApiError(413, "request_too_large", f"a request may have {self._max_bytes:,} bytes.")
        return None


def _is_loopback(host: str | None) -> bool:
    """Return whether the host is "localhost" or a loopback address."""
    try:
        return ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return host == "localhost"
