"""The asyncio interface."""

import asyncio
import os
from collections.abc import AsyncGenerator, Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, Self

from jaxllm import _checks as check
from jaxllm._frontend.base import Frontend
from jaxllm._frontend.collector import OutputCollector
from jaxllm._frontend.inputs import Prompt
from jaxllm._frontend.mailbox import Mailbox
from jaxllm.engine.request import Request, Update
from jaxllm.errors import JaxLLMError
from jaxllm.outputs import RequestOutput, SleepReport
from jaxllm.sampling_params import RequestOutputKind, SamplingParams
from jaxllm.text.chat_template import Conversation


class AsyncLLM(Frontend):
    """The engine of `LLM`, with the same arguments, for use from an event loop."""

    def __init__(self, model: str | os.PathLike[str], **keywords: Any) -> None:
        super().__init__(model, **keywords)
        self._ids_by_name: dict[str, set[int]] = {}
        self._mailbox: Mailbox | None = None

    def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Streams one prompt's outputs, in the form that `sampling_params.output_kind` asks for.

        Cancelling the task, or closing the stream, aborts the request.
        """
        if not isinstance(request_id, str | None):
            check.refuse("request_id", "a string", request_id)
        [stream] = self._generate_all([prompt], sampling_params, request_id)
        return stream

    def chat(
        self,
        messages: Conversation,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        **template_options: Any,
    ) -> AsyncGenerator[RequestOutput, None]:
        """`generate` for one conversation. Takes the template keywords of `LLM.chat`."""
        if isinstance(messages, list | tuple) and messages and isinstance(messages[0], list):
            check.refuse("messages", "one conversation", messages)
        [prompt] = self._inputs.chat_prompts([messages], **template_options)
        return self.generate(prompt, sampling_params, request_id)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Ends the requests that have these ids now, with `finish_reason="abort"`."""
        names = request_id if isinstance(request_id, Iterable) else [request_id]
        names = [names] if isinstance(names, str) else names
        await self._call(
            "abort", [id_ for name in names for id_ in self._ids_by_name.get(name, ())]
        )

    async def sleep(self, level: int | None = None, mode: str = "abort") -> SleepReport:
        """See `LLM.sleep`."""
        return await asyncio.wrap_future(self._start_sleep(level, mode))

    async def wake_up(self, tags: str | Iterable[str] | None = None) -> SleepReport:
        return await asyncio.wrap_future(self._start_wake(tags))

    async def update_weights(self, weights: Any, *, weight_version: str | int | None = None) -> str:
        """See `LLM.update_weights`. Cancelling withdraws it, or waits for it if it has begun."""
        done = self._start_update(weights, weight_version)
        result = asyncio.wrap_future(done)
        try:
            return await asyncio.shield(result)
        except asyncio.CancelledError:
            if not done.cancel():
                await asyncio.wait([result])
            raise

    async def get_weight_version(self) -> str:
        return self._thread.engine.weight_version

    async def save_checkpoint(self, path: str | os.PathLike[str]) -> None:
        await asyncio.wrap_future(self._start_save(path))

    async def is_sleeping(self) -> bool:
        return self._thread.engine.is_sleeping

    async def warm_up(self) -> None:
        await asyncio.to_thread(self._warm_up)

    async def reset_prefix_cache(self) -> bool:
        await self._call("reset_prefix_cache")
        return True

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.close)

    def _generate_all(
        self,
        prompts: list[Prompt],
        params: SamplingParams | None,
        name: str | None,
        on_sent: Callable[[], None] = lambda: None,
        merges: bool = False,
    ) -> list[AsyncGenerator[RequestOutput, None]]:
        """A stream for each prompt, once all have passed their checks.

        With `merges`, an output may hold several tokens: when there are many streams, or when its
        reader has fallen behind.
        """
        if isinstance(params, list | tuple):
            check.refuse("sampling_params", "one SamplingParams", params)
        kind = getattr(params, "output_kind", None)
        requests = self._inputs.requests(prompts, params, kind is not RequestOutputKind.FINAL_ONLY)
        if merges:
            requests = [replace(x, is_paced=x.streams) for x in requests]
        return [self._run(x, str(x.id) if name is None else name, on_sent) for x in requests]

    async def _call(self, name: str, *arguments: Any) -> None:
        await asyncio.wrap_future(self._thread.call(name, *arguments))

    async def _run(
        self, request: Request, name: str, on_sent: Callable[[], None]
    ) -> AsyncGenerator[RequestOutput, None]:
        loop = asyncio.get_running_loop()
        inbox: asyncio.Queue[list[Update] | JaxLLMError] = asyncio.Queue()
        if self._mailbox is None or self._mailbox.loop is not loop:
            self._mailbox = Mailbox(loop)
        sink = partial(self._mailbox.post, inbox)
        collector = OutputCollector(request, name)
        wants_deltas = request.params.output_kind is RequestOutputKind.DELTA
        self._ids_by_name.setdefault(name, set()).add(request.id)
        try:
            added = self._thread.add([request], sink)
            on_sent()
            await asyncio.wrap_future(added)
            while not collector.is_finished:
                for updates in [await inbox.get(), *(_take_all(inbox) if request.is_paced else ())]:
                    if isinstance(updates, JaxLLMError):
                        raise updates
                    for update in updates:
                        collector.add(update)
                if request.streams or collector.is_finished:
                    yield collector.take_delta() if wants_deltas else collector.output()
        finally:
            self._ids_by_name[name].discard(request.id)
            if not self._ids_by_name[name]:
                del self._ids_by_name[name]
            if not collector.is_finished:
                self._thread.call("abort", [request.id])


def _take_all(inbox: asyncio.Queue[Any]) -> list[Any]:
    return [inbox.get_nowait() for _ in range(inbox.qsize())]
