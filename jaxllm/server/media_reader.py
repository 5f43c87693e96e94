"""Reads a request that may have media, so that no other waits for its hosts or its decoding."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from jaxllm.engine.requests.inputs import InputProcessor
from jaxllm.media.fetching import Fetcher
from jaxllm.server.attachments import Attachments
from jaxllm.server.settings import MAX_DOWNLOADING_REQUESTS, MAX_MEDIA_BYTES, SMALL_BYTES
from jaxllm.server.transport.budget import Budget, Share
from jaxllm.server.transport.lanes import Lanes
from jaxllm.server.transport.replies import ApiError

_Read = TypeVar("_Read")
_T = TypeVar("_T")


class MediaReader:
    def __init__(self, readers: Lanes) -> None:
        self.budget = Budget("images and audio", MAX_MEDIA_BYTES)
        self._readers, self._decoders = readers, Lanes(max_threads=4)
        self._downloading = asyncio.Semaphore(MAX_DOWNLOADING_REQUESTS)

    async def run(
        self,
        inputs: InputProcessor,
        body_bytes: int,
        read: Callable[[Attachments], _Read],
        use: Callable[[_Read], _T],
    ) -> _T:
        """Both run on worker threads. What `read` attaches is downloaded between them."""
        attachments, share = Attachments(inputs), Share(self.budget)

        def begin() -> Any:
            value = read(attachments)
            attachments.fit_limits()
            return value if attachments else use(value)

        result = await self._readers.run(body_bytes, begin)
        if not attachments:
            return result
        try:
            if urls := attachments.remote_urls():
                async with self._downloading:
                    downloads = await _download(inputs.media.fetcher, urls, share)
                attachments.fill(downloads)
                body_bytes += sum(map(len, downloads.values()))
            # A small file may hold many pixels.
            return await self._decoders.run(max(body_bytes, 2 * SMALL_BYTES), use, result)
        finally:
            share.resize(0)


async def _download(fetcher: Fetcher, urls: list[str], share: Share) -> dict[str, bytes]:
    loop = asyncio.get_running_loop()
    refusal: asyncio.Future[ApiError] = loop.create_future()

    def hold(num_bytes: int) -> None:
        try:
            if not refusal.done():
                share.resize(num_bytes)
        except ApiError as error:
            refusal.set_result(error)

    started = fetcher.start_download(urls, on_progress=lambda x: loop.call_soon_threadsafe(hold, x))
    download: asyncio.Future[Any] = asyncio.wrap_future(started)
    try:
        await asyncio.wait([download, refusal], return_when=asyncio.FIRST_COMPLETED)
        if refusal.done():
            raise refusal.result()
        return download.result()
    finally:
        download.cancel()
        refusal.cancel()
