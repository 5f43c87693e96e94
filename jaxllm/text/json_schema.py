"""Rewrites a JSON schema so that llguidance can enforce it, or as much of it as a grammar can.

Keywords are only added and removed, never moved: a `$ref` may point anywhere into the schema.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from jaxllm._reporting import logger
from jaxllm.text.grammar_trial import Place, describe, resolve, subschemas

Schema = dict[str, Any]

_KNOWN_FORMATS = (
    *("date", "date-time", "duration", "email", "hostname"),
    *("ipv4", "ipv6", "time", "uri", "uuid"),
)
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_BASE64 = "^(?:[A-Za-z0-9%s]{4})*(?:[A-Za-z0-9%s]{2}==|[A-Za-z0-9%s]{3}=)?$"
# pydantic's own formats, whose values it checks.
_FORMAT_RULES: dict[str, Schema] = {
    **{f"uuid{version}": {"pattern": _UUID % version} for version in range(1, 9)},
    "base64": {"pattern": _BASE64.replace("%s", "+/")},
    "base64url": {"pattern": _BASE64.replace("%s", "_-")},
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
}
_UNENFORCED = (
    *("contains", "dependencies", "dependentRequired", "dependentSchemas", "else", "if"),
    *("maxContains", "minContains", "not", "propertyNames", "then", "unevaluatedItems"),
    *("unevaluatedProperties", "uniqueItems"),
)
# llguidance takes these for rules, and so cannot have them beside a recursive reference.
_ANNOTATIONS = ("deprecated", "discriminator", "example", "nullable")
_BOUNDS = {"minimum": -1, "maximum": 1, "exclusiveMinimum": -1, "exclusiveMaximum": 1}
_LARGEST_BOUND = 2.0**63
_REGEX_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]?|\(\?<?[=!]", re.DOTALL)
_NOT_REGULAR = re.compile(r"\\[bBk1-9]|\(.*")
_MAX_LOGGED = 8


@dataclass
class _Budget:
    """Many references may lead to one large schema, and each would read or copy all of it."""

    characters: int = 2**21

    def covers(self, value: Any) -> bool:
        if self.characters > 0:
            self.characters -= len(json.dumps(value))
        return self.characters > 0


def enforceable(schema: Schema) -> Schema:
    """Changes `schema` in place, and logs what it leaves unchecked."""
    nodes, budget = list(_walk(schema)), _Budget()  # what a rewrite adds is not rewritten
    relaxed = [(key, place) for node, place in nodes for key in _rewrite(node, schema, budget)]
    if relaxed:
        notes = [f"{keyword} of {describe(place)}" for keyword, place in relaxed[:_MAX_LOGGED]]
        more = f", and {len(relaxed) - len(notes)} more" * (len(relaxed) > len(notes))
        logger.warning("a structured output will not enforce %s%s", "; ".join(notes), more)
    return schema


def rebased(schema: Any, home: str) -> Any:
    """A copy whose references hold once it lies at `home` in another schema."""
    if isinstance(schema, list):
        return [rebased(item, home) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: rebased(value, home) for key, value in schema.items()}
    if isinstance(moved.get("$id"), str):  # it would give the references another root
        del moved["$id"]
    if isinstance(target := schema.get("$ref"), str) and target.partition("/")[0] == "#":
        moved["$ref"] = home + target[1:]
    return moved


def _walk(root: Schema) -> Iterator[tuple[Schema, Place]]:
    pending, seen = [(root, Place.of(root))], {id(root)}
    while pending:
        node, place = pending.pop()
        yield node, place
        for child, child_place in reversed(list(subschemas(node, root, place))):
            if id(child) not in seen:
                seen.add(id(child))
                pending.append((child, child_place))


def _rewrite(node: Schema, root: Schema, budget: _Budget) -> Iterator[str]:
    """Yields the keywords that it drops."""
    _require_tags(node, root, budget)
    for keyword in _ANNOTATIONS:
        node.pop(keyword, None)
    if node.get("uniqueItems") is False:
        del node["uniqueItems"]
    if "not" in node and _is_anything(_followed(node["not"], root)):  # zod's `undefined`
        del node["not"]
        _also(node, False)
    names = _followed(node.get("propertyNames"), root)
    if names is not None and budget.covers(names) and _restrict_keys(node, names):
        del node["propertyNames"]
    if isinstance(name := node.get("format"), str) and name not in _KNOWN_FORMATS:
        del node["format"]
        if "pattern" not in node and name in _FORMAT_RULES:
            _also(node, _FORMAT_RULES[name])
        elif "pattern" not in node:  # zod gives one wherever it can
            yield f"format {name!r:.40}"
    if not _is_regular(node.get("pattern")):
        del node["pattern"]
        yield "pattern"
    for keyword, sign in _BOUNDS.items():
        if isinstance(bound := node.get(keyword), int | float) and sign * bound > _LARGEST_BOUND:
            del node[keyword]
            yield keyword
    for keyword in _UNENFORCED:
        if keyword in node:
            del node[keyword]
            yield keyword


def _require_tags(node: Schema, root: Schema, budget: _Budget) -> None:
    """pydantic leaves a tag with a default optional, but cannot read a union's value without it."""
    match node:
        case {"discriminator": {"propertyName": str(tag)}, "oneOf": [*options]}:
            for option in options:
                match _followed(option, root):
                    case {"properties": dict(fields)} as member if tag in fields:
                        required = member.setdefault("required", [])
                        if isinstance(required, list) and budget.covers(required):
                            required += [tag] * (tag not in required)


def _restrict_keys(node: Schema, names: Any) -> bool:
    """Restates `propertyNames` as rules that llguidance knows. Says whether it restated all."""
    if not isinstance(names, dict):
        return names is True
    rules = names.keys() - {"type", "title", "description"}
    match names:
        case {"enum": [*keys]}:
            listed = {key if isinstance(key, str) else json.dumps(key): True for key in keys}
            allowed, rules = {"properties": listed}, rules - {"enum"}
        case {"const": str(key)}:
            allowed, rules = {"properties": {key: True}}, rules - {"const"}
        case _ if "patternProperties" in node:
            return not rules
        case {"pattern": str(pattern)} if _is_regular(pattern):
            allowed, rules = {"patternProperties": {pattern: True}}, rules - {"pattern", "format"}
        case {"format": str(name)} if re.fullmatch("uuid[1-8]?", name):
            pattern = _UUID % (name[4:] or "[1-8]")
            allowed, rules = {"patternProperties": {pattern: True}}, rules - {"format"}
        case _:
            return not rules
    _also(node, allowed | {"additionalProperties": False})
    return not rules


def _also(node: Schema, rule: Any) -> None:
    if isinstance(rules := node.setdefault("allOf", []), list):
        rules.append(rule)


def _followed(node: Any, root: Schema) -> Any:
    return resolve(node["$ref"], root) if isinstance(node, dict) and "$ref" in node else node


def _is_anything(node: Any) -> bool:
    """For OpenAI's strict mode, zod spells "anything" as a list of types that refers to itself."""
    match node:
        case {"type": [_, _, _, _, _, *_], "items": {"$ref": _}}:
            return True
    return node is True or node == {}


def _is_regular(pattern: Any) -> bool:
    """Whether the pattern is free of look-arounds, word boundaries and back-references."""
    pieces = _REGEX_PIECE.findall(pattern) if isinstance(pattern, str) else ()
    return not any(map(_NOT_REGULAR.fullmatch, pieces))
