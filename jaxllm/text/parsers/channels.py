"""gpt-oss's messages. A header names the channel, and the recipient if it is a call."""

import re
from collections.abc import Callable

from jaxllm.text.parsers.json_text import copy_value
from jaxllm.text.parsers.output import Output
from jaxllm.text.parsers.reader import Reader, Reading, Sink

_START, _MESSAGE = "<|start|>", "<|message|>"
_ENDS = ("<|end|>", "<|call|>", "<|return|>", "<|endoftext|>")
_HEADER_STARTS = (_START, "<|channel|>", "<|constrain|>")
_MARKERS = (*_ENDS, *_HEADER_STARTS, _MESSAGE)

_MAX_HEADER_LENGTH = 1000
_CHANNEL = re.compile(r"<\|channel\|>\s*(\w+)")
_FUNCTION = re.compile(r"to=functions\.([^\s<]+)")
_HEADER_SYNTAX = re.compile(r"<\|(?:start|channel|constrain)\|>\w*")


def read_channels(
    reader: Reader,
    output: Output,
    state: tuple[str, bool],
    allows_calls: bool,
    read_forced: Callable[[], Reading[None]] | None,
) -> Reading[None]:
    """`read_forced` reads the start of the final channel, if a grammar has shaped it."""
    header, in_body = state
    while True:
        if not in_body:
            header, in_body = yield from _read_header(reader, output, header)
        marker = ""
        if in_body:
            channel = _channel_of(header)
            prose = output.reasoning if channel == "analysis" else output.content
            if allows_calls and (function := _FUNCTION.search(header)):
                output.start_call(function[1])
                marker = yield from _read_arguments(reader, output)
            elif read_forced and channel == "final":
                yield from read_forced()
                read_forced = None
            marker = marker or (yield from reader.until(_MARKERS, prose.write))
            if marker:
                prose.interrupt()
        header, in_body = marker if marker in _HEADER_STARTS else "", False
        if not (yield from reader.peek()):
            return


def skip_analysis(reader: Reader, sink: Sink, state: tuple[str, bool]) -> Reading[str]:
    """Passes on all up to the first body that is not analysis. Returns what it read of that."""
    header, in_body = state
    while True:
        if not in_body:
            pieces = [(yield from reader.space())]
            if not header and not (yield from reader.sees("to=", *_MARKERS)):
                return pieces[0]
            pieces.append((yield from reader.until((_MESSAGE, *_ENDS), pieces.append)))
            sink("".join(pieces))
            header, in_body = header + "".join(pieces), pieces[-1] == _MESSAGE
        if in_body and _channel_of(header) != "analysis":
            return ""
        marker = (yield from reader.until(_MARKERS, sink)) if in_body else ""
        sink(marker)
        header, in_body = marker if marker in _HEADER_STARTS else "", False
        if not (yield from reader.peek()):
            return ""


def channel_state(prompt: str) -> tuple[str, bool]:
    """The header that the prompt has begun, and whether the prompt goes on into its body."""
    _, found, last = prompt.rpartition(_START)
    if not found or any(end in last for end in _ENDS):
        return "", False
    header, in_body, _ = last.partition(_MESSAGE)
    return header.removeprefix("assistant").strip()[-_MAX_HEADER_LENGTH:], bool(in_body)


def _channel_of(header: str) -> str:
    return ["final", *_CHANNEL.findall(header)][-1]  # it may have begun again


def _read_header(reader: Reader, output: Output, begun: str) -> Reading[tuple[str, bool]]:
    """The header, and whether a body follows. Text with no header is a final message."""
    space = yield from reader.space()
    if not begun and not (yield from reader.sees("to=", *_MARKERS)):
        output.content.write(space)
        return "", True
    pieces = [begun, space]
    end = yield from reader.until((_MESSAGE, *_ENDS), pieces.append)
    header = "".join(pieces)
    if end != _MESSAGE and (words := _HEADER_SYNTAX.sub("", header).strip()):
        output.content.write(words)
        output.content.interrupt()
    return header, end == _MESSAGE


def _read_arguments(reader: Reader, output: Output) -> Reading[str]:
    """Returns the marker that ended the message, if that was read too."""
    yield from reader.space()
    if (yield from reader.sees("{")):
        yield from copy_value(reader, output.write_arguments)
        return ""
    if (yield from reader.sees(*_MARKERS)) or not (yield from reader.peek()):
        output.write_arguments("{}")
    return (yield from reader.until(_MARKERS, output.write_arguments))
