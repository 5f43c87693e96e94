"""The routes that load and unload adapters: vLLM's two, and prime-rl's."""

import asyncio
import os
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import StrictBool

from jaxllm._reporting import logger
from jaxllm.engine.handle import check_version
from jaxllm.server.adapters import load_adapter
from jaxllm.server.admin import body_schema, limit_on_calls, with_body
from jaxllm.server.fleet import Fleet
from jaxllm.server.generation import Service
from jaxllm.server.served_model import Model
from jaxllm.server.settings import MAX_ADAPTERS, AdapterSpec, check_adapter_name
from jaxllm.server.transport.bodies import ForModel, require_json
from jaxllm.server.transport.replies import ApiError
from jaxllm.server.weights_dir import find_adapter


class UnloadRequest(ForModel):
    lora_name: str


class LoadRequest(UnloadRequest):
    lora_path: str
    load_inplace: StrictBool = False


def adapter_routes(service: Service) -> APIRouter:
    router, fleet = APIRouter(), service.fleet
    names = _Names(fleet)

    def post(path: str, kind: type[UnloadRequest]) -> Any:
        return router.post(path, dependencies=[limit_on_calls()], openapi_extra=body_schema(kind))

    def allowed_root(request: Request) -> Path:
        if service.settings.weights_dir is None:
            raise ApiError(403, "loading and unloading adapters needs a server with --weights-dir")
        require_json(request)
        return service.settings.weights_dir

    @post("/v1/load_lora_adapter", LoadRequest)
    async def load(request: Request) -> Response:
        root, body = allowed_root(request), await with_body(request, LoadRequest)
        await fleet.start_shielded(names.load(root, body))
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")

    @post("/load_lora_adapter", LoadRequest)
    async def load_policy(request: Request, weight_version: str | None = None) -> dict[str, Any]:
        """prime-rl loads each step's adapter under one name, which may be that of its base."""
        root = allowed_root(request)
        body = await with_body(request, LoadRequest, load_inplace=True)
        version = check_version(weight_version)
        await fleet.start_shielded(names.load(root, body, version, may_hide_base=True))
        return {"status": "ok"}

    @post("/v1/unload_lora_adapter", UnloadRequest)
    async def unload(request: Request) -> Response:
        allowed_root(request)
        name = (await with_body(request, UnloadRequest)).lora_name
        await fleet.start_shielded(names.unload(name))
        return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")

    return router


@dataclass
class _Names:
    """They change one at a time, since all models share them. No change waits for an engine."""

    _fleet: Fleet
    _turn: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def load(
        self, root: Path, body: LoadRequest, version: str | None = None, may_hide_base: bool = False
    ) -> None:
        name = check_adapter_name("lora_name", body.lora_name)
        async with self._turn:
            model = self._base_for(body)
            if name in model.names and not may_hide_base:
                raise ApiError(400, f"{name!r} is the name of a base model", "lora_name")
            if (old := model.adapters.get(name)) and not body.load_inplace:
                problem = f"the adapter {name!r} has already been loaded"
                raise ApiError(400, f"{problem}; to replace it, set load_inplace", "lora_name")
            if not old and sum(len(x.adapters) for x in self._fleet.models) >= MAX_ADAPTERS:
                raise ApiError(400, f"a server takes {MAX_ADAPTERS:,} adapters; unload one first")
            parent = old.spec.parent if old else body.model or model.names[0]
            spec = AdapterSpec(name, body.lora_path, parent, version)
            adapters, path = model.engine.adapters, body.lora_path
            found = await asyncio.to_thread(find_adapter, root, path)
            locate = partial(find_adapter, root, os.fspath(found))  # a link may move on
            model.adapters[name] = await asyncio.to_thread(load_adapter, adapters, spec, locate)
            if old:
                await asyncio.to_thread(old.drop)

    async def unload(self, name: str) -> None:
        check_adapter_name("lora_name", name)
        async with self._turn:
            if not (model := next((x for x in self._fleet.models if name in x.adapters), None)):
                raise ApiError(404, f"the adapter {name!r} cannot be found", "lora_name")
            await asyncio.to_thread(model.adapters.pop(name).drop)
            logger.info("unloaded the adapter %r", name)

    def _base_for(self, body: LoadRequest) -> Model:
        name, models = body.lora_name, self._fleet.models
        candidates = [x for x in models if x.serves(name)]
        if body.model:
            named = self._fleet.find_base(body.model)
            if candidates and named not in candidates:
                raise ApiError(400, f"{name!r} belongs to {candidates[0].names[0]!r}", "lora_name")
            candidates = [named]
        model, *others = candidates or [x for x in models if x.engine.info.max_loras]
        if others:
            raise ApiError(400, "several models take adapters, so `model` must name one", "model")
        if not model.engine.info.max_loras:
            raise ApiError(400, f"{model.names[0]!r} was started without --enable-lora", "model")
        return model
