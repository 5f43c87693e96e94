"""What every request must pass first: the API key, and limits on its body."""

import hmac
import re

import numpy as np
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jaxllm.server.replies import ApiError, error_reply
from jaxllm.server.settings import MAX_JSON_DEPTH, Settings

_ESCAPE = re.compile(rb"\\.", re.DOTALL)


class Guard:
    """Plain ASGI, since Starlette's own middleware class would hide disconnects."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._max_bytes = app, settings.max_body_bytes
        self._keys = [key.encode() for key in settings.api_keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        try:
            headers = Headers(scope=scope)
            if scope["path"] != "/health":
                self._check_key(headers.get("authorization", ""))
            if (body := await self._read_body(headers, receive)) is None:
                return None
            if _depth(body) > MAX_JSON_DEPTH:
                raise ApiError(400, f"the body is nested more than {MAX_JSON_DEPTH} deep")
        except ApiError as error:
            return await error_reply(error)(scope, receive, send)
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, replay, send)

    def _check_key(self, header: str) -> None:
        scheme, _, given = header.encode("latin-1").partition(b" ")
        matches = [hmac.compare_digest(given.strip(), key) for key in self._keys]
        if self._keys and not (scheme.lower() == b"bearer" and any(matches)):
            message = "a valid API key is needed, as 'Authorization: Bearer KEY'"
            raise ApiError(401, message, code="invalid_api_key")

    async def _read_body(self, headers: Headers, receive: Receive) -> bytes | None:
        """None if the client has left."""
        body, length = bytearray(), headers.get("content-length", "")
        declared = int(length) if length.isdecimal() else 0
        while max(declared, len(body)) <= self._max_bytes:
            message = await receive()
            if message["type"] == "http.disconnect":
                return None
            body += message.get("body", b"")
            if not message.get("more_body") and len(body) <= self._max_bytes:
                return bytes(body)
        raise ApiError(413, f"the body is larger than {self._max_bytes:,} bytes")


def _depth(body: bytes) -> int:
    """Of JSON's brackets outside strings, or a bound on it that is within the limit."""
    if (bound := body.count(b"[") + body.count(b"{")) <= MAX_JSON_DEPTH:
        return bound
    codes = np.frombuffer(_ESCAPE.sub(b"", body), np.uint8)
    codes = codes[np.isin(codes, list(b'"[]{}'))]
    is_outside = np.cumsum(codes == ord('"'), dtype=np.uint8) % 2 == 0
    steps = np.isin(codes, list(b"[{")).astype(np.int8) - np.isin(codes, list(b"]}"))
    return int(np.cumsum(steps[is_outside], dtype=np.int32).max(initial=0))
