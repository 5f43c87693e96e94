"""The routes that tell of the server: its health, models, version, load and metrics."""

import time
from datetime import UTC, datetime
from typing import Any

import prometheus_client
from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from jaxllm._version import __version__
from jaxllm.server.fleet import Fleet
from jaxllm.server.metrics import FleetCollector


def status_routes(fleet: Fleet, registry: prometheus_client.CollectorRegistry) -> APIRouter:
    router, started = APIRouter(), int(time.time())
    registry.register(FleetCollector(fleet))
    prometheus_client.ProcessCollector(registry=registry)

    @router.get("/health")
    @router.get("/ping")
    async def health() -> Response:
        is_well = fleet.is_healthy() and not fleet.has_lost_weights()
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
