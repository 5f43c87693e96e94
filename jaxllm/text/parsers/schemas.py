"""Looks up tools and the types of their parameters, in schemas of any shape."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxllm.text.grammar_trial import resolve
from jaxllm.text.parsers.literals import literal_to_json

_MAX_ALTERNATIVES = 256  # a lookup is made for each value that a model writes
_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_TYPES_BY_START = {
    '"': "string",
    "t": "boolean",
    "f": "boolean",
    "n": "null",
    "[": "array",
    "{": "object",
}


def schemas_by_name(tools: Sequence[Any]) -> dict[str, Any]:
    functions = [_get(tool, "function") or tool for tool in tools]
    return {
        name: _get(function, "parameters")
        for function in functions
        if isinstance(name := _get(function, "name"), str)
    }


def parameter_types(schema: Any, name: str) -> set[str]:
    """The JSON types that a parameter may have, with integers as numbers. Empty if unknown."""
    types: set[str] = set()
    fields = [_get(_get(parent, "properties"), name) for parent in _alternatives([schema], schema)]
    for node in _alternatives(fields, schema):
        stated = _list(node.get("type")) or [node.get("type")]
        types.update("number" if x == "integer" else x for x in stated if isinstance(x, str))
        values = [node["const"]] if "const" in node else _list(node.get("enum"))
        types.update(_TYPE_NAMES.get(type(value), "string") for value in values)
    return types


def typed_json(text: str, types: set[str]) -> str | None:
    """The JSON for a bare value, or None if it is best taken as a string."""
    dumped = literal_to_json(text)
    if dumped is None:
        return None
    found = _TYPES_BY_START.get(dumped[0], "number")
    if found == "string" or ("string" in types and found not in types):
        return None
    # Python also reads "10,000" as a tuple, and "1 #2 fan" as a number and a comment.
    bare = text.strip()
    if bare[0] + bare[-1] in ("[]", "{}", "()"):
        return dumped
    return None if "#" in bare or (found == "array" and found not in types) else dumped


def _alternatives(starts: list[Any], root: Any) -> list[Mapping[str, Any]]:
    """`starts` and the schemas that they combine or refer to. References may form a cycle."""
    found: dict[int, Mapping[str, Any]] = {}
    pending = list(starts)
    while pending and len(found) < _MAX_ALTERNATIVES:
        node = pending.pop()
        if not isinstance(node, Mapping) or id(node) in found:
            continue
        found[id(node)] = node
        for key in ("anyOf", "oneOf", "allOf"):
            pending += _list(node.get(key))
        pending.append(resolve(node.get("$ref"), root))
    return list(found.values())


def _get(node: Any, key: str) -> Any:
    return node.get(key) if isinstance(node, Mapping) else None


def _list(value: Any) -> list[Any]:
    return value[:_MAX_ALTERNATIVES] if isinstance(value, list) else []
