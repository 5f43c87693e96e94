"""Notices a step that does not return, from a thread of its own."""

import math
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import copy_context

_MAX_TICK_S = 0.5


class Watchdog:
    def __init__(
        self, timeout_s: float, patience: Callable[[], float], on_stall: Callable[[], None]
    ) -> None:
        """`on_stall` runs at most once, and the step cannot end while it does.

        A timeout of 0 turns it off. `patience` gives the factor by which the work at hand stretches
        the timeout.
        """
        self._timeout_s, self._patience, self._on_stall = timeout_s, patience, on_stall
        self._elapsed_s: float | None = None  # None between steps
        self._lock, self._stopped = threading.RLock(), threading.Event()
        self._thread = threading.Thread(
            target=copy_context().run, args=(self._watch,), name="jaxllm-watchdog", daemon=True
        )
        if timeout_s:
            self._thread.start()

    @contextmanager
    def step(self) -> Iterator[None]:
        with self._lock:
            self._elapsed_s = 0.0
        try:
            yield
        finally:
            with self._lock:
                self._elapsed_s = None

    def give_up(self) -> None:
        """From any thread: the step that is running, if one is, cannot return."""
        with self._lock:
            if self._elapsed_s is not None:
                self._stall()

    def stop(self) -> None:
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join()

    def _watch(self) -> None:
        """Counts ticks instead of reading a clock, so that a suspended process has not stalled."""
        tick_s = min(_MAX_TICK_S, self._timeout_s / 10)
        while not self._stopped.wait(tick_s):
            with self._lock:
                if self._elapsed_s is None or (patience := self._patience()) == math.inf:
                    continue
                if self._elapsed_s >= self._timeout_s:
                    self._stall()
                    return
                self._elapsed_s += tick_s / patience

    def _stall(self) -> None:
        self._elapsed_s = None
        self._on_stall()


def format_stacks() -> str:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    return "\n".join(
        f"Thread {names.get(ident, ident)}:\n{''.join(traceback.format_stack(frame))}"
        for ident, frame in sys._current_frames().items()
    )
