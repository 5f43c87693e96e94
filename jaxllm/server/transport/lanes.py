"""Worker threads by the size of a job, so that small jobs never wait behind large ones."""

import asyncio
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar

from jaxllm.runtime.threads import shared_gil
from jaxllm.server.settings import SMALL_BYTES

_T = TypeVar("_T")

_NUM_THREADS_UP_TO_BYTES = {2**12: 4, SMALL_BYTES: 8, 2**21: 8, math.inf: 2}


class Lanes:
    def __init__(self, max_threads: int = 8) -> None:
        self._pools = {
            limit: ThreadPoolExecutor(min(count, max_threads), "jaxllm-worker")
            for limit, count in _NUM_THREADS_UP_TO_BYTES.items()
        }

    async def run(self, num_bytes: int, job: Callable[..., _T], *arguments: Any) -> _T:
        pool = next(pool for limit, pool in self._pools.items() if num_bytes <= limit)
        if num_bytes > SMALL_BYTES:
            job = shared_gil()(job)
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(pool, partial(copy_context().run, job, *arguments))
