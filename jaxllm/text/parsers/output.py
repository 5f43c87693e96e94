"""Collects what a parser finds, and trims the whitespace between the parts."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from typing import Literal, NamedTuple

Kind = Literal["reasoning", "content", "call"]


class Piece(NamedTuple):
    """Of a reply. A call's pieces are fragments of its arguments, and no other comes among them."""

    kind: Kind
    text: str
    number: int = 0  # of the call
    name: str | None = None  # only in a call's first piece


class Prose:
    """Reasoning or content. Whitespace waits until we know whether it borders another part."""

    def __init__(self, emit: Callable[[str], None], holds_space: bool) -> None:
        self._emit, self._holds_space = emit, holds_space
        self._space: list[str] = []
        self._has_text = self._interrupted = False

    def write(self, text: str) -> None:
        if words := text.strip():
            before = "".join(self._space) + text[: len(text) - len(text.lstrip())]
            if self._interrupted:
                _, newline, indent = before.rpartition("\n")
                before = ("\n" if self._has_text else "") + (indent if newline else "")
            self._emit(before + words)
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
            self._emit("".join(self._space))
            self._space = []


class Output:
    def __init__(self, expects_calls: bool) -> None:
        self._pieces: list[Piece] = []
        self._last_call = -1
        self.reasoning = Prose(partial(self._add, "reasoning"), holds_space=True)
        self.reasoning.interrupt()
        self.content = Prose(partial(self._add, "content"), holds_space=expects_calls)

    @contextmanager
    def in_reasoning(self) -> Iterator[None]:
        """Inside this block, text that is written to `content` goes to `reasoning`."""
        content, self.content = self.content, self.reasoning
        yield
        self.content = content

    def start_call(self, name: str) -> None:
        self.content.interrupt()
        self._last_call += 1
        self._pieces.append(Piece("call", "", self._last_call, name))

    def write_arguments(self, text: str) -> None:
        self._add("call", text, self._last_call)

    def take(self) -> list[Piece]:
        """In the order in which the model wrote them, with neighbours of one part joined."""
        runs = [list(run) for _, run in groupby(self._pieces, lambda x: (x.kind, x.number))]
        self._pieces = []
        return [run[0]._replace(text="".join(piece.text for piece in run)) for run in runs]

    def _add(self, kind: Kind, text: str, number: int = 0) -> None:
        if text:
            self._pieces.append(Piece(kind, text, number))
