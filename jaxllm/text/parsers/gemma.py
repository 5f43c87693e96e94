"""Gemma 4's thought channel, and its calls: <|tool_call>call:NAME{key:<|"|>text<|"|>,n:1}."""

import re
from collections.abc import Callable

from jaxllm.text.parsers.json_text import copy_value, escape
from jaxllm.text.parsers.literals import literal_to_json
from jaxllm.text.parsers.output import Output
from jaxllm.text.parsers.reader import Reader, Reading, Sink
from jaxllm.text.parsers.thinking import THOUGHT_TAGS, CallReader, read_thought

CALL, CALL_END, QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'

_THOUGHT, _THOUGHT_END = THOUGHT_TAGS["gemma4"]
_ENDS = ("<turn|>", "<|tool_response>", "<eos>")
_NAME = re.compile(r"[^{}<>\n]*")
_KEY = re.compile(r"[^:{}\[\],<]*")
_BARE_VALUE = re.compile(r"[^{}\[\],<]*")


def read_gemma(
    reader: Reader,
    output: Output,
    state: str,
    allows_calls: bool,
    read_answer: Callable[[], Reading[None]] | None,
) -> Reading[None]:
    """The model may open a thought even where the prompt has closed one.

    `read_answer` reads what follows the thought, if that has another format.
    """
    space = yield from reader.space()
    if (yield from reader.take(_THOUGHT)):
        yield from reader.take("thought")
        state = "open"
    calls = CallReader(CALL, ("call:",), _read_calls) if allows_calls else None
    if state == "open":
        yield from read_thought(reader, output, _THOUGHT_END, calls, _ENDS)
    else:
        output.content.write(space)
    if read_answer:
        yield from read_answer()
    markers = (_THOUGHT, _THOUGHT_END, *_ENDS, *[CALL] * allows_calls)
    while marker := (yield from reader.until(markers, output.content.write)):
        if marker == CALL:
            yield from _read_call(reader, output)
        elif marker == _THOUGHT:
            yield from reader.take("thought")
            output.reasoning.interrupt()
            yield from read_thought(reader, output, _THOUGHT_END, calls, _ENDS)


def _read_calls(reader: Reader, output: Output) -> Reading[None]:
    while (yield from reader.until((CALL,), output.content.write)):
        yield from _read_call(reader, output)


def _read_call(reader: Reader, output: Output) -> Reading[None]:
    reader.mark(CALL)
    yield from reader.space()
    name = (yield from reader.take("call:")) and (yield from reader.collect(_NAME)).strip()
    if not (name and (yield from reader.sees("{", CALL_END))):
        output.content.write(reader.since_mark())
        return
    output.start_call(name)
    if (yield from reader.sees("{")):
        yield from _copy_object(reader, output.write_arguments)
    else:
        output.write_arguments("{}")
    yield from reader.space()
    yield from reader.take(CALL_END)


def _copy_object(reader: Reader, write: Sink) -> Reading[None]:
    """Writes it as JSON, left open if the text breaks off. A loop, since nesting has no limit."""
    closers: list[str] = []
    separator = ""
    while True:
        yield from reader.space()
        if closers and (yield from reader.take(closers[-1])):
            write(closers.pop())
            if not closers:
                return
            separator = ", "
            continue
        if closers and (yield from reader.take(",")):
            continue
        if (yield from reader.peek()) in ("", "}", "]"):
            return
        if (yield from reader.sees(QUOTE, "<")) == "<":
            return
        write(separator)
        if closers[-1:] == ["}"] and not (yield from _copy_key(reader, write)):
            return
        if opener := (yield from reader.take("{", "[")):
            write(opener)
            closers.append("}" if opener == "{" else "]")
            separator = ""
        elif (yield from _copy_scalar(reader, write)):
            separator = ", "
        else:
            return


def _copy_key(reader: Reader, write: Sink) -> Reading[bool]:
    if (yield from reader.sees(QUOTE, '"')):
        yield from _copy_scalar(reader, write)
    else:
        write(f'"{escape((yield from reader.collect(_KEY)).strip())}"')
    yield from reader.space()
    if not (yield from reader.take(":")):
        return False
    write(": ")
    yield from reader.space()
    return True


def _copy_scalar(reader: Reader, write: Sink) -> Reading[bool]:
    """Says whether the value was whole. The format has no escapes."""
    if (yield from reader.take(QUOTE)):
        write('"')
        end = yield from reader.until((QUOTE,), lambda text: write(escape(text)))
        write('"' if end else "")
        return bool(end)
    if (yield from reader.sees('"')):  # models fall back into JSON
        yield from copy_value(reader, write)
        return True
    if word := (yield from reader.collect(_BARE_VALUE)).strip():
        literal = None if "#" in word else literal_to_json(word)
        write(literal or f'"{escape(word)}"')
    return bool(word)
