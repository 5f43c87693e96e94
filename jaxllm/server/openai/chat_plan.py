"""How a chat request is prompted, constrained and parsed."""

import uuid
from collections.abc import Container
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from jaxllm.engine.requests.request import ReasoningParams
from jaxllm.sampling_params import SamplingParams, StructuredOutputsParams
from jaxllm.server.fleet import Model
from jaxllm.server.openai import chat_structure
from jaxllm.server.openai.protocol import AllowedToolsChoice, ChatRequest, Function, Templated, Tool
from jaxllm.server.openai.sampling import requested_structure, sampling_params, truncated
from jaxllm.server.openai.unsupported_fields import (
    FOR_TEMPLATES,
    WITH_REASONING,
    refuse_unsupported,
)
from jaxllm.server.settings import Settings
from jaxllm.server.transport.replies import ApiError
from jaxllm.text.parsers.answer_start import answer_finder
from jaxllm.text.parsers.parser import (
    OutputParser,
    needs_special_tokens,
    parser_factory,
    reasoning_format,
)
from jaxllm.text.tool_fitting import check_count


def render(model: Model, body: Templated, messages: Any, adds_special: bool) -> dict[str, Any]:
    refuse_unsupported(body, FOR_TEMPLATES)
    variables: dict[str, Any] = {}
    if body.reasoning_effort:
        variables["reasoning_effort"] = body.reasoning_effort
    if body.reasoning_effort == "none":  # Qwen's and Nemotron's templates know only this switch
        variables["enable_thinking"] = False
    inputs = model.engine.inputs
    prompt: Any = inputs.chat_prompts(
        [messages],
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
        tools=body.tools or None,
        chat_template_kwargs=variables | (body.chat_template_kwargs or {}),
    )[0]
    if adds_special:
        prompt["prompt_token_ids"] = inputs.encode(prompt["prompt"], add_special_tokens=True)
    return prompt


class ChatPlan:
    """`prepare` comes first, on a worker thread: it does all that grows with the request."""

    def __init__(self, model: Model, settings: Settings, body: ChatRequest) -> None:
        self._model, self._settings, self._body = model, _settings_for(model, settings), body

    def _read_tools(self) -> None:
        check_count(self._body.tools)
        self._body = body = _with_allowed_tools(self._body)
        self._functions = _functions(body)
        choice = body.tool_choice or ("auto" if self._functions else "none")
        self._named = choice.function.name if isinstance(choice, Tool) else None
        self._choice = choice if isinstance(choice, str) else "named"
        if self._named:
            _require_declared(self._named, [function.name for function in self._functions])
        if self._choice == "required" and not self._functions:
            raise ApiError(400, "tool_choice 'required' needs tools", "tool_choice")
        if (
            self._choice == "auto"
            and self._functions
            and not self._settings.enable_auto_tool_choice
        ):
            flags = "--enable-auto-tool-choice and --tool-call-parser"
            raise ApiError(400, f"tool_choice 'auto' needs a server with {flags}", "tool_choice")

    def prepare(self) -> tuple[list[Any], SamplingParams]:
        self._read_tools()
        model, body, settings = self._model, self._body, self._settings
        if body.echo:
            raise ApiError(400, "echo is supported only by /v1/completions", "echo")
        if thoughts := reasoning_format(settings.reasoning_parser, settings.tool_call_parser):
            refuse_unsupported(body, WITH_REASONING)
        prompt = render(model, body, body.messages, body.add_special_tokens)
        prompt["prompt_token_ids"] = truncated(prompt["prompt_token_ids"], body, model)
        self._make_parser = parser_factory(
            reasoning_parser=settings.reasoning_parser,
            tool_parser=settings.tool_call_parser,
            prompt=prompt["prompt"],
            tools=body.tools or [],
            tool_choice=self._choice,
            named_tool=self._named,
        )
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs=true", "top_logprobs")
        limits = (body.max_completion_tokens, body.max_tokens)
        overrides: dict[str, Any] = {
            "max_tokens": next((limit for limit in limits if limit is not None), None),
            "logprobs": (body.top_logprobs or 0) if body.logprobs else None,
        }
        if needs_special_tokens(settings.reasoning_parser, settings.tool_call_parser):
            overrides["skip_special_tokens"] = False
        if form := self._form():
            tokenizer = model.engine.inputs.require_tokenizer("chat")
            may_call = self._choice == "auto" and settings.tool_call_parser
            names = [function.name for function in self._functions if may_call]
            form = chat_structure.whole_reply(form, settings, prompt["prompt"], tokenizer, names)
        params = sampling_params(body, model, structured_outputs=form, **overrides)
        if thoughts and params.stop:
            find_answer = answer_finder(thoughts, prompt["prompt"])
            params = ReasoningParams(**vars(params), find_answer=find_answer)
        return [prompt], params

    def make_parser(self) -> OutputParser:
        return self._make_parser()

    def new_call_id(self) -> str:
        if self._settings.tool_call_parser == "mistral":  # its templates refuse any other shape
            return uuid.uuid4().hex[:9]
        return f"call_{uuid.uuid4().hex[:24]}"

    def _form(self) -> StructuredOutputsParams | None:
        if self._choice == "named":
            function = next(x for x in self._functions if x.name == self._named)
            return StructuredOutputsParams(json=chat_structure.arguments_schema(function))
        if self._choice == "required":
            is_parallel = self._body.parallel_tool_calls is not False
            schema = chat_structure.calls_schema(self._functions, is_parallel)
            return StructuredOutputsParams(json=schema)
        return requested_structure(self._body)


def _with_allowed_tools(body: ChatRequest) -> ChatRequest:
    """The model is not shown the others."""
    if not isinstance(body.tool_choice, AllowedToolsChoice):
        return body
    allowed = body.tool_choice.allowed_tools
    by_name = dict(zip((x.name for x in _functions(body)), body.tools or (), strict=True))
    names = dict.fromkeys(tool.function.name for tool in allowed.tools)
    for name in names:
        _require_declared(name, by_name)
    tools = [by_name[name] for name in names]
    return body.model_copy(update={"tools": tools, "tool_choice": allowed.mode})


def _functions(body: ChatRequest) -> list[Function]:
    try:
        return [Tool.model_validate(tool).function for tool in body.tools or ()]
    except ValidationError:
        raise ApiError(400, "each tool must be a function with a name", "tools") from None


def _require_declared(name: str, declared: Container[str]) -> None:
    if name not in declared:
        raise ApiError(400, f"tool_choice names {name!r}, not in tools", "tool_choice")


def _settings_for(model: Model, settings: Settings) -> Settings:
    """Without its parser, gpt-oss would run all of its channels together."""
    if model.engine.info.family != "gpt_oss":
        return settings
    parsers: Any = {"reasoning_parser": "openai_gptoss", "tool_call_parser": "openai"}
    return replace(settings, enable_auto_tool_choice=True, **parsers)
