"""Finds where reasoning ends and the answer starts, so that stop strings can wait for it."""

import re
from collections.abc import Callable
from functools import partial

from jaxllm.text.parsers.channels import channel_state, skip_analysis
from jaxllm.text.parsers.reader import Reader, Reading, Sink
from jaxllm.text.parsers.thinking import THOUGHT_TAGS, thinking_state

_ANYTHING = re.compile(r".*", re.DOTALL)

# Passes on the text before the answer, and returns what it has read of the answer.
_Skip = Callable[[Reader, Sink], Reading[str]]


class AnswerStart:
    """Splits one sample. The tags, and the space after the reasoning, are not in the answer."""

    def __init__(self, skip: _Skip) -> None:
        self._reader, self._before, self._answer = Reader(), list[str](), list[str]()
        self._reading = self._read(skip)

    def split(self, piece: str, is_last: bool) -> tuple[str, str]:
        """The new text before the answer, and in it. What may be part of a tag comes later."""
        self._reader.feed(piece)
        self._reader.ended = is_last
        next(self._reading, None)
        parts = "".join(self._before), "".join(self._answer)
        self._before.clear()
        self._answer.clear()
        return parts

    def _read(self, skip: _Skip) -> Reading[None]:
        self._answer.append((yield from skip(self._reader, self._before.append)))
        yield from self._reader.stream(_ANYTHING, self._answer.append)


def answer_finder(reasoning_format: str, prompt: str) -> Callable[[], AnswerStart]:
    """Reads the prompt once, for all samples."""
    if reasoning_format == "openai_gptoss":
        return partial(AnswerStart, partial(skip_analysis, state=channel_state(prompt)))
    state = thinking_state(prompt, reasoning_format)
    if reasoning_format == "gemma4" and state == "closed":  # it may open another
        state = "unknown"
    tags = THOUGHT_TAGS[reasoning_format]
    return partial(AnswerStart, partial(_skip_thought, tags=tags, state=state))


def _skip_thought(reader: Reader, sink: Sink, tags: tuple[str, str], state: str) -> Reading[str]:
    opening, closing = tags
    if state == "unknown":
        space = yield from reader.space()
        if not (yield from reader.sees(opening)):
            return space
        sink(space)
    if state != "closed":
        sink((yield from reader.until((closing,), sink)))
    sink((yield from reader.space()))
    return ""
