"""The state of a set of replicas, and the order of its requests and changes."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from jaxllm.engine.handle import WEIGHTS, EngineInfo, EngineSnapshot, SleepMode
from jaxllm.engine.requests.inputs import InputProcessor
from jaxllm.engine.stats import live_sum
from jaxllm.errors import EngineSleepingError, ReplicaLostError
from jaxllm.files.naming import Naming
from jaxllm.files.source import TensorSource
from jaxllm.outputs import SleepReport
from jaxllm.replicas.dispatch import Dispatcher, Submission
from jaxllm.replicas.engine import Launch, ReplicaEngine
from jaxllm.replicas.members import Member, Members
from jaxllm.replicas.replica import Backend, Command, Replica, T
from jaxllm.replicas.restarts import Restarter
from jaxllm.replicas.sleeping import SharedSleep
from jaxllm.replicas.weights import SharedWeights, tensors_of

_TICK_S, _POLL_S = 0.1, 0.005


@dataclass(eq=False)
class _Stop:
    """A sleep or a pause."""

    mode: SleepMode
    is_pause: bool = False


class FrontEnd:
    """It runs on one event loop, so it needs no locks but the one that orders changes.

    As in one engine, a request that comes after a change waits for it.
    """

    def __init__(
        self,
        backend: Backend,
        launch: Launch,
        replicas: Sequence[Replica],
        info: EngineInfo,
        inputs: InputProcessor,
        naming: Naming,
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        identity = replicas[0].started.result()
        self.members = members = Members(replicas)
        self.dispatcher = Dispatcher(members, info, launch.options.seed, loop)
        self.weights = weights = SharedWeights(members, backend, naming, identity)
        self._sleep = SharedSleep(members, weights)
        self.restarter = Restarter(members, backend, launch, identity, inputs, weights, self._sleep)
        self._info, members.on_loss = info, self._note_loss
        self._turn, self._num_asked, self._num_done = asyncio.Lock(), 0, 0
        self._held: deque[tuple[int, Submission]] = deque()  # each after so many changes
        self._stops: list[_Stop] = []
        self._draining: _Stop | None = None
        self.is_writing = False

    def snapshot(self) -> EngineSnapshot:
        """For any thread."""
        each = tuple(member.snapshot() for member in self.members.all)
        up = [x for x in each if x.health == "running"]
        return EngineSnapshot(
            health="running",
            is_sleeping=self._sleep.is_sleeping,
            sleep_level=self._sleep.level,
            weight_version=self.weights.version,
            has_all_weights=not up or any(x.has_all_weights for x in up),
            has_requests=self.dispatcher.has_requests,
            num_running=sum(x.num_running for x in each),
            num_waiting=sum(x.num_waiting for x in each) + self.dispatcher.num_unplaced,
            cache_usage=max(x.cache_usage for x in each),
            stats=live_sum([x.stats for x in each]),
            replicas=each,
            num_restarts=sum(x.num_restarts for x in each),
            is_paused=self.dispatcher.is_paused,
            running_adapters=tuple({name for x in each for name in x.running_adapters}),
            waiting_adapters=tuple({name for x in each for name in x.waiting_adapters}),
        )

    def submit(self, submission: Submission) -> None:
        self.dispatcher.register(submission)
        if self._num_done < self._num_asked and not self._drains_to_sleep:
            self._held.append((self._num_asked, submission))
        else:
            self._admit(submission)

    async def supervise(self) -> None:
        """Returns only if no replica is left, and none can be started."""
        restarting: asyncio.Task[None] | None = None
        while not self.restarter.is_hopeless:
            await asyncio.sleep(_TICK_S)
            for replica in [member.replica for member in self.members.all if member.replica]:
                if replica.failure:
                    self.members.lose(replica, replica.failure)
                elif self._is_open and not self._turn.locked() and replica.snapshot().is_sleeping:
                    self.members.lose(replica, "it could not recover from a failed step")
            if self.restarter.has_work and (restarting is None or restarting.done()):
                restarting = asyncio.create_task(self._restart())

    def change(self, run: Callable[[], Awaitable[T]]) -> Awaitable[T]:
        """It has its place in the order from this call on."""
        self._num_asked += 1
        return self._take_turn(run)

    def sleep(self, level: int, mode: SleepMode) -> Awaitable[SleepReport]:
        return self._stop(
            _Stop(mode), partial(self._fall_asleep, ReplicaEngine.sleep, level, level)
        )

    def pause(self, mode: SleepMode, clears_cache: bool) -> Awaitable[None]:
        async def run(mode: SleepMode) -> None:
            await self._sleep.pause(mode, clears_cache)
            self.dispatcher.is_paused = True
            if clears_cache:
                self.dispatcher.router.forget()

        return self._stop(_Stop(mode, is_pause=True), run)

    async def resume(self) -> None:
        await self._sleep.resume()
        self.dispatcher.is_paused = False

    async def sleep_without_loss(self) -> SleepReport:
        return await self._fall_asleep(ReplicaEngine.sleep_without_loss, self._info.sleep_level)

    async def step_aside(self) -> bool:
        if self.dispatcher.has_admitted_requests or self._sleep.level:
            return False
        await self._fall_asleep(ReplicaEngine.sleep_deeply, 2)
        return True

    async def wake_up(self, tags: Collection[str]) -> SleepReport:
        return await self._with_a_replica(partial(self._sleep.wake_up, tags))

    async def can_restore_weights(self) -> bool:
        """One replica is enough, since the others can copy from it."""
        asked = await self.members.each(self.members.up, ReplicaEngine.can_restore_weights)
        return any(asked.require_success().values()) or not asked.results

    async def update_weights(
        self, weights: TensorSource | Path, version: str | None, done: Future[str]
    ) -> str:
        if not done.set_running_or_notify_cancel():
            return ""
        async with AsyncExitStack() as stack:
            given: Any = weights
            if not isinstance(weights, Path):
                given = await stack.enter_async_context(self.weights.shared(tensors_of(weights)))

            async def update() -> str:
                async with self._sleep.without_steps():
                    self.dispatcher.router.forget()
                    return await self.weights.update(given, version)

            version = await self._with_a_replica(update)
        if WEIGHTS not in self._sleep.freed:
            # A replica that had no source may need more than this update.
            await self.weights.supply_missing()
        return version

    async def save_checkpoint(self, target: Path) -> None:
        self.is_writing = True
        try:
            await self._with_a_replica(partial(self.weights.save, target))
        finally:
            self.is_writing = False

    async def reset_prefix_cache(self) -> None:
        self.dispatcher.router.forget()
        await self.ask_all(ReplicaEngine.reset_prefix_cache)

    async def clear_cache(self) -> None:
        self.dispatcher.router.forget()
        await self.ask_all(ReplicaEngine.clear_cache)

    async def warm_up(self, programs: list[tuple[str, int]] | None) -> None:
        if programs is None:  # so that no request waits for a restarted replica's programs either
            self.restarter.launch = self.restarter.launch._replace(warms_up=True)
        await self.ask_all(ReplicaEngine.warm_up_aside, programs)

    async def ask_all(self, command: Command[..., T], *arguments: Any) -> list[T]:
        outcomes = await self.members.each(self.members.up, command, *arguments)
        return list(outcomes.require_success().values())

    async def ask_one(self, command: Command[..., T], *arguments: Any) -> T:
        outcomes = await self.members.each(self.members.up[:1], command, *arguments)
        return next(iter(outcomes.require_some(command.__name__).values()))

    @property
    def _is_open(self) -> bool:
        """Whether a request may go to a replica now."""
        is_changing = self._num_done < self._num_asked and not self._draining
        return not (is_changing or self._sleep.is_sleeping)

    @property
    def _drains_to_sleep(self) -> bool:
        return self._draining is not None and not self._draining.is_pause

    def _stop(self, own: _Stop, stop: Callable[[SleepMode], Awaitable[T]]) -> Awaitable[T]:
        for earlier in self._stops if own.mode == "abort" else ():  # the way out of a long wait
            earlier.mode = "abort" if earlier.mode == "wait" else earlier.mode
        self._stops.append(own)

        async def run() -> T:
            try:
                await self._drain(own)
                result = await stop(own.mode)
            finally:
                self._stops.remove(own)
            if own.mode == "abort":
                self.dispatcher.abort_unplaced()
            return result

        return self.change(run)

    async def _with_a_replica(self, run: Callable[[], Awaitable[T]]) -> T:
        """Replicas that seem to be up may have died just now, so `run` gets a second attempt."""
        await self.restarter.require_one()
        with suppress(ReplicaLostError):
            return await run()
        await self.restarter.require_one()
        return await run()

    async def _take_turn(self, run: Callable[[], Awaitable[T]]) -> T:
        async with self._turn:
            try:
                return await run()
            finally:
                self._num_done += 1
                if not self._sleep.is_sleeping:
                    self.dispatcher.place()
                while self._held and self._held[0][0] <= self._num_done:
                    self._admit(self._held.popleft()[1])

    def _admit(self, submission: Submission) -> None:
        if self._sleep.is_sleeping and not self.dispatcher.is_paused:
            refusal = "the engine is asleep; call wake_up() first"
        elif self._drains_to_sleep:
            refusal = "the engine is finishing its requests in order to sleep"
        else:
            return self.dispatcher.admit(submission)
        return self.dispatcher.fail(submission, EngineSleepingError(refusal))

    async def _drain(self, stop: _Stop) -> None:
        """The wait is here, and not in each replica, so that requests can still move."""
        try:
            while stop.mode == "wait" and self.dispatcher.has_admitted_requests:
                if self._sleep.is_sleeping or self.dispatcher.is_paused:
                    return
                self._draining = stop
                while self._held and self._drains_to_sleep:
                    self._admit(self._held.popleft()[1])
                await self.restarter.require_one()
                self.dispatcher.place()
                await asyncio.sleep(_POLL_S)
        finally:
            self._draining = None

    async def _fall_asleep(
        self, command: Command[..., SleepReport], level: int, *arguments: Any
    ) -> SleepReport:
        if level:
            await self.restarter.finish_starts()
            self.dispatcher.router.forget()
        return await self._sleep.sleep(command, level, *arguments)

    async def _restart(self) -> None:
        """It has its turn like a change, but requests do not wait for it."""
        async with self._turn:
            await self.restarter.advance(may_start=not self._sleep.freed)
            if not self._sleep.is_sleeping:
                self.dispatcher.place()

    def _note_loss(self, member: Member, reason: str) -> None:
        self.dispatcher.take_back(member, reason)
        if self._is_open:
            self.dispatcher.place()
