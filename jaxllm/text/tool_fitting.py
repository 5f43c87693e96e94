"""Rewrites the tools that a chat template fails on, each no further than it must."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from jaxllm._reporting import logger
from jaxllm.errors import InvalidArgumentError
from jaxllm.text.template_probe import Probe

_MAX_TOOLS = 2**14
_SIMPLE_TYPES = ("string", "number", "integer", "boolean")


def check_count(tools: Any) -> None:
    if isinstance(tools, list) and len(tools) > _MAX_TOOLS:
        raise InvalidArgumentError(f"a request may have at most {_MAX_TOOLS:,} tools")


def check_tools(probe: Probe, tools: Any) -> None:
    check_count(tools)
    if probe.ignores_tools:  # no error, since a grammar can still force a call
        _warn_once(probe)


def fit_tools(probe: Probe, tools: list[Any]) -> list[Any]:
    return [_fit(probe, tool) for tool in tools]


@lru_cache(maxsize=64)
def _warn_once(probe: Probe) -> None:
    logger.warning(
        "the chat template ignores tools, so the model never sees them. Give a chat_template "
        "that prints them, or describe them in a message"
    )


def _fit(probe: Probe, tool: Any) -> Any:
    if not isinstance(tool, Mapping) or probe.accepts_tool(tool):
        return tool
    if not isinstance(function := tool.get("function", tool), Mapping):
        return tool
    parameters = _object(function.get("parameters")) or {"type": "object"}
    properties = _object(parameters.get("properties"))
    function = {**function, "description": function.get("description") or ""}
    for rewrite in (_with_text_default, _as_description):
        try:
            fields = {name: rewrite(schema) for name, schema in properties.items()}
        except (TypeError, ValueError, RecursionError):  # it is not JSON
            break
        function["parameters"] = {"required": [], **parameters, "properties": fields}
        if probe.accepts_tool(fitted := {"type": "function", "function": function}):
            return fitted
    return tool


def _with_text_default(schema: Any) -> Any:
    """gpt-oss's template adds the default of a choice to a string."""
    match schema:
        case {"default": value} if not isinstance(value, str) and schema.keys() & {"enum", "oneOf"}:
            return {**schema, "default": json.dumps(value, ensure_ascii=False)}
    return schema


def _as_description(schema: Any) -> dict[str, Any]:
    """A type and a description are all that every template can print."""
    rest = dict(_object(schema))
    words = [str(rest.pop("description", ""))]
    kind = rest.pop("type") if rest.get("type") in _SIMPLE_TYPES else "any"
    if rest:
        words.append(f"JSON schema: {json.dumps(rest, ensure_ascii=False)}")
    return {"type": kind, "description": " ".join(words).strip()}


def _object(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}
