"""Worker threads by the size of a job, so that small jobs never wait behind large ones."""

import asyncio
import math
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar

from jaxllm.server.settings import SMALL_BYTES

_T = TypeVar("_T")

_NUM_THREADS_UP_TO_BYTES = {2**12: 4, SMALL_BYTES: 8, 2**21: 8, math.inf: 2}
_BRISK_SWITCH_S = 2e-4


class Lanes:
    def __init__(self, max_threads: int = 8) -> None:
        self._pools = {
            limit: ThreadPoolExecutor(min(count, max_threads), "jaxllm-worker")
            for limit, count in _NUM_THREADS_UP_TO_BYTES.items()
        }

    async def run(self, num_bytes: int, job: Callable[..., _T], *arguments: Any) -> _T:
        pool = next(pool for limit, pool in self._pools.items() if num_bytes <= limit)
        if num_bytes > SMALL_BYTES:
            job = _GIL.shared()(job)
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(pool, partial(copy_context().run, job, *arguments))


class _Gil:
    """A step takes the GIL many times, and a busy thread keeps it for 5 ms at each by default."""

    def __init__(self) -> None:
        self._lock, self._num_busy, self._usual_s = threading.Lock(), 0, 0.0

    @contextmanager
    def shared(self) -> Iterator[None]:
        with self._lock:
            self._num_busy += 1
            if self._num_busy == 1:
                self._usual_s = sys.getswitchinterval()
                sys.setswitchinterval(_BRISK_SWITCH_S)
        try:
            yield
        finally:
            with self._lock:
                self._num_busy -= 1
                if not self._num_busy:
                    sys.setswitchinterval(self._usual_s)


_GIL = _Gil()
