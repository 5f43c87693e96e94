"""The routes under /v1/messages."""

from fastapi import APIRouter, Request, Response

from jaxllm.server.anthropic.messages import count_input, create_message
from jaxllm.server.anthropic.protocol import CountTokensRequest, MessagesRequest
from jaxllm.server.generation import Service
from jaxllm.server.transport.bodies import json_route
from jaxllm.server.transport.replies import Generated


def anthropic_routes(service: Service) -> APIRouter:
    router = APIRouter(route_class=json_route(service.readers))

    @router.post("/v1/messages")
    async def messages(body: MessagesRequest, request: Request) -> Response:
        replies = create_message(service, body, request.scope["upload"])
        return Generated(replies, bool(body.stream), service.writers, names_events=True)

    @router.post("/v1/messages/count_tokens")
    async def count_tokens(body: CountTokensRequest, request: Request) -> Response:
        replies = count_input(service, body, request.scope["upload"])
        return Generated(replies, False, service.writers)

    return router
