"""POST /v1/chat/completions."""

import uuid
from collections.abc import AsyncGenerator, Container
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from jaxllm.outputs import CompletionOutput, Logprob, RequestOutput
from jaxllm.sampling_params import SamplingParams, StructuredOutputsParams
from jaxllm.server import chat_structure, generation
from jaxllm.server.fleet import Model
from jaxllm.server.generation import Job, Service, finite
from jaxllm.server.protocol import AllowedToolsChoice, ChatRequest, Function, Templated, Tool
from jaxllm.server.replies import ApiError
from jaxllm.server.settings import Settings
from jaxllm.text.parsers import Delta, OutputParser, make_parser, needs_special_tokens


async def chat(service: Service, body: ChatRequest) -> AsyncGenerator[Any, None]:
    body = _with_allowed_tools(body)
    job = Job(service, body, "chatcmpl")
    plan = _Plan(_settings_for(job.model, service.settings), body)
    writers: dict[int, _ChoiceWriter] = {}
    async with aclosing(job.run(1, lambda: plan.prepare(job.model))) as outputs:
        async for _, output in outputs:
            extras, choices = {} if writers else _prompt_extras(body, output), []
            for sample in output.outputs:
                if sample.index not in writers:
                    writers[sample.index] = _ChoiceWriter(job, body, plan)
                choices += await job.build(writers[sample.index].write, sample)
            for choice in choices if body.stream else ():
                yield job.envelope("chat.completion.chunk", [choice], is_last=False) | extras
                extras = {}
    if not body.stream:
        yield job.envelope("chat.completion", choices, is_last=True) | extras
    elif job.wants_usage_chunk:
        yield job.envelope("chat.completion.chunk", [], is_last=True)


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


def _prompt_extras(body: ChatRequest, output: RequestOutput) -> dict[str, Any]:
    extras: dict[str, Any] = {}
    if body.return_token_ids:
        extras["prompt_token_ids"] = output.prompt_token_ids
    if body.prompt_logprobs is not None:
        extras["prompt_logprobs"] = generation.prompt_logprobs_body(output.prompt_logprobs)
    return extras


class _Plan:
    """How a request is prompted, constrained and parsed."""

    def __init__(self, settings: Settings, body: ChatRequest) -> None:
        self._settings, self._body, self._prompt = settings, body, ""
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

    def prepare(self, model: Model) -> tuple[list[Any], SamplingParams]:
        body, settings = self._body, self._settings
        prompt = render(model, body, body.messages, body.add_special_tokens)
        prompt["prompt_token_ids"] = generation.truncated(prompt["prompt_token_ids"], body, model)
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
        return [prompt], generation.sampling_params(
            body, model, structured_outputs=form, **overrides
        )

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
        return generation.requested_structure(self._body)


class _ChoiceWriter:
    """Turns one sample, whole or piece by piece, into choices."""

    def __init__(self, job: Job, body: ChatRequest, plan: _Plan) -> None:
        self._job, self._body, self._plan, self._parser = job, body, plan, plan.make_parser()
        self._is_first, self._has_calls = True, False

    def write(self, sample: CompletionOutput) -> list[dict[str, Any]]:
        """Nothing while the parser holds text back, if there is nothing else to tell."""
        deltas = [
            self._parser.push(sample.text),
            *([self._parser.finish()] if sample.finished() else []),
        ]
        message = self._message(deltas)
        extras = self._job.choice_extras(sample)
        if self._has_calls and sample.finish_reason == "stop":
            extras["finish_reason"] = "tool_calls"
        logprobs = None
        if sample.logprobs is not None:
            logprobs = {"content": self._logprobs(sample), "refusal": None}
        if not (message or logprobs or any(extras.values())):
            return []
        key = "delta" if self._body.stream else "message"
        return [{"index": sample.index, key: message, "logprobs": logprobs} | extras]

    def _message(self, deltas: list[Delta]) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": ""} if self._is_first else {}
        self._is_first = False
        if content := "".join(delta.content for delta in deltas):
            message["content"] = content
        if reasoning := "".join(delta.reasoning for delta in deltas):
            # Clients written for older versions of vLLM read the second.
            message["reasoning"] = message["reasoning_content"] = reasoning
        if calls := self._calls(deltas):
            message["tool_calls"], self._has_calls = calls, True
        if not self._body.stream:
            message["refusal"] = None
            if not content and (calls or reasoning):
                message["content"] = None
        return message

    def _calls(self, deltas: list[Delta]) -> list[dict[str, Any]]:
        calls: dict[int, dict[str, Any]] = {}
        for part in (part for delta in deltas for part in delta.tool_calls):
            if part.index and self._body.parallel_tool_calls is False:
                continue
            start = {"index": part.index} if self._body.stream else {}
            call = calls.setdefault(part.index, {**start, "function": {"arguments": ""}})
            if part.name is not None:
                call |= {"id": self._plan.new_call_id(), "type": "function"}
                call["function"]["name"] = part.name
            call["function"]["arguments"] += part.arguments
        return list(calls.values())

    def _logprobs(self, sample: CompletionOutput) -> list[dict[str, Any]]:
        tokenizer = self._job.model.llm._inputs.require_tokenizer("chat")

        def entry(token_id: int, logprob: Logprob) -> dict[str, Any]:
            token, text = self._job.token_name(token_id, logprob), logprob.decoded_token
            data = (
                text.encode() if text and "\ufffd" not in text else tokenizer.token_bytes(token_id)
            )
            return {"token": token, "logprob": finite(logprob.logprob), "bytes": list(data)}

        entries = []
        for token_id, row in zip(sample.token_ids, sample.logprobs or (), strict=True):
            ranked = sorted(row.items(), key=lambda item: item[1].rank)
            top = [entry(*item) for item in ranked[: self._body.top_logprobs or 0]]
            entries.append(entry(token_id, row[token_id]) | {"top_logprobs": top})
        return entries
