"""The handle of a set of replicas: it passes each call to the front end's event loop."""

import asyncio
import atexit
import os
import threading
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxllm._reporting import logger
from jaxllm.engine.handle import (
    EngineHandle,
    EngineInfo,
    EngineSnapshot,
    check_pause,
    check_sleep,
    check_tags,
    check_version,
)
from jaxllm.engine.requests.adapter_library import AdapterLibrary
from jaxllm.engine.requests.inputs import InputProcessor
from jaxllm.engine.requests.request import Request, Sink
from jaxllm.errors import EngineClosedError, EngineError, JaxLLMError, as_jaxllm_error
from jaxllm.files.export.saving import check_target
from jaxllm.files.naming import Naming
from jaxllm.outputs import SleepReport
from jaxllm.replicas.dispatch import Submission
from jaxllm.replicas.engine import Launch, ReplicaEngine
from jaxllm.replicas.front_end import FrontEnd
from jaxllm.replicas.replica import Backend, Replica, T
from jaxllm.runtime.threads import running_future
from jaxllm.weights.updates import prepare_update

_CLOSE_TIMEOUT_S = 120


class ReplicaSet(EngineHandle):
    """A caller only queues its call, so Ctrl-C and finalizers cannot leave the state half made."""

    def __init__(
        self,
        backend: Backend,
        launch: Launch,
        replicas: Sequence[Replica],
        info: EngineInfo,
        inputs: InputProcessor,
        naming: Naming,
    ) -> None:
        self.info, self.inputs, self.background_warm_up = info, inputs, None
        self.adapters = AdapterLibrary(naming, launch.options, backend.keep_adapter)
        self._backend, self._events = backend, asyncio.new_event_loop()
        self._front = FrontEnd(backend, launch, replicas, info, inputs, naming, self._events)
        self._unanswered: set[Future[Any]] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._should_close, self._has_ended = asyncio.Event(), threading.Event()
        self._end_error: EngineError | None = None
        self._process_id = os.getpid()
        self._thread = threading.Thread(
            target=copy_context().run, args=(self._run,), name="jaxllm-replicas", daemon=True
        )
        atexit.register(self.close)
        self._thread.start()

    def submit(self, requests: list[Request], sink: Sink) -> Future[None]:
        done = running_future()
        return self._post(done, partial(self._front.submit, Submission(requests, sink, done)))

    def abort(self, request_ids: list[int]) -> Future[None]:
        return self._call("abort", partial(self._front.dispatcher.abort, request_ids))

    def fail_requests(self, error: JaxLLMError) -> Future[None]:
        async def run() -> None:
            self._front.dispatcher.fail_all(error)

        return self._call("dropping requests", run)

    def reset_prefix_cache(self) -> Future[None]:
        return self._call("reset_prefix_cache", self._front.reset_prefix_cache)

    def clear_cache(self) -> Future[None]:
        return self._change("reset_prefix_cache", self._front.clear_cache)

    def pause(self, mode: str, clears_cache: bool) -> Future[None]:
        return self._call("pause", partial(self._front.pause, *check_pause(mode, clears_cache)))

    def resume(self) -> Future[None]:
        return self._change("resume", self._front.resume)

    def sleep(self, level: int | None, mode: str) -> Future[SleepReport]:
        checked = check_sleep(level, mode, self.info.sleep_level)
        return self._call("sleep", partial(self._front.sleep, *checked))

    def sleep_without_loss(self) -> Future[SleepReport]:
        return self._change("sleep", self._front.sleep_without_loss)

    def step_aside(self) -> Future[bool]:
        return self._change("sleep", self._front.step_aside)

    def wake_up(self, tags: str | Iterable[str] | None) -> Future[SleepReport]:
        return self._change("wake_up", partial(self._front.wake_up, check_tags(tags)))

    def can_restore_weights(self) -> Future[bool]:
        return self._change("looking for weights", self._front.can_restore_weights)

    def update_weights(self, weights: Any, version: str | int | None) -> Future[str]:
        version, done = check_version(version), Future[str]()
        checked = prepare_update(weights, self._front.weights.naming)
        update = partial(self._front.update_weights, checked, version, done)
        return self._call("update_weights", partial(self._front.change, update), done)

    def save_checkpoint(self, path: str | os.PathLike[str]) -> Future[None]:
        save = partial(self._front.save_checkpoint, check_target(path))
        return self._change("save_checkpoint", save)

    def write_safetensors(self, folder: Path) -> Future[None]:
        write = partial(self._front.ask_one, ReplicaEngine.write_safetensors, folder)
        return self._change("saving", write)

    def read_taps(self) -> Future[dict[str, np.ndarray]]:
        return self._call("reading taps", partial(self._front.ask_one, ReplicaEngine.read_taps))

    def snapshot(self) -> EngineSnapshot:
        now = self._front.snapshot()
        if self._end_error is None:
            return now
        is_closed = isinstance(self._end_error, EngineClosedError)
        return now._replace(health="closed" if is_closed else "stalled", is_sleeping=True)

    def progress(self) -> dict[Hashable, int]:
        replicas = [member.replica for member in self._front.members.all]
        return {(id(x), key): n for x in replicas if x for key, n in x.progress().items()}

    def warm_up(self, programs: Iterable[tuple[str, int]] | None = None) -> None:
        listed = None if programs is None else list(programs)
        self._call("warm-up", partial(self._front.warm_up, listed)).result()
        if self.inputs.grammars:
            self.inputs.grammars.warm_up()

    def close(self) -> None:
        if os.getpid() != self._process_id:
            return
        with suppress(RuntimeError):  # the loop has closed
            self._events.call_soon_threadsafe(self._should_close.set)
        # The garbage collector can call this on any of the threads that closing waits for.
        if not threading.current_thread().name.startswith("jaxllm-"):
            self._has_ended.wait()

    def _change(self, action: str, run: Callable[[], Awaitable[T]]) -> Future[T]:
        return self._call(action, partial(self._front.change, run))

    def _call(
        self, action: str, begin: Callable[[], Awaitable[T]], done: Future[T] | None = None
    ) -> Future[T]:
        answer = done or running_future()

        async def finish(work: Awaitable[T]) -> None:
            try:
                settle = partial(answer.set_result, await work)
            except Exception as error:
                settle = partial(answer.set_exception, as_jaxllm_error(action, error))
            with suppress(InvalidStateError):  # its caller has withdrawn it
                settle()

        def start() -> None:
            self._tasks.add(task := self._events.create_task(finish(begin())))
            task.add_done_callback(self._tasks.discard)  # the loop holds it only weakly

        return self._post(answer, start)

    def _post(self, done: Future[T], start: Callable[[], None]) -> Future[T]:
        if os.getpid() != self._process_id:
            raise EngineError("an engine does not survive fork(); start one in each process")
        self._unanswered.add(done)
        done.add_done_callback(self._unanswered.discard)
        with suppress(RuntimeError):  # the loop has closed
            self._events.call_soon_threadsafe(lambda: None if self._end_error else start())
        if self._end_error:
            self._refuse(done, self._end_error)
        return done

    def _refuse(self, done: Future[Any], error: EngineError) -> None:
        with suppress(InvalidStateError):
            done.set_exception(type(error)(*error.args))

    def _run(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._events) as runner:
                runner.run(self._serve())
        finally:
            error = self._end_error = self._end_error or EngineClosedError("the engine is closed")
            members, starting = self._front.members.all, self._front.restarter.starting
            replicas = [x for member in members for x in (member.replica, member.previous) if x]
            self.adapters.close()
            close_all(self._backend, replicas + starting)
            for done in list(self._unanswered):
                self._refuse(done, error)
            atexit.unregister(self.close)
            self._has_ended.set()

    async def _serve(self) -> None:
        front = self._front
        closing = asyncio.create_task(self._should_close.wait())
        supervising = asyncio.create_task(front.supervise())
        await asyncio.wait([closing, supervising], return_when=asyncio.FIRST_COMPLETED)
        if closing.done():
            with suppress(TimeoutError):
                async with asyncio.timeout(_CLOSE_TIMEOUT_S):
                    while front.is_writing:
                        await asyncio.sleep(0.01)
            error: EngineError = EngineClosedError("the engine is closed")
        else:
            supervising.result()
            logger.error("%s", error := front.restarter.hopeless_error())
        front.members.on_loss = lambda *_: None
        front.dispatcher.fail_all(error)
        self._end_error = error


def close_all(backend: Backend, replicas: Sequence[Replica]) -> None:
    for replica in replicas:
        replica.close()
    if wait([replica.ended for replica in replicas], _CLOSE_TIMEOUT_S).not_done:
        logger.warning("a replica is still busy, and will free its device when it is done")
    backend.close()
