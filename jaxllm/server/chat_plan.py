"""How a chat turn is prompted, constrained and parsed."""

import math
import uuid
from bisect import bisect_left
from collections.abc import Container, Iterator
from dataclasses import replace
from typing import Any

from jaxllm.engine.requests.request import ReasoningParams
from jaxllm.errors import PromptTooLongError
from jaxllm.models.decoder import Parsers
from jaxllm.outputs import CompletionOutput
from jaxllm.sampling_params import SamplingParams, StructuredOutputsParams
from jaxllm.server import chat_structure
from jaxllm.server.chat_structure import Function
from jaxllm.server.served_model import Model
from jaxllm.server.transport.replies import ApiError
from jaxllm.server.turn import Call, Chat, Event, Finish, Reasoning, Text, Turn
from jaxllm.text.parsers import parser as parsing
from jaxllm.text.parsers.answer_start import answer_finder
from jaxllm.text.parsers.choice import AUTO, REASONING_NAMES, TOOL_NAMES


def render(model: Model, chat: Chat) -> dict[str, Any]:
    variables = dict(model.settings.default_chat_template_kwargs or {})
    if chat.reasoning_effort:
        variables["reasoning_effort"] = chat.reasoning_effort
    thinks = False if chat.reasoning_effort == "none" else chat.thinks
    if thinks is not None:  # Qwen's, Gemma's and Nemotron's templates know only this switch
        variables["enable_thinking"] = thinks
    prompt: Any = model.engine.inputs.chat_prompts(
        [chat.messages],
        add_generation_prompt=chat.add_generation_prompt,
        continue_final_message=chat.continue_final_message,
        tools=chat.tools or None,
        chat_template_kwargs=variables | (chat.template_variables or {}),
        mm_processor_kwargs=chat.mm_processor_kwargs,
        add_special_tokens=chat.add_special_tokens,
    )[0]
    return prompt


class ChatPlan:
    """`prepare` comes first, on a worker thread: it does all that grows with the request."""

    def __init__(self, model: Model, is_automatic: bool) -> None:
        """With `is_automatic`, the model's own parsers stand in for those that no flag names."""
        self._model = model
        self._formats, self._chooses_tools = _parsers_for(model, is_automatic)
        self._parser_names = self._formats.reasoning, self._formats.calls
        self.reasoning_format = parsing.reasoning_format(*self._parser_names)
        self._parsers: dict[int, parsing.OutputParser] = {}  # by sample
        self._samples_with_calls: set[int] = set()

    def prepare(self, turn: Turn) -> tuple[list[Any], SamplingParams]:
        self._parallel_calls, chat = turn.parallel_calls, turn.chat
        tools = chat.tools if chat.offered_tools is None else chat.offered_tools
        declared = (tool["function"] for tool in tools)
        functions = [Function(x["name"], x.get("parameters")) for x in declared]
        self._check_choice(turn, functions)
        if turn.tool_choice == "none" and self._model.settings.exclude_tools_when_tool_choice_none:
            chat = replace(chat, tools=[])
        prompt = (_render_to_fit if turn.drops_old_turns else render)(self._model, chat)
        if turn.kept_tokens:
            prompt["prompt_token_ids"] = prompt["prompt_token_ids"][turn.kept_tokens]
        self._make_parser = parsing.parser_factory(
            reasoning_parser=self._formats.reasoning,
            tool_parser=self._formats.calls,
            prompt=prompt["prompt"],
            tools=tools,
            tool_choice=turn.tool_choice,
            named_tool=turn.named_tool,
        )
        given = turn.sampling | {
            "structured_outputs": self._form(turn, functions, prompt["prompt"])
        }
        if parsing.needs_special_tokens(*self._parser_names):
            given["skip_special_tokens"] = False
        params = self._model.sampling_params(given)
        if self.reasoning_format and (params.stop or params.thinking_token_budget is not None):
            find_answer = answer_finder(self.reasoning_format, prompt["prompt"])
            params = ReasoningParams(
                **vars(params), find_answer=find_answer, reasoning_format=self.reasoning_format
            )
        return [prompt], params

    def events(self, sample: CompletionOutput) -> Iterator[Event]:
        """Of a sample, or of what is new in it. None while the parser holds text back."""
        parser = self._parsers.pop(sample.index, None) or self._make_parser()
        pieces = parser.push(sample.text)
        if sample.finish_reason:
            pieces += parser.finish()
        else:
            self._parsers[sample.index] = parser
        for piece in pieces:
            if piece.kind != "call":
                yield (Text if piece.kind == "content" else Reasoning)(piece.text)
            elif self._parallel_calls or not piece.number:
                self._samples_with_calls.add(sample.index)
                call_id = None if piece.name is None else self._new_call_id()
                yield Call(piece.number, call_id, piece.name, piece.text)
        if reason := sample.finish_reason:
            has_calls = sample.index in self._samples_with_calls
            matched = sample.stop_reason if isinstance(sample.stop_reason, str) else None
            yield Finish("calls" if has_calls and reason == "stop" else reason, matched)

    def _check_choice(self, turn: Turn, functions: list[Function]) -> None:
        if turn.named_tool:
            require_declared(turn.named_tool, [function.name for function in functions])
        if turn.tool_choice == "required" and not functions:
            raise ApiError(400, "tool_choice 'required' needs tools", "tool_choice")
        if turn.tool_choice == "auto" and functions and not self._chooses_tools:
            flag = "--enable-auto-tool-choice"
            raise ApiError(400, f"tool_choice 'auto' needs a server with {flag}", "tool_choice")

    def _form(
        self, turn: Turn, functions: list[Function], prompt: str
    ) -> StructuredOutputsParams | None:
        form = turn.form
        if turn.tool_choice == "named":
            function = next(x for x in functions if x.name == turn.named_tool)
            form = StructuredOutputsParams(json=chat_structure.arguments_schema(function))
        elif turn.tool_choice == "required":
            schema = chat_structure.calls_schema(functions, turn.parallel_calls)
            form = StructuredOutputsParams(json=schema)
        tokenizer = self._model.engine.inputs.require_tokenizer("chat")
        may_call = turn.tool_choice == "auto" and self._formats.calls
        names = [function.name for function in functions if may_call]
        return form and chat_structure.whole_reply(form, self._formats, prompt, tokenizer, names)

    def _new_call_id(self) -> str:
        if self._formats.calls == "mistral":  # its templates refuse any other shape
            return uuid.uuid4().hex[:9]
        return f"call_{uuid.uuid4().hex[:24]}"


