"""What every request must pass first: the API key, and limits on reading its body."""

import asyncio
import hmac
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jaxllm.server.settings import (
    BODY_BYTES,
    MIN_BODY_BYTES_PER_S,
    NUM_LARGEST_BODIES,
    READ_TIMEOUT_S,
    SMALL_BYTES,
    Settings,
)
from jaxllm.server.transport.budget import Budget, Share
from jaxllm.server.transport.exchange import route_path
from jaxllm.server.transport.replies import ApiError, ErrorShape, error_reply


class Guard:
    """Plain ASGI, since Starlette's own middleware class would hide disconnects."""

    def __init__(
        self,
        app: ASGIApp,
        settings: Settings,
        max_body_bytes: int,
        shape_for: Callable[[str], ErrorShape],
    ) -> None:
        self._shape_for = shape_for
        self._open_paths = {"/health", *["/metrics", "/ping"] * settings.metrics_without_key}
        self._app, self._max_bytes = app, max_body_bytes
        self._keys = [key.encode() for key in settings.api_keys]
        largest = max(max_body_bytes, BODY_BYTES)
        self._budget = Budget("request bodies", NUM_LARGEST_BODIES * largest)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers, path = Headers(scope=scope), route_path(scope)
        scope["error_shape"] = self._shape_for(path)
        if self._keys and path not in self._open_paths and not self._has_key(headers):
            message = "a valid API key is needed, as 'Authorization: Bearer KEY' or in x-api-key"
            error = ApiError(401, message, code="invalid_api_key")
            return await error_reply(scope, error)(scope, receive, send)
        upload = scope["upload"] = Upload(headers, receive, self._max_bytes, Share(self._budget))
        try:
            return await self._app(scope, upload.receive, send)
        finally:
            upload.share.resize(0)

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = headers.get("x-api-key", ""), token if scheme.lower() == "bearer" else ""
        offered = [text.encode("latin-1").strip() for text in given]
        matches = [hmac.compare_digest(text, key) for text in offered for key in self._keys]
        return any(matches)


class Upload:
    """A request's body, which is read only if its route asks for it.

    It raises `HTTPException`, since FastAPI would replace any other error.
    """

    def __init__(self, headers: Headers, receive: Receive, max_bytes: int, share: Share) -> None:
        length = headers.get("content-length", "")
        self._declared_bytes = int(length) if length.isdecimal() else 0
        self._receive, self._max_bytes, self._is_read = receive, max_bytes, False
        self.share, self.num_bytes = share, 0

    def hold(self, num_bytes: int) -> None:
        self.share.resize(num_bytes)
        self.num_bytes = num_bytes

    async def receive(self) -> Message:
        """For routes that parse on the event loop, and so take only small bodies."""
        if self._is_read:
            return await self._receive()
        self._max_bytes = min(self._max_bytes, SMALL_BYTES)
        return {"type": "http.request", "body": b"".join(await self.read())}

    async def read(self) -> list[bytearray]:
        """In blocks, since one buffer would be copied as it grew."""
        self._is_read, blocks, has_more = True, [bytearray()], True
        clock = asyncio.get_running_loop().time
        deadline = clock() + READ_TIMEOUT_S
        while max(self._declared_bytes, self.num_bytes) <= self._max_bytes:
            if not has_more:
                return blocks
            message = await self._next_message(deadline)
            data, has_more = message.get("body", b""), message.get("more_body", False)
            if len(blocks[-1]) > SMALL_BYTES:
                blocks.append(bytearray())
            blocks[-1] += data
            self.hold(self.num_bytes + len(data))
            deadline = min(deadline + len(data) / MIN_BODY_BYTES_PER_S, clock() + READ_TIMEOUT_S)
        raise HTTPException(413, f"the body is larger than {self._max_bytes:,} bytes")

    async def _next_message(self, deadline: float) -> Message:
        try:
            async with asyncio.timeout_at(deadline):
                message = await self._receive()
        except TimeoutError:
            problem = f"the body came too slowly, or not at all for {READ_TIMEOUT_S:g} s"
            raise HTTPException(408, problem, {"Connection": "close"}) from None
        if message["type"] == "http.disconnect":
            raise HTTPException(400, "the client left before the end of its body")
        return message
