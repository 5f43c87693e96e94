"""A request's system text, messages and tools as a `Turn`."""

import re
from collections.abc import Iterator
from typing import Any

from jaxllm.sampling_params import StructuredOutputsParams
from jaxllm.server.anthropic.protocol import (
    UNSUPPORTED,
    CountTokensRequest,
    MessagesRequest,
    OutputConfig,
    ToolChoice,
)
from jaxllm.server.anthropic.tools import Tools
from jaxllm.server.attachments import Attachments
from jaxllm.server.history import History, Piece, refuse_part, unseal
from jaxllm.server.request_fields import refuse_fields
from jaxllm.server.turn import Chat, Turn

# Claude Code's first line differs between requests, so the prefix cache would never hit.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_CHOICES: dict[str, Any] = {"auto": "auto", "any": "required", "tool": "named", "none": "none"}


def turn_of(body: MessagesRequest, attachments: Attachments) -> Turn:
    chat, choice = chat_of(body, attachments), body.tool_choice or ToolChoice(type="auto")
    if choice.type == "tool" and not choice.name:
        refuse_part("tool_choice", "the type 'tool' needs a name")
    sampling = body.sampling() | {"max_tokens": body.max_tokens}
    if body.stop_sequences is not None:
        sampling["stop"] = body.stop_sequences
    if body.thinking and body.thinking.type == "enabled":
        sampling.setdefault("thinking_token_budget", body.thinking.budget_tokens)
    schema = (body.output_config or OutputConfig()).format or body.output_format
    form = StructuredOutputsParams(json=schema.definition or "{}") if schema else None
    named = choice.name if choice.type == "tool" else None
    is_parallel = not choice.disable_parallel_tool_use
    return Turn(chat, sampling, _CHOICES[choice.type], named, is_parallel, form)


def chat_of(body: CountTokensRequest, attachments: Attachments) -> Chat:
    refuse_fields(body, UNSUPPORTED)
    conversation = _Conversation(body, attachments)
    messages = conversation.history.messages()
    # A last message of the assistant is the start of its answer.
    is_open = bool(messages) and messages[-1]["role"] == "assistant"
    if is_open := is_open and "tool_calls" not in messages[-1]:
        is_open = bool(messages[-1]["content"])
        messages = messages if is_open else messages[:-1]
    tools, offered_tools = conversation.tools.finish()
    return Chat(
        messages,
        tools,
        reasoning_effort=(body.output_config or OutputConfig()).effort,
        thinks=body.thinking.type != "disabled" if body.thinking else None,
        template_variables=body.chat_template_kwargs,
        add_generation_prompt=not is_open,
        continue_final_message=is_open,
        offered_tools=offered_tools,
    )


class _Conversation:
    def __init__(self, body: CountTokensRequest, attachments: Attachments) -> None:
        forced = body.tool_choice.name if body.tool_choice else None
        self.history, self.tools = History(), Tools(body.tools or [], forced)
        self._attachments = attachments
        given = self._all_pieces(body.system or [], "system", "system")
        pieces = (_BILLING_LINE.sub("", x) if isinstance(x, str) else x for x in given)
        if system := list(filter(None, pieces)):
            self.history.add_message("system", *system)
        for index, message in enumerate(body.messages):
            self._add_message(message, f"messages.{index}")

    def _add_message(self, message: dict[str, Any], where: str) -> None:
        if (role := message.get("role")) not in ("user", "assistant", "system"):
            refuse_part(where, "the role must be 'user', 'assistant' or 'system'")
        pieces, has_more = list[Piece](), False
        for block, place in _blocks(message.get("content"), f"{where}.content"):
            if self._add_special(block, place):
                has_more = True
            elif role == "assistant":
                self.history.add_message(role, *self._pieces(block, place, role))
            else:
                pieces += self._pieces(block, place, role)
        if pieces or not has_more:  # after the results, which must follow their calls
            self.history.add_message(str(role), *pieces)

    def _add_special(self, block: dict[str, Any], where: str) -> bool:
        """Says whether the block was something other than text."""
        match block:
            case {"type": "thinking", "thinking": str(text)}:
                self.history.add_reasoning(text or unseal(block.get("signature")))
            case {"type": "tool_use", "id": str(call_id), "name": str(name), "input": dict(given)}:
                self.history.add_call(call_id, name, given)
            case {"type": "tool_result", "tool_use_id": str(call_id)}:
                pieces = self._all_pieces(block.get("content") or [], f"{where}.content", "tool")
                if block.get("is_error"):
                    first = pieces.pop(0) if pieces and isinstance(pieces[0], str) else ""
                    pieces.insert(0, f"Error: {first}")
                self.history.add_result(call_id, *pieces)
            case {"type": "thinking" | "tool_use" | "tool_result" as kind}:
                refuse_part(where, f"this {kind} block lacks a field, or has one of a wrong type")
            case {"type": "redacted_thinking" | "server_tool_use"}:
                pass  # only Anthropic can read them
            case _:
                return str(block.get("type")).endswith("_tool_result")  # of a vendor's own tool
        return True

    def _all_pieces(self, content: Any, where: str, role: str) -> list[Piece]:
        blocks = _blocks(content, where)
        return [piece for x, place in blocks for piece in self._pieces(x, place, role)]

    def _pieces(self, block: dict[str, Any], where: str, role: str) -> list[Piece]:
        match block:
            case {"type": "text", "text": str(text)}:
                return [text]
            case {"type": "tool_reference", "tool_name": str(name)}:
                return [self.tools.load(name)]
            case {"type": "tool_addition", "tool": {"definition": tool}}:
                return [self.tools.add(tool, where)]
            case {"type": "tool_addition", "tool": {"name": str(name)}}:
                return [self.tools.load(name)]
            case {"type": "tool_removal", "tool": {"name": str(name)}}:
                return [self.tools.remove(name)]
            case {"type": "text"}:
                refuse_part(where, "a text block needs its text")
            case {"type": "tool_reference" | "tool_addition" | "tool_removal" as kind}:
                refuse_part(where, f"this {kind} block must name or define one tool")
            case {"type": "document", "source": {"type": "text", "data": content}}:
                pass
            case {"type": "document", "source": {"type": "content", "content": content}}:
                pass
            case {"type": "search_result", "content": content}:
                pass
            case _:
                return [self._attachments.add(block, where, role)]
        labels = [
            x for key in ("title", "source", "context") if isinstance(x := block.get(key), str)
        ]
        return [*labels, *self._all_pieces(content, where, role)]


def _blocks(content: Any, where: str) -> Iterator[tuple[dict[str, Any], str]]:
    if isinstance(content, str):
        content = [{"type": "text", "text": content}]
    if not (isinstance(content, list) and all(isinstance(block, dict) for block in content)):
        refuse_part(where, "it must be a string or a list of blocks")
    return ((block, f"{where}.{index}") for index, block in enumerate(content))
