"""Drops connections that never finish a request's head, or that stop reading their reply."""

import asyncio
from collections.abc import Callable

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from jaxllm.server.settings import MAX_HEAD_BYTES, READ_TIMEOUT_S, WRITE_TIMEOUT_S

_MAX_PIPELINED = 64


class Connection(HttpToolsProtocol):
    """uvicorn's only deadline is for an idle connection, and one byte cancels it."""

    _head_timer: asyncio.TimerHandle | None = None
    _write_timer: asyncio.TimerHandle | None = None
    _num_unanswered = 0
    _head_bytes = 0  # since the last byte of a body. Its trailers count, which are kept too

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_head(READ_TIMEOUT_S)

    def connection_lost(self, exc: Exception | None) -> None:
        _cancel(self._head_timer)
        _cancel(self._write_timer)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        # In slices, since the parser does not say how much of one was a head.
        for start in range(0, len(data), MAX_HEAD_BYTES):
            piece = data[start : start + MAX_HEAD_BYTES]
            self._head_bytes += len(piece)
            super().data_received(piece)
            if self._num_unanswered > _MAX_PIPELINED:
                self.transport.abort()
            elif self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
                self.send_400_response(f"The headers are larger than {MAX_HEAD_BYTES:,} bytes.")
            if self.transport.is_closing():
                return

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._expect_head(READ_TIMEOUT_S)

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        _cancel(self._head_timer)
        self._num_unanswered, self._head_bytes = self._num_unanswered + 1, 0

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._num_unanswered -= 1
        # It also ends a body that nobody asked for, and a close that waits for its reader.
        self._expect_head(self.timeout_keep_alive + READ_TIMEOUT_S)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._expect_reading()

    def resume_writing(self) -> None:
        _cancel(self._write_timer)
        super().resume_writing()

    def _expect_head(self, seconds: float) -> None:
        if not self._num_unanswered:
            self._head_timer = self._restart(self._head_timer, seconds, self.transport.abort)

    def _expect_reading(self) -> None:
        unsent = self.transport.get_write_buffer_size()

        def check() -> None:
            has_read = self.transport.get_write_buffer_size() < unsent
            self._expect_reading() if has_read else self.transport.abort()

        self._write_timer = self._restart(self._write_timer, WRITE_TIMEOUT_S, check)

    def _restart(
        self, timer: asyncio.TimerHandle | None, seconds: float, action: Callable[[], None]
    ) -> asyncio.TimerHandle:
        _cancel(timer)
        return self.loop.call_later(seconds, action)


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer:
        timer.cancel()
