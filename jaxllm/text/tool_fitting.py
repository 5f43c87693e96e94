"""Rewrites the tools that a chat template fails on, each no further than it must."""

import json
from collections.abc import Callable, Iterator, Mapping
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


def simpler_tools(probe: Probe, tools: list[Any]) -> Iterator[list[Any]]:
    """Lists to try in turn. The first loses nothing, and so needs no probe of each tool."""
    mended = [_rewritten(tool, _with_text_default) for tool in tools]
    yield mended
    yield [x if probe.accepts_tool(x) else _rewritten(x, _as_description) for x in mended]


@lru_cache(maxsize=64)
def _warn_once(probe: Probe) -> None:
    logger.warning(
        "the chat template ignores tools, so the model never sees them. Give a chat_template "
        "that prints them, or describe them in a message"
    )


def _rewritten(tool: Any, rewrite: Callable[[Any], Any]) -> Any:
    """Rewrites each parameter's schema, and fills in the keys that a client may leave out."""
    if not (function := _object(_object(tool).get("function", tool))):
        return tool
    parameters = _object(function.get("parameters")) or {"type": "object"}
    fields = {name: rewrite(x) for name, x in _object(parameters.get("properties")).items()}
    parameters = {**parameters, "properties": fields, "required": parameters.get("required") or []}
    whole = {"description": function.get("description") or "", "parameters": parameters}
    return {"type": "function", "function": {**function, **whole}}


def _with_text_default(schema: Any) -> Any:
    """gpt-oss's template adds the default of a choice to a string."""
    match schema:
        case {"default": value} if not isinstance(value, str) and schema.keys() & {"enum", "oneOf"}:
            return {**schema, "default": json.dumps(value, ensure_ascii=False, default=str)}
    return schema


def _as_description(schema: Any) -> dict[str, Any]:
    """A type and a description are all that every template can print."""
    rest = dict(_object(schema))
    words = [str(rest.pop("description", ""))]
    kind = rest.pop("type") if rest.get("type") in _SIMPLE_TYPES else "any"
    if rest:
        words.append(f"JSON schema: {json.dumps(rest, ensure_ascii=False, default=str)}")
    return {"type": kind, "description": " ".join(words).strip()}


def _object(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}
