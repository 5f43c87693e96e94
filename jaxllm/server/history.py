"""Gathers the items or blocks of a request into the messages that templates read."""

import base64
import binascii
import json
from contextlib import suppress
from functools import lru_cache
from typing import Any, NoReturn

from jaxllm._reporting import logger
from jaxllm.server.transport.replies import ApiError

_SEAL = "jaxllm."


class History:
    """Reasoning, text and calls that follow each other make one message of the assistant."""

    def __init__(self) -> None:
        self._messages: list[dict[str, Any]] = []
        self._thoughts: list[str] = []
        self._texts: list[str] = []
        self._calls: list[dict[str, Any]] = []
        self.has_begun = False  # once the user has spoken

    def add_message(self, role: str, text: str) -> None:
        self.has_begun |= role == "user"
        if role == "assistant":
            self._texts.append(text)
        else:
            self.messages().append({"role": role, "content": text})

    def add_reasoning(self, text: str) -> None:
        self._thoughts.append(text)

    def add_call(self, call_id: str, name: str, arguments: str | dict[str, Any]) -> None:
        function = {"name": name, "arguments": arguments}
        self._calls.append({"id": call_id, "type": "function", "function": function})

    def add_result(self, call_id: str, text: str) -> None:
        self.messages().append({"role": "tool", "tool_call_id": call_id, "content": text})

    def messages(self) -> list[dict[str, Any]]:
        """It ends the assistant's message."""
        if self._thoughts or self._texts or self._calls:
            message: dict[str, Any] = {"role": "assistant", "content": _joined(self._texts)}
            optional = {"reasoning": _joined(self._thoughts), "tool_calls": self._calls}
            self._messages.append(message | {key: x for key, x in optional.items() if x})
            self._thoughts, self._texts, self._calls = [], [], []
        return self._messages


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


def unreadable(kind: Any, is_in_result: bool, where: str) -> str:
    """A result gets a note in its place, since an agent would send it again with every turn."""
    if is_in_result:
        return f"[{kind!s:.40} left out: this model reads only text]"
    refuse_part(where, f"a part of type {kind!r:.40} is not supported; this model reads only text")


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
