"""How a chat turn is prompted, constrained and parsed."""

import uuid
from collections.abc import Container, Iterator
from dataclasses import replace
from typing import Any

from jaxllm.engine.requests.request import ReasoningParams
from jaxllm.outputs import CompletionOutput
from jaxllm.sampling_params import SamplingParams, StructuredOutputsParams
from jaxllm.server import chat_structure
from jaxllm.server.chat_structure import Function
from jaxllm.server.served_model import Model
from jaxllm.server.settings import Settings
from jaxllm.server.transport.replies import ApiError
from jaxllm.server.turn import Call, Chat, Event, Finish, Reasoning, Text, Turn
from jaxllm.text.parsers import parser as parsing
from jaxllm.text.parsers.answer_start import answer_finder


def render(model: Model, chat: Chat) -> dict[str, Any]:
    variables: dict[str, Any] = {}
    if chat.reasoning_effort:
        variables["reasoning_effort"] = chat.reasoning_effort
    if chat.reasoning_effort == "none":  # Qwen's and Nemotron's templates know only this switch
        variables["enable_thinking"] = False
    inputs = model.engine.inputs
    prompt: Any = inputs.chat_prompts(
        [chat.messages],
        add_generation_prompt=chat.add_generation_prompt,
        continue_final_message=chat.continue_final_message,
        tools=chat.tools or None,
        chat_template_kwargs=variables | (chat.template_variables or {}),
    )[0]
    if chat.add_special_tokens:
        prompt["prompt_token_ids"] = inputs.encode(prompt["prompt"], add_special_tokens=True)
    return prompt


class ChatPlan:
    """`prepare` comes first, on a worker thread: it does all that grows with the request."""

    def __init__(self, model: Model, settings: Settings) -> None:
        self._model, self._settings = model, _settings_for(model, settings)
        self._parser_names = self._settings.reasoning_parser, self._settings.tool_call_parser
        self.reasoning_format = parsing.reasoning_format(*self._parser_names)
        self._parsers: dict[int, parsing.OutputParser] = {}  # by sample
        self._samples_with_calls: set[int] = set()

    def prepare(self, turn: Turn) -> tuple[list[Any], SamplingParams]:
        self._parallel_calls, tools = turn.parallel_calls, turn.chat.tools
        declared = (tool["function"] for tool in tools)
        functions = [Function(x["name"], x.get("parameters")) for x in declared]
        self._check_choice(turn, functions)
        prompt = render(self._model, turn.chat)
        if turn.kept_tokens:
            prompt["prompt_token_ids"] = prompt["prompt_token_ids"][turn.kept_tokens]
        self._make_parser = parsing.parser_factory(
            reasoning_parser=self._settings.reasoning_parser,
            tool_parser=self._settings.tool_call_parser,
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
        deltas = [parser.push(sample.text)]
        if sample.finish_reason:
            deltas.append(parser.finish())
        else:
            self._parsers[sample.index] = parser
        for delta in deltas:
            if delta.reasoning:
                yield Reasoning(delta.reasoning)
            if delta.content:
                yield Text(delta.content)
            for call in delta.tool_calls:
                if self._parallel_calls or not call.index:
                    self._samples_with_calls.add(sample.index)
                    call_id = None if call.name is None else self._new_call_id()
                    yield Call(call.index, call_id, call.name, call.arguments)
        if reason := sample.finish_reason:
            has_calls = sample.index in self._samples_with_calls
            yield Finish("calls" if has_calls and reason == "stop" else reason)

    def _check_choice(self, turn: Turn, functions: list[Function]) -> None:
        if turn.named_tool:
            require_declared(turn.named_tool, [function.name for function in functions])
        if turn.tool_choice == "required" and not functions:
            raise ApiError(400, "tool_choice 'required' needs tools", "tool_choice")
        if turn.tool_choice == "auto" and functions and not self._settings.enable_auto_tool_choice:
            flags = "--enable-auto-tool-choice and --tool-call-parser"
            raise ApiError(400, f"tool_choice 'auto' needs a server with {flags}", "tool_choice")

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
        may_call = turn.tool_choice == "auto" and self._settings.tool_call_parser
        names = [function.name for function in functions if may_call]
        return form and chat_structure.whole_reply(form, self._settings, prompt, tokenizer, names)

    def _new_call_id(self) -> str:
        if self._settings.tool_call_parser == "mistral":  # its templates refuse any other shape
            return uuid.uuid4().hex[:9]
        return f"call_{uuid.uuid4().hex[:24]}"


def require_declared(name: str, declared: Container[str]) -> None:
    if name not in declared:
        raise ApiError(400, f"tool_choice names {name!r}, not in tools", "tool_choice")


def _settings_for(model: Model, settings: Settings) -> Settings:
    """Without its parser, gpt-oss would run all of its channels together."""
    if model.engine.info.family != "gpt_oss":
        return settings
    names: Any = {"reasoning_parser": "openai_gptoss", "tool_call_parser": "openai"}
    return replace(settings, enable_auto_tool_choice=True, **names)