def require_declared(name: str, declared: Container[str]) -> None:
    if name not in declared:
        raise ApiError(400, f"tool_choice names {name!r}, not in tools", "tool_choice")


def _parsers_for(model: Model, is_automatic: bool) -> tuple[Parsers, bool]:
    """And whether the model may choose tools."""
    settings, own = model.settings, model.engine.inputs.parsers
    if model.engine.info.family == "gpt_oss":  # without them, its channels would run together
        return Parsers("openai_gptoss", "openai"), True
    is_asked = settings.enable_auto_tool_choice and not settings.tool_call_parser
    is_automatic |= is_asked or settings.tool_call_parser == AUTO
    default = AUTO if is_automatic else "none"
    reasoning = REASONING_NAMES[settings.reasoning_parser or default]
    calls = TOOL_NAMES.get(settings.tool_call_parser or default)
    parsers = Parsers(
        own.reasoning if reasoning == AUTO else reasoning, own.calls if calls == AUTO else calls
    )
    return parsers, is_automatic or settings.enable_auto_tool_choice


def _render_to_fit(model: Model, chat: Chat) -> dict[str, Any]:
    """A chat that is too long loses its oldest turns, until a quarter of the context is free."""
    inputs, messages = model.engine.inputs, chat.messages
    starts = [index for index, message in enumerate(messages) if message["role"] == "user"]

    def since(start: int) -> Chat:
        instructions = [x for x in messages[:start] if x["role"] in ("system", "developer")]
        return replace(chat, messages=instructions + messages[start:])

    def length(start: int) -> float:
        try:
            inputs.require_room(token_ids := render(model, since(start))["prompt_token_ids"])
        except PromptTooLongError:
            return math.inf
        return len(token_ids)

    if not starts or length(0) < math.inf:
        return render(model, chat)
    limit = inputs.max_model_len * 3 // 4
    first = bisect_left(starts, True, hi=len(starts) - 1, key=lambda x: length(x) <= limit)
    return render(model, since(starts[first]))
