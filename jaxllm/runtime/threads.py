"""Worker threads that still work while Python shuts down, and an exit that waits for none."""

import asyncio
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from typing import NoReturn, Self, TypeVar

_T = TypeVar("_T")


class Workers:
    """Leaving the `with` block drops the jobs that have not begun, and waits for the rest."""

    def __init__(self, max_threads: int) -> None:
        self._threads = ThreadPoolExecutor(min(os.cpu_count() or 1, max_threads))

    def start(self, job: Callable[[], _T]) -> Callable[[], _T]:
        """Returns a function, to be called once, that waits for the job and gives its result."""
        try:
            return self._threads.submit(job).result
        except RuntimeError:  # executors refuse work once the main thread has returned
            return job

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._threads.shutdown(cancel_futures=True)


async def off_loop(job: Callable[[], _T]) -> _T:
    """`asyncio.to_thread`, which also works in a thread that outlives the main one."""
    try:
        done = asyncio.get_running_loop().run_in_executor(None, copy_context().run, job)
    except RuntimeError:
        return job()
    return await done


def executors_take_work() -> bool:
    """Thread pools refuse work once the main thread has returned, and so in `atexit` too."""
    try:
        with ThreadPoolExecutor(1) as executor:
            executor.submit(int)
    except RuntimeError:
        return False
    return True


def exit_now(status: int) -> NoReturn:
    """Skips the clean-up, in which XLA would wait for a step that never ends."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    os._exit(status)
