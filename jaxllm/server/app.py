"""The routes."""

import re
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any

import prometheus_client
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

import jaxllm._checks as check
from jaxllm._version import __version__
from jaxllm.errors import JaxLLMError
from jaxllm.server.adapter_routes import adapter_routes
from jaxllm.server.admin import admin_routes
from jaxllm.server.anthropic import conversation as anthropic_conversation
from jaxllm.server.anthropic import protocol as anthropic
from jaxllm.server.anthropic.messages import create_message
from jaxllm.server.attachments import Attachments
from jaxllm.server.chat_plan import render
from jaxllm.server.fleet import Fleet
from jaxllm.server.generation import Service
from jaxllm.server.metrics import FleetCollector
from jaxllm.server.openai import protocol
from jaxllm.server.openai.chat import chat, chat_of
from jaxllm.server.openai.completions import complete
from jaxllm.server.openai.embeddings import embed
from jaxllm.server.openai.responses.protocol import InputTokensRequest, ResponsesRequest
from jaxllm.server.openai.responses.response import Responses
from jaxllm.server.openai.responses.store import ResponseStore
from jaxllm.server.openai.tokens import generate_tokens
from jaxllm.server.served_model import Model
from jaxllm.server.settings import Settings
from jaxllm.server.transport.bodies import json_route, not_an_object
from jaxllm.server.transport.encoding import Text
from jaxllm.server.transport.exchange import ID_HEADERS, Exchange, route_path
from jaxllm.server.transport.guard import Guard
from jaxllm.server.transport.replies import (
    ApiError,
    ErrorShape,
    Generated,
    Json,
    Reply,
    error_reply,
)
from jaxllm.server.turn import Chat
from jaxllm.text.detokenizer import decode_in_parts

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
    app.include_router(_text_routes(service))
    app.include_router(_responses_routes(service))
    app.include_router(_anthropic_routes(service))
    app.include_router(_status_routes(fleet, registry))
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


def is_healthy(fleet: Fleet) -> bool:
    return all(model.engine.snapshot().health == "running" for model in fleet.models)


def _answer(
    service: Service,
    request: Request,
    model: Model,
    make: Callable[[Any], Reply],
    read: Callable[[Attachments], Chat | None] = lambda _: None,
) -> Response:
    """`make` runs on a worker thread, with what `read` gives."""

    async def replies() -> AsyncGenerator[Reply, None]:
        num_bytes = request.scope["upload"].num_bytes
        yield await service.media.run(model.engine.inputs, num_bytes, read, make)

    return Generated(replies(), False, service.writers)


