"""Renders conversations with a checkpoint's Jinja template, in a sandbox."""

import json
import os
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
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


def read_template(template: Any) -> str:
    """Takes a template's text, or the path of a file that holds it."""
    if isinstance(template, str) and ("{{" in template or "{%" in template):
        return template
    if not isinstance(template, str | os.PathLike):
        check.refuse("chat_template", "a Jinja template or a path", template)
    try:
        data = Path(os.path.expanduser(template)).read_bytes()
        return data.decode(json.detect_encoding(data))
    except (OSError, ValueError) as error:
        raise InvalidArgumentError(
            f"chat_template is neither a Jinja template nor a readable file: {error}"
        ) from None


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
    messages = [_flatten_content(message) for message in conversation]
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
    except (jinja2.TemplateError, RecursionError) as error:
        line = getattr(error, "lineno", "?")
        raise InvalidArgumentError(
            f"the chat template is invalid at line {line}: {error}"
        ) from None


def _flatten_content(message: Any) -> dict[str, Any]:
    """Content as a list of text parts becomes the string that every template understands."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        check.refuse("each message", "a dict with a role and content", message)
    content = message.get("content")
    if content is None and message["role"] == "assistant":  # it only calls tools
        content = ""
    if isinstance(content, list | tuple):
        content = "\n".join(map(_part_text, content))
    if not isinstance(content, str):
        check.refuse("a message's content", "a string or a list of text parts", content)
    flat = {**message, "content": content}
    if isinstance(calls := message.get("tool_calls"), list):
        flat["tool_calls"] = [_parse_arguments(call) for call in calls]
    return flat


def _parse_arguments(call: Any) -> Any:
    """OpenAI's format holds a call's arguments as JSON text, and templates expect an object."""
    match call:
        case {"function": {"arguments": str(text)} as function}:
            try:
                return {**call, "function": {**function, "arguments": json.loads(text or "{}")}}
            except (ValueError, RecursionError):
                check.refuse("a tool call's arguments", "JSON", text)
    return call


def _part_text(part: Any) -> str:
    text = part.get("text") if isinstance(part, Mapping) else part
    if not isinstance(text, str):
        check.refuse("each part of a message", "text (images and audio are not supported)", part)
    return text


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
