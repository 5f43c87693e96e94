"""Worker threads that still work while Python shuts down, and an exit that waits for none."""

import asyncio
import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import copy_context
from typing import Any, NoReturn, Self, TypeVar

_T = TypeVar("_T")

_BRISK_SWITCH_S = 2e-4


class Workers:
    """Leaving the `with` block drops the jobs that have not begun, and waits for the rest."""

    def __init__(self, max_threads: int) -> None:
        self._threads = ThreadPoolExecutor(min(num_cores(), max_threads))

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


def num_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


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


shared_gil = _Gil().shared


def in_thread(name: str, job: Callable[[], _T]) -> Future[_T]:
    """On a thread of its own, which neither an executor's shutdown nor Python's exit waits for."""
    done: Future[_T] = running_future()

    def run() -> None:
        try:
            done.set_result(job())
        except BaseException as error:
            done.set_exception(error)

    threading.Thread(target=copy_context().run, args=(run,), name=name, daemon=True).start()
    return done


def running_future() -> Future[Any]:
    """A future that cannot be cancelled."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


def result_or_withdraw(done: Future[_T]) -> _T:
    """For work on a caller's arrays. After Ctrl-C it is withdrawn, or else waited for."""
    try:
        return done.result()
    finally:
        if not done.cancel():
            done.exception()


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
