"""Collects what a parser finds, and trims the whitespace between the parts."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass
class ToolCallDelta:
    index: int
    name: str | None  # only in a call's first delta
    arguments: str  # a fragment of JSON text


@dataclass
class Delta:
    reasoning: str = ""
    content: str = ""
    tool_calls: list[ToolCallDelta] = field(default_factory=list)


class Prose:
    """Reasoning or content. Whitespace waits until we know whether it borders another part."""

    def __init__(self, holds_space: bool) -> None:
        self._holds_space = holds_space
        self._ready: list[str] = []
        self._space: list[str] = []
        self._has_text = self._interrupted = False

    def write(self, text: str) -> None:
        if words := text.strip():
            before = "".join(self._space) + text[: len(text) - len(text.lstrip())]
            if self._interrupted:
                _, newline, indent = before.rpartition("\n")
                before = ("\n" if self._has_text else "") + (indent if newline else "")
            self._ready += before, words
            self._has_text, self._interrupted = True, False
            self._space, text = [], text[len(text.rstrip()) :]
        self._space.append(text)
        if not self._holds_space:
            self.release_space()

    def interrupt(self) -> None:
        """Another part came between. One newline replaces the whitespace around it."""
        self._space, self._interrupted = [], True

    def release_space(self) -> None:
        if not self._interrupted:
            self._ready += self._space
            self._space = []

    def take(self) -> str:
        ready, self._ready = self._ready, []
        return "".join(ready)


class Output:
    def __init__(self, expects_calls: bool) -> None:
        self.reasoning = Prose(holds_space=True)
        self.reasoning.interrupt()
        self.content = Prose(holds_space=expects_calls)
        self._num_calls = 0
        self._names: dict[int, str] = {}
        self._arguments: dict[int, list[str]] = {}

    @contextmanager
    def in_reasoning(self) -> Iterator[None]:
        """Inside this block, text that is written to `content` goes to `reasoning`."""
        content, self.content = self.content, self.reasoning
        yield
        self.content = content

    def start_call(self, name: str) -> None:
        self.content.interrupt()
        self._names[self._num_calls] = name
        self._arguments[self._num_calls] = []
        self._num_calls += 1

    def write_arguments(self, text: str) -> None:
        if text:
            self._arguments.setdefault(self._num_calls - 1, []).append(text)

    def take(self) -> Delta:
        calls = [
            ToolCallDelta(index, self._names.get(index), "".join(pieces))
            for index, pieces in self._arguments.items()
        ]
        self._names, self._arguments = {}, {}
        return Delta(self.reasoning.take(), self.content.take(), calls)
