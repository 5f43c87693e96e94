"""Checks the messages that clients send, and gives them the shape that transformers uses."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import jaxllm._checks as check
from jaxllm.errors import InvalidArgumentError

Conversation = Sequence[Mapping[str, Any]]
Message = dict[str, Any]

# Clients and templates use each of these for an assistant's reasoning.
REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")
TEXT_PART_TYPES = ("text", "input_text", "output_text", "refusal")
REASONING_PART_TYPES = ("thinking", "reasoning", "redacted_thinking")

_MAX_MESSAGES = _MAX_CALLS = 2**16
_MAX_SEPARATORS = 2**20  # in arguments, where each may cost an object of 60 bytes once parsed
_MAY_BE_EMPTY = ("assistant", "tool", "function")


def normalize(conversation: Conversation) -> list[Message]:
    """Copies of the messages, whose content is text and whose calls' arguments are objects."""
    if not isinstance(conversation, list | tuple) or not conversation:
        check.refuse("messages", "a non-empty list of dicts with role and content", conversation)
    if len(conversation) > _MAX_MESSAGES:
        raise InvalidArgumentError(f"a conversation may have at most {_MAX_MESSAGES:,} messages")
    messages, num_calls, num_separators = [], 0, 0
    for given in conversation:
        message = _normalize(given)
        if calls := message.get("tool_calls"):
            if (num_calls := num_calls + len(calls)) > _MAX_CALLS:
                raise InvalidArgumentError(f"a conversation may have at most {_MAX_CALLS:,} calls")
            if (num_separators := num_separators + _count_separators(calls)) > _MAX_SEPARATORS:
                limit = f"{_MAX_SEPARATORS:,} commas and opening brackets"
                raise InvalidArgumentError(f"a conversation's calls may have at most {limit}")
            message["tool_calls"] = [_normalize_call(call) for call in calls]
        messages.append(message)
    return messages


def _normalize(message: Any) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        check.refuse("each message", "a dict with a role and content", message)
    # Clients send null or [] for what is absent, and templates only ask whether a key is there.
    plain = {key: value for key, value in message.items() if value is not None}
    calls = plain.pop("tool_calls", [])
    if not isinstance(calls, list | tuple):
        check.refuse("a message's tool_calls", "a list", calls)
    if calls:
        plain["tool_calls"] = calls
    elif isinstance(older := plain.get("function_call"), Mapping) and older.get("name"):
        plain["tool_calls"] = [{"type": "function", "function": older}]
    content = plain.get("content")
    if not content and plain["role"] in _MAY_BE_EMPTY and isinstance(content, str | None):
        content = plain.get("refusal", "")
    if isinstance(content, list | tuple):
        if thoughts := [_part_reasoning(part) for part in content if is_reasoning(part)]:
            plain.setdefault("reasoning", "\n".join(filter(None, thoughts)))
        content = "\n".join(part_text(part) for part in content if not is_reasoning(part))
    if not isinstance(content, str):
        check.refuse("a message's content", "a string or a list of text parts", content)
    plain["content"] = content
    for key in REASONING_KEYS:
        if not isinstance(plain.get(key, ""), str):
            check.refuse(f"a message's {key}", "a string", plain[key])
    if reasoning := next(filter(None, map(plain.get, REASONING_KEYS)), None):
        plain.update(dict.fromkeys(REASONING_KEYS, reasoning))
    return plain


def _function_of(call: Any) -> Mapping[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        check.refuse("each tool call", "a dict whose function has a name", call)
    return function


def _count_separators(calls: Sequence[Any]) -> int:
    given = (_function_of(call).get("arguments") for call in calls)
    return sum(text.count(mark) for text in given if isinstance(text, str) for mark in ",[{")


def _normalize_call(call: Any) -> dict[str, Any]:
    function = _function_of(call)
    function = {**function, "arguments": _parse_arguments(function.get("arguments"))}
    return {**call, "function": function} if "function" in call else function


def _parse_arguments(given: Any) -> Mapping[str, Any]:
    """OpenAI's format holds a call's arguments as JSON text, and templates expect an object."""
    if isinstance(given, Mapping | None):
        return given or {}
    if not isinstance(given, str):
        check.refuse("a tool call's arguments", "a JSON object, or text", given)
    try:
        arguments = json.loads(given.strip() or "{}")
        json.dumps(arguments, ensure_ascii=False).encode()  # an escape can spell half a character
    except (ValueError, RecursionError):
        arguments = given
    # A call that was cut off or broken comes back as the model wrote it.
    return (arguments or {}) if isinstance(arguments, dict | None) else {"invalid_json": given}


def is_reasoning(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in REASONING_PART_TYPES


def _part_reasoning(part: Mapping[str, Any]) -> str:
    text = part.get("thinking") or part.get("text") or ""
    return "".join(map(part_text, text if isinstance(text, list) else [text]))


def part_text(part: Any) -> str:
    text = part
    if isinstance(part, Mapping) and (kind := part.get("type", "text")) in TEXT_PART_TYPES:
        text = part.get("refusal" if kind == "refusal" else "text")
    if not isinstance(text, str):
        check.refuse("each part of a message", "text, an image or audio", part)
    return text
