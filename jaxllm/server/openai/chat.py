"""POST /v1/chat/completions."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, closing
from typing import Any

from jaxllm.engine.requests.logprobs import PackedLogprobs
from jaxllm.outputs import Logprob
from jaxllm.server.generation import Job, Part, PromptView, Service, finite
from jaxllm.server.openai.chat_plan import ChatPlan
from jaxllm.server.openai.protocol import ChatRequest
from jaxllm.server.transport.encoding import Each
from jaxllm.server.transport.guard import Upload
from jaxllm.server.transport.replies import Reply
from jaxllm.text.parsers.output import Delta

_CHUNK = "chat.completion.chunk"


async def chat(service: Service, body: ChatRequest, upload: Upload) -> AsyncGenerator[Reply, None]:
    job = Job(service, body, upload, "chatcmpl")
    plan = ChatPlan(job.model, service.settings, body)
    writers: dict[int, _ChoiceWriter] = {}

    def write(part: Part) -> list[dict[str, Any]]:
        writer = writers.pop(part.sample.index, None) or _ChoiceWriter(job, body, plan)
        if not part.sample.finished():
            writers[part.sample.index] = writer
        return writer.write(part)

    with closing(job):
        async with aclosing(job.run(1, plan.prepare)) as parts:
            if not body.stream:
                whole = [part async for part in parts]
                choices = Each(choice for part in whole for choice in write(part))
                reply = job.envelope("chat.completion", choices, is_last=True)
                cost = sum(part.cost for part in whole)
                yield Reply(reply | _prompt_extras(body, whole[0].prompt), cost)
                return
            is_first = True
            async for part in parts:
                for choice in await job.build(write, part):
                    extras, is_first = _prompt_extras(body, part.prompt) if is_first else {}, False
                    yield Reply(job.envelope(_CHUNK, [choice], is_last=False) | extras, part.cost)
        if job.wants_usage_chunk:
            yield Reply(job.envelope(_CHUNK, [], is_last=True))


def _prompt_extras(body: ChatRequest, prompt: PromptView) -> dict[str, Any]:
    extras: dict[str, Any] = {}
    if body.return_token_ids:
        extras["prompt_token_ids"] = prompt.token_ids
    if body.prompt_logprobs is not None:
        extras["prompt_logprobs"] = prompt.logprobs_body()
    return extras


class _ChoiceWriter:
    """Turns one sample, whole or piece by piece, into choices."""

    def __init__(self, job: Job, body: ChatRequest, plan: ChatPlan) -> None:
        self._job, self._body, self._plan, self._parser = job, body, plan, plan.make_parser()
        self._is_first, self._has_calls = True, False

    def write(self, part: Part) -> list[dict[str, Any]]:
        """Nothing while the parser holds text back, if there is nothing else to tell."""
        sample = part.sample
        deltas = [
            self._parser.push(sample.text),
            *([self._parser.finish()] if sample.finished() else []),
        ]
        message = self._message(deltas)
        extras = self._job.choice_extras(sample)
        if self._has_calls and sample.finish_reason == "stop":
            extras["finish_reason"] = "tool_calls"
        logprobs = None
        if part.logprobs is not None:
            logprobs = {"content": self._logprobs(part.logprobs), "refusal": None}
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

    def _logprobs(self, rows: PackedLogprobs) -> Iterator[dict[str, Any]]:
        tokenizer = self._job.model.engine.inputs.require_tokenizer("chat")

        def entry(token_id: int, logprob: Logprob) -> dict[str, Any]:
            token, text = self._job.token_name(token_id, logprob), logprob.decoded_token
            data = (
                text.encode() if text and "\ufffd" not in text else tokenizer.token_bytes(token_id)
            )
            return {"token": token, "logprob": finite(logprob.logprob), "bytes": list(data)}

        for row in rows:
            ranked = sorted(row.items(), key=lambda item: item[1].rank)
            top = [entry(*item) for item in ranked[: self._body.top_logprobs or 0]]
            yield entry(*next(iter(row.items()))) | {"top_logprobs": top}
