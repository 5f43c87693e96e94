"""Calls written in JSON: between Hermes tags, in an array, or forced by a grammar."""

from collections.abc import Container

from jaxllm.text.parsers.json_text import copy_value, read_string, read_value
from jaxllm.text.parsers.output import Output
from jaxllm.text.parsers.reader import Reader, Reading


def read_hermes(reader: Reader, output: Output) -> Reading[None]:
    while tag := (yield from reader.until(("<tool_call>",), output.content.write)):
        reader.mark(tag)
        yield from reader.space()
        while (yield from reader.take("{")) and (yield from read_call(reader, output)):
            yield from reader.space()
        if not (yield from take_closing_tag(reader)):
            output.content.write(reader.since_mark())


def take_closing_tag(reader: Reader) -> Reading[bool]:
    """Whether </tool_call> came, with nothing but whitespace since the mark."""
    return not reader.since_mark().strip() and bool((yield from reader.take("</tool_call>")))


def read_required(reader: Reader, output: Output) -> Reading[None]:
    reader.mark()
    yield from reader.space()
    if not (yield from read_call_array(reader, output)):
        output.content.write(reader.since_mark())


def read_call_array(reader: Reader, output: Output) -> Reading[bool]:
    """Reads a JSON array of calls, and says whether the array was whole."""
    more = yield from reader.take("[")
    while more:
        yield from reader.space()
        if not ((yield from reader.take("{")) and (yield from read_call(reader, output))):
            break
        yield from reader.space()
        more = yield from reader.take(",")
        if not more and (yield from reader.take("]")):
            return True
    return False


def read_named(reader: Reader, output: Output, name: str) -> Reading[None]:
    yield from reader.space()
    if (yield from reader.peek()) not in ("", "<"):  # it may be cut off while reasoning
        output.start_call(name)
        yield from copy_value(reader, output.write_arguments)


def read_call(
    reader: Reader, output: Output, declared: Container[str] | None = None
) -> Reading[bool]:
    """Reads {"name": ..., "arguments": ...} from after its brace, and says if it was whole.

    The mark moves past whatever became part of a call. Where no tag sets calls apart from an
    answer in JSON, give `declared`: a call then needs one of those names, and arguments.
    """
    name: str | None = None
    early_arguments: str | None = None
    started = False
    while True:
        yield from reader.space()
        key = yield from read_string(reader)
        yield from reader.space()
        if key is None or not (yield from reader.take(":")):
            return False
        yield from reader.space()
        if key == "name" and name is None:
            name = yield from read_string(reader)
            if not name or (declared is not None and name not in declared):
                return False
        elif key in ("arguments", "parameters") and not started and early_arguments is None:
            if name is None:
                early_arguments = yield from _read_arguments(reader)
            else:
                output.start_call(name)
                started = True
                if (yield from reader.sees("{")):
                    yield from copy_value(reader, output.write_arguments)
                else:
                    output.write_arguments((yield from _read_arguments(reader)))
                reader.mark()
        elif key not in ("id", "type") or (yield from read_string(reader)) is None:
            return False
        yield from reader.space()
        if not (yield from reader.take(",")):
            break
    if not (yield from reader.take("}")) or name is None:
        return False
    if not started:
        if early_arguments is None and declared is not None:
            return False
        output.start_call(name)
        output.write_arguments(early_arguments or "{}")
    reader.mark()
    return True


def _read_arguments(reader: Reader) -> Reading[str]:
    text = yield from read_value(reader)
    if text.startswith('"'):
        # Some models quote the arguments, as OpenAI's own format does.
        inner = _unquote(text)
        return text if inner is None else inner or "{}"
    return "{}" if text == "null" else text


def _unquote(string: str) -> str | None:
    """The object or the nothing that a JSON string holds; None if it holds anything else."""
    text = Reader.read_all(read_string, string)
    if text is None or text.strip()[:1] + text.strip()[-1:] not in ("{}", ""):
        return None
    return Reader.read_all(_read_only_value, text.strip())


def _read_only_value(reader: Reader) -> Reading[str | None]:
    text = yield from read_value(reader)
    return None if (yield from reader.peek()) else text
