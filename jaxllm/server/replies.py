"""JSON replies, errors in OpenAI's shape, and server-sent events."""

import asyncio
import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from jaxllm._frontend.inputs import PromptTooLongError
from jaxllm._reporting import logger
from jaxllm.errors import (
    EngineClosedError,
    EngineSleepingError,
    EngineStalledError,
    InvalidArgumentError,
    JaxLLMError,
    WeightsMissingError,
)

_UNAVAILABLE = (EngineSleepingError, EngineStalledError, EngineClosedError, WeightsMissingError)
_TYPES = {
    400: "BadRequestError",
    401: "AuthenticationError",
    403: "PermissionDeniedError",
    404: "NotFoundError",
    429: "RateLimitError",
    500: "InternalServerError",
    503: "ServiceUnavailableError",
}
_MAX_MESSAGE_LENGTH = 2000
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds events back
]
# ASCII only, since a client's text may hold half of a surrogate pair.
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


class ApiError(Exception):
    """`code` is OpenAI's name for the fault, where it has one."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str = "") -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code or str(status)

    def body(self) -> dict[str, Any]:
        kind, message = _TYPES.get(self.status, _TYPES[400]), str(self)[:_MAX_MESSAGE_LENGTH]
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}


class Json(JSONResponse):
    def render(self, content: Any) -> bytes:
        return _encode(content).encode()


def as_api_error(error: BaseException) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, PromptTooLongError):
        return ApiError(400, str(error), code="context_length_exceeded")
    if isinstance(error, InvalidArgumentError):
        return ApiError(400, str(error))
    if isinstance(error, JaxLLMError):
        return ApiError(503 if isinstance(error, _UNAVAILABLE) else 500, str(error))
    logger.error("a request failed unexpectedly", exc_info=error)
    return ApiError(500, "internal error; the server's log has the details")


def error_reply(error: BaseException) -> Response:
    problem = as_api_error(error)
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(problem.status)
    return Json(problem.body(), problem.status, headers)


class Generated(Response):
    """Sends what `bodies` yields: as events, or its one item as JSON. A disconnect cancels it.

    Nothing is sent before the first item, so that an early error still has its own status.
    """

    def __init__(self, bodies: AsyncGenerator[dict[str, Any], None], streams: bool) -> None:
        super().__init__()
        self._bodies, self._streams = bodies, streams

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def until_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        replying = asyncio.create_task(self._reply(scope, receive, send))
        watching = asyncio.create_task(until_disconnect())
        try:
            await asyncio.wait([replying, watching], return_when=asyncio.FIRST_COMPLETED)
        finally:
            replying.cancel()
            watching.cancel()
            await asyncio.gather(replying, watching, return_exceptions=True)

    async def _reply(self, scope: Scope, receive: Receive, send: Send) -> None:
        whole: Response | None
        async with aclosing(self._bodies) as bodies:
            try:
                first = await anext(bodies)
                whole = None if self._streams else Json(first)
            except Exception as error:
                whole = error_reply(error)
            if whole is None:
                await self._stream(first, send)
                return
        await whole(scope, receive, send)

    async def _stream(self, first: dict[str, Any], send: Send) -> None:
        async def emit(text: str, is_last: bool = False) -> None:
            body = f"data: {text}\n\n".encode()
            await send({"type": "http.response.body", "body": body, "more_body": not is_last})

        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        try:
            await emit(_encode(first))
            async for body in self._bodies:
                await emit(_encode(body))
        except Exception as error:
            await emit(_encode(as_api_error(error).body()))
        await emit("[DONE]", is_last=True)
