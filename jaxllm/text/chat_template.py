"""Renders conversations with a checkpoint's Jinja template."""

import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import jaxllm._checks as check
from jaxllm.errors import InvalidArgumentError
from jaxllm.text.message_fitting import as_plain_turns, fit_messages
from jaxllm.text.messages import Conversation, Message, normalize
from jaxllm.text.template_probe import probe_for
from jaxllm.text.template_sandbox import (
    TemplateRefusedError,
    compile_template,
    run_template,
    time_limit,
)
from jaxllm.text.tool_fitting import check_tools, simpler_tools

__all__ = ["Conversation", "compile_template", "decode_template", "read_template", "render_chat"]

_CUT_HERE = "\0jaxllm-continues-here"
_Reshape = Callable[[list[Message]], list[Message]]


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
    reshape: _Reshape = list,
) -> str:
    """`reshape` gets the messages once they fit the template."""
    messages = normalize(conversation)
    if continue_final_message:
        if add_generation_prompt:
            raise InvalidArgumentError("continue_final_message needs add_generation_prompt=False")
        messages[-1]["content"] += _CUT_HERE + " "
    with time_limit():
        context = {"add_generation_prompt": add_generation_prompt, **variables}
        text = _render(template, messages, context, reshape)
    if not continue_final_message:
        return text
    before, found, after = text.rpartition(_CUT_HERE)
    if not found:
        raise InvalidArgumentError("the chat template does not print the final message")
    # If the space after the mark is gone, the template trims messages.
    return before if after.startswith(" ") else before.rstrip()


def _render(
    template: str, messages: list[Message], context: dict[str, Any], reshape: _Reshape
) -> str:
    tools = context.get("tools")
    probe = probe_for(template, bool(tools))
    if tools:
        check_tools(probe, tools)
    context["messages"] = probe.in_own_form(reshape(fit_messages(probe, messages)))
    try:
        return run_template(template, context)
    except TemplateRefusedError:
        for simpler in simpler_tools(probe, tools) if tools and isinstance(tools, list) else ():
            context["tools"] = simpler
            with suppress(TemplateRefusedError):
                return run_template(template, context)
        # The template has a rule that no probe found.
        with suppress(TemplateRefusedError, RecursionError):
            turns = probe.in_own_form(reshape(as_plain_turns(messages)))
            return run_template(template, context | {"messages": turns})
        raise
