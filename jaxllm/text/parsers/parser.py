"""Puts together the parser for one request."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jaxllm._checks as check
from jaxllm.text.parsers.channels import channel_state, read_channels
from jaxllm.text.parsers.gemma import read_gemma
from jaxllm.text.parsers.json_calls import read_hermes, read_named, read_required
from jaxllm.text.parsers.llama_calls import LLAMA_MARKERS, read_llama
from jaxllm.text.parsers.mistral_calls import read_mistral
from jaxllm.text.parsers.output import Output, Piece
from jaxllm.text.parsers.reader import Reader, Reading
from jaxllm.text.parsers.schemas import schemas_by_name
from jaxllm.text.parsers.thinking import (
    THOUGHT_TAGS,
    CallReader,
    ReadInto,
    read_thinking,
    thinking_state,
)
from jaxllm.text.parsers.xml_calls import read_xml

REASONING_PARSERS = ("qwen3", "openai_gptoss", "gemma4", "mistral")
TOOL_PARSERS = (
    "hermes",
    "qwen3_xml",
    "qwen3_coder",
    "llama4_pythonic",
    "mistral",
    "openai",
    "gemma4",
)

_SURROGATE = re.compile(r"[\ud800-\udfff]")


class OutputParser:
    """The pieces, joined, are the same however the text is split. No text makes it raise."""

    def __init__(self, read: ReadInto, expects_calls: bool) -> None:
        self._reader, self._output = Reader(), Output(expects_calls)
        self._reading = read(self._reader, self._output)

    def push(self, text: str) -> list[Piece]:
        self._reader.feed(_SURROGATE.sub("\ufffd", text))
        next(self._reading, None)
        return self._output.take()

    def finish(self) -> list[Piece]:
        self._reader.ended = True
        next(self._reading, None)
        self._output.content.release_space()
        return self._output.take()


def parser_factory(
    *,
    reasoning_parser: str | None,
    tool_parser: str | None,
    prompt: str,
    tools: list[dict[str, Any]],
    tool_choice: str,
    named_tool: str | None = None,
) -> Callable[[], OutputParser]:
    """Reads the prompt and the tools once, for the parsers of all samples.

    With `tool_choice` "named" or "required", a grammar must have forced the content.
    """
    if reasoning_parser is not None:
        check.choice("reasoning_parser", reasoning_parser, REASONING_PARSERS)
    if tool_parser is not None:
        check.choice("tool_parser", tool_parser, TOOL_PARSERS)
    check.choice("tool_choice", tool_choice, ("none", "auto", "named", "required"))
    if tool_choice == "named" and not named_tool:
        check.refuse("named_tool", "the name of a tool", named_tool)
    schemas = schemas_by_name(tools or ())
    thoughts = reasoning_format(reasoning_parser, tool_parser)
    has_channels = thoughts == "openai_gptoss"
    automatic = tool_choice == "auto" and bool(schemas) and bool(tool_parser or has_channels)
    expects_calls = automatic or tool_choice in ("named", "required")
    calls = _call_reader(tool_parser, schemas) if automatic else None
    header = channel_state(prompt) if has_channels else ("", False)
    state = thinking_state(prompt, thoughts) if thoughts and not has_channels else ""

    def read(reader: Reader, output: Output) -> Reading[None]:
        read_answer: Callable[[], Reading[None]] | None = None
        if tool_choice == "required":
            read_answer = partial(read_required, reader, output)
        elif tool_choice == "named":
            read_answer = partial(read_named, reader, output, str(named_tool))
        if has_channels:
            yield from read_channels(reader, output, header, expects_calls, read_answer)
            return
        if calls:
            read_answer = partial(calls.read, reader, output)
        elif automatic and tool_parser == "llama4_pythonic":
            read_answer = partial(read_llama, reader, output, schemas)
        if thoughts == "gemma4":
            own_calls = automatic and tool_parser == "gemma4"
            yield from read_gemma(reader, output, state, own_calls, read_answer)
            return
        if thoughts:
            yield from read_thinking(reader, output, THOUGHT_TAGS[thoughts], state, calls)
        if read_answer:
            yield from read_answer()
        markers = LLAMA_MARKERS if tool_parser == "llama4_pythonic" else ()
        while (yield from reader.until(markers, output.content.write)):
            pass

    return partial(OutputParser, read, expects_calls)


def reasoning_format(reasoning_parser: str | None, tool_parser: str | None) -> str | None:
    """One grammar holds both the thoughts and the calls of gpt-oss and of Gemma 4."""
    if reasoning_parser == "openai_gptoss" or tool_parser == "openai":
        return "openai_gptoss"
    return "gemma4" if tool_parser == "gemma4" else reasoning_parser


def needs_special_tokens(reasoning_parser: str | None, tool_parser: str | None) -> bool:
    """Whether to decode with `skip_special_tokens=False`. The parser removes the markers."""
    thoughts = reasoning_format(reasoning_parser, tool_parser)
    return tool_parser in ("llama4_pythonic", "mistral") or thoughts not in (None, "qwen3")


def _call_reader(tool_parser: str | None, schemas: Mapping[str, Any]) -> CallReader | None:
    """For the formats in which a tag opens each call."""
    match tool_parser:
        case "hermes":
            return CallReader("<tool_call>", ("{",), read_hermes)
        case "qwen3_xml" | "qwen3_coder":
            return CallReader("<tool_call>", ("<function=",), partial(read_xml, schemas=schemas))
        case "mistral":
            return CallReader("[TOOL_CALLS]", (), read_mistral)
    return None
