"""A request's tools as plain functions, which are all that a model knows."""

from typing import Any, NamedTuple

from jaxllm.server.chat_plan import require_declared
from jaxllm.server.history import describe_tool, refuse_part, skip_tools
from jaxllm.server.turn import function_tool
from jaxllm.text.tool_fitting import check_count

CUSTOM_KEY = "input"  # a custom tool takes free text, which becomes this one argument

_MAX_NAMESPACE_LENGTH = 256  # each of its tools repeats it
_CHOICES = "'none', 'auto', 'required', a function or custom tool by its name, or allowed_tools"


class Origin(NamedTuple):
    """How the client knows a function."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


def flat_name(reference: dict[str, Any]) -> str:
    """Of a tool that a call or a choice names."""
    namespace, name = reference.get("namespace"), reference["name"]
    return f"{namespace}__{name}" if namespace and isinstance(namespace, str) else name


class Tools:
    def __init__(self) -> None:
        self.origins: dict[str, Origin] = {}
        self._functions: dict[str, dict[str, Any]] = {}
        self._late: set[str] = set()

    def add(self, tools: list[Any], where: str, namespace: str | None = None) -> None:
        skipped = []
        for index, tool in enumerate(tools):
            place = f"{where}.{index}"
            match tool:
                case {"type": "function" | "custom", "name": str(name)} if name:
                    self._add_function(tool, place, namespace)
                case {"type": "namespace", "name": str(name), "tools": list(members)}:
                    if namespace is not None or len(name) > _MAX_NAMESPACE_LENGTH:
                        refuse_part(place, "a namespace is nested, or its name is too long")
                    self.add(members, f"{place}.tools", name)
                case {"type": str(kind)} if kind not in ("function", "custom", "namespace"):
                    skipped.append(kind)
                case _:
                    refuse_part(place, "a tool needs a type, and its name beside the type")
        skip_tools(skipped)

    def add_late(self, tools: list[Any], where: str) -> str:
        """Gives a note that describes them. At the prompt's top, they would spoil its prefix."""
        (added := Tools()).add(tools, where)
        self._late |= {name for name in added._functions if name not in self._functions}
        self._functions |= added._functions
        self.origins |= added.origins
        return "\n".join(map(describe_tool, added._functions.values()))

    def at_top(self, offered: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Never none of them, or the template would not say how to write a call."""
        return [x for x in offered if x["function"]["name"] not in self._late] or offered

    def choose(self, choice: Any) -> tuple[list[dict[str, Any]], Any, str | None]:
        """The functions that the model may call, the choice among them, and the one it names."""
        check_count(shown := list(self._functions.values()))
        match choice:
            case None | "none" | "auto" | "required":
                return shown, choice or "auto", None
            case {"type": "function" | "custom", "name": str(name)} if name:
                return shown, "named", flat_name(choice)
            case {"type": "allowed_tools", "mode": "auto" | "required", "tools": list(listed)}:
                named = (
                    x for x in listed if isinstance(x, dict) and isinstance(x.get("name"), str)
                )
                names = dict.fromkeys(map(flat_name, named))
                for name in names:
                    require_declared(name, self._functions)
                return [self._functions[name] for name in names], choice["mode"], None
        refuse_part("tool_choice", f"it must be {_CHOICES}")

    def _add_function(self, tool: dict[str, Any], where: str, namespace: str | None) -> None:
        is_custom = tool["type"] == "custom"
        parameters = _custom_parameters(tool) if is_custom else tool.get("parameters")
        if not isinstance(parameters, dict | None):
            refuse_part(where, "its parameters must be a JSON schema")
        name = flat_name({"namespace": namespace, "name": tool["name"]})
        self.origins[name] = Origin(tool["name"], namespace, is_custom)
        self._functions[name] = function_tool(name, tool.get("description"), parameters)


def _custom_parameters(tool: dict[str, Any]) -> dict[str, Any]:
    match tool.get("format"):
        case {"syntax": str(syntax), "definition": str(grammar)}:
            description = f"Text that follows this {syntax} grammar:\n{grammar}"
        case _:
            description = "Free text."
    text = {"type": "string", "description": description}
    return {"type": "object", "properties": {CUSTOM_KEY: text}, "required": [CUSTOM_KEY]}
