"""The served models, and which of them are awake. It runs on the event loop alone."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field

from jaxllm import _checks as check
from jaxllm._reporting import logger
from jaxllm.async_llm import AsyncLLM
from jaxllm.engine.sleeper import TAGS
from jaxllm.errors import EngineError, EngineSleepingError, JaxLLMError
from jaxllm.outputs import SleepReport
from jaxllm.server.replies import ApiError
from jaxllm.server.settings import Settings


@dataclass(eq=False)
class Model:
    names: Sequence[str]  # replies carry the first
    llm: AsyncLLM
    holds_memory: bool = True
    is_ready: bool = True  # requests may go straight in
    is_held: bool = False  # asleep at an operator's wish, so that requests do not wake it
    sleep_level: int = 0  # of its latest sleep
    last_used: float = field(default_factory=time.monotonic)
    num_samples: int = 0  # of requests that have not ended
    num_rejected: int = 0
    waking: asyncio.Task[None] | None = None
    queued: set[asyncio.Event] = field(default_factory=set)  # requests that wait for the wake
    entering: set[asyncio.Event] = field(default_factory=set)  # each is set once it is inside

    @property
    def device_bytes(self) -> int:
        return self.llm._thread.engine.device_bytes


class Fleet:
    """Wakes take turns, first come first served, and each lets in all who waited for it."""

    def __init__(self, models: list[Model], budget_bytes: int, settings: Settings) -> None:
        self.models, self._budget_bytes, self._settings = models, budget_bytes, settings
        self._turn = asyncio.Lock()

    def find(self, name: str | None) -> Model:
        if not name and len(self.models) == 1:
            return self.models[0]
        for model in self.models:
            if name in model.names:
                return model
        served = ", ".join(repr(name) for model in self.models for name in model.names)
        problem = f"there is no model {name!r}" if name else "the request must name a model"
        raise ApiError(404, f"{problem}; this server has {served}", "model", "model_not_found")

    def select(self, name: str | None) -> list[Model]:
        return [self.find(name)] if name else self.models

    @contextmanager
    def counting(self, model: Model, num_samples: int) -> Iterator[None]:
        """For the whole life of a request."""
        limit = self._settings.max_queued_samples
        if sum(other.num_samples for other in self.models) + num_samples > limit:
            model.num_rejected += 1
            raise ApiError(429, f"the server is full: it takes {limit:,} samples at a time")
        model.num_samples += num_samples
        try:
            yield
        finally:
            model.num_samples -= num_samples
            model.last_used = time.monotonic()

    @asynccontextmanager
    async def entering(self, model: Model, inside: asyncio.Event) -> AsyncIterator[None]:
        """Keeps the model awake until the request is `inside` its engine, which will finish it.

        So a client who reads slowly cannot keep another model waiting.
        """
        _refuse_if_held(model)
        model.last_used = time.monotonic()
        try:
            if model.is_ready and not await model.llm.is_sleeping():
                model.entering.add(inside)
            else:
                model.queued.add(inside)
                model.waking = model.waking or asyncio.create_task(self._wake_on_demand(model))
                await asyncio.shield(model.waking)
            yield
        finally:
            inside.set()
            model.queued.discard(inside)
            model.entering.discard(inside)

    async def sleep(self, model: Model, level: int | None, mode: str) -> SleepReport:
        """It takes no turn, so that mode "abort" can end a wait that is under way."""
        done = model.llm._start_sleep(level, mode)  # refuses bad arguments first
        was_held, model.is_held = model.is_held, True
        try:
            report = await asyncio.wrap_future(done)
        except JaxLLMError:
            model.is_held = was_held
            raise
        model.is_ready, model.is_held = False, True  # an earlier wake may have ended meanwhile
        level = model.llm._sleep_level if level is None else level
        if level:
            model.holds_memory, model.sleep_level = False, level
        return report

    async def wake(self, model: Model, tags: list[str] | None) -> SleepReport:
        for tag in tags or ():  # before another model has made room in vain
            check.choice("each tag", tag, TAGS)
        async with self._turn:
            report = await self._make_room_and_wake(model, tags, is_on_demand=False)
            model.is_ready, model.is_held = not report.is_sleeping, report.is_sleeping
            model.last_used = time.monotonic()
            return report

    async def sleep_idle_models(self, idle_seconds: float) -> None:
        def is_idle(model: Model) -> bool:
            is_unused = not model.num_samples and time.monotonic() - model.last_used > idle_seconds
            return model.is_ready and not model.is_held and is_unused

        while True:
            await asyncio.sleep(min(1.0, idle_seconds / 4))
            for model in filter(is_idle, self.models):
                async with self._turn:
                    try:
                        if is_idle(model):
                            await self.evict(model)
                    except JaxLLMError as error:
                        model.last_used = time.monotonic()
                        logger.warning("%s could not sleep: %s", model.names[0], error)

    async def evict(self, model: Model) -> None:
        """Lets it finish its requests, while new ones wait for its next turn."""
        model.is_ready, level = False, model.llm._sleep_level
        for inside in list(model.entering):
            await inside.wait()
        try:
            report = await model.llm.sleep(level, "wait")
        except EngineError as error:  # no host memory for level 1, or no files for level 2
            logger.warning("%s: %s", model.names[0], error)
            report = await model.llm.sleep(level := 3 - level, "wait")
        model.holds_memory, model.sleep_level = False, level
        logger.info("%s sleeps at level %d after %.2f s", model.names[0], level, report.seconds)

    async def _wake_on_demand(self, model: Model) -> None:
        try:
            async with self._turn:
                if model.queued:  # or its clients have all left
                    await self._make_room_and_wake(model, None, is_on_demand=True)
                    _refuse_if_held(model)
                    model.is_ready = True
                    model.entering |= model.queued
                    model.queued.clear()
        finally:
            model.waking = None

    async def _make_room_and_wake(
        self, model: Model, tags: list[str] | None, is_on_demand: bool
    ) -> SleepReport:
        others = [other for other in self.models if other is not model and other.holds_memory]
        others.sort(key=lambda other: (bool(other.num_samples), other.last_used))
        while others and not model.holds_memory and not self._fits([model, *others]):
            await self.evict(others.pop(0))
        while True:
            if is_on_demand:
                _refuse_if_held(model)
            try:
                report = await model.llm.wake_up(tags)
                break
            except EngineError as error:  # another process may have taken memory since the start
                if not others or "out of memory" not in str(error):
                    raise
            await self.evict(others.pop(0))
        if not model.holds_memory:
            logger.info("%s woke in %.2f s", model.names[0], report.seconds)
        model.holds_memory = True
        return report

    def _fits(self, models: list[Model]) -> bool:
        is_few = len(models) <= (self._settings.max_awake_models or len(models))
        return is_few and sum(model.device_bytes for model in models) <= self._budget_bytes


def _refuse_if_held(model: Model) -> None:
    if model.is_held:
        raise EngineSleepingError(f"{model.names[0]!r} is asleep; POST /wake_up first")
