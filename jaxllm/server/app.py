"""The routes."""

import time
from collections.abc import AsyncGenerator, Callable
from typing import Any

import prometheus_client
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

import jaxllm._checks as check
from jaxllm._version import __version__
from jaxllm.errors import JaxLLMError
from jaxllm.server.admin import admin_routes
from jaxllm.server.chat_plan import render
from jaxllm.server.fleet import Fleet
from jaxllm.server.generation import Service
from jaxllm.server.metrics import FleetCollector
from jaxllm.server.openai import protocol
from jaxllm.server.openai.chat import chat, chat_of
from jaxllm.server.openai.completions import complete
from jaxllm.server.settings import Settings
from jaxllm.server.transport.bodies import json_route, not_an_object
from jaxllm.server.transport.encoding import Text
from jaxllm.server.transport.guard import Guard
from jaxllm.server.transport.replies import ApiError, Generated, Json, Reply, error_reply
from jaxllm.text.detokenizer import decode_in_parts

_OPENAI_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/models")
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
    service = Service(fleet, settings)
    app.include_router(_text_routes(service))
    app.include_router(_status_routes(fleet))
    if settings.enable_sleep_mode:
        app.include_router(admin_routes(service))
    for kind in (ApiError, JaxLLMError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, _handle)
    app.add_middleware(Guard, settings=settings)
    return app


def is_healthy(fleet: Fleet) -> bool:
    return all(model.engine.snapshot().health == "running" for model in fleet.models)


def _text_routes(service: Service) -> APIRouter:
    router, fleet = APIRouter(route_class=json_route(service.readers)), service.fleet

    def answer(request: Request, make: Callable[[], Reply]) -> Response:
        async def replies() -> AsyncGenerator[Reply, None]:
            yield await service.readers.run(request.scope["upload"].num_bytes, make)

        return Generated(replies(), False, service.writers)

    @router.post("/v1/chat/completions")
    async def chat_completions(body: protocol.ChatRequest, request: Request) -> Response:
        replies = chat(service, body, request.scope["upload"])
        return Generated(replies, bool(body.stream), service.writers)

    @router.post("/v1/completions")
    async def completions(body: protocol.CompletionRequest, request: Request) -> Response:
        replies = complete(service, body, request.scope["upload"])
        return Generated(replies, bool(body.stream), service.writers)

    @router.post("/tokenize")
    async def tokenize(body: protocol.TokenizeRequest, request: Request) -> Response:
        model = fleet.find(body.model)
        inputs = model.engine.inputs

        def encode() -> Reply:
            if body.messages is None:
                tokens = inputs.encode(body.prompt, body.add_special_tokens is not False)
            else:
                given = chat_of(body, body.messages, body.tools, bool(body.add_special_tokens))
                tokens = render(model, given)["prompt_token_ids"]
            spell = inputs.require_tokenizer("/tokenize").token_text
            spelt = map(spell, tokens) if body.return_token_strs else None
            sizes = {"count": len(tokens), "max_model_len": inputs.max_model_len}
            return Reply({**sizes, "tokens": iter(tokens), "token_strs": spelt}, len(tokens) // 8)

        return answer(request, encode)

    @router.post("/detokenize")
    async def detokenize(body: protocol.DetokenizeRequest, request: Request) -> Response:
        inputs = fleet.find(body.model).engine.inputs

        def decode() -> Reply:
            tokens = check.token_ids("tokens", body.tokens, inputs.vocab_size)
            parts = decode_in_parts(inputs.require_tokenizer("/detokenize"), tokens)
            return Reply({"prompt": Text(parts)}, len(tokens) // 8)

        return answer(request, decode)

    return router


def _status_routes(fleet: Fleet) -> APIRouter:
    router, registry, started = APIRouter(), prometheus_client.CollectorRegistry(), int(time.time())
    registry.register(FleetCollector(fleet))
    prometheus_client.ProcessCollector(registry=registry)

    @router.get("/health")
    @router.get("/ping")
    async def health() -> Response:
        is_well = is_healthy(fleet) and not fleet.has_lost_weights()
        return Response(status_code=200 if is_well else 503)

    def card(name: str) -> dict[str, Any]:
        info = fleet.find(name).engine.info
        openai = {"id": name, "object": "model", "created": started, "owned_by": "jaxllm"}
        vllm: dict[str, Any] = {"root": info.name, "parent": None, "permission": []}
        return openai | vllm | {"max_model_len": info.capacity.max_model_len}

    @router.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card(x) for model in fleet.models for x in model.names]}

    @router.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        return card(name) if name else await models()

    @router.get("/version")
    async def version() -> dict[str, Any]:
        return {"version": __version__}

    @router.get("/load")
    async def load() -> dict[str, Any]:
        return {"server_load": sum(model.num_samples for model in fleet.models)}

    @router.get("/metrics")
    async def metrics() -> Response:
        text = prometheus_client.generate_latest(registry)
        return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")

    return router


async def _handle(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = error.detail
        if error.status_code == 404:
            path = request.scope["path"]
            hint = ". A client's base URL must end in /v1" * (f"/v1{path}" in _OPENAI_ROUTES)
            message = f"there is no route {path!r:.200}{hint}"
        reply = error_reply(ApiError(error.status_code, message))
        reply.headers.update(error.headers or {})
        return reply
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"][1:]))
        if first["type"] == "json_invalid" or not where:
            return error_reply(not_an_object(request))
        param = str(first["loc"][1])
        if param == "tool_choice":  # pydantic's first error tells only of a union's first member
            return error_reply(ApiError(400, f"{param} must be {_TOOL_CHOICES}", param))
        return error_reply(ApiError(400, f"{where}: {first['msg']}", param))
    return error_reply(error)
