"""Renders conversations with a checkpoint's Jinja template, in a sandbox."""

import json
import os
from collections.abc import Mapping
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
from jaxllm.text.messages import Conversation, fit_to_template

_CUT_HERE = "\0jaxllm-continues-here"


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
    messages, variables = fit_to_template(template, conversation, variables)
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
