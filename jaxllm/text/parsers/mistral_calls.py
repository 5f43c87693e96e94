"""Mistral's calls: [TOOL_CALLS]name[ARGS]{...} for each, or in older models one JSON array."""

import re

from jaxllm.text.parsers.json_calls import read_call_array
from jaxllm.text.parsers.json_text import copy_value
from jaxllm.text.parsers.output import Output
from jaxllm.text.parsers.reader import Reader, Reading

_CALLS, _ID, _ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_NAME = re.compile(r"[\w.-]*")


def read_mistral(reader: Reader, output: Output) -> Reading[None]:
    while (yield from reader.until((_CALLS,), output.content.write)):
        reader.mark(_CALLS)
        yield from reader.space()
        if (yield from reader.sees(_CALLS, "[")) == "[":
            is_whole = yield from read_call_array(reader, output)
        else:
            is_whole = yield from _read_call(reader, output)
        if not is_whole:
            output.content.write(reader.since_mark())


def _read_call(reader: Reader, output: Output) -> Reading[bool]:
    name = yield from reader.collect(_NAME)
    if (yield from reader.take(_ID)):  # the server makes its own, which cannot repeat
        yield from reader.collect(_NAME)
    yield from reader.space()
    yield from reader.take(_ARGUMENTS)
    yield from reader.space()
    if not (name and (yield from reader.sees("{"))):
        return False
    output.start_call(name)
    yield from copy_value(reader, output.write_arguments)
    return True
