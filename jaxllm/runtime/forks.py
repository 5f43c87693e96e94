"""Notices a process that `fork` made after JAX had started. JAX would hang in it."""

import os
import threading
from contextlib import suppress

from jax._src.xla_bridge import backends_are_initialized  # no public call asks without starting

from jaxllm.errors import EngineError


def refuse_forked_process() -> None:
    if _is_forked:
        raise EngineError(
            "this process was made by fork() after JAX had started, and JAX cannot run in it. "
            "Start processes with spawn, as in multiprocessing.get_context('spawn'), or fork "
            "before JAX is first used"
        )


def _has_lost_its_threads() -> bool:
    """Detects a fork before this import: a running JAX has its own threads, and a child none."""
    with suppress(OSError):
        num_threads = len(os.listdir("/proc/self/task"))
        return num_threads <= threading.active_count() and backends_are_initialized()
    return False


def _before_fork() -> None:
    """The child cannot ask: it may inherit JAX's lock while that is held."""
    global _had_started
    _had_started = _is_forked or backends_are_initialized()


def _in_child() -> None:
    global _is_forked
    _is_forked = _had_started


_had_started = _is_forked = _has_lost_its_threads()
os.register_at_fork(before=_before_fork, after_in_child=_in_child)
