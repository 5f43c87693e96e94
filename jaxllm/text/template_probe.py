"""Finds out what a chat template can print, by rendering small conversations once each.

A *shape* spells such a conversation with one letter for each message:

    s system    d developer    u user    a assistant    t a tool's result    x an unknown role
    c a call    p two calls    b a call beside text     r a call beside text and reasoning
    m an assistant's reasoning alone

A capital letter is the same message with no text.
"""

import json
import re
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from jaxllm.text.messages import REASONING_KEYS, Message
from jaxllm.text.template_sandbox import TemplateRefusedError, run_template

ROLES = {"s": "system", "d": "developer", "u": "user", "a": "assistant", "t": "tool", "x": "xyzzy"}

_TOOL_NAME, _CALLED = "probed_tool", "probed_call"
_PARAMETERS = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "A key."}},
    "required": ["key"],
}
_TOOL = {
    "type": "function",
    "function": {"name": _TOOL_NAME, "description": "A tool.", "parameters": _PARAMETERS},
}
# What stands before and after a message of each kind in an ordinary conversation.
_LEADS = {"": "", "s": "s", "u": "u", "a": "ua", "c": "uc", "t": "uct"}
_TAILS = {"s": "uau", "u": "au", "a": "u", "c": "tau", "t": "au"}


@dataclass(frozen=True)
class CallStyle:
    has_short_ids: bool = False  # Mistral's templates refuse all but nine characters
    has_text_arguments: bool = False


_STYLES = (CallStyle(), CallStyle(has_short_ids=True), CallStyle(has_text_arguments=True))


class Probe:
    def __init__(self, template: str, has_tools: bool) -> None:
        self.template = template
        self._variables: dict[str, Any] = {
            **dict.fromkeys(re.findall(r"\b[a-z]+_token\b", template), ""),
            "tools": [_TOOL] if has_tools else None,
            "documents": None,
        }
        self._known: dict[tuple[str, CallStyle], list[int] | None] = {}

    def mentions(self, role: str) -> bool:
        """A template that prints any role's name cannot show by its output which ones it knows."""
        return role in self._quoted_words

    def shows(self, shape: str, style: CallStyle | None = None) -> bool:
        """Whether every text and call in the conversation reaches the prompt."""
        return -1 not in (self._places(shape, style) or [-1])

    def shows_in_order(self, shape: str) -> bool:
        places = self._places(shape) or [-1]
        return places[0] >= 0 and places == sorted(places)

    def refuses(self, shape: str) -> bool:
        return self._places(shape) is None

    def allows(self, before: str, after: str) -> bool:
        """Whether one kind of message may follow another. An empty `before` is the start."""
        lead = "ut" if before == "t" and not self.call_style else _LEADS[before]
        return self.shows(lead + after + _TAILS[after])

    def accepts_tool(self, tool: Any) -> bool:
        return self._render(_conversation("u")[0], tools=[tool]) is not None

    def in_own_form(self, messages: list[Message]) -> list[Message]:
        return _as_parts(messages) if self._takes_only_parts else messages

    @cached_property
    def _takes_only_parts(self) -> bool:
        """Some templates of models that see print nothing of a content that is a string."""
        messages, [mark] = _conversation("u")
        return mark not in (self._run(messages) or "") and mark in (
            self._run(_as_parts(messages)) or ""
        )

    @cached_property
    def ignores_tools(self) -> bool:
        text = self._render(_conversation("u")[0], tools=[_TOOL])
        return text is not None and _TOOL_NAME not in text

    @cached_property
    def call_style(self) -> CallStyle | None:
        """None if the template does not print calls and their results."""
        return next((style for style in _STYLES if self.shows("uctau", style)), None)

    @cached_property
    def names_results(self) -> bool:
        """Whether a result is printed under the name of a call that the template looks up."""
        without, with_result = (self._text(shape).count(_CALLED) for shape in ("uc", "uct"))
        return 0 < without < with_result

    @cached_property
    def rewrites_turn_at_user(self) -> bool:
        """Whether a user's message changes how the calls before it are printed."""
        before, after = self._text("urt"), self._text("urtu")
        return not after.startswith(before.partition(_mark(2))[0])

    @cached_property
    def _quoted_words(self) -> frozenset[str]:
        return frozenset(re.findall(r"""(?<=['"])[\w -]+(?=['"])""", self.template))

    def _places(self, shape: str, style: CallStyle | None = None) -> list[int] | None:
        style = style or self.call_style or CallStyle()
        if (shape, style) not in self._known:
            messages, marks = _conversation(shape, style)
            text = self._render(messages)
            self._known[shape, style] = None if text is None else list(map(text.find, marks))
        return self._known[shape, style]

    def _text(self, shape: str) -> str:
        return self._render(_conversation(shape, self.call_style or CallStyle())[0]) or ""

    def _render(self, messages: list[Message], **variables: Any) -> str | None:
        return self._run(self.in_own_form(messages), **variables)

    def _run(self, messages: list[Message], **variables: Any) -> str | None:
        context = {**self._variables, **variables, "add_generation_prompt": True}
        try:
            return run_template(self.template, context | {"messages": messages})
        except TemplateRefusedError:
            return None


@lru_cache(maxsize=64)
def probe_for(template: str, has_tools: bool) -> Probe:
    return Probe(template, has_tools)


def _as_parts(messages: list[Message]) -> list[Message]:
    return [
        x | {"content": [{"type": "text", "text": text}]}
        if isinstance(text := x["content"], str)
        else x
        for x in messages
    ]


def _mark(index: int) -> str:
    return f"Probed{index}Text"


def _conversation(shape: str, style: CallStyle = _STYLES[0]) -> tuple[list[Message], list[str]]:
    """The messages, and the words of theirs that a prompt should hold."""
    messages, marks, unanswered = [], [], []
    id_prefix = "" if style.has_short_ids else "call_"
    for index, letter in enumerate(shape):
        message: Message = {"role": ROLES.get(letter.lower(), "assistant"), "content": ""}
        if letter in "sduatxbr":
            message["content"] = _mark(index)
            marks.append(_mark(index))
        if letter in "rm":
            message |= dict.fromkeys(REASONING_KEYS, "A thought.")
        if letter in "cpbr":
            unanswered = [f"{id_prefix}id{index:04}n{x}x" for x in range(1 + (letter == "p"))]
            message["tool_calls"] = [_call(id_, style) for id_ in unanswered]
            marks += [f"Probed{id_}Value" for id_ in unanswered]
        if letter in "tT":
            message["tool_call_id"] = unanswered.pop(0) if unanswered else f"{id_prefix}unmatched"
        messages.append(message)
    return messages, marks


def _call(call_id: str, style: CallStyle) -> dict[str, Any]:
    arguments = {"key": f"Probed{call_id}Value"}
    given = json.dumps(arguments) if style.has_text_arguments else arguments
    return {"id": call_id, "type": "function", "function": {"name": _CALLED, "arguments": given}}
