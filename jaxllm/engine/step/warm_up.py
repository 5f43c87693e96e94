"""Lets an engine serve from its largest buckets, while a thread compiles the others."""

import threading
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import copy_context
from itertools import chain

from jaxllm._reporting import logger
from jaxllm.engine.scheduling.capacity import pick_bucket
from jaxllm.engine.step.compiler import Compiler, Key, slowest_first
from jaxllm.errors import EngineClosedError, as_jaxllm_error
from jaxllm.runtime.threads import Workers, shared_gil

_SHORT_PROMPT_TOKENS = 512  # a first bucket too, or every prompt would cost as much as a full step


class Buckets:
    """The sizes of one kind, each with all the programs that a step of that size may run."""

    def __init__(
        self, programs: dict[int, list[Key]], compiler: Compiler, needs_all: bool = False
    ) -> None:
        self.sizes, self._compiler, self.takes_only_ready = list(programs), compiler, False
        self._programs = programs
        self.needed = self.keys(self.sizes if needs_all else self.sizes[-1:])  # before any can run

    def pick(self, size: int) -> int:
        if not self.takes_only_ready:
            return pick_bucket(self.sizes, size)
        ready = (
            x for x in self.sizes if x >= size and not self._compiler.missing(self._programs[x])
        )
        return next(ready)

    def has_enough(self) -> bool:
        return not (self.takes_only_ready and self._compiler.missing(self.needed))

    def keys(self, sizes: list[int]) -> list[Key]:
        return [key for size in sizes for key in self._programs[size]]


class BackgroundWarmUp:
    """For an engine on one host. It does nothing until `covering` has been entered."""

    def __init__(
        self,
        compiler: Compiler,
        by_sequences: Buckets,
        by_tokens: Buckets,
        warm_up_updates: Callable[[threading.Event], None],
        has_room_to_tune: bool,
        by_crops: Collection[Buckets] = (),
    ) -> None:
        """No tower's program is among the first, so that text is answered as soon as without."""
        self._by_crops, self._kinds = by_crops, (by_sequences, by_tokens, *by_crops)
        self._compiler, self._by_sequences, self._by_tokens = compiler, by_sequences, by_tokens
        self._warm_up_updates, self._has_room_to_tune = warm_up_updates, has_room_to_tune
        self._thread: threading.Thread | None = None
        self._stop, self._start_time = threading.Event(), time.monotonic()
        self.done: Future[None] | None = None

    @contextmanager
    def covering(self) -> Iterator[None]:
        """While the block runs, compiles enough for any step. `resume` then begins the rest."""
        compiler, sequences, tokens = self._compiler, self._by_sequences, self._by_tokens
        if not self._has_room_to_tune:
            compiler.finish_tuning()
        short = tokens.pick(min(_SHORT_PROMPT_TOKENS, tokens.sizes[-1]))
        first = [*tokens.keys([tokens.sizes[-1], short]), *sequences.keys(sequences.sizes[-1:])]
        bucketed = {key for kind in self._kinds for key in kind.keys(kind.sizes)}
        first += [key for key in compiler.missing() if key not in bucketed]
        with Workers(1) as workers:
            try:
                finish = workers.start(
                    lambda: compiler.compile_aside(slowest_first(first), self._stop)
                )
                yield
                finish()
            finally:
                self._stop.set()
        _take_only_ready(self._kinds, True)
        self.done = Future()
        self.done.set_running_or_notify_cancel()
        logger.info("%d programs will get ready in the background", len(compiler.missing()))

    def resume(self) -> None:
        if self.done and not self.done.done() and not self._thread:
            self._stop.clear()
            self._thread = threading.Thread(
                target=copy_context().run,
                args=(self._run, self.done),
                name="jaxllm-warm-up",
                daemon=True,
            )
            self._thread.start()

    def pause(self) -> None:
        """Waits for the programs that XLA has begun, since tuning them takes the GPU's memory."""
        self._stop.set()
        if self._thread:
            self._thread.join()
            self._thread = None

    def close(self) -> None:
        self.pause()
        if self.done and not self.done.done():
            self.done.set_exception(EngineClosedError("the engine is closed"))

    def _run(self, done: Future[None]) -> None:
        awaited = [x.needed for x in self._by_crops]
        # Then every third size, so that soon no step has much padding.
        thirds = (x.keys(x.sizes[first::3]) for first in range(3) for x in self._kinds)
        keys = dict.fromkeys(chain(*awaited, *thirds))
        try:
            with shared_gil():
                self._compiler.compile_aside(keys, self._stop)
                self._warm_up_updates(self._stop)
        except Exception as error:
            logger.exception("compiling failed, so some steps stay padded to larger buckets")
            # Or prompts with media would wait for ever.
            _take_only_ready([x for x in self._by_crops if not x.has_enough()], False)
            done.set_exception(as_jaxllm_error("warm-up", error))
            return
        if not self._stop.is_set():
            _take_only_ready(self._kinds, False)
            logger.info("all programs are ready after %.0f s", time.monotonic() - self._start_time)
            done.set_result(None)


def _take_only_ready(kinds: Collection[Buckets], value: bool) -> None:
    for kind in kinds:
        kind.takes_only_ready = value
