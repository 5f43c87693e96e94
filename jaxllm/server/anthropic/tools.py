"""A request's tools, which its messages may load, add and remove.

Only those that are there from the start stand at the top of the prompt. Each change becomes a note
in its message, so the prompt before it stays in the prefix cache.
"""

from typing import Any

from jaxllm.server.history import describe_tool, refuse_part, skip_tools
from jaxllm.server.turn import function_tool
from jaxllm.text.tool_fitting import check_count


class Tools:
    def __init__(self, listed: list[dict[str, Any]], forced: str | None) -> None:
        self._known: dict[str, dict[str, Any]] = {}
        self._at_top: dict[str, dict[str, Any]] = {}
        self._skipped: list[Any] = []
        # Anthropic's own search does not run here, so nothing would load the deferred tools.
        shows_all = any(str(x.get("type")).startswith("tool_search_tool") for x in listed)
        for index, tool in enumerate(listed):
            name = self._define(tool, f"tools.{index}")
            if name and (shows_all or name == forced or not tool.get("defer_loading")):
                self._at_top[name] = self._known[name]
        self._at_top = self._at_top or dict(self._known)
        self._offered, self._described = dict(self._at_top), set(self._at_top)

    def load(self, name: str) -> str:
        """Each tool is described once, or a small body could make a huge prompt."""
        if not (tool := self._known.get(name)):
            return f"The tool {name} is not available."
        self._offered[name] = tool
        if name in self._described:
            return f"The tool {name} can be called."
        self._described.add(name)
        return describe_tool(tool)

    def add(self, tool: Any, where: str) -> str:
        if not (name := self._define(tool, where)):
            return ""
        self._described.discard(name)
        return self.load(name)

    def remove(self, name: str) -> str:
        self._offered.pop(name, None)
        return f"The tool {name} can no longer be called."

    def finish(self) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        """The tools for the top of the prompt, and those that the model may call by now."""
        skip_tools(self._skipped)
        check_count(list(self._known))
        # A template that is given no tools does not say how to write a call.
        return list((self._at_top or self._offered).values()), list(self._offered.values())

    def _define(self, tool: Any, where: str) -> str | None:
        match tool:
            case {"type": kind} if kind not in (None, "custom"):
                self._skipped.append(kind)
                return None
            case {"name": str(name), "input_schema": dict(schema)} if name:
                self._known[name] = function_tool(name, tool.get("description"), schema)
                return name
        refuse_part(where, "a tool needs a name and an input_schema")
