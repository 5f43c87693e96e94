"""POST /v1/responses: a turn's blocks as a response's items, or as their events."""

import itertools
import time
import uuid
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from jaxllm.server.attachments import Attachments
from jaxllm.server.blocks import Block, BlockWriter
from jaxllm.server.chat_plan import render
from jaxllm.server.generation import Job, Service
from jaxllm.server.history import seal
from jaxllm.server.openai.responses.conversation import Conversation
from jaxllm.server.openai.responses.protocol import InputTokensRequest, ResponsesRequest
from jaxllm.server.openai.responses.store import Key, ResponseStore
from jaxllm.server.openai.responses.tools import CUSTOM_KEY, Origin
from jaxllm.server.transport.bodies import decode
from jaxllm.server.transport.encoding import encode_in_blocks
from jaxllm.server.transport.guard import Upload
from jaxllm.server.transport.replies import ApiError, Reply, as_api_error, cost_of_text
from jaxllm.server.turn import Finish, Turn

# For each type of item: how its id starts, what its events are called, and the key of its text.
_ITEMS = {
    "message": ("msg", "output_text", "text"),
    "reasoning": ("rs", "reasoning_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
}
# The fields that a response repeats, with their values if the request has none.
_REPEATED: dict[str, Any] = {
    **dict.fromkeys(("instructions", "max_output_tokens", "previous_response_id", "reasoning")),
    **dict.fromkeys(("temperature", "top_p")),
    "metadata": {},
    "parallel_tool_calls": True,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "truncation": "disabled",
}
_ERROR_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}


@dataclass
class Responses:
    """What the routes do."""

    _service: Service
    _store: ResponseStore

    async def create(self, body: ResponsesRequest, upload: Upload) -> AsyncGenerator[Reply, None]:
        model, id_ = self._service.fleet.find(body.model), f"resp_{uuid.uuid4().hex}"
        job = Job(self._service, upload, model, id_, bool(body.stream), body)
        conversation = Conversation(body)
        await self._fetch(conversation, upload)
        writer = _ResponseWriter(job, body, conversation, self._store, upload.num_bytes)
        async with aclosing(writer.replies(writer.turn)) as replies:
            async for reply in replies:
                yield reply

    async def count(self, body: InputTokensRequest, upload: Upload) -> dict[str, Any]:
        model, conversation = self._service.fleet.find(body.model), Conversation(body)
        await self._fetch(conversation, upload)
        num_tokens = await self._service.media.run(
            model.engine.inputs,
            upload.num_bytes,
            lambda attachments: conversation.chat(attachments)[0],
            lambda chat: len(render(model, chat)["prompt_token_ids"]),
        )
        return {"object": "response.input_tokens", "input_tokens": num_tokens}

    def retrieve(self, id_: str) -> str:
        if not (text := self._store.get(("body", id_))):
            raise ApiError(404, f"Response with id {id_!r:.200} not found")
        return text

    async def delete(self, id_: str) -> dict[str, Any]:
        text = self.retrieve(id_)
        for key in _keys(await self._service.readers.run(len(text), decode, text)):
            self._store.remove(key)
        return {"id": id_, "object": "response", "deleted": True}

    async def _fetch(self, conversation: Conversation, upload: Upload) -> None:
        """What a request refers to counts as part of its body."""
        size = await self._service.readers.run(upload.num_bytes, conversation.fetch, self._store)
        if size > (limit := self._service.max_body_bytes):
            raise ApiError(413, f"the request refers to more than {limit:,} stored bytes")
        upload.hold(upload.num_bytes + size)


def _keys(response: dict[str, Any]) -> list[Key]:
    items: list[Key] = [("item", item["id"]) for item in response["output"]]
    return [("body", response["id"]), ("conversation", response["id"]), *items]


