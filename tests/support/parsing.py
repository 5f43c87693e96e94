"""Replies as models write them, and a client that feeds them to a parser in pieces."""

import json
from itertools import groupby

from jaxllm.text.parsers.parser import parser_factory

_PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "flag": {"type": "boolean"},
    "items": {"type": "array", "items": {"type": "string"}},
    "options": {"type": "object"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "code": {"$ref": "#/$defs/code"},
    "title": {"$ref": "#/properties/note/anyOf/0"},  # as zod writes a schema that it reuses
    "path": {"$ref": "#/$defs/a~1b%5Bstr%5D"},
    "loop": {"$ref": "#/properties/loop"},
}
_DEFINITIONS = {"code": {"enum": ["1", "2"]}, "a/b[str]": {"type": "string"}}
_SCHEMA = {"type": "object", "properties": _PROPERTIES, "$defs": _DEFINITIONS}
TOOLS = [
    {"type": "function", "function": {"name": "f", "description": "F", "parameters": _SCHEMA}},
    {"type": "function", "function": {"name": "get-time", "description": "Now"}},
]
ASSISTANT = "<|im_start|>assistant\n"
OPEN, CLOSED = ASSISTANT + "<think>\n", ASSISTANT + "<think>\n\n</think>\n\n"
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
TO_F = "<|channel|>commentary to=functions.f <|constrain|>json<|message|>"


def new_parser(tool_parser=None, reasoning_parser=None, **options):
    defaults = {"prompt": ASSISTANT, "tools": TOOLS, "tool_choice": "auto", "named_tool": "f"}
    return parser_factory(
        reasoning_parser=reasoning_parser, tool_parser=tool_parser, **defaults | options
    )()


def parts_of(texts, *parsers, **options):
    """The reply's reasoning, content and calls, each whole, in their order."""
    parser, parts = new_parser(*parsers, **options), []
    found = [piece for text in texts for piece in parser.push(text)] + parser.finish()
    for _, run in groupby(found, lambda piece: (piece.kind, piece.number)):
        first, *rest = run
        assert (first.name is not None) == (first.kind == "call")
        assert all(piece.name is None for piece in rest)
        parts.append(first._replace(text="".join(piece.text for piece in (first, *rest))))
    numbers = [part.number for part in parts if part.kind == "call"]
    assert numbers == list(range(len(numbers)))
    return parts


def parse_pieces(pieces, *parsers, **options):
    """Joins the pieces as a client does: (reasoning, content, [(name, arguments), ...])."""
    parts = parts_of(pieces, *parsers, **options)
    result = (
        "".join(part.text for part in parts if part.kind == "reasoning"),
        "".join(part.text for part in parts if part.kind == "content"),
        [(part.name, part.text) for part in parts if part.kind == "call"],
    )
    json.dumps(result, ensure_ascii=False).encode()  # raises on a lone surrogate
    return result


def parse(text, *parsers, **options):
    whole = parts_of([text], *parsers, **options)
    assert parts_of(text, *parsers, **options) == whole
    for cut in range(len(text)):
        assert parts_of([text[:cut], text[cut:]], *parsers, **options) == whole
    return parse_pieces([text], *parsers, **options)


def hermes(arguments):
    return f'<tool_call>\n{{"name": "f", "arguments": {arguments}}}\n</tool_call>'


def gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{gemma(key)}:{gemma(x)}" for key, x in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(gemma, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


def xml(**values):
    lines = "".join(f"<parameter={key}>\n{x}\n</parameter>\n" for key, x in values.items())
    return f"<tool_call>\n<function=f>\n{lines}</function>\n</tool_call>"


WRITERS = {
    "hermes": lambda value: hermes(json.dumps({"items": value})),
    "qwen3_xml": lambda value: xml(items=json.dumps(value)),
    "llama4_pythonic": lambda value: f"<|python_start|>[f(items={value!r})]<|python_end|>",
    "mistral": lambda value: "[TOOL_CALLS]f[ARGS]" + json.dumps({"items": value}),
    "gemma4": lambda value: f"<|tool_call>call:f{{items:{gemma(value)}}}<tool_call|>",
    "openai": lambda value: ANALYSIS + TO_F + json.dumps({"items": value}) + "<|call|>",
}
FRAGMENTS = [
    *" \n\"'\\{}[](),:=<>a1é",
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<function=f>", "</parameter>"),
    *("<parameter=text>", "<|end|>", "<|message|>", FINAL, "\\ud83d", "\udc00", "NaN", "'''"),
    *('[{"name": "f", "parameters": {', "[TOOL_CALLS]", "[ARGS]"),
    *("<|channel>", "<channel|>", '<|"|>', "<|tool_call>", "<turn|>"),
]
