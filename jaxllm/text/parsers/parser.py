"""Puts together the parser for one request."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from jaxllm import _checks as check
from jaxllm.text.parsers.channels import read_channels
from jaxllm.text.parsers.json_calls import read_hermes, read_named, read_required
from jaxllm.text.parsers.llama_calls import LLAMA_MARKERS, read_llama
from jaxllm.text.parsers.mistral_calls import read_mistral
from jaxllm.text.parsers.output import Delta, Output
from jaxllm.text.parsers.reader import Reader, Reading
from jaxllm.text.parsers.schemas import schemas_by_name
from jaxllm.text.parsers.thinking import read_thinking, thinking_state
from jaxllm.text.parsers.xml_calls import read_xml

REASONING_PARSERS = ("qwen3", "openai_gptoss")
TOOL_PARSERS = ("hermes", "qwen3_xml", "qwen3_coder", "llama4_pythonic", "mistral", "openai")

_SURROGATE = re.compile(r"[\ud800-\udfff]")


class OutputParser(Protocol):
    """The deltas, joined, are the same however the text is split. No text makes it raise."""

    def push(self, text: str) -> Delta: ...

    def finish(self) -> Delta: ...


def make_parser(
    *,
    reasoning_parser: str | None,
    tool_parser: str | None,
    prompt: str,
    tools: list[dict[str, Any]],
    tool_choice: str,
    named_tool: str | None = None,
) -> OutputParser:
    """With `tool_choice` "named" or "required", a grammar must have forced the content."""
    if reasoning_parser is not None:
        check.choice("reasoning_parser", reasoning_parser, REASONING_PARSERS)
    if tool_parser is not None:
        check.choice("tool_parser", tool_parser, TOOL_PARSERS)
    check.choice("tool_choice", tool_choice, ("none", "auto", "named", "required"))
    schemas = schemas_by_name(tools or ())
    has_channels = _has_channels(reasoning_parser, tool_parser)
    automatic = tool_choice == "auto" and bool(schemas) and bool(tool_parser or has_channels)
    expects_calls = automatic or tool_choice in ("named", "required")
    reader, output = Reader(), Output(expects_calls)

    read_forced: Callable[[], Reading[None]] | None = None
    if tool_choice == "required":
        read_forced = partial(read_required, reader, output)
    elif tool_choice == "named":
        if not named_tool:
            check.refuse("named_tool", "the name of a tool", named_tool)
        read_forced = partial(read_named, reader, output, named_tool)

    def read() -> Reading[None]:
        if has_channels:
            yield from read_channels(reader, output, prompt, expects_calls, read_forced)
            return
        if reasoning_parser:
            yield from read_thinking(reader, output, thinking_state(prompt))
        if read_forced:
            yield from read_forced()
        elif automatic and tool_parser == "hermes":
            yield from read_hermes(reader, output)
        elif automatic and tool_parser == "llama4_pythonic":
            yield from read_llama(reader, output, schemas)
        elif automatic and tool_parser == "mistral":
            yield from read_mistral(reader, output)
        elif automatic:
            yield from read_xml(reader, output, schemas)
        markers = LLAMA_MARKERS if tool_parser == "llama4_pythonic" else ()
        while (yield from reader.until(markers, output.content.write)):
            pass

    return _Parser(reader, output, read())


def needs_special_tokens(reasoning_parser: str | None, tool_parser: str | None) -> bool:
    """Whether to decode with `skip_special_tokens=False`. The parser removes the markers."""
    has_markers = tool_parser in ("llama4_pythonic", "mistral")
    return has_markers or _has_channels(reasoning_parser, tool_parser)


def _has_channels(reasoning_parser: str | None, tool_parser: str | None) -> bool:
    return reasoning_parser == "openai_gptoss" or tool_parser == "openai"


class _Parser:
    def __init__(self, reader: Reader, output: Output, reading: Reading[None]) -> None:
        self._reader, self._output, self._reading = reader, output, reading

    def push(self, text: str) -> Delta:
        self._reader.feed(_SURROGATE.sub("\ufffd", text))
        next(self._reading, None)
        return self._output.take()

    def finish(self) -> Delta:
        self._reader.ended = True
        next(self._reading, None)
        self._output.content.release_space()
        return self._output.take()