class _ResponseWriter(BlockWriter):
    def __init__(
        self,
        job: Job,
        body: ResponsesRequest,
        conversation: Conversation,
        store: ResponseStore,
        request_bytes: int,
    ) -> None:
        super().__init__(job)
        self._body, self._conversation, self._store = body, conversation, store
        self._request_cost = cost_of_text(request_bytes)
        self._created, self._numbers = int(time.time()), itertools.count()
        self._is_stored = body.store is not False and bool(store.max_bytes)
        self._output: list[dict[str, Any]] = []
        self._all_items: list[dict[str, Any]] = []  # also the reasoning that is not shown

    @property
    def cost(self) -> int:
        return super().cost + self._request_cost  # a response repeats its request, and is stored

    def turn(self, attachments: Attachments) -> Turn:
        turn, body = self._conversation.turn(self._body, attachments), self._body
        given = {name: x for name in _REPEATED if (x := getattr(body, name)) is not None}
        given |= body.model_dump(include={"text", "reasoning"}, by_alias=True, exclude_none=True)
        self._repeated = _REPEATED | given
        try:
            for _ in encode_in_blocks([self._repeated, *self._conversation.items]):
                pass
        except ValueError:
            raise ApiError(400, "the body holds NaN or an infinity, which JSON lacks") from None
        return turn

    def begin(self) -> Iterator[Reply]:
        for name in ("created", "in_progress"):
            yield self._event(name, self._request_cost, response=self._response("in_progress"))

    def open(self, block: Block) -> Iterator[Reply]:
        self._origin = self._conversation.tools.origins.get(block.name, Origin(block.name))
        call = "custom_tool_call" if self._origin.is_custom else "function_call"
        self._type = {"text": "message", "reasoning": "reasoning", "call": call}[block.kind]
        self._item_id = f"{_ITEMS[self._type][0]}_{uuid.uuid4().hex}"
        self._is_shown = block.kind != "reasoning" or self._body.include_reasoning is not False
        if self._is_shown:
            item = self._item(block, None, "in_progress")
            yield self._event("output_item.added", 0, output_index=len(self._output), item=item)
            if block.kind != "call":
                yield self._in_item("content_part.added", "", part=self._part(""))

    def add(self, block: Block, text: str) -> Iterator[Reply]:
        if self._is_shown and not self._origin.is_custom:
            yield self._in_item(f"{_ITEMS[self._type][1]}.delta", text, delta=text)

    def close(self, block: Block, is_cut_off: bool) -> Iterator[Reply]:
        (_, stem, key), text = _ITEMS[self._type], block.text
        if self._origin.is_custom:
            value = (block.arguments() or {}).get(CUSTOM_KEY)
            text = value if isinstance(value, str) else text
            yield self._in_item(f"{stem}.delta", text, delta=text)
        item = self._item(block, text, "incomplete" if is_cut_off else "completed")
        self._all_items.append(item)
        if not self._is_shown:
            return
        name = {"name": self._origin.name} if self._type == "function_call" else {}
        yield self._in_item(f"{stem}.done", text, **{key: text}, **name)
        if block.kind != "call":
            yield self._in_item("content_part.done", text, part=self._part(text))
        cost = cost_of_text(len(text))
        yield self._event("output_item.done", cost, output_index=len(self._output), item=item)
        self._output.append(item)

    def end(self, finish: Finish) -> Iterator[Reply]:
        status = "incomplete" if finish.reason == "length" else "completed"
        self._whole = response = self._response(status) | {"usage": self._usage()}
        if status == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            response["completed_at"] = int(time.time())
        if self._is_stored:
            values = response, self._conversation.items + self._all_items, *self._output
            response["store"] = self._store.add(dict(zip(_keys(response), values, strict=True)))
        yield self._event(status, self.cost, response=response)

    def whole(self) -> Reply:
        return Reply(self._whole, self.cost)

    def fail(self, error: Exception) -> Iterator[Reply]:
        problem = as_api_error(error)
        code = _ERROR_CODES.get(problem.status, "server_error")
        details = {"code": code, "message": problem.message}
        yield self._event(
            "failed", self.cost, response=self._response("failed") | {"error": details}
        )
        # OpenAI's clients raise only for an event with an `error` field.
        event = {"type": "error", "sequence_number": next(self._numbers), "param": problem.param}
        yield Reply(event | details | problem.body())

    def _response(self, status: str) -> dict[str, Any]:
        head = {"id": self.job.id, "object": "response", "created_at": self._created}
        state = {"status": status, "output": list(self._output), "store": self._is_stored}
        absent = dict.fromkeys(("completed_at", "error", "incomplete_details", "usage"))
        return head | {"model": self.job.model_name} | state | absent | self._repeated

    def _usage(self) -> dict[str, Any]:
        job = self.job
        return {
            "input_tokens": job.num_prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": job.num_cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": job.num_generated,
            "output_tokens_details": {"reasoning_tokens": self.count_reasoning_tokens()},
            "total_tokens": job.num_prompt_tokens + job.num_generated,
        }

    def _item(self, block: Block, text: str | None, status: str) -> dict[str, Any]:
        """Without `text`, it is as it starts."""
        item: dict[str, Any] = {"id": self._item_id, "type": self._type, "status": status}
        if block.kind == "call":
            name, namespace, _ = self._origin
            item |= {"call_id": block.call_id, "name": name, _ITEMS[self._type][2]: text or ""}
            return item | {"namespace": namespace} if namespace else item
        item["content"] = [] if text is None else [self._part(text)]
        if block.kind == "text":
            return item | {"role": "assistant"}
        # Some clients send back no part of the reasoning but this one.
        if text and "reasoning.encrypted_content" in (self._body.include or ()):
            item["encrypted_content"] = seal(text)
        return item | {"summary": []}

    def _part(self, text: str) -> dict[str, Any]:
        if self._type == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}

    def _in_item(self, name: str, text: str, /, **fields: Any) -> Reply:
        """An event of the open item, which carries `text`."""
        fields |= {"item_id": self._item_id, "output_index": len(self._output)}
        if self._type in ("message", "reasoning"):
            fields["content_index"] = 0
        if name.startswith("output_text"):
            fields["logprobs"] = []
        return self._event(name, cost_of_text(len(text)), **fields)

    def _event(self, name: str, cost: int, /, **fields: Any) -> Reply:
        head = {"type": f"response.{name}", "sequence_number": next(self._numbers)}
        return Reply(head | fields, cost)
