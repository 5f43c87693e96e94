"""Llama's calls: [f(a=1), g()], or the bare JSON that its published templates ask for."""

import re
from collections.abc import Container

from jaxllm.text.parsers.json_calls import read_call
from jaxllm.text.parsers.json_text import escape
from jaxllm.text.parsers.literals import literal_to_json
from jaxllm.text.parsers.output import Output
from jaxllm.text.parsers.reader import Reader, Reading

LLAMA_MARKERS = (
    *("<|python_start|>", "<|python_end|>", "<|eot|>", "<|eom|>"),
    *("<|python_tag|>", "<|eot_id|>", "<|eom_id|>"),  # Llama 3's
)

_MARKER = re.compile("|".join(map(re.escape, LLAMA_MARKERS)))
_NAME = re.compile(r"[\w.-]*")
_PLAIN_CODE = re.compile(r"""[^()\[\]{},<'"]*""")


def read_llama(reader: Reader, output: Output, declared: Container[str]) -> Reading[None]:
    """No tag sets these calls apart from an answer, so only declared names count."""
    while start := (yield from reader.until(("[", "{", *LLAMA_MARKERS), output.content.write)):
        if start in LLAMA_MARKERS:
            continue
        reader.mark(start)
        if start == "{" and (yield from read_call(reader, output, declared)):
            yield from reader.take(";")
        elif start == "[" and (calls := (yield from _read_list(reader, declared))):
            for name, arguments in calls:
                output.start_call(name)
                output.write_arguments(arguments)
        else:
            output.content.write(_MARKER.sub("", reader.since_mark()))


def _read_list(reader: Reader, declared: Container[str]) -> Reading[list[tuple[str, str]] | None]:
    calls = []
    yield from reader.space()
    while not (yield from reader.take("]")):
        name = yield from reader.collect(_NAME)
        if name not in declared or not (yield from reader.take("(")):
            return None
        if (arguments := (yield from _read_keywords(reader))) is None:
            return None
        calls.append((name, arguments))
        yield from _skip_comma(reader)
    return calls


def _read_keywords(reader: Reader) -> Reading[str | None]:
    """Names are read here because `from` or `max-age` is a fine parameter but not Python."""
    members = []
    yield from reader.space()
    while not (yield from reader.take(")")):
        name = yield from reader.collect(_NAME)
        yield from reader.space()
        if not name or not (yield from reader.take("=")):
            return None
        if (value := literal_to_json((yield from _read_expression(reader)))) is None:
            return None
        members.append(f'"{escape(name)}": {value}')
        yield from _skip_comma(reader)
    return "{" + ", ".join(members) + "}"


def _skip_comma(reader: Reader) -> Reading[None]:
    yield from reader.space()
    yield from reader.take(",")
    yield from reader.space()


def _read_expression(reader: Reader) -> Reading[str]:
    pieces: list[str] = []
    depth = 0
    while True:
        yield from reader.stream(_PLAIN_CODE, pieces.append)
        character = yield from reader.peek()
        if character in ("", "<") or (character in ",)]}" and not depth):
            return "".join(pieces)
        if quote := (yield from reader.take('"""', "'''", '"', "'")):
            pieces.append(quote)
            while (end := (yield from reader.until((quote, "\\"), pieces.append))) == "\\":
                yield from reader.peek()
                pieces += end, reader.advance(1)
            pieces.append(end)
        else:
            depth += (character in "([{") - (character in ")]}")
            pieces.append(reader.advance(1))
