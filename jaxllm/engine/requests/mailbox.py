"""Carries updates from the engine's thread to an event loop, waking it once for all of a step's."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any


class Mailbox:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._letters: deque[tuple[Callable[[Any], None], Any]] = deque()
        self._is_announced = False

    def post(self, receive: Callable[[Any], None], letter: Any) -> None:
        """`receive` is called on the loop."""
        self._letters.append((receive, letter))
        if not self._is_announced:
            self._is_announced = True
            with suppress(RuntimeError):  # the loop has closed
                self.loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._is_announced = False  # first, so that a letter posted meanwhile is not missed
        while self._letters:
            receive, letter = self._letters.popleft()
            receive(letter)
