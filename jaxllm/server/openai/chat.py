"""POST /v1/chat/completions: its body as a `Turn`, and the turn's events as choices."""

from collections.abc import AsyncGenerator, Iterator
from functools import partial
from typing import Any

from pydantic import ValidationError

from jaxllm.engine.requests.logprobs import PackedLogprobs
from jaxllm.outputs import Logprob
from jaxllm.server.attachments import Attachments
from jaxllm.server.chat_plan import ChatPlan, require_declared
from jaxllm.server.generation import InTwoSteps, Part, Service
from jaxllm.server.openai import unsupported_fields as unsupported
from jaxllm.server.openai.job import OpenAIJob, finite
from jaxllm.server.openai.protocol import AllowedToolsChoice, ChatRequest, Templated, Tool
from jaxllm.server.openai.sampling import kept_tokens, requested_structure, sampling_fields
from jaxllm.server.request_fields import refuse_fields
from jaxllm.server.transport.guard import Upload
from jaxllm.server.transport.replies import ApiError, Reply
from jaxllm.server.turn import Call, Chat, Reasoning, Text, Turn
from jaxllm.text.tool_fitting import check_count


def chat(service: Service, body: ChatRequest, upload: Upload) -> AsyncGenerator[Reply, None]:
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    job = OpenAIJob(service, body, upload, "chatcmpl", kind)
    plan = ChatPlan(job.model, is_automatic=False)
    prepare = InTwoSteps(partial(_turn, job, body, plan), plan.prepare)
    return job.replies(body.n or 1, prepare, partial(_choice, job, body, plan), tells_prompt=True)


def chat_of(
    body: Templated, messages: Any, tools: Any, add_special_tokens: bool, attachments: Attachments
) -> Chat:
    refuse_fields(body, unsupported.FOR_TEMPLATES)
    return Chat(
        attachments.in_messages(messages),
        tools or [],
        reasoning_effort=body.reasoning_effort,
        template_variables=body.chat_template_kwargs,
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
        add_special_tokens=add_special_tokens,
        mm_processor_kwargs=body.mm_processor_kwargs,
    )


def _turn(job: OpenAIJob, body: ChatRequest, plan: ChatPlan, attachments: Attachments) -> Turn:
    tools, choice = _tools(body)
    if body.echo:
        raise ApiError(400, "echo is supported only by /v1/completions", "echo")
    if plan.reasoning_format:
        refuse_fields(body, unsupported.WITH_REASONING)
    chat = chat_of(body, body.messages, tools, body.add_special_tokens, attachments)
    kept = kept_tokens(body, job.model)
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs=true", "top_logprobs")
    form = requested_structure(body) if choice in ("none", "auto") else None
    limit = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    logprobs = (body.top_logprobs or 0) if body.logprobs else None
    sampling = sampling_fields(body, logprobs) | {"max_tokens": limit}
    named = choice.function.name if isinstance(choice, Tool) else None
    is_parallel = body.parallel_tool_calls is not False
    return Turn(chat, sampling, "named" if named else choice, named, is_parallel, form, kept)


def _tools(body: ChatRequest) -> tuple[list[dict[str, Any]], Any]:
    """Those that the model is shown, and the choice among them."""
    check_count(tools := body.tools or [])
    try:
        by_name = {Tool.model_validate(tool).function.name: tool for tool in tools}
    except ValidationError:
        raise ApiError(400, "each tool must be a function with a name", "tools") from None
    if not isinstance(body.tool_choice, AllowedToolsChoice):
        return tools, body.tool_choice or ("auto" if tools else "none")
    allowed = body.tool_choice.allowed_tools
    names = dict.fromkeys(tool.function.name for tool in allowed.tools)
    for name in names:
        require_declared(name, by_name)
    return [by_name[name] for name in names], allowed.mode


def _choice(job: OpenAIJob, body: ChatRequest, plan: ChatPlan, part: Part) -> dict[str, Any]:
    """For a sample or a piece of one. Empty if the parser holds back all that is new."""
    extras, content, reasoning = job.choice_extras(part.sample), "", ""
    calls: dict[int, dict[str, Any]] = {}
    for event in plan.events(part.sample):
        if isinstance(event, Text):
            content += event.text
        elif isinstance(event, Reasoning):
            reasoning += "" if body.include_reasoning is False else event.text
        elif isinstance(event, Call):
            _add_call(calls, event, job.streams)
        elif event.reason == "calls":
            extras["finish_reason"] = "tool_calls"
    message: dict[str, Any] = {"role": "assistant", "content": ""} if part.is_first else {}
    if content:
        message["content"] = content
    if reasoning:  # clients written for older versions of vLLM read the second
        message["reasoning"] = message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = list(calls.values())
    if not body.stream:
        message["refusal"] = None
        if not content and (calls or reasoning):
            message["content"] = None
    logprobs = None
    if part.logprobs is not None:
        gives_all = body.logprob_token_ids or body.top_logprobs == -1
        num_top = None if gives_all else body.top_logprobs or 0
        logprobs = {"content": _logprobs(job, part.logprobs, num_top), "refusal": None}
    if not (message or logprobs or any(extras.values())):
        return {}
    key = "delta" if body.stream else "message"
    return {"index": part.sample.index, key: message, "logprobs": logprobs} | extras


def _add_call(calls: dict[int, dict[str, Any]], piece: Call, streams: bool) -> None:
    start = {"index": piece.number} if streams else {}
    call = calls.setdefault(piece.number, {**start, "function": {"arguments": ""}})
    if piece.id:
        call |= {"id": piece.id, "type": "function"}
        call["function"]["name"] = piece.name
    call["function"]["arguments"] += piece.arguments


def _logprobs(job: OpenAIJob, rows: PackedLogprobs, num_top: int | None) -> Iterator[Any]:
    """With a `num_top` of None, it gives all of a row."""
    tokenizer = job.model.engine.inputs.require_tokenizer("chat")

    def entry(token_id: int, logprob: Logprob) -> dict[str, Any]:
        token, text = job.token_name(token_id, logprob), logprob.decoded_token
        data = text.encode() if text and "\ufffd" not in text else tokenizer.token_bytes(token_id)
        return {"token": token, "logprob": finite(logprob.logprob), "bytes": list(data)}

    for row in rows:
        ranked = sorted(row.items(), key=lambda item: item[1].rank)
        top = [entry(*item) for item in ranked[:num_top]]
        yield entry(*next(iter(row.items()))) | {"top_logprobs": top}
