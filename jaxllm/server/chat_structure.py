"""The grammar for a chat answer: free reasoning, if the model reasons, and then the forced form."""

import json
import re
from typing import Any, NamedTuple

from jaxllm.models.decoder import Parsers
from jaxllm.sampling_params import StructuredOutputsParams
from jaxllm.server.transport.replies import ApiError
from jaxllm.text.grammar import json_rule, lark_rule
from jaxllm.text.grammar_trial import TOOL_KEY
from jaxllm.text.json_schema import rebased
from jaxllm.text.parsers import gemma
from jaxllm.text.parsers.parser import reasoning_format
from jaxllm.text.parsers.thinking import THOUGHT_TAGS, thinking_state
from jaxllm.text.tokenizer import Tokenizer

_ANY_TEXT = "/(.|\\n)*/"
_SPACE = "/[ \\n]{1,2}/?"
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


class Function(NamedTuple):
    name: str
    parameters: dict[str, Any] | None = None


def arguments_schema(function: Function) -> dict[str, Any]:
    return {"type": "object"} | (function.parameters or _NO_ARGUMENTS) | {TOOL_KEY: function.name}


def calls_schema(functions: list[Function], is_parallel: bool) -> dict[str, Any]:
    """An array of calls. Each function's schema moves, so its references move with it."""
    homes = {f"f{index}": function for index, function in enumerate(functions)}
    calls = [
        _call_schema({"const": x.name}, "parameters", {"$ref": f"#/$defs/{home}"})
        for home, x in homes.items()
    ]
    moved = {home: rebased(arguments_schema(x), f"#/$defs/{home}") for home, x in homes.items()}
    array = {"type": "array", "minItems": 1, "items": {"anyOf": calls}, "$defs": moved}
    return array if is_parallel else array | {"maxItems": 1}


def whole_reply(
    form: StructuredOutputsParams,
    parsers: Parsers,
    prompt: str,
    tokenizer: Tokenizer,
    callable_names: list[str],
) -> StructuredOutputsParams:
    """The model may call the tools in `callable_names`, in its own format, and give no answer."""
    rules = _Rules(tokenizer)
    thoughts = reasoning_format(parsers.reasoning, parsers.calls)
    before = rules.reasoning(thoughts, prompt)
    if form.grammar is not None and before:
        raise ApiError(400, "a grammar cannot follow reasoning; use json, regex or choice")
    if form.grammar is not None or not (before or callable_names):
        return form
    answer, call_format = "answer", parsers.calls
    if thoughts == "openai_gptoss":
        answer = f'{rules.marker("<|channel|>")} "final" {rules.marker("<|message|>")} answer'
        call_format = "openai"
    if callable_names:
        answer = f"({answer} | {rules.calls(call_format, callable_names)})"
    lines = [f"start: {before} {answer}", *rules.lines, f"answer: {lark_rule(form)}"]
    return StructuredOutputsParams(grammar="\n".join(lines))


class _Rules:
    """Each method gives an expression, and adds the rules that it needs to `lines`."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.lines: list[str] = []

    def marker(self, text: str) -> str:
        token_id = self._tokenizer.added_token_id(text)
        return json.dumps(text) if token_id is None else f"<[{token_id}]>"

    def reasoning(self, thoughts: str | None, prompt: str) -> str:
        if thoughts == "openai_gptoss":
            channel, message, start = map(self.marker, ("<|channel|>", "<|message|>", "<|start|>"))
            thought = self._text_until("<|end|>")
            return f'({channel} "analysis" {message} {thought} {start} "assistant")?'
        if thoughts is None or (state := thinking_state(prompt, thoughts)) == "closed":
            return ""
        opening, closing = THOUGHT_TAGS[thoughts]
        thought = f"{self._text_until(closing)} /\\n{{1,2}}/?"
        return thought if state == "open" else f"({self.marker(opening)} {thought})?"

    def calls(self, call_format: str | None, names: list[str]) -> str:
        """As with no form, only the name is held to the tools."""
        marker = self.marker
        # Otherwise fixed text would have to be split into tokens as llguidance splits it.
        self.lines.append('%llguidance {"no_forcing": true}')
        self.lines.append(f"NAME: {' | '.join(json.dumps(x, ensure_ascii=False) for x in names)}")
        arguments = self._rule(json_rule({"type": "object"}))

        def in_json(key: str) -> dict[str, Any]:
            return _call_schema({"enum": names}, key, {"type": "object"})

        match call_format:
            case "openai":
                channel, to = f'{marker("<|channel|>")} "commentary"', '" to=functions." NAME'
                kind = f'(" "? {marker("<|constrain|>")}? "json")?'
                return (
                    f"({channel} {to} | {to} {channel}) {kind} {marker('<|message|>')} {arguments}"
                )
            case "gemma4":
                body = self._text_until(gemma.CALL_END, gemma.QUOTE)
                return f'({marker(gemma.CALL)} "call:" NAME "{{" {body})+'
            case "mistral":
                call_id = f"({marker('[CALL_ID]')} /[a-zA-Z0-9]{{1,32}}/)?"
                array = {"type": "array", "minItems": 1, "items": in_json("arguments")}
                named = f"NAME {call_id} {marker('[ARGS]')}? {arguments}"
                return (
                    f'({marker("[TOOL_CALLS]")} ({named} | " "? {self._rule(json_rule(array))}))+'
                )
            case "llama4_pythonic":
                start, end = marker("<|python_start|>"), marker("<|python_end|>")
                call = self._rule(json_rule(in_json("parameters")))
                start = f"({start} | {marker('<|python_tag|>')})"
                return f'{start}? {end}? ({call}+ | "[" NAME "(" {_ANY_TEXT}) {end}?'
            case "hermes":
                body = f"{self._rule(json_rule(in_json('arguments')))} {_SPACE} "
                body += marker("</tool_call>")
            case _:
                body = f'"<function=" NAME ">" {self._text_until("</tool_call>")}'
        call = self._rule(f"{marker('<tool_call>')} {_SPACE} {body}")
        return f"{call} ({_SPACE} {call})*"

    def _text_until(self, end: str, inner: str | None = None) -> str:
        """Text holds no special token, so `inner` is one that may come before the end."""
        if self.marker(end).startswith("<"):
            more = f"({self.marker(inner)} {_ANY_TEXT})*" if inner else ""
            return self._rule(f"{_ANY_TEXT} {more} {self.marker(end)}")
        escaped = re.escape(end).replace("/", "\\/")
        return self._rule(f"/(.|\\n)*{escaped}/", "[lazy]")

    def _rule(self, expression: str, options: str = "") -> str:
        name = f"rule{len(self.lines)}"
        self.lines.append(f"{name}{options}: {expression}")
        return name


def _call_schema(name: dict[str, Any], key: str, arguments: dict[str, Any]) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": {"name": name, key: arguments},
        "required": ["name", key],
        "additionalProperties": False,
    }
