"""JSON replies, errors, and server-sent events."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from contextlib import aclosing
from typing import Any, NamedTuple

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from jaxllm._reporting import logger, subject
from jaxllm.errors import (
    EngineClosedError,
    EngineSleepingError,
    EngineStalledError,
    InvalidArgumentError,
    JaxLLMError,
    PromptTooLongError,
    ReplicaLostError,
    WeightsMissingError,
)
from jaxllm.server.transport.encoding import BLOCK_BYTES, encode, encode_in_blocks
from jaxllm.server.transport.lanes import Lanes

MAX_QUICK_COST = 256  # a millisecond or two; what costs more is written on a worker thread

_UNAVAILABLE = (
    EngineSleepingError,
    EngineStalledError,
    EngineClosedError,
    WeightsMissingError,
    ReplicaLostError,
)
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
_JSON_HEADERS = [(b"content-type", b"application/json")]


class ApiError(Exception):
    """`code` is OpenAI's name for the fault, where it has one."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str = "") -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code or str(status)

    @property
    def message(self) -> str:
        request, text = subject.get(), str(self)[:_MAX_MESSAGE_LENGTH]
        if request and request.model and repr(request.model) not in text:
            return f"{text} (model {request.model!r})"
        return text

    def body(self) -> dict[str, Any]:
        """In OpenAI's shape."""
        kind, message = _TYPES.get(self.status, _TYPES[400]), self.message
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}


ErrorShape = Callable[[ApiError], dict[str, Any]]


class Json(JSONResponse):
    def render(self, content: Any) -> bytes:
        return encode(content).encode()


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


def error_reply(
    scope: Scope, error: BaseException, headers: Mapping[str, str] | None = None
) -> Response:
    problem = as_api_error(error)
    own = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(problem.status)
    return Json(scope["error_shape"](problem), problem.status, own or headers)


class Reply(NamedTuple):
    body: dict[str, Any]  # as `encoding` takes it
    cost: int = 0  # of writing it, in logprobs


def cost_of_text(num_characters: int) -> int:
    return num_characters // 32


class Generated(Response):
    """Sends what `replies` yields: as events, or its one item as JSON. A disconnect cancels it.

    Nothing is sent before the first item, so that an early error still has its own status.
    """

    def __init__(
        self,
        replies: AsyncGenerator[Reply, None],
        streams: bool,
        lanes: Lanes,
        names_events: bool = False,
    ) -> None:
        """With `names_events`, each is sent under its `type`, and no [DONE] follows them."""
        super().__init__()
        self._names_events = names_events
        self._replies, self._streams, self._lanes = replies, streams, lanes
        self._rest: Iterator[str] | None = None  # of the reply that is being sent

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
        async with aclosing(self._replies) as replies:
            try:
                text = await self._begin(await anext(replies))
            except Exception as error:
                await error_reply(scope, error)(scope, receive, send)
                return
            if self._streams:
                await self._stream(text, scope, send)
            elif self._rest is None:
                await Response(text, media_type="application/json")(scope, receive, send)
            else:
                await send({"type": "http.response.start", "status": 200, "headers": _JSON_HEADERS})
                try:
                    await _send_text(send, await self._send_all_but_last(text, send), is_last=True)
                except Exception as error:  # too late for a status, so the body stays unfinished
                    logger.error("a reply failed half-way", exc_info=error)

    async def _stream(self, first: str, scope: Scope, send: Send) -> None:
        async def emit(text: str) -> None:
            if self._rest:
                text = await self._send_all_but_last(text, send)
            await _send_text(send, f"{text}\n\n")

        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        try:
            await emit(first)
            async for reply in self._replies:
                await emit(await self._begin(reply))
        except Exception as error:
            ending = "\n\n" if self._rest else ""  # of an event that was cut short
            body = encode(scope["error_shape"](as_api_error(error)))
            await _send_text(send, f"{ending}{self._head('error')}{body}\n\n")
        await _send_text(send, "" if self._names_events else "data: [DONE]\n\n", is_last=True)

    def _head(self, name: str | None) -> str:
        return f"event: {name}\ndata: " if self._names_events else "data: "

    async def _begin(self, reply: Reply) -> str:
        """Its text, or the first block of it."""
        head = self._head(reply.body.get("type")) if self._streams else ""
        if reply.cost <= MAX_QUICK_COST:
            return head + encode(reply.body)
        blocks = encode_in_blocks(reply.body)
        text = await self._lanes.run(BLOCK_BYTES, next, blocks)
        self._rest = blocks if len(text) >= BLOCK_BYTES else None
        return head + text

    async def _send_all_but_last(self, text: str, send: Send) -> str:
        """A block at a time, so that large replies take turns and wait for their readers."""
        while following := await self._lanes.run(BLOCK_BYTES, next, self._rest, ""):
            await _send_text(send, text)
            text = following
        self._rest = None
        return text


async def _send_text(send: Send, text: str, is_last: bool = False) -> None:
    await send({"type": "http.response.body", "body": text.encode(), "more_body": not is_last})
