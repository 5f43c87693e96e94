"""Parses and validates JSON bodies, the large ones without holding up the loop or the engine."""

import json
import re
from collections.abc import Callable, Coroutine
from typing import Annotated, Any, NamedTuple, get_type_hints

import numpy as np
from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from jaxllm.server.settings import MAX_JSON_DEPTH, MAX_JSON_OBJECTS, SMALL_BYTES
from jaxllm.server.transport.guard import Upload
from jaxllm.server.transport.lanes import Lanes
from jaxllm.server.transport.replies import ApiError

_JSON_TYPE = re.compile(r"\s*application/([^;]*\+)?json\s*(;|$)", re.IGNORECASE)
_BLOCK = 2**18  # characters that are scanned or parsed in one call, which holds the GIL
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_CHANGES = np.zeros(256, np.int8)
_DEPTH_CHANGES[list(b"[{]}")] = 1, 1, -1, -1
# The parser keeps the GIL to its end, unless it calls Python.
_YIELDING_HOOKS: dict[str, Any] = {
    "parse_int": lambda text: int(text),
    "parse_float": lambda text: float(text),
    "parse_constant": lambda text: float(text),
    "object_hook": lambda value: value,
}


class Body(BaseModel):
    model_config = ConfigDict(extra="allow")


class ForModel(Body):
    model: Annotated[str, Field(max_length=4096)] | None = None


def json_route(lanes: Lanes) -> type[APIRoute]:
    """For endpoints that take `body` and `request`. FastAPI would parse on the event loop."""

    class JsonRoute(APIRoute):
        def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
            endpoint = self.endpoint
            kind = get_type_hints(endpoint)["body"]

            async def handle(request: Request) -> Response:
                return await endpoint(await _read(request, kind, lanes), request)

            return handle

    return JsonRoute


def not_an_object(request: Request) -> ApiError:
    is_json = _JSON_TYPE.match(request.headers.get("content-type", ""))
    hint = "" if is_json else ", sent with 'Content-Type: application/json'"
    return ApiError(400, f"the body must be a JSON object{hint}")


def require_json(request: Request) -> None:
    """A web page may send any other type to any server without asking."""
    if not _JSON_TYPE.match(request.headers.get("content-type", "")):
        raise not_an_object(request)


async def _read(request: Request, kind: type[BaseModel], lanes: Lanes) -> BaseModel:
    upload: Upload = request.scope["upload"]
    blocks = await upload.read()
    require_json(request)
    try:
        if upload.num_bytes <= SMALL_BYTES:
            return _parse(blocks, kind)[0]
        body, num_values = await lanes.run(upload.num_bytes, _parse, blocks, kind)
    except ValueError:
        raise not_an_object(request) from None
    # Parsed, a short number takes ten times its bytes, and text at most four times.
    upload.hold(max(upload.num_bytes, min(10 * num_values, 5 * upload.num_bytes // 2)))
    return body


def _parse(blocks: list[bytearray], kind: type[BaseModel]) -> tuple[BaseModel, int]:
    """Empties `blocks`. Also returns about how many values there were."""
    data = b"".join(blocks)
    blocks.clear()
    text = data.decode(json.detect_encoding(data))
    del data
    num_values = 0
    if len(text) > SMALL_BYTES or text.count("[") + text.count("{") > MAX_JSON_DEPTH:
        depth, num_objects, num_values = measure(text)
        if depth > MAX_JSON_DEPTH:
            raise ApiError(400, f"the body is nested more than {MAX_JSON_DEPTH} deep")
        if num_objects > MAX_JSON_OBJECTS:
            problem = f"the body has more than {MAX_JSON_OBJECTS:,} strings, arrays and objects"
            raise ApiError(413, problem)
    value = decode(text)
    try:
        return kind.model_validate(value), num_values
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        placed = {**first, "loc": ("body", *first["loc"])}
    named = {"model": value.get("model")} if isinstance(value, dict) else None
    raise RequestValidationError([placed], body=named)


def decode(text: str) -> Any:
    return json.loads(text, **_YIELDING_HOOKS if len(text) > _BLOCK else {})


class Shape(NamedTuple):
    depth: int
    num_objects: int  # strings, keys, arrays and objects
    num_commas: int


def measure(text: str) -> Shape:
    """Of JSON, without parsing it."""
    depth = max_depth = num_quotes = num_opened = num_commas = 0
    escape = b""  # the last block may have ended inside one
    for start in range(0, len(text), _BLOCK):
        block = (escape + text[start : start + _BLOCK].encode()).replace(b"\\\\", b"")
        escape = b"\\" if block.endswith(b"\\") else b""
        codes = np.frombuffer(block.replace(b'\\"', b"").translate(None, _NOT_STRUCTURE), np.uint8)
        is_quote = codes == ord('"')
        outside = codes[np.cumsum(is_quote, dtype=np.uint8) % 2 == num_quotes % 2]
        changes = _DEPTH_CHANGES[outside]
        max_depth = max(max_depth, depth + int(np.cumsum(changes).max(initial=0)))
        depth += int(changes.sum())
        num_quotes += int(np.count_nonzero(is_quote))
        num_opened += int(np.count_nonzero(changes > 0))
        num_commas += int(np.count_nonzero(outside == ord(",")))
    return Shape(max_depth, num_opened + num_quotes // 2, num_commas)
