"""The routes for completions and embeddings, and vLLM's for tokens."""

from fastapi import APIRouter, Request, Response

from jaxllm.server.generation import Service
from jaxllm.server.openai import protocol
from jaxllm.server.openai.chat import chat
from jaxllm.server.openai.completions import complete
from jaxllm.server.openai.embeddings import embed
from jaxllm.server.openai.tokenizing import decode_tokens, encode_prompt
from jaxllm.server.openai.tokens import generate_tokens
from jaxllm.server.transport.bodies import json_route
from jaxllm.server.transport.replies import Generated


def openai_routes(service: Service) -> APIRouter:
    router = APIRouter(route_class=json_route(service.readers))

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
        replies = encode_prompt(service, body, request.scope["upload"])
        return Generated(replies, False, service.writers)

    @router.post("/detokenize")
    async def detokenize(body: protocol.DetokenizeRequest, request: Request) -> Response:
        replies = decode_tokens(service, body, request.scope["upload"])
        return Generated(replies, False, service.writers)

    return router
