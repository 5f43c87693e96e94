"""Renders conversations with a checkpoint's Jinja template, in a sandbox."""

import json
import os
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from itertools import takewhile
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from jaxllm import _checks as check
from jaxllm.errors import InvalidArgumentError

Conversation = Sequence[Mapping[str, Any]]

_CUT_HERE = "\0jaxllm-continues-here"
# Clients and templates use each of these for an assistant's reasoning.
_REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")
_TEXT_PART_TYPES = ("text", "input_text", "output_text", "refusal")


def read_template(template: Any) -> str:
    """Takes a template's text, or the path of a file that holds it."""
    if isinstance(template, str) and ("{{" in template or "{%" in template):
        return template
    if not isinstance(template, str | os.PathLike):
        check.refuse("chat_template", "a Jinja template or a path", template)
    try:
        return decode_template(Path(os.path.expanduser(template)).read_bytes())
    except (OSError, ValueError) as error:
        raise InvalidArgumentError(
            f"chat_template is neither a Jinja template nor a readable file: {error}"
        ) from None


def decode_template(data: bytes) -> str:
    return data.decode(json.detect_encoding(data))


def render_chat(
    template: str,
    conversation: Conversation,
    *,
    add_generation_prompt: bool,
    continue_final_message: bool,
    variables: Mapping[str, Any],
) -> str:
    if not isinstance(conversation, list | tuple) or not conversation:
        check.refuse("messages", "a non-empty list of dicts with role and content", conversation)
    messages = [_normalize(message) for message in conversation]
    if "<|channel|>analysis" in template:
        messages, variables = _fit_gpt_oss(messages, variables)
    elif "'developer'" not in template and '"developer"' not in template:
        messages = _developer_as_system(messages)
    if continue_final_message:
        if add_generation_prompt:
            raise InvalidArgumentError("continue_final_message needs add_generation_prompt=False")
        messages[-1]["content"] += _CUT_HERE + " "
    context = {"add_generation_prompt": add_generation_prompt, **variables, "messages": messages}
    compiled = compile_template(template)
    try:
        text = compiled.render(context)
    except Exception as error:  # a template can raise anything that Python can
        raise InvalidArgumentError(f"the chat template refused the messages: {error}") from error
    if not continue_final_message:
        return text
    before, found, after = text.rpartition(_CUT_HERE)
    if not found:
        raise InvalidArgumentError("the chat template does not print the final message")
    # If the space after the mark is gone, the template trims messages.
    return before if after.startswith(" ") else before.rstrip()


@lru_cache(maxsize=32)
def compile_template(template: str) -> jinja2.Template:
    """The environment offers what templates written for transformers rely on."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_raise, strftime_now=_format_now)
    try:
        return environment.from_string(template)
    except Exception as error:  # Python compiles it in the end, with limits of its own
        line = getattr(error, "lineno", "?")
        raise InvalidArgumentError(
            f"the chat template is invalid at line {line}: {error}"
        ) from None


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


class _GenerationTag(Extension):
    """`{% generation %}` marks assistant text for trainers, and changes nothing here."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter escapes HTML and sorts keys.
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _format_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
