"""A request's items, and those that it refers to, as a `Turn`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from jaxllm.sampling_params import StructuredOutputsParams
from jaxllm.server.attachments import Attachments
from jaxllm.server.history import History, Piece, refuse_part, text_of, unseal
from jaxllm.server.openai import unsupported_fields as unsupported
from jaxllm.server.openai.responses.protocol import InputTokensRequest, ResponsesRequest
from jaxllm.server.openai.responses.store import Key, ResponseStore
from jaxllm.server.openai.responses.tools import CUSTOM_KEY, Tools, flat_name
from jaxllm.server.request_fields import refuse_fields
from jaxllm.server.transport.bodies import decode
from jaxllm.server.transport.replies import ApiError
from jaxllm.server.turn import Chat, Turn

_ROLES = ("user", "assistant", "system", "developer")
_KNOWN_ITEMS = (
    *("message", "reasoning", "item_reference"),
    *("function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output"),
)
# What OpenAI's own tools left in a conversation that began there.
_HOSTED_CALLS = (
    *("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call"),
    *("mcp_list_tools", "mcp_call", "tool_search_call"),
)
_FORGOTTEN = "It was not stored, or has made way for newer ones; send the whole conversation"


class Conversation:
    """Its methods grow with the request, and so run on a worker thread. `fetch` comes first."""

    def __init__(self, body: InputTokensRequest) -> None:
        self._body, self._stored = body, dict[Key, str]()
        self.tools = Tools()
        self.items: list[Any] = []  # all of them so far, with references resolved

    def fetch(self, store: ResponseStore) -> int:
        """Takes what the request refers to, without parsing it. Returns its size."""
        size, given = 0, self._body.input
        if previous := self._body.previous_response_id:
            if not (text := store.get(("conversation", previous))):
                problem = f"Previous response with id {previous!r} not found. {_FORGOTTEN}"
                raise ApiError(400, problem, "previous_response_id", "previous_response_not_found")
            self._stored["conversation", previous], size = text, len(text)
        for id_ in filter(None, map(_referred_id, given if isinstance(given, list) else ())):
            if not (text := store.get(("item", id_))):
                raise ApiError(404, f"Item with id {id_!r:.200} not found. {_FORGOTTEN}", "input")
            self._stored["item", id_], size = text, size + len(text)
        return size

    def chat(self, attachments: Attachments) -> tuple[Chat, Any, str | None]:
        """With the choice of tools, and the tool that it names."""
        body, history = self._body, History()
        pieces = partial(_pieces, attachments)
        refuse_fields(body, unsupported.FOR_RESPONSES)
        self.tools.add(body.tools or [], "tools")
        if body.instructions:
            history.add_message("system", body.instructions)
        if previous := body.previous_response_id:
            self.items = decode(self._stored["conversation", previous])
        num_earlier = len(self.items)
        self.items += self._given_items()
        for index, item in enumerate(self.items, -num_earlier):
            self._add_item(history, pieces, item, f"input.{index}")
        if not (messages := history.messages()):
            refuse_part("input", "it is empty")
        offered, choice, named = self.tools.choose(body.tool_choice)
        effort = body.reasoning.effort if body.reasoning else None
        chat = Chat(
            messages,
            self.tools.at_top(offered),
            reasoning_effort=effort,
            thinks=effort != "none" if effort else None,
            template_variables=body.chat_template_kwargs,
            mm_processor_kwargs=body.mm_processor_kwargs,
            offered_tools=offered,
        )
        return chat, choice, named

    def turn(self, body: ResponsesRequest, attachments: Attachments) -> Turn:
        if "message.output_text.logprobs" in (body.include or ()):
            refuse_part("include", "logprobs are supported only by the completions routes")
        chat, choice, named = self.chat(attachments)
        sampling = body.sampling() | {"max_tokens": body.max_output_tokens}
        is_parallel, drops = body.parallel_tool_calls is not False, body.truncation == "auto"
        return Turn(chat, sampling, choice, named, is_parallel, _form(body), drops_old_turns=drops)

    def _given_items(self) -> list[Any]:
        if isinstance(given := self._body.input, str):
            return [{"role": "user", "content": given}]
        if not isinstance(given, list | None):
            refuse_part("input", "it must be a string or a list of items")
        return [
            decode(self._stored["item", id_]) if (id_ := _referred_id(item)) else item
            for item in given or ()
        ]

    def _add_item(
        self, history: History, pieces: Callable[..., list[Piece]], item: Any, where: str
    ) -> None:
        if not isinstance(item, dict):
            refuse_part(where, "an item must be an object")
        match item.get("type") or "message", item:
            case "message", {"role": role, "content": content} if role in _ROLES:
                history.add_message(role, *pieces(content, f"{where}.content", role))
            case "reasoning", _:
                parts = item.get("content") or item.get("summary") or []
                sealed = unseal(item.get("encrypted_content"))
                history.add_reasoning(sealed or text_of(pieces(parts, where, "assistant")))
            case "function_call", {"call_id": str(call_id), "name": str(), "arguments": str(text)}:
                history.add_call(call_id, flat_name(item), text)
            case "custom_tool_call", {"call_id": str(call_id), "name": str(), "input": str(text)}:
                history.add_call(call_id, flat_name(item), {CUSTOM_KEY: text})
            case "function_call_output" | "custom_tool_call_output", {"output": output}:
                result = pieces(output or "", f"{where}.output", "tool")
                history.add_result(str(item.get("call_id") or ""), *result)
            case "additional_tools" | "tool_search_output", {"tools": list(tools)}:
                if not history.has_begun:
                    self.tools.add(tools, f"{where}.tools")
                elif note := self.tools.add_late(tools, f"{where}.tools"):
                    history.add_message("developer", note)
            case kind, _ if kind in _KNOWN_ITEMS:
                refuse_part(where, f"this {kind} item lacks a field, or has a wrong one")
            case kind, _ if kind not in _HOSTED_CALLS:
                refuse_part(where, f"an item of type {kind!r:.40} is not supported")


def _referred_id(item: Any) -> str | None:
    match item:
        case {"id": str(id_)} if item.get("type") == "item_reference":
            return id_
        case {"id": str(id_)} if not (item.get("type") or item.get("role")):
            return id_
    return None


def _pieces(attachments: Attachments, content: Any, where: str, role: str) -> list[Piece]:
    if not isinstance(content, str | list):
        refuse_part(where, "it must be a string or a list of parts")
    pieces: list[Piece] = []
    for index, part in enumerate([content] if isinstance(content, str) else content):
        match part:
            case str(text) | {"text": str(text)} | {"refusal": str(text)}:
                pieces.append(text)
            case {"type": str(kind)} if not kind.endswith("text"):
                pieces.append(attachments.add(part, f"{where}.{index}", role))
            case _:
                refuse_part(f"{where}.{index}", "a part needs a type and its text")
    return pieces


def _form(body: ResponsesRequest) -> StructuredOutputsParams | None:
    if not (form := body.text and body.text.format) or form.type == "text":
        return None
    if form.type == "json_object":
        return StructuredOutputsParams(json_object=True)
    if form.definition is None:
        refuse_part("text.format", "it needs its schema beside the type")
    return StructuredOutputsParams(json=form.definition or "{}")
