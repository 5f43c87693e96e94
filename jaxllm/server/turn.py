"""One chat turn, in no protocol's words: a `Turn` goes in, and each sample gives events.

A protocol only translates its request to the one, and the others to its reply. `ChatPlan` does
what is between. The usage is a running count in `Job`, since streams report it before the end too.
"""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, NamedTuple

from jaxllm.sampling_params import StructuredOutputsParams


@dataclass(frozen=True)
class Chat:
    """What the template renders. Messages and tools have the shapes that templates read."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]]
    _: KW_ONLY
    reasoning_effort: str | None = None
    thinks: bool | None = None  # None leaves it to the template
    template_variables: dict[str, Any] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    mm_processor_kwargs: dict[str, Any] | None = None
    # What the model may call, if the messages have added to `tools` or withdrawn some.
    offered_tools: list[dict[str, Any]] | None = None


@dataclass(frozen=True)
class Turn:
    chat: Chat  # each of its tools has a function with a name
    sampling: dict[str, Any]  # fields of `SamplingParams`; the rest take the model's defaults
    tool_choice: Literal["none", "auto", "required", "named"]
    named_tool: str | None = None
    parallel_calls: bool = True
    form: StructuredOutputsParams | None = None  # of the answer, unless a call is forced
    kept_tokens: slice | None = None  # of the prompt, if it is to be truncated
    drops_old_turns: bool = False  # if the chat is too long for the context


class Reasoning(NamedTuple):
    text: str


class Text(NamedTuple):
    text: str


class Call(NamedTuple):
    """A piece of a call. Only the first has its id and its name."""

    number: int
    id: str | None
    name: str | None
    arguments: str  # a fragment of JSON text


class Finish(NamedTuple):
    reason: str  # the engine's, or "calls" for a "stop" that follows any
    stop_string: str | None = None


def function_tool(name: str, description: Any, parameters: Any) -> dict[str, Any]:
    """A tool in the shape that templates read. Some of them need every key."""
    schema = parameters or {"type": "object", "properties": {}}
    function = {"name": name, "description": description or "", "parameters": schema}
    return {"type": "function", "function": function}


Event = Reasoning | Text | Call | Finish
