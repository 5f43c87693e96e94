"""Reasoning between two tags, such as <think> and </think>. The prompt or the model opens it."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from jaxllm.text.parsers.output import Output
from jaxllm.text.parsers.reader import Reader, Reading

ReadInto = Callable[[Reader, Output], Reading[None]]
THOUGHT_TAGS = {
    "qwen3": ("<think>", "</think>"),
    "gemma4": ("<|channel>", "<channel|>"),
    "mistral": ("[THINK]", "[/THINK]"),
}

_TURN_MARKER = re.compile(r"<[|\uff5c]|\|>|\[/INST\]|<end_of_turn>")


@dataclass(frozen=True)
class CallReader:
    """`read` passes the text around calls to the content."""

    tag: str
    starts: tuple[str, ...]  # if any: what must follow the tag, for it to be more than a mention
    read: ReadInto


def thinking_state(prompt: str, reasoning_parser: str) -> str:
    """Whether the prompt ends in an "open" or a "closed" think block; otherwise "unknown"."""
    opening, closing = THOUGHT_TAGS[reasoning_parser]
    if prompt.rstrip().endswith(closing):
        return "closed"
    before, found, after = prompt.rpartition(opening)
    # A tag that a user wrote, in an earlier turn or within a sentence, opens nothing.
    if not found or closing in after or _TURN_MARKER.search(after):
        return "unknown"
    starts_turn = not before or before.endswith(("\n", ">", "]"))
    return "open" if starts_turn or not after.strip() else "unknown"


def read_thinking(
    reader: Reader, output: Output, tags: tuple[str, str], state: str, calls: CallReader | None
) -> Reading[None]:
    opening, closing = tags
    if state != "closed":
        space = yield from reader.space()
        if not (yield from reader.take(opening)) and state == "unknown":
            output.content.write(space)
            return
        yield from read_thought(reader, output, closing, calls)
    else:
        output.content.interrupt()


def read_thought(
    reader: Reader,
    output: Output,
    closing: str,
    calls: CallReader | None,
    ends: tuple[str, ...] = (),
) -> Reading[None]:
    """Models write calls before the closing tag. Those count, unless an answer follows.

    With an answer they were only drafts, so the text from the first call on must wait.
    `ends` are markers that end the whole reply.
    """
    output.content.interrupt()
    tags = (closing, *ends, calls.tag) if calls else (closing, *ends)
    while (tag := (yield from reader.until(tags, output.reasoning.write))) not in ("", closing):
        if tag in ends:
            return
        assert calls is not None
        held = [tag, (yield from reader.space())]
        if calls.starts and not (yield from reader.sees(*calls.starts)):
            output.reasoning.write("".join(held))
            continue
        is_closed = (yield from reader.until((closing, *ends), held.append)) == closing
        space = yield from reader.space()
        if is_closed and (yield from reader.peek()) and not (yield from reader.sees(*ends)):
            output.reasoning.write("".join(held))
            output.content.write(space)
        else:
            with output.in_reasoning():
                Reader.read_all(lambda text: calls.read(text, output), "".join(held))
        return
