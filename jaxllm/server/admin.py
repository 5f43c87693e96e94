"""The routes that --enable-sleep-mode adds. Without `model`, each applies to every model."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Mapping
from dataclasses import asdict
from functools import partial
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Depends, Query, Request
from pydantic import AliasChoices, Field, StrictInt, ValidationError

from jaxllm._reporting import subject
from jaxllm.outputs import SleepReport
from jaxllm.server.generation import Service
from jaxllm.server.operator_calls import OperatorCalls
from jaxllm.server.served_model import Model
from jaxllm.server.transport.bodies import ForModel
from jaxllm.server.transport.replies import ApiError
from jaxllm.server.weights_dir import find_update

_Body = TypeVar("_Body", bound=ForModel)

MAX_CALLS = 256  # under way at a time, for each route


class SleepRequest(ForModel):
    level: int | None = None
    mode: str | None = None


class WakeRequest(ForModel):
    tags: Annotated[list[str], Field(fail_fast=True)] | None = None


class PauseRequest(ForModel):
    mode: str = "abort"
    clear_cache: bool = True


class UpdateRequest(ForModel):
    path: str = Field(validation_alias=AliasChoices("path", "weight_dir"))  # prime-rl's name
    weight_version: str | StrictInt | None = None


def admin_routes(service: Service) -> APIRouter:
    router, fleet, calls = APIRouter(), service.fleet, OperatorCalls(service.fleet)

    @router.post("/sleep", dependencies=[limit_on_calls()])
    async def sleep(
        request: Request,
        level: int | None = None,
        mode: str | None = None,
        model: str | None = None,
    ) -> dict[str, Any]:
        body = await with_body(request, SleepRequest, level=level, mode=mode, model=model)
        models = fleet.select(body.model)
        # All at once, so that a later call cannot come between two models.
        sleeps = {x: calls.start_sleep(x, body.level, body.mode or "abort") for x in models}
        level = models[0].engine.info.sleep_level if body.level is None else body.level
        return {"status": "sleeping", "level": level, "reports": await _reports(sleeps)}

    @router.post("/wake_up", dependencies=[limit_on_calls()])
    async def wake_up(
        request: Request,
        tags: Annotated[list[str] | None, Query()] = None,
        model: str | None = None,
    ) -> dict[str, Any]:
        body = await with_body(request, WakeRequest, tags=tags, model=model)
        models, wakes = fleet.select(body.model), {}
        if body.tags and len(models) > 1:
            raise ApiError(400, "with several models, tags need a model", "model")
        for each in models:
            if len(models) == 1 or each.num_samples:
                wakes[each] = calls.start_wake(each, body.tags or None)
            else:  # they may not all fit, so each wakes when it is asked for
                calls.release(each)
        reports = await _reports(wakes)
        status = "sleeping" if any(each.is_held for each in models) else "awake"
        return {"status": status, "tags": body.tags or None, "reports": reports}

    @router.get("/is_sleeping")
    async def is_sleeping(model: str | None = None) -> dict[str, Any]:
        """A model that a request would wake is not sleeping, or routers would send it none."""
        return {"is_sleeping": all(each.is_held for each in fleet.select(model))}

    @router.post("/pause", dependencies=[limit_on_calls()])
    async def pause(
        request: Request,
        mode: str | None = None,
        clear_cache: bool | None = None,
        model: str | None = None,
    ) -> dict[str, Any]:
        given = {"mode": mode, "clear_cache": clear_cache, "model": model}
        body = await with_body(request, PauseRequest, **given)
        models = fleet.select(body.model)
        await asyncio.gather(*(calls.start_pause(x, body.mode, body.clear_cache) for x in models))
        return {"status": "paused"}

    @router.post("/resume", dependencies=[limit_on_calls()])
    async def resume(request: Request, model: str | None = None) -> dict[str, Any]:
        body = await with_body(request, ForModel, model=model)
        await asyncio.gather(*map(calls.start_resume, fleet.select(body.model)))
        return {"status": "resumed"}

    @router.get("/is_paused")
    async def is_paused(model: str | None = None) -> dict[str, Any]:
        return {"is_paused": all(each.is_paused for each in fleet.select(model))}

    @router.post("/reset_prefix_cache", dependencies=[limit_on_calls()])
    async def reset_prefix_cache(
        reset_running_requests: bool = False, model: str | None = None
    ) -> dict[str, Any]:
        for engine in [each.engine for each in fleet.select(model)]:
            reset = engine.clear_cache if reset_running_requests else engine.reset_prefix_cache
            await asyncio.wrap_future(reset())
        return {"success": True}

    @router.post("/reset_encoder_cache", dependencies=[limit_on_calls()])
    async def reset_encoder_cache(model: str | None = None) -> dict[str, Any]:
        """Pages go too, or a picture that they cover would still not be encoded again."""
        return await reset_prefix_cache(False, model)

    @router.post("/reset_mm_cache", dependencies=[limit_on_calls()])
    async def reset_mm_cache(model: str | None = None) -> dict[str, Any]:
        for each in fleet.select(model):
            await service.readers.run(0, each.engine.inputs.media.clear_cache)
        return {"success": True}

    @router.post(
        "/update_weights", dependencies=[limit_on_calls()], openapi_extra=body_schema(UpdateRequest)
    )
    async def update_weights(request: Request) -> dict[str, Any]:
        body, root = await with_body(request, UpdateRequest), service.settings.weights_dir
        if root is None:
            raise ApiError(403, "updates need a server with --weights-dir")
        model = fleet.find_base(body.model)
        has_draft = bool(model.engine.info.capacity.num_drafts)
        find_path = partial(find_update, root, body.path, has_draft)
        return {"weight_version": await calls.start_update(model, find_path, body.weight_version)}

    @router.get("/weight_info")
    async def weight_info(model: str | None = None) -> dict[str, Any]:
        adapter = (base := fleet.find(model)).adapters.get(model or "")
        own = adapter and adapter.spec.version
        return {"weight_version": own or base.engine.snapshot().weight_version}

    return router


def body_schema(kind: type[ForModel]) -> dict[str, Any]:
    """For a route that reads its body itself."""
    return {"requestBody": {"content": {"application/json": {"schema": kind.model_json_schema()}}}}


def limit_on_calls() -> Any:
    """Each route has its own, so that waiting wakes cannot shut out the sleep that ends a wait."""
    num_calls = 0

    async def count() -> AsyncIterator[None]:
        nonlocal num_calls
        if num_calls >= MAX_CALLS:
            raise ApiError(429, f"this route takes {MAX_CALLS} calls at a time")
        num_calls += 1
        try:
            yield
        finally:
            num_calls -= 1

    return Depends(count)


async def _reports(changes: Mapping[Model, Awaitable[SleepReport]]) -> dict[str, Any]:
    """Raises the first failure, once all have ended."""
    reports, outcomes = {}, await asyncio.gather(*changes.values(), return_exceptions=True)
    for model, outcome in zip(changes, outcomes, strict=True):
        if isinstance(outcome, BaseException):
            if len(changes) > 1 and (request := subject.get()):
                request.model = model.names[0]
            raise outcome
        reports[model.names[0]] = asdict(outcome)
    return reports


async def with_body(request: Request, kind: type[_Body], **query: Any) -> _Body:
    """Clients send these in the query, or as JSON with any content type. The query wins."""
    text = await request.body()  # which the guard keeps small
    try:
        body = kind.model_validate_json(text.strip() or b"{}")  # it refuses lone surrogates
    except ValidationError as error:
        first = error.errors()[0]
        field = str(first["loc"][0]) if first["loc"] else None
        raise ApiError(400, f"{field or 'the body is not valid'}: {first['msg']}", field) from None
    body = body.model_copy(update={name: x for name, x in query.items() if x is not None})
    for name in kind.model_fields:
        if isinstance(value := getattr(body, name), str) and "\0" in value:
            raise ApiError(400, f"{name} must not hold a NUL character", name)
    return body
