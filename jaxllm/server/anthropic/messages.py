"""POST /v1/messages: a turn's blocks as a message, or as its events."""

import time
import uuid
from collections.abc import AsyncGenerator, Iterator
from functools import partial
from typing import Any

from jaxllm.server.anthropic.conversation import chat_of, turn_of
from jaxllm.server.anthropic.protocol import CountTokensRequest, MessagesRequest
from jaxllm.server.blocks import Block, BlockWriter
from jaxllm.server.chat_plan import render
from jaxllm.server.generation import Job, Service
from jaxllm.server.history import seal
from jaxllm.server.transport.encoding import encode
from jaxllm.server.transport.guard import Upload
from jaxllm.server.transport.replies import Reply, cost_of_text
from jaxllm.server.turn import Finish

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "calls": "tool_use"}
_PING_INTERVAL_S = 5.0


def create_message(
    service: Service, body: MessagesRequest, upload: Upload
) -> AsyncGenerator[Reply, None]:
    model, id_ = service.fleet.find(body.model), f"msg_{uuid.uuid4().hex}"
    job = Job(service, upload, model, id_, bool(body.stream), body)
    return _MessageWriter(job, body).replies(partial(turn_of, body))


async def count_input(
    service: Service, body: CountTokensRequest, upload: Upload
) -> AsyncGenerator[Reply, None]:
    model = service.fleet.find(body.model)
    yield await service.media.run(
        model.engine.inputs,
        upload.num_bytes,
        partial(chat_of, body),
        lambda chat: Reply({"input_tokens": len(render(model, chat)["prompt_token_ids"])}),
    )


class _MessageWriter(BlockWriter):
    """A call's input is sent once it is whole and known to be valid, unless its tool is eager."""

    def __init__(self, job: Job, body: MessagesRequest) -> None:
        super().__init__(job)
        self._body, self._content = body, list[dict[str, Any]]()
        thinking = body.thinking
        is_disabled = thinking is not None and thinking.type == "disabled"
        self._drops_thinking = is_disabled or body.include_reasoning is False
        self._omits_thinking = thinking is not None and thinking.display == "omitted"
        self._ending: dict[str, Any] = {"stop_reason": None, "stop_sequence": None}
        self._last_event = time.monotonic()

    def begin(self) -> Iterator[Reply]:
        tools = self._body.tools or ()
        self._eager_tools = {str(x.get("name")) for x in tools if x.get("eager_input_streaming")}
        self._usage = self._count()
        yield self._event("message_start", message=self._message([]))

    def open(self, block: Block) -> Iterator[Reply]:
        if not self._is_dropped(block):
            empty = _content_block(block, "", {})
            yield self._event("content_block_start", index=len(self._content), content_block=empty)

    def add(self, block: Block, text: str) -> Iterator[Reply]:
        if block.kind == "text":
            yield self._delta("text_delta", "text", text)
        elif block.kind == "reasoning" and not (self._drops_thinking or self._omits_thinking):
            yield self._delta("thinking_delta", "thinking", text)
        elif block.name in self._eager_tools:
            yield self._delta("input_json_delta", "partial_json", text)
        elif time.monotonic() - self._last_event > _PING_INTERVAL_S:
            yield self._event("ping")

    def close(self, block: Block, is_cut_off: bool) -> Iterator[Reply]:
        if self._is_dropped(block):
            return
        arguments = block.arguments() if block.kind == "call" else {}
        given = {"invalid_json": block.text} if arguments is None else arguments
        whole = _content_block(block, block.text, given)
        if block.kind == "call" and block.name not in self._eager_tools:
            text = encode(given) if arguments is None else block.text
            yield self._delta("input_json_delta", "partial_json", text)
        if block.kind == "reasoning":  # clients drop a block that has no signature
            whole["signature"] = seal(block.text if self._omits_thinking else "")
            whole["thinking"] = "" if self._omits_thinking else block.text
            yield self._delta("signature_delta", "signature", whole["signature"])
        yield self._event("content_block_stop", index=len(self._content))
        self._content.append(whole)

    def end(self, finish: Finish) -> Iterator[Reply]:
        matched = finish.stop_string if finish.reason == "stop" else None
        reason = "stop_sequence" if matched else _STOP_REASONS[finish.reason]
        self._ending = {"stop_reason": reason, "stop_sequence": matched}
        details = {"thinking_tokens": self.count_reasoning_tokens()}
        self._usage = self._count() | {"output_tokens_details": details}
        yield self._event("message_delta", delta=self._ending, usage=self._usage)
        yield self._event("message_stop")

    def whole(self) -> Reply:
        return Reply(self._message(self._content), self.cost)

    def _message(self, content: list[dict[str, Any]]) -> dict[str, Any]:
        head = {"id": self.job.id, "type": "message", "role": "assistant"}
        body = {"model": self.job.model_name, "content": content, "usage": self._usage}
        return head | body | self._ending

    def _count(self) -> dict[str, Any]:
        job = self.job
        return {
            "input_tokens": job.num_prompt_tokens - job.num_cached_tokens,
            "cache_read_input_tokens": job.num_cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": job.num_generated,
        }

    def _is_dropped(self, block: Block) -> bool:
        return block.kind == "reasoning" and self._drops_thinking

    def _delta(self, kind: str, key: str, text: str) -> Reply:
        delta = {"type": kind, key: text}
        event = self._event("content_block_delta", index=len(self._content), delta=delta)
        return event._replace(cost=cost_of_text(len(text)))

    def _event(self, kind: str, **fields: Any) -> Reply:
        self._last_event = time.monotonic()
        return Reply({"type": kind, **fields})


def _content_block(block: Block, text: str, arguments: dict[str, Any]) -> dict[str, Any]:
    if block.kind == "call":
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    return {"type": "text", "text": text}