def _text_routes(service: Service) -> APIRouter:
    router, fleet = APIRouter(route_class=json_route(service.readers)), service.fleet

    @router.post("/v1/chat/completions")
    async def chat_completions(body: protocol.ChatRequest, request: Request) -> Response:
        replies = chat(service, body, request.scope["upload"])
        return Generated(replies, bool(body.stream), service.writers)

    @router.post("/v1/completions")
    async def completions(body: protocol.CompletionRequest, request: Request) -> Response:
        replies = complete(service, body, request.scope["upload"])
        return Generated(replies, bool(body.stream), service.writers)

    @router.post("/inference/v1/generate")
    async def tokens(body: protocol.TokensRequest, request: Request) -> Response:
        replies = generate_tokens(service, body, request.scope["upload"])
        return Generated(replies, bool(body.stream), service.writers)

    @router.post("/v1/embeddings")
    async def embeddings(body: protocol.EmbeddingRequest, request: Request) -> Response:
        return Generated(embed(service, body, request.scope["upload"]), False, service.writers)

    @router.post("/tokenize")
    async def tokenize(body: protocol.TokenizeRequest, request: Request) -> Response:
        model = fleet.find(body.model)
        inputs = model.engine.inputs

        def read(attachments: Attachments) -> Chat | None:
            if body.messages is None:
                return None
            adds_tokens = bool(body.add_special_tokens)
            return chat_of(body, body.messages, body.tools, adds_tokens, attachments)

        def encode(given: Chat | None) -> Reply:
            if given is None:
                tokens = inputs.encode(body.prompt, body.add_special_tokens is not False)
            else:
                tokens = render(model, given)["prompt_token_ids"]
            spell = inputs.require_tokenizer("/tokenize").token_text
            spelt = map(spell, tokens) if body.return_token_strs else None
            sizes = {"count": len(tokens), "max_model_len": inputs.max_model_len}
            return Reply({**sizes, "tokens": iter(tokens), "token_strs": spelt}, len(tokens) // 8)

        return _answer(service, request, model, encode, read)

    @router.post("/detokenize")
    async def detokenize(body: protocol.DetokenizeRequest, request: Request) -> Response:
        model = fleet.find(body.model)
        inputs = model.engine.inputs

        def decode(_: None) -> Reply:
            tokens = check.token_ids("tokens", body.tokens, inputs.vocab_size)
            parts = decode_in_parts(inputs.require_tokenizer("/detokenize"), tokens)
            return Reply({"prompt": Text(parts)}, len(tokens) // 8)

        return _answer(service, request, model, decode)

    return router


def _responses_routes(service: Service) -> APIRouter:
    router, posts = APIRouter(), APIRouter(route_class=json_route(service.readers))
    responses = Responses(service, ResponseStore(service.settings.max_stored_response_bytes))

    @posts.post("/v1/responses")
    async def create_response(body: ResponsesRequest, request: Request) -> Response:
        replies = responses.create(body, request.scope["upload"])
        return Generated(replies, bool(body.stream), service.writers, names_events=True)

    @posts.post("/v1/responses/input_tokens")
    async def input_tokens(body: InputTokensRequest, request: Request) -> Response:
        return Json(await responses.count(body, request.scope["upload"]))

    @router.get("/v1/responses/{response_id}")
    async def retrieve_response(response_id: str, stream: bool = False) -> Response:
        if stream:
            raise ApiError(400, "a stored response cannot be streamed again", "stream")
        return Response(responses.retrieve(response_id), media_type="application/json")

    @router.delete("/v1/responses/{response_id}")
    async def delete_response(response_id: str) -> dict[str, Any]:
        return await responses.delete(response_id)

    router.include_router(posts)
    return router


def _anthropic_routes(service: Service) -> APIRouter:
    router = APIRouter(route_class=json_route(service.readers))

    @router.post("/v1/messages")
    async def messages(body: anthropic.MessagesRequest, request: Request) -> Response:
        replies = create_message(service, body, request.scope["upload"])
        return Generated(replies, bool(body.stream), service.writers, names_events=True)

    @router.post("/v1/messages/count_tokens")
    async def count_tokens(body: anthropic.CountTokensRequest, request: Request) -> Response:
        model = service.fleet.find(body.model)

        def count(given: Chat) -> Reply:
            return Reply({"input_tokens": len(render(model, given)["prompt_token_ids"])})

        return _answer(
            service, request, model, count, partial(anthropic_conversation.chat_of, body)
        )

    return router


def _status_routes(fleet: Fleet, registry: prometheus_client.CollectorRegistry) -> APIRouter:
    router, started = APIRouter(), int(time.time())
    registry.register(FleetCollector(fleet))
    prometheus_client.ProcessCollector(registry=registry)

    @router.get("/health")
    @router.get("/ping")
    async def health() -> Response:
        is_well = is_healthy(fleet) and not fleet.has_lost_weights()
        replicas = {
            model.names[0]: [x.health for x in each]
            for model in fleet.models
            if (each := model.engine.snapshot().replicas)
        }
        if not replicas:
            return Response(status_code=200 if is_well else 503)
        is_well = is_well and all("running" in states for states in replicas.values())
        # The route needs no key, so it does not name the models.
        return JSONResponse({"replicas": [*replicas.values()]}, 200 if is_well else 503)

    def card(name: str, request: Request) -> dict[str, Any]:
        base = fleet.by_name(name)
        length = base.engine.info.capacity.max_model_len
        openai = {"id": name, "object": "model", "created": started, "owned_by": "jaxllm"}
        vllm: dict[str, Any] = {"root": base.engine.info.name, "parent": None, "permission": []}
        if adapter := base.adapters.get(name):
            vllm |= {"root": adapter.spec.path, "parent": adapter.spec.parent}
        fields = openai | vllm | {"max_model_len": length}
        if "anthropic-version" in request.headers:
            since = datetime.fromtimestamp(started, UTC).isoformat()
            fields |= {"type": "model", "display_name": name, "created_at": since}
            fields |= {"lifecycle": "active", "max_input_tokens": length - 1}
        return fields

    @router.get("/v1/models")
    async def models(request: Request) -> dict[str, Any]:
        names = [name for model in fleet.models for name in model.names]
        names += [name for x in fleet.models for name in x.adapters if name not in x.names]
        page = {"object": "list", "data": [card(name, request) for name in names]}
        if "anthropic-version" in request.headers:
            return page | {"has_more": False, "first_id": names[0], "last_id": names[-1]}
        return page

    @router.get("/v1/models/{name:path}")
    async def model(name: str, request: Request) -> dict[str, Any]:
        return card(name, request) if name else await models(request)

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
