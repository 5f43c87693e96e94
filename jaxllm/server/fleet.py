"""The served models, and which of them are awake. It runs on the event loop alone."""

import asyncio
import time
from asyncio import wrap_future
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import Context
from functools import partial
from typing import Any, TypeVar

from jaxllm._reporting import logger, subject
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

POLL_S = 0.005  # only while a model finishes its requests
_RESUME_ATTEMPTS, _RESUME_PAUSE_S = 5, 2.0


class Fleet:
    """Wakes take turns, first come first served, and each lets in all who waited for it."""

    def __init__(self, models: list[Model], budget_bytes: int, settings: Settings) -> None:
        self.models, self._budget_bytes, self._settings = models, budget_bytes, settings
        self.switching = asyncio.Lock()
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
            self.serve_queue(model)
            await admitted
            yield
        finally:
            inside.set()
            model.queued.pop(inside, None)
            model.entering.discard(inside)

    def start(self, work: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
        task = asyncio.create_task(work, context=Context())  # it is for no one request or model
        self._tasks.add(task)  # the loop holds it only weakly
        task.add_done_callback(self._tasks.discard)
        return task

    def start_shielded(self, work: Coroutine[Any, Any, _T]) -> asyncio.Future[_T]:
        """It finishes even if its caller has gone."""
        return asyncio.shield(self.start(work))

    async def sleep_idle_models(self, idle_seconds: float) -> None:
        def is_unused(model: Model) -> bool:
            return not model.num_samples and time.monotonic() - model.last_used > idle_seconds

        while True:
            await asyncio.sleep(min(1.0, idle_seconds / 4))
            for model in filter(is_unused, self.models):
                async with self.switching:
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
            self.serve_queue(model)

    def is_healthy(self) -> bool:
        return all(model.engine.snapshot().health == "running" for model in self.models)

    def has_lost_weights(self) -> bool:
        """In a sleep that nobody asked for. Each call has the files looked at again."""
        lacking = [model for model in self.models if model.has_lost_weights]
        for model in lacking:
            if not model.checking or model.checking.done():
                model.checking = self.start(self.look_for_weights(model))
        return bool(lacking)

    async def look_for_weights(self, model: Model) -> None:
        with suppress(JaxLLMError):
            if model.has_lost_weights and await wrap_future(model.engine.can_restore_weights()):
                model.has_lost_weights = False

    def serve_queue(self, model: Model) -> None:
        """Called after every event that may let a model's requests go on."""
        # A wake looks for missing weights again.
        if model.is_paused or (model.is_open and model.engine.snapshot().has_all_weights):
            model.admit_queued()
        elif model.is_wanted() and not model.waking:
            model.waking = self.start(self._wake_on_demand(model))

    async def switch_to(
        self, model: Model, tags: list[str] | None, is_needed: Callable[[], bool]
    ) -> SleepReport | None:
        """Makes room for it and wakes it, unless the need passes first. Hold `switching`."""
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
            self.serve_queue(model)

    async def _wake_for_requests(self, model: Model) -> None:
        async with self.switching:
            held_memory = model.holds_memory
            if (report := await self.switch_to(model, None, model.is_wanted)) is None:
                return
            if report.missing_weights and not held_memory and not model.has_lost_weights:
                logger.error("%s lacks weights, since files changed while it slept", model.names[0])
                model.has_lost_weights = True
            if model.is_open:  # if weights are missing, the engine tells each request which
                model.admit_queued()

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
            await asyncio.sleep(POLL_S)

    def _fits(self, models: list[Model]) -> bool:
        is_few = len(models) <= (self._settings.max_awake_models or len(models))
        return is_few and sum(x.engine.info.device_bytes for x in models) <= self._budget_bytes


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
