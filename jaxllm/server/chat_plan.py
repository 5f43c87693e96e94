"""How a chat request is prompted, constrained and parsed."""

import uuid
from collections.abc import Container
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from jaxllm.sampling_params import SamplingParams, StructuredOutputsParams
from jaxllm.server import chat_structure
from jaxllm.server.fleet import Model
from jaxllm.server.protocol import AllowedToolsChoice, ChatRequest, Function, Templated, Tool
from jaxllm.server.replies import ApiError
from jaxllm.server.sampling import requested_structure, sampling_params, truncated
from jaxllm.server.settings import Settings
from jaxllm.text.parsers import OutputParser, make_parser, needs_special_tokens


def render(model: Model, body: Templated, messages: Any, adds_special: bool) -> dict[str, Any]:
    variables: dict[str, Any] = {}
    if body.reasoning_effort:
        variables["reasoning_effort"] = body.reasoning_effort
    if body.reasoning_effort == "none":  # Qwen's and Nemotron's templates know only this switch
        variables["enable_thinking"] = False
    inputs = model.llm._inputs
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
    def __init__(self, model: Model, settings: Settings, body: ChatRequest) -> None:
        body, settings = _with_allowed_tools(body), _settings_for(model, settings)
        self._model, self._settings, self._body, self._prompt = model, settings, body, ""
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
        if body.echo:
            raise ApiError(400, "echo is supported only by /v1/completions", "echo")

    def prepare(self) -> tuple[list[Any], SamplingParams]:
        model, body, settings = self._model, self._body, self._settings
        prompt = render(model, body, body.messages, body.add_special_tokens)
        prompt["prompt_token_ids"] = truncated(prompt["prompt_token_ids"], body, model)
        self._prompt = prompt["prompt"]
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
            tokenizer = model.llm._inputs.require_tokenizer("chat")
            form = chat_structure.after_reasoning(form, settings, self._prompt, tokenizer)
        return [prompt], sampling_params(body, model, structured_outputs=form, **overrides)

    def make_parser(self) -> OutputParser:
        return make_parser(
            reasoning_parser=self._settings.reasoning_parser,
            tool_parser=self._settings.tool_call_parser,
            prompt=self._prompt,
            tools=self._body.tools or [],
            tool_choice=self._choice,
            named_tool=self._named,
        )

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
    if model.llm._model_type != "gpt_oss":
        return settings
    parsers: Any = {"reasoning_parser": "openai_gptoss", "tool_call_parser": "openai"}
    return replace(settings, enable_auto_tool_choice=True, **parsers)
