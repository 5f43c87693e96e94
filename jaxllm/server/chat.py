"""POST /v1/chat/completions."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from jaxllm.outputs import CompletionOutput, Logprob, RequestOutput
from jaxllm.server.chat_plan import ChatPlan
from jaxllm.server.generation import Job, Service, finite, prompt_logprobs_body
from jaxllm.server.protocol import ChatRequest
from jaxllm.text.parsers import Delta


async def chat(service: Service, body: ChatRequest) -> AsyncGenerator[Any, None]:
    job = Job(service, body, "chatcmpl")
    plan = ChatPlan(job.model, service.settings, body)
    writers: dict[int, _ChoiceWriter] = {}
    async with aclosing(job.run(1, plan.prepare)) as outputs:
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


def _prompt_extras(body: ChatRequest, output: RequestOutput) -> dict[str, Any]:
    extras: dict[str, Any] = {}
    if body.return_token_ids:
        extras["prompt_token_ids"] = output.prompt_token_ids
    if body.prompt_logprobs is not None:
        extras["prompt_logprobs"] = prompt_logprobs_body(output.prompt_logprobs)
    return extras


class _ChoiceWriter:
    """Turns one sample, whole or piece by piece, into choices."""

    def __init__(self, job: Job, body: ChatRequest, plan: ChatPlan) -> None:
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
