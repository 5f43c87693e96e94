"""Takes the engine's deltas for one HTTP request as they come, however slowly its client reads."""

import asyncio
from collections.abc import Callable

from jaxllm.engine.requests.logprobs import PackedLogprobs
from jaxllm.engine.requests.request import Request, SampleDelta
from jaxllm.errors import JaxLLMError
from jaxllm.server.transport.budget import Share
from jaxllm.server.transport.replies import ApiError

BYTES_PER_LOGPROB = 8
_BYTES_PER_TOKEN = 48


class Inbox:
    """Holds one delta for each sample, into which its later ones are merged."""

    def __init__(self, requests: list[Request], share: Share, on_end: Callable[[], None]) -> None:
        """`on_end` is called when the engine is done, or its further work would be in vain."""
        self._share, self._on_end = share, on_end
        self._unread: dict[tuple[int, int], SampleDelta] = {}
        self._arrived = asyncio.Event()
        self._error: Exception | None = None
        self.num_unfinished = sum(request.params.n for request in requests)
        self.prompt_logprobs: dict[int, PackedLogprobs] = {}
        # Any sample may be the first to have a token, but only sample 0 scores the prompt.
        self._unscored = {x.id for x in requests if x.params.prompt_logprobs is not None}
        self._streams = requests[0].streams
        self._held_bytes = self._unread_bytes = self._taken_bytes = 0

    def receive(self, deltas: list[SampleDelta] | JaxLLMError) -> None:
        if self._error:
            return
        try:
            if isinstance(deltas, JaxLLMError):
                raise deltas
            for delta in deltas:
                self._add(delta)
            self._share.resize(self._held_bytes)
        except (ApiError, JaxLLMError) as error:
            self._error = error
            self._unread.clear()
        if self._error or not self.num_unfinished:
            self._on_end()
        elif not self._streams:
            return
        self._arrived.set()

    async def take(self) -> list[SampleDelta]:
        """Waits for some, or for all if they are not streamed. Nothing after the last."""
        self._held_bytes -= self._taken_bytes  # they have been sent
        self._taken_bytes = 0
        while self.num_unfinished or self._unread or self._error:
            await self._arrived.wait()
            self._arrived.clear()
            if self._error:
                raise self._error
            if ready := [key for key in self._unread if key[0] not in self._unscored]:
                self._taken_bytes, self._unread_bytes = self._unread_bytes, 0
                return list(map(self._unread.pop, ready))
        return []

    def _add(self, delta: SampleDelta) -> None:
        sample, logprobs = delta.output, delta.logprobs
        self.num_unfinished -= sample.finished()
        if delta.error and sample.finish_reason == "error":
            raise delta.error
        size = _BYTES_PER_TOKEN * len(sample.token_ids) + len(sample.text)
        size += BYTES_PER_LOGPROB * logprobs.num_entries if logprobs else 0
        size += 0 if delta.embedding is None else delta.embedding.nbytes
        size += 0 if sample.routed_experts is None else sample.routed_experts.nbytes
        self._held_bytes, self._unread_bytes = self._held_bytes + size, self._unread_bytes + size
        if delta.prompt_logprobs is not None and delta.request_id in self._unscored:
            self._unscored.remove(delta.request_id)
            self.prompt_logprobs[delta.request_id] = delta.prompt_logprobs
            self._held_bytes += BYTES_PER_LOGPROB * delta.prompt_logprobs.num_entries
        if earlier := self._unread.get(key := (delta.request_id, sample.index)):
            earlier.output.token_ids += sample.token_ids
            sample.token_ids = earlier.output.token_ids
            sample.text = earlier.output.text + sample.text
            if earlier.logprobs is not None and logprobs is not None:
                earlier.logprobs.extend(logprobs)
                delta.logprobs = earlier.logprobs
        self._unread[key] = delta
