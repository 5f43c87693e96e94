"""A turn's reply as a row of blocks, each reasoning, text or a call, which open and close in turn.

Responses and Anthropic's messages both have this shape. A whole reply is what the same events
leave behind, so it cannot differ from the streamed one.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from jaxllm.server.attachments import Attachments
from jaxllm.server.chat_plan import ChatPlan
from jaxllm.server.generation import InTwoSteps, Job, Part
from jaxllm.server.settings import MAX_JSON_DEPTH
from jaxllm.server.transport.bodies import measure
from jaxllm.server.transport.replies import Reply, cost_of_text
from jaxllm.server.turn import Call, Finish, Reasoning, Text, Turn

_DEPTH_AROUND_ARGUMENTS = 8  # in the request that will bring them back


@dataclass
class Block:
    kind: Literal["reasoning", "text", "call"]
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)

    @cached_property
    def text(self) -> str:
        """Once it is closed. A call's is its arguments."""
        return "".join(self.pieces)

    def arguments(self) -> dict[str, Any] | None:
        """None unless they are an object that JSON can carry there and back."""
        if measure(self.text).depth > MAX_JSON_DEPTH - _DEPTH_AROUND_ARGUMENTS:
            return None
        try:
            json.dumps(value := json.loads(self.text), allow_nan=False)
        except ValueError:
            return None
        return value if isinstance(value, dict) else None


class BlockWriter(ABC):
    """A protocol's half. Its methods give the events of a stream."""

    def __init__(self, job: Job) -> None:
        self.job, self._plan = job, ChatPlan(job.model, is_automatic=True)
        self._block: Block | None = None
        self._thoughts: list[Block] = []
        self._num_characters = 0

    @abstractmethod
    def begin(self) -> Iterator[Reply]: ...

    @abstractmethod
    def open(self, block: Block) -> Iterator[Reply]: ...

    @abstractmethod
    def add(self, block: Block, text: str) -> Iterator[Reply]: ...

    @abstractmethod
    def close(self, block: Block, is_cut_off: bool) -> Iterator[Reply]: ...

    @abstractmethod
    def end(self, finish: Finish) -> Iterator[Reply]: ...

    @abstractmethod
    def whole(self) -> Reply:
        """After `end`."""

    def fail(self, error: Exception) -> Iterator[Reply]:
        """In a stream that has begun. What it raises becomes the protocol's plain error event."""
        raise error

    @property
    def cost(self) -> int:
        """Of writing all of the reply so far."""
        return cost_of_text(self._num_characters)

    def count_reasoning_tokens(self) -> int:
        """Those of its text, without the tags."""
        tokenizer = self.job.model.engine.inputs.require_tokenizer("chat")
        text = "".join(block.text for block in self._thoughts)
        return min(len(tokenizer.encode(text, False)), self.job.num_generated)

    async def replies(
        self, make_turn: Callable[[Attachments], Turn]
    ) -> AsyncGenerator[Reply, None]:
        """`make_turn` runs on a worker thread."""
        job, has_begun = self.job, False
        with closing(job):
            try:
                async with aclosing(job.run(1, InTwoSteps(make_turn, self._plan.prepare))) as parts:
                    async for part in parts:
                        cost = part.cost + self.cost * part.sample.finished()
                        events = await job.build(self._write, replace(part, cost=cost))
                        for event in events if job.streams else [self.whole()]:
                            has_begun = True
                            yield event
            except Exception as error:
                if not has_begun:
                    raise
                for event in self.fail(error):
                    yield event

    def _write(self, part: Part) -> list[Reply]:
        if part.sample.finish_reason == "abort":
            raise self.job.aborted()
        self._num_characters += len(part.sample.text)
        written = list(self.begin()) if part.is_first else []
        for event in self._plan.events(part.sample):
            if isinstance(event, Finish):
                if self._block:
                    written += self.close(self._block, is_cut_off=event.reason == "length")
                written += self.end(event)
            else:
                written += self._continue(event)
        return written

    def _continue(self, event: Reasoning | Text | Call) -> Iterator[Reply]:
        if isinstance(event, Call):
            block, text = Block("call", event.id or "", event.name or ""), event.arguments
        else:
            block, text = Block("text" if isinstance(event, Text) else "reasoning"), event.text
        if not self._block or block.kind != self._block.kind or block.call_id:
            if self._block:
                yield from self.close(self._block, is_cut_off=False)
            self._block = block
            self._thoughts += [block] * (block.kind == "reasoning")
            yield from self.open(block)
        if text:
            self._block.pieces.append(text)
            yield from self.add(self._block, text)
