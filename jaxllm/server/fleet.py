"""The served models, and which of them are awake. It runs on the event loop alone."""

import asyncio
import time
from asyncio import wrap_future
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import Context
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from jaxllm._reporting import logger, subject
from jaxllm.engine.handle import check_pause, check_sleep, check_tags
from jaxllm.errors import (
    DeviceMemoryError,
    EngineError,
    EngineSleepingError,
    JaxLLMError,
    as_jaxllm_error,
)
from jaxllm.outputs import SleepReport
from jaxllm.server.served_model import Model
from jaxllm.server.settings import Settings
from jaxllm.server.transport.replies import ApiError

_T = TypeVar("_T")

_POLL_S = 0.005  # only while a model finishes its requests
_RESUME_ATTEMPTS, _RESUME_PAUSE_S = 5, 2.0


class Fleet:
    """Wakes take turns, first come first served, and each lets in all who waited for it.

    An operator's calls run in tasks of their own, so that they finish even if the caller has gone.
    """

    def __init__(self, models: list[Model], budget_bytes: int, settings: Settings) -> None:
        self.models, self._budget_bytes, self._settings = models, budget_bytes, settings
        self._switching = asyncio.Lock()
        self._tasks: set[asyncio.Task[Any]] = set()

    def find(self, name: str | None) -> Model:
        """From here on, the request's errors and its lines of the log name that model."""
        model = self.by_name(name)
        if len(self.models) > 1 and (request := subject.get()):
            request.model = model.names[0]
        return model

    def find_base(self, name: str | None) -> Model:
        """For a call that an adapter's name would mislead."""
        model = self.find(name)
        if name and name not in model.names:
            raise ApiError(400, f"{name!r} is an adapter of {model.names[0]!r}", "model")
        return model

    def by_name(self, name: str | None) -> Model:
        """An adapter's name gives its base."""
        for model in self.models:
            if model.serves(name) or (not name and len(self.models) == 1):
                return model
        served = ", ".join(repr(name) for model in self.models for name in model.names)
        served += ", and the adapters in /v1/models" * any(x.adapters for x in self.models)
        problem = f"there is no model {name!r}" if name else "the request must name a model"
        raise ApiError(404, f"{problem}; this server has {served}", "model", "model_not_found")

    def select(self, name: str | None) -> list[Model]:
        return [self.find(name)] if name else self.models

    @contextmanager
    def counting(self, model: Model, num_samples: int, adapter: str | None) -> Iterator[None]:
        """For the whole life of a request."""
        limit = self._settings.max_queued_samples
        if sum(other.num_samples for other in self.models) + num_samples > limit:
            model.num_rejected += 1
            raise ApiError(429, f"the server is full: it takes {limit:,} samples at a time")
        own = Counter({adapter: num_samples} if adapter else {})
        model.num_samples += num_samples
        model.samples_by_adapter += own
        try:
            yield
        finally:
            model.num_samples -= num_samples
            model.samples_by_adapter -= own
            model.last_used = time.monotonic()

    @asynccontextmanager
    async def entering(self, model: Model, inside: asyncio.Event) -> AsyncIterator[None]:
        """Keeps the model awake until the request is `inside` its engine, which will finish it.

        So a client who reads slowly cannot keep another model waiting.
        """
        if model.is_held and not model.is_paused:
            raise model.held_error()
        model.last_used = time.monotonic()
        try:
            model.queued[inside] = admitted = asyncio.get_running_loop().create_future()
            self._serve_queue(model)
            await admitted
            yield
        finally:
            inside.set()
            model.queued.pop(inside, None)
            model.entering.discard(inside)

    def start_sleep(
        self, model: Model, level: int | None, mode: str
    ) -> asyncio.Future[SleepReport]:
        """From this call on, new requests are refused."""
        level, mode = check_sleep(level, mode, model.engine.info.sleep_level)
        number = model.number_call()
        model.sleeps[number] = self._start(self._sleep(model, number, level, mode))
        return asyncio.shield(model.sleeps[number])

    def start_wake(self, model: Model, tags: list[str] | None) -> asyncio.Future[SleepReport]:
        check_tags(tags)  # before another model has made room in vain
        return self.start_shielded(self._wake(model, model.number_call(), tags))

    def start_pause(self, model: Model, mode: str, clears_cache: bool) -> asyncio.Future[None]:
        pause = self._pause(model, model.number_call(), *check_pause(mode, clears_cache))
        return self.start_shielded(pause)

    def start_resume(self, model: Model) -> asyncio.Future[None]:
        return self.start_shielded(self._resume(model, model.number_call()))

    def start_update(
        self, model: Model, find_path: Callable[[], Path], version: str | int | None
    ) -> asyncio.Future[str]:
        """`find_path` runs on a worker thread, when the update's turn has come."""
        update = self._update(model, model.number_call(), find_path, version)
        return self.start_shielded(update)

    def start_shielded(self, work: Coroutine[Any, Any, _T]) -> asyncio.Future[_T]:
        return asyncio.shield(self._start(work))

    def release(self, model: Model) -> None:
        """Lets requests wake it."""
        model.note_success(model.number_call(), leaves_asleep=False)
        self._serve_queue(model)

    async def sleep_idle_models(self, idle_seconds: float) -> None:
        def is_unused(model: Model) -> bool:
            return not model.num_samples and time.monotonic() - model.last_used > idle_seconds

        while True:
            await asyncio.sleep(min(1.0, idle_seconds / 4))
            for model in filter(is_unused, self.models):
                async with self._switching:
                    with suppress(JaxLLMError):
                        if model.is_open:
                            await self.evict(model, is_needed=partial(is_unused, model))

    async def evict(
        self, model: Model, deadline: float = 0.0, is_needed: Callable[[], bool] = lambda: True
    ) -> None:
        """Frees its memory. Requests that outlast the deadline are kept for its next turn.

        It does nothing if the need passes first, and raises if the model cannot sleep without loss.
        """
        try:
            await self._finish_turn(model, deadline, is_needed)
            if not is_needed():
                return
            reached = model.engine.progress()
            report = await wrap_future(model.engine.sleep_without_loss())
            model.time_slice.end(model.engine, report.seconds, reached)
            level = model.engine.snapshot().sleep_level
            logger.info("%s sleeps at level %d after %.2f s", model.names[0], level, report.seconds)
        except JaxLLMError as error:
            model.last_used = time.monotonic()
            logger.warning("%s stays awake, since it could not sleep: %s", model.names[0], error)
            raise
        finally:
            model.is_leaving = False
            self._serve_queue(model)

    def is_healthy(self) -> bool:
        return all(model.engine.snapshot().health == "running" for model in self.models)

    def has_lost_weights(self) -> bool:
        """In a sleep that nobody asked for. Each call has the files looked at again."""
        lacking = [model for model in self.models if model.has_lost_weights]
        for model in lacking:
            if not model.checking or model.checking.done():
                model.checking = self._start(self._look_for_weights(model))
        return bool(lacking)

    async def _look_for_weights(self, model: Model) -> None:
        with suppress(JaxLLMError):
            if model.has_lost_weights and await wrap_future(model.engine.can_restore_weights()):
                model.has_lost_weights = False

    def _start(self, work: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
        task = asyncio.create_task(work, context=Context())  # it is for no one request or model
        self._tasks.add(task)  # the loop holds it only weakly
        task.add_done_callback(self._tasks.discard)
        return task

    def _serve_queue(self, model: Model) -> None:
        """Called after every event that may let a model's requests go on."""
        # A wake looks for missing weights again.
        if model.is_paused or (model.is_open and model.engine.snapshot().has_all_weights):
            model.admit_queued()
        elif model.is_wanted() and not model.waking:
            model.waking = self._start(self._wake_on_demand(model))

    async def _sleep(self, model: Model, number: int, level: int, mode: str) -> SleepReport:
        """Mode "abort" goes ahead of the others, so that it can end a wait."""
        try:
            if mode != "abort":
                await model.until_sleeps_end(before=number)
            if mode == "wait":
                await _until_its_turn(model)
            model.num_sleeps_in_engine += 1
            try:
                report = await wrap_future(model.engine.sleep(level, mode))
            finally:
                model.num_sleeps_in_engine -= 1
            model.last_sleep = max(model.last_sleep, number)
            model.note_success(number, leaves_asleep=True)
            return report
        finally:
            del model.sleeps[number]
            self._serve_queue(model)

    async def _wake(self, model: Model, number: int, tags: list[str] | None) -> SleepReport:
        """It gives way to every sleep, and is dropped if a later one succeeds."""

        def is_due() -> bool:
            return not model.sleeps and model.last_sleep < number

        async with model.in_order:
            while model.last_sleep < number:
                await model.until_sleeps_end()
                async with self._switching:
                    if (report := await self._switch_to(model, tags, is_due)) is not None:
                        model.note_success(number, leaves_asleep=report.is_sleeping)
                        model.last_used = time.monotonic()
                        self._serve_queue(model)
                        return report
        return SleepReport(0.0, 0, 0, model.is_sleeping, ())

    async def _pause(self, model: Model, number: int, mode: str, clears_cache: bool) -> None:
        async with model.in_order:
            if mode != "abort":
                await model.until_sleeps_end(before=number)
            if mode == "wait":
                await _until_its_turn(model)
            paused = wrap_future(model.engine.pause(mode, clears_cache))
        await paused  # outside the lock, so that mode "abort" can end a wait
        self._serve_queue(model)

    async def _resume(self, model: Model, number: int) -> None:
        async with model.in_order:
            await model.until_sleeps_end(before=number)
            model.num_resumes += 1
            try:
                await model.until_inside()  # or a sleeping engine would refuse those let in
                await wrap_future(model.engine.resume())
            finally:
                model.num_resumes -= 1
                self._serve_queue(model)

    async def _update(
        self, model: Model, number: int, find_path: Callable[[], Path], version: str | int | None
    ) -> str:
        async with model.in_order:
            await model.until_sleeps_end(before=number)
            path = await asyncio.to_thread(find_path)
            version = await wrap_future(model.engine.update_weights(path, version))
            await self._look_for_weights(model)
            return version

    async def _wake_on_demand(self, model: Model) -> None:
        """Memory that is short may soon be free, so kept requests get several attempts."""
        try:
            for attempts_left in reversed(range(_RESUME_ATTEMPTS)):
                try:
                    return await self._wake_for_requests(model)
                except Exception as error:
                    logger.warning("%s could not wake: %s", model.names[0], error)
                    model.refuse_queued(error)
                    if not model.has_kept_requests:
                        return None
                    if not attempts_left:
                        failure = as_jaxllm_error("a wake", error)
                        return await wrap_future(model.engine.fail_requests(failure))
                await asyncio.sleep(_RESUME_PAUSE_S)
        finally:
            model.waking = None
            self._serve_queue(model)

    async def _wake_for_requests(self, model: Model) -> None:
        async with self._switching:
            held_memory = model.holds_memory
            if (report := await self._switch_to(model, None, model.is_wanted)) is None:
                return
            if report.missing_weights and not held_memory and not model.has_lost_weights:
                logger.error("%s lacks weights, since files changed while it slept", model.names[0])
                model.has_lost_weights = True
            if model.is_open:  # if weights are missing, the engine tells each request which
                model.admit_queued()

    async def _switch_to(
        self, model: Model, tags: list[str] | None, is_needed: Callable[[], bool]
    ) -> SleepReport | None:
        """Makes room for it and wakes it, unless the need passes first."""
        deadline = time.monotonic() + self._settings.switch_timeout
        failure: EngineError | None = None
        lacks_memory, sleepless = False, set[Model]()
        while is_needed():
            others = [other for other in self.models if other is not model and other.holds_memory]
            has_room = model.holds_memory or not others or self._fits([model, *others])
            if has_room and not lacks_memory:
                try:
                    return await _wake_engine(model, tags)
                except DeviceMemoryError as error:  # another process may have taken memory
                    lacks_memory, failure = True, error
                    continue
            if not (candidates := [other for other in others if other not in sleepless]):
                raise failure or EngineError("no model can make way")
            leaving = min(candidates, key=_order_of_eviction)
            try:
                await self.evict(leaving, deadline, is_needed)
                lacks_memory = False
            except JaxLLMError as error:
                sleepless.add(leaving)
                names = f"{model.names[0]!r} cannot wake, since {leaving.names[0]!r}"
                failure = EngineSleepingError(f"{names} cannot sleep: {error}")
        return None

    async def _finish_turn(
        self, model: Model, deadline: float, is_needed: Callable[[], bool]
    ) -> None:
        """It takes new requests until it has had a fair time, and then finishes those it has."""
        while is_needed():
            await model.until_inside()
            is_done = not model.is_working
            # An operator's sleep goes first, since in mode "wait" it must see its requests end.
            if not model.num_sleeps_in_engine and (
                is_done or model.time_slice.has_been_fair(model.engine)
            ):
                if not model.is_leaving:
                    model.is_leaving = True
                    continue  # others may have been let in meanwhile
                if is_done or time.monotonic() >= deadline:
                    return
            await asyncio.sleep(_POLL_S)

    def _fits(self, models: list[Model]) -> bool:
        is_few = len(models) <= (self._settings.max_awake_models or len(models))
        return is_few and sum(x.engine.info.device_bytes for x in models) <= self._budget_bytes


async def _until_its_turn(model: Model) -> None:
    """Requests that a switch keeps need another turn before they can finish."""
    await model.until_inside()
    while model.is_leaving or model.has_kept_requests:
        await asyncio.sleep(_POLL_S)


async def _wake_engine(model: Model, tags: list[str] | None) -> SleepReport:
    held_memory = model.holds_memory
    report = await wrap_future(model.engine.wake_up(tags))
    model.has_lost_weights &= bool(report.missing_weights or report.is_sleeping)
    if model.holds_memory and not held_memory:
        model.time_slice.begin(report.seconds)
        logger.info("%s woke in %.2f s", model.names[0], report.seconds)
    return report


def _order_of_eviction(model: Model) -> tuple[bool, float]:
    """Idle ones first, the least recently used of them; then the one whose turn is the oldest."""
    is_busy = bool(model.num_samples) and not (model.is_sleeping or model.is_paused)
    return is_busy, model.time_slice.began if is_busy else model.last_used
