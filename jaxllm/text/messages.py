"""Turns the messages that clients send into those that a chat template expects."""

import json
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from jaxllm import _checks as check

Conversation = Sequence[Mapping[str, Any]]

# Clients and templates use each of these for an assistant's reasoning.
_REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")
_TEXT_PART_TYPES = ("text", "input_text", "output_text", "refusal")


def fit_to_template(
    template: str, conversation: Conversation, variables: Mapping[str, Any]
) -> tuple[list[dict[str, Any]], Mapping[str, Any]]:
    """Copies of the messages, and the template's other variables."""
    if not isinstance(conversation, list | tuple) or not conversation:
        check.refuse("messages", "a non-empty list of dicts with role and content", conversation)
    messages = [_normalize(message) for message in conversation]
    if "<|channel|>analysis" in template:
        messages, variables = _fit_gpt_oss(messages, variables)
    elif "'developer'" not in template and '"developer"' not in template:
        messages = _developer_as_system(messages)
    return messages, variables


def _normalize(message: Any) -> dict[str, Any]:
    """A copy of a message from an OpenAI client, in the shape that every template understands."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        check.refuse("each message", "a dict with a role and content", message)
    # Clients send null or [] for what is absent, and templates only ask whether a key is there.
    plain = {key: value for key, value in message.items() if value is not None}
    calls = plain.pop("tool_calls", [])
    if not isinstance(calls, list | tuple):
        check.refuse("a message's tool_calls", "a list", calls)
    if calls:
        plain["tool_calls"] = [_normalize_call(call) for call in calls]
    content = plain.get("content", "" if plain["role"] == "assistant" else None)
    if isinstance(content, list | tuple):
        content = "\n".join(map(_part_text, content))
    if not isinstance(content, str):
        check.refuse("a message's content", "a string or a list of text parts", content)
    plain["content"] = content
    for key in _REASONING_KEYS:
        if not isinstance(plain.get(key, ""), str):
            check.refuse(f"a message's {key}", "a string", plain[key])
    if reasoning := next(filter(None, map(plain.get, _REASONING_KEYS)), None):
        plain.update(dict.fromkeys(_REASONING_KEYS, reasoning))
    return plain


def _normalize_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        check.refuse("each tool call", "a dict whose function has a name", call)
    function = {**function, "arguments": _parse_arguments(function.get("arguments"))}
    return {**call, "function": function} if "function" in call else function


def _parse_arguments(given: Any) -> Mapping[str, Any]:
    """OpenAI's format holds a call's arguments as JSON text, and templates expect an object."""
    try:
        arguments = json.loads(given.strip() or "{}") if isinstance(given, str) else given
    except (ValueError, RecursionError):
        arguments = given
    if not isinstance(arguments, Mapping | None):
        check.refuse("a tool call's arguments", "a JSON object", given)
    return arguments or {}


def _part_text(part: Any) -> str:
    text = part
    if isinstance(part, Mapping) and (kind := part.get("type", "text")) in _TEXT_PART_TYPES:
        text = part.get("refusal" if kind == "refusal" else "text")
    if not isinstance(text, str):
        check.refuse("each part of a message", "text (images and audio are not supported)", part)
    return text


def _developer_as_system(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Opening instructions become one message, since many templates drop or refuse a second."""
    if all(message["role"] != "developer" for message in messages):
        return messages
    renamed = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
    opening = list(takewhile(lambda message: message["role"] == "system", renamed))
    if len(opening) < 2:
        return renamed
    joined = "\n\n".join(message["content"] for message in opening)
    return [opening[0] | {"content": joined}, *renamed[len(opening) :]]


def _fit_gpt_oss(
    messages: list[dict[str, Any]], variables: Mapping[str, Any]
) -> tuple[list[dict[str, Any]], Mapping[str, Any]]:
    """Its template refuses two things that OpenAI's API allows."""
    for message in messages:
        # It prints either one as the analysis before a call, but not both.
        if "tool_calls" in message and message["content"] and message.get("thinking"):
            message["content"] = message.pop("thinking") + "\n\n" + message["content"]
    if isinstance(tools := variables.get("tools"), list):
        variables = {**variables, "tools": [_with_description(tool) for tool in tools]}
    return _developer_as_system(messages), variables


def _with_description(tool: Any) -> Any:
    match tool:
        case {"function": {**function}} if function.get("description") is None:
            return {**tool, "function": function | {"description": ""}}
    return tool
