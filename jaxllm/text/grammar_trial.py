"""A script that compiles the grammar on its standard input, and so risks only its own process.

llguidance can overflow its stack, or work for minutes, and nothing can interrupt it. Nor does it
say where a JSON schema is wrong: given `--locate` and such a schema, this prints the place.
It imports nothing of the package, which would import JAX.
"""

import json
import resource
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import unquote

MAX_ITEMS_IN_ROW = 20_000  # the default allows only about 500 optional properties
TOOL_KEY = "x-tool"  # names the tool whose arguments a schema describes

_LIMITS = {resource.RLIMIT_CORE: 0, resource.RLIMIT_CPU: 3, resource.RLIMIT_DATA: 2**32}
_STACK_BYTES = 2**20  # less than any thread that will compile it again
_APPLICATORS = (
    *("$ref", "additionalItems", "additionalProperties", "allOf", "anyOf", "items", "oneOf"),
    *("patternProperties", "prefixItems", "properties"),
)
_MAX_SHOWN_FIELDS = 6


class Place(NamedTuple):
    tool: str | None = None
    fields: tuple[str, ...] = ()  # the innermost

    @classmethod
    def of(cls, schema: dict[str, Any], outer: "Place | None" = None) -> "Place":
        return cls(tool) if isinstance(tool := schema.get(TOOL_KEY), str) else outer or cls()


def describe(place: Place) -> str:
    """Quotes the names, so that none can pass for another line of a log."""
    field = place.fields and f"field {'.'.join(name[:64] for name in place.fields)!r}"
    tool = place.tool and f"tool {place.tool[:64]!r}"
    return " in ".join(filter(None, (field or None, tool))) or "the schema"


def resolve(reference: Any, root: Any) -> Any:
    """The target of a `$ref`, or None unless it points into `root`."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    try:
        for step in reference.split("/")[1:]:
            key = unquote(step).replace("~1", "/").replace("~0", "~")
            root = root[int(key) if isinstance(root, list) else key]
    except (LookupError, TypeError, ValueError):
        return None
    return root


def subschemas(
    node: dict[str, Any], root: dict[str, Any], place: Place
) -> Iterator[tuple[dict[str, Any], Place]]:
    for keyword in _APPLICATORS:
        value = resolve(node.get(keyword), root) if keyword == "$ref" else node.get(keyword)
        children = [(child, place) for child in (value if isinstance(value, list) else [value])]
        if keyword in ("properties", "patternProperties") and isinstance(value, dict):
            outer = place.fields[1 - _MAX_SHOWN_FIELDS :]
            children = [(x, Place(place.tool, (*outer, name))) for name, x in value.items()]
        yield from ((x, Place.of(x, own)) for x, own in children if isinstance(x, dict))


def _error(grammar: str) -> str:
    import llguidance

    limits = llguidance.LLParserLimits(max_items_in_row=MAX_ITEMS_IN_ROW)
    tokenizer = llguidance.LLTokenizer("byte")
    return llguidance.LLMatcher(tokenizer, grammar, log_level=0, limits=limits).get_error()


def _locate(root: dict[str, Any]) -> None:
    """Descends into a part that fails as the whole does, and prints each place on the way."""
    options = {key: root[key] for key in ("x-guidance", "$schema") if key in root}

    def moved(value: Any) -> str:
        return json.dumps(value).replace('"$ref": "#', '"$ref": "#/$defs/root')

    others = moved({key: value for key, value in root.items() if key != "$id"})

    def failure(part: dict[str, Any]) -> str:
        text = moved(options | {"allOf": [part]})
        if '"$ref"' in text:
            text = f'{text[:-1]}, "$defs": {{"root": {others}}}}}'
        return _error(f"start: %json {text}").partition("schema: ")[2][:8]

    wanted, seen = failure(root), {id(root)}
    found: tuple[dict[str, Any], Place] | None = root, Place.of(root)
    while found and wanted:
        node, place = found
        seen.add(id(node))
        print(describe(place), flush=True)
        parts = (part for part in subschemas(node, root, place) if id(part[0]) not in seen)
        found = next((part for part in parts if failure(part[0]) == wanted), None)


def _main() -> None:
    text = sys.stdin.buffer.read().decode()
    if "--locate" in sys.argv:
        _locate(json.loads(text))
    else:  # its errors are left to the real tokenizer, which knows the grammar's special tokens
        _error(text)


if __name__ == "__main__":
    for limit, value in _LIMITS.items():
        with suppress(ValueError, OSError):  # it is lower already
            resource.setrlimit(limit, (value, value))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_main).start()
