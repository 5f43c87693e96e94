"""The routes under /v1/responses."""

from typing import Any

from fastapi import APIRouter, Request, Response

from jaxllm.server.generation import Service
from jaxllm.server.openai.responses.protocol import InputTokensRequest, ResponsesRequest
from jaxllm.server.openai.responses.response import Responses
from jaxllm.server.openai.responses.store import ResponseStore
from jaxllm.server.transport.bodies import json_route
from jaxllm.server.transport.replies import ApiError, Generated, Json


def responses_routes(service: Service) -> APIRouter:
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
