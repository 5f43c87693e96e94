"""The asyncio interface."""

import asyncio
import os
from collections.abc import AsyncGenerator, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, Self
from weakref import WeakSet

import jaxllm._checks as check
from jaxllm._base_llm import BaseLLM
from jaxllm._reporting import logger
from jaxllm.engine.requests.delivery import AsyncSubmitter, OutputCollector, embedding_output
from jaxllm.engine.requests.inputs import check_priority
from jaxllm.engine.requests.preparation import Preparation, prepare_chat, prepare_prompt
from jaxllm.engine.requests.prompts import Prompt
from jaxllm.engine.requests.request import Request, SampleDelta
from jaxllm.errors import JaxLLMError
from jaxllm.lora_request import LoRARequest
from jaxllm.outputs import EmbeddingRequestOutput, RequestOutput, SleepReport
from jaxllm.pooling_params import PoolingParams
from jaxllm.runtime.threads import off_loop
from jaxllm.sampling_params import RequestOutputKind, SamplingParams
from jaxllm.text.chat_template import Conversation

_MAX_QUICK_LOGPROBS = 4096  # more are unpacked on a worker thread


class AsyncLLM(BaseLLM):
    """The engine of `LLM`, with the same arguments, for use from an event loop."""

    def __init__(self, model: str | os.PathLike[str], **keywords: Any) -> None:
        super().__init__(model, **keywords)
        self._ids_by_name: dict[str, set[int]] = {}
        self._is_aborted_early: dict[int, bool] = {}  # for requests that are being prepared
        self._pausing_tasks = WeakSet[Any]()
        self._submit = AsyncSubmitter(self._engine.submit)

    def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Streams one prompt's outputs, in the form that `sampling_params.output_kind` asks for.

        Cancelling the task, or closing the stream, aborts the request. A long text, a schema and an
        adapter's files are read on a worker thread, so their errors come at the first iteration.
        """
        _check_arguments(sampling_params, request_id)
        preparation = prepare_prompt(self._engine.inputs, prompt, sampling_params)
        return self._run(
            self._adapted(preparation, lora_request), request_id, check_priority(priority)
        )

    def chat(
        self,
        messages: Conversation,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        **template_options: Any,
    ) -> AsyncGenerator[RequestOutput, None]:
        """`generate` for one conversation. Takes the template keywords of `LLM.chat`."""
        if isinstance(messages, list | tuple) and messages and isinstance(messages[0], list):
            check.refuse("messages", "one conversation", messages)
        _check_arguments(sampling_params, request_id)
        preparation = prepare_chat(self._engine.inputs, messages, sampling_params, template_options)
        return self._run(
            self._adapted(preparation, lora_request), request_id, check_priority(priority)
        )

    async def embed(
        self,
        prompt: Prompt,
        pooling_params: PoolingParams | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
    ) -> EmbeddingRequestOutput:
        """`LLM.embed` for one prompt. Cancelling the task aborts the request."""
        prepare = self._engine.inputs.embedding_requests
        adapted = self._adapted(
            lambda: prepare([prompt], pooling_params, priority)[0], lora_request
        )
        request = adapted if isinstance(adapted, Request) else await off_loop(adapted)
        inbox: asyncio.Queue[list[SampleDelta] | JaxLLMError] = asyncio.Queue()
        try:
            await self._submit([request], inbox.put_nowait)
            self._warn_of_own_pause()
            deltas = await inbox.get()
        except asyncio.CancelledError:
            self._engine.abort([request.id])
            raise
        if isinstance(deltas, JaxLLMError):
            raise deltas
        return embedding_output(request, deltas[0], str(request.id))

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Ends the requests that have these ids now, with `finish_reason="abort"`."""
        names = request_id if isinstance(request_id, Iterable) else [request_id]
        names = [names] if isinstance(names, str) else names
        ids = [id_ for name in names for id_ in self._ids_by_name.get(name, ())]
        self._is_aborted_early |= {id_: True for id_ in ids if id_ in self._is_aborted_early}
        await asyncio.wrap_future(self._engine.abort(ids))

    async def add_lora(self, lora_request: LoRARequest, weights: Any = None) -> bool:
        """See `LLM.add_lora`. Cancelling waits for it, since it may be reading `weights`."""
        done = asyncio.ensure_future(off_loop(partial(self._add_lora, lora_request, weights)))
        try:
            return await asyncio.shield(done)
        except asyncio.CancelledError:
            await asyncio.wait([done])
            raise

    async def remove_lora(self, lora_id: int) -> bool:
        return await off_loop(partial(self._engine.adapters.remove, lora_id))

    async def list_loras(self) -> set[int]:
        return self._engine.adapters.ids()

    async def sleep(self, level: int | None = None, mode: str = "abort") -> SleepReport:
        """See `LLM.sleep`."""
        return await asyncio.wrap_future(self._engine.sleep(level, mode))

    async def wake_up(self, tags: str | Iterable[str] | None = None) -> SleepReport:
        return await asyncio.wrap_future(self._engine.wake_up(tags))

    async def pause_generation(self, *, mode: str = "abort", clear_cache: bool = True) -> None:
        """See `LLM.pause_generation`."""
        await asyncio.wrap_future(self._engine.pause(mode, clear_cache))
        self._pausing_tasks.add(asyncio.current_task())

    async def resume_generation(self) -> None:
        self._pausing_tasks.clear()
        await asyncio.wrap_future(self._engine.resume())

    async def is_paused(self) -> bool:
        return self._engine.snapshot().is_paused

    async def update_weights(self, weights: Any, *, weight_version: str | int | None = None) -> str:
        """See `LLM.update_weights`. Cancelling withdraws it, or waits for it if it has begun."""
        done = self._engine.update_weights(weights, weight_version)
        result = asyncio.wrap_future(done)
        try:
            return await asyncio.shield(result)
        except asyncio.CancelledError:
            if not done.cancel():
                await asyncio.wait([result])
            raise

    async def get_weight_version(self) -> str:
        return self._engine.snapshot().weight_version

    async def save_checkpoint(self, path: str | os.PathLike[str]) -> None:
        await asyncio.wrap_future(self._engine.save_checkpoint(path))

    async def is_sleeping(self) -> bool:
        return self._engine.snapshot().is_sleeping

    async def warm_up(self) -> None:
        await off_loop(self._engine.warm_up)

    async def reset_prefix_cache(self, reset_running_requests: bool = False) -> bool:
        await asyncio.wrap_future(self._reset_cache(reset_running_requests))
        return True

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await off_loop(self.close)

    def _adapted(self, request: Preparation, lora_request: Any) -> Preparation:
        """An adapter that is loaded is taken as it is now, whenever the request is submitted."""
        if lora_request is None:
            return request
        adapters = self._engine.adapters
        found = adapters.find(own := adapters.check(lora_request))

        def prepare() -> Request:
            plain = request if isinstance(request, Request) else request()
            return plain.with_adapter(found or adapters.load(own), own)

        return prepare() if found and isinstance(request, Request) else prepare

    def _warn_of_own_pause(self) -> None:
        if asyncio.current_task() in self._pausing_tasks:
            logger.warning("this call waits until another task calls resume_generation()")

    async def _run(
        self, request: Preparation, name: str | None, priority: int = 0
    ) -> AsyncGenerator[RequestOutput, None]:
        id_ = request.id if isinstance(request, Request) else self._engine.inputs.new_id()
        name, collector = str(id_) if name is None else name, None
        inbox: asyncio.Queue[list[SampleDelta] | JaxLLMError] = asyncio.Queue()
        self._ids_by_name.setdefault(name, set()).add(id_)
        try:
            if not isinstance(request, Request):
                self._is_aborted_early[id_] = False
                request = replace(await off_loop(request), id=id_)
            collector = OutputCollector(request, name)
            added = self._submit([replace(request, priority=priority)], inbox.put_nowait)
            if self._is_aborted_early.pop(id_, False):
                self._engine.abort([id_])
            await added
            wants_deltas = request.params.output_kind is RequestOutputKind.DELTA
            while not collector.is_finished:
                if self._pausing_tasks and inbox.empty():
                    self._warn_of_own_pause()
                if isinstance(deltas := await inbox.get(), JaxLLMError):
                    raise deltas
                if sum(map(collector.count_logprobs, deltas)) > _MAX_QUICK_LOGPROBS:
                    await off_loop(partial(list, map(collector.add, deltas)))
                else:
                    for delta in deltas:
                        collector.add(delta)
                if request.streams or collector.is_finished:
                    yield collector.take_delta() if wants_deltas else collector.output()
        finally:
            self._is_aborted_early.pop(id_, None)
            self._ids_by_name[name].discard(id_)
            if not self._ids_by_name[name]:
                del self._ids_by_name[name]
            if collector and not collector.is_finished:
                self._engine.abort([id_])


def _check_arguments(params: Any, request_id: Any) -> None:
    if not isinstance(request_id, str | None):
        check.refuse("request_id", "a string", request_id)
    if isinstance(params, list | tuple):
        check.refuse("sampling_params", "one SamplingParams", params)
