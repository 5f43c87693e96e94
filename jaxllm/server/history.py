"""Gathers the items or blocks of a request into the messages that templates read."""

import base64
import binascii
import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NoReturn

from jaxllm._reporting import logger
from jaxllm.server.transport.replies import ApiError

Piece = str | dict[str, Any]  # text, or a part that holds a picture or a sound

_SEAL = "jaxllm."


class History:
    """Reasoning, text and calls that follow each other make one message of the assistant."""

    def __init__(self) -> None:
        self._messages: list[dict[str, Any]] = []
        self._thoughts: list[str] = []
        self._texts: list[str] = []
        self._calls: list[dict[str, Any]] = []
        self.has_begun = False  # once the user has spoken

    def add_message(self, role: str, *pieces: Piece) -> None:
        """The assistant's are text."""
        self.has_begun |= role == "user"
        if role == "assistant":
            self._texts.append(text_of(pieces))
        else:
            self.messages().append({"role": role, "content": _content(pieces)})

    def add_reasoning(self, text: str) -> None:
        self._thoughts.append(text)

    def add_call(self, call_id: str, name: str, arguments: str | dict[str, Any]) -> None:
        function = {"name": name, "arguments": arguments}
        self._calls.append({"id": call_id, "type": "function", "function": function})

    def add_result(self, call_id: str, *pieces: Piece) -> None:
        result = {"role": "tool", "tool_call_id": call_id, "content": _content(pieces)}
        self.messages().append(result)

    def messages(self) -> list[dict[str, Any]]:
        """It ends the assistant's message."""
        if self._thoughts or self._texts or self._calls:
            message: dict[str, Any] = {"role": "assistant", "content": _joined(self._texts)}
            optional = {"reasoning": _joined(self._thoughts), "tool_calls": self._calls}
            self._messages.append(message | {key: x for key, x in optional.items() if x})
            self._thoughts, self._texts, self._calls = [], [], []
        return self._messages


def text_of(pieces: Iterable[Piece]) -> str:
    return "\n".join(piece for piece in pieces if isinstance(piece, str))


def _content(pieces: Sequence[Piece]) -> str | list[Piece]:
    return text_of(pieces) if all(isinstance(piece, str) for piece in pieces) else list(pieces)


def _joined(texts: list[str]) -> str:
    """A part of our own reply that follows another already starts with the newline."""
    first, *rest = [text for text in texts if text] or [""]
    return "\n".join([first, *(text.removeprefix("\n") for text in rest)])


def seal(reasoning: str) -> str:
    """For the field that a client must send back untouched. It is encoded, but not secret."""
    return _SEAL + base64.b64encode(reasoning.encode()).decode()


def unseal(field: Any) -> str:
    """Nothing, if another server made it."""
    if isinstance(field, str) and field.startswith(_SEAL):
        with suppress(binascii.Error, ValueError):
            return base64.b64decode(field.removeprefix(_SEAL)).decode()
    return ""


def refuse_part(where: str, problem: str) -> NoReturn:
    raise ApiError(400, f"{where}: {problem}", where.partition(".")[0])


def describe_tool(tool: dict[str, Any]) -> str:
    """For a tool that comes in mid-conversation, where no template would print it."""
    function = tool["function"]
    definition = json.dumps(function, ensure_ascii=False)
    return f"The tool {function['name']} can now be called like the others: {definition}"


def skip_tools(kinds: list[Any]) -> None:
    """Agents offer their vendor's own tools beside their functions, and work without them."""
    if kinds:
        _note_skipped(f"{kinds[0]!r:.40}")


@lru_cache(maxsize=64)
def _note_skipped(kind: str) -> None:
    logger.warning("the model is not shown tools of type %s, which only their vendor has", kind)
