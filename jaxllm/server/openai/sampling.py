"""Turns the fields that the generating routes share into the engine's settings."""

from dataclasses import fields
from typing import Any

import jaxllm._checks as check
from jaxllm.sampling_params import StructuredOutputsParams
from jaxllm.server.openai import protocol
from jaxllm.server.openai import unsupported_fields as unsupported
from jaxllm.server.request_fields import JsonObject, refuse_fields
from jaxllm.server.served_model import Model
from jaxllm.server.transport.replies import ApiError

_STRUCTURE_FIELDS = [form.name for form in fields(StructuredOutputsParams)]
_LAYOUT_HINTS = ("disable_any_whitespace", "disable_fallback", "whitespace_pattern")


def sampling_fields(body: protocol.Generation, logprobs: int | None) -> dict[str, Any]:
    refuse_fields(body, unsupported.FOR_GENERATION)
    extra = body.model_extra or {}
    if extra.get("best_of") not in (None, body.n or 1):
        raise ApiError(400, "best_of is supported only when it equals n", "best_of")
    if (listed := body.logprob_token_ids) and logprobs is None:
        raise ApiError(400, "logprob_token_ids needs logprobs to be set", "logprob_token_ids")
    scores = {"logprob_token_ids": listed} if listed else {"logprobs": logprobs}
    start = body.routed_experts_prompt_start or 0
    of_prompt = {"prompt_logprobs": body.prompt_logprobs, "routed_experts_prompt_start": start}
    return body.sampling() | scores | of_prompt | {"n": body.n or 1}


def requested_structure(body: protocol.Generation) -> StructuredOutputsParams | None:
    extra = body.model_extra or {}
    given = {name: extra.get(f"guided_{name}") for name in _STRUCTURE_FIELDS}  # vLLM's old names
    given |= body.structured_outputs or {}
    if (form := body.response_format) and form.type == "json_object":
        given["json_object"] = True
    elif form and form.type == "json_schema":
        given["json"] = _schema_in(form.json_schema)
    given = {name: x for name, x in given.items() if x is not None and x is not False}
    for name in _LAYOUT_HINTS:
        given.pop(name, None)
    for name in given:
        check.choice("each key of structured_outputs", name, _STRUCTURE_FIELDS)
    return StructuredOutputsParams(**given) if given else None


def kept_tokens(body: protocol.Generation, model: Model) -> slice | None:
    """Keeps the end, unless that is the side to cut. -1 leaves room for one new token."""
    side = (body.model_extra or {}).get("truncation_side")
    if side not in (None, "left", "right"):
        raise ApiError(400, "truncation_side must be 'left' or 'right'", "truncation_side")
    count = body.truncate_prompt_tokens
    count = model.engine.inputs.max_model_len - 1 if count == -1 else count
    if not count:
        return None
    return slice(count) if side == "right" else slice(-count, None)


def _schema_in(named: protocol.NamedSchema | None) -> JsonObject:
    """OpenAI lets the schema be left out. But with unknown keys, it is in the wrong place."""
    if named and named.definition is not None:
        return named.definition
    if named is None or (named.model_extra or {}).keys() - {"name", "description", "strict"}:
        message = "response_format needs its schema under json_schema.schema"
        raise ApiError(400, message, "response_format")
    return {"type": "object"}
