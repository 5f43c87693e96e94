"""Puts the routes and the middleware together, and words the errors that no route has caught."""

import re
from contextlib import suppress
from functools import partial

import prometheus_client
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from jaxllm._version import __version__
from jaxllm.errors import JaxLLMError
from jaxllm.server.adapter_routes import adapter_routes
from jaxllm.server.admin import admin_routes
from jaxllm.server.anthropic import protocol as anthropic
from jaxllm.server.anthropic.routes import anthropic_routes
from jaxllm.server.fleet import Fleet
from jaxllm.server.generation import Service
from jaxllm.server.openai.responses.routes import responses_routes
from jaxllm.server.openai.routes import openai_routes
from jaxllm.server.settings import Settings
from jaxllm.server.status_routes import status_routes
from jaxllm.server.transport.bodies import not_an_object
from jaxllm.server.transport.exchange import ID_HEADERS, Exchange, route_path
from jaxllm.server.transport.guard import Guard
from jaxllm.server.transport.replies import ApiError, ErrorShape, Json, error_reply

_OPENAI_PATHS = ("/chat/completions", "/completions", "/embeddings", "/models", "/responses")
_ANTHROPIC_PATH = re.compile(r"(/v1){0,2}/messages")  # also from a wrong base URL
_TOOL_CHOICES = (
    "'none', 'auto', 'required', {'type': 'function', 'function': {'name': ...}}, or "
    "{'type': 'allowed_tools', 'allowed_tools': {'mode': ..., 'tools': [...]}}"
)


def make_app(fleet: Fleet, settings: Settings) -> FastAPI:
    # The pages of interactive docs would load scripts from other hosts.
    app = FastAPI(
        title="jaxllm",
        version=__version__,
        docs_url=None,
        redoc_url=None,
        default_response_class=Json,
    )
    service, registry = Service(fleet, settings), prometheus_client.CollectorRegistry()
    app.include_router(openai_routes(service))
    app.include_router(responses_routes(service))
    app.include_router(anthropic_routes(service))
    app.include_router(status_routes(fleet, registry))
    if settings.enable_sleep_mode:
        app.include_router(admin_routes(service))
    if any(model.engine.info.max_loras for model in fleet.models):
        app.include_router(adapter_routes(service))
    for kind in (ApiError, JaxLLMError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, partial(_handle, fleet))
    # The last is the outermost. A browser's preflight request carries no key.
    app.add_middleware(
        Guard, settings=settings, max_body_bytes=service.max_body_bytes, shape_for=_error_shape
    )
    if settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=settings.allowed_methods,
            allow_headers=settings.allowed_headers,
            allow_credentials=settings.allow_credentials,
            expose_headers=(*ID_HEADERS, "retry-after"),
        )
    app.add_middleware(Exchange, settings=settings, registry=registry)
    return app


def _error_shape(path: str) -> ErrorShape:
    return anthropic.error_body if _ANTHROPIC_PATH.match(path) else ApiError.body


async def _handle(fleet: Fleet, request: Request, error: Exception) -> Response:
    match error:
        case RequestValidationError(body={"model": str(name)}):  # its route never looked it up
            with suppress(ApiError):
                fleet.find(name)
    headers = error.headers if isinstance(error, HTTPException) else None
    return error_reply(request.scope, _reworded(request, error), headers)


def _reworded(request: Request, error: Exception) -> Exception:
    if isinstance(error, HTTPException):
        if error.status_code != 404:
            return ApiError(error.status_code, error.detail)
        path = route_path(request.scope)
        hint = ". A client's base URL must end in /v1" * (path in (*_OPENAI_PATHS, "/messages"))
        hint += ". This client's base URL must not end in /v1" * path.startswith("/v1/v1/")
        return ApiError(404, f"there is no route {path!r:.200}{hint}")
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"][1:]))
        if first["type"] == "json_invalid" or not where:
            return not_an_object(request)
        param = str(first["loc"][1])
        # pydantic's first error tells only of a union's first member.
        if param == "tool_choice" and request.scope["path"].endswith("/chat/completions"):
            return ApiError(400, f"{param} must be {_TOOL_CHOICES}", param)
        return ApiError(400, f"{where}: {first['msg']}", param)
    return error
