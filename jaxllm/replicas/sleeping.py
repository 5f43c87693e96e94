"""Sleeps, wakes and pauses all replicas, and takes back a change that only some could make."""

import time
from collections.abc import AsyncIterator, Collection, Iterable
from contextlib import asynccontextmanager
from typing import Any

from jaxllm.engine.handle import KV_CACHE, SCHEDULING, WEIGHTS
from jaxllm.outputs import SleepReport
from jaxllm.replicas.engine import ReplicaEngine
from jaxllm.replicas.members import Member, Members, answer
from jaxllm.replicas.replica import Command, Replica
from jaxllm.replicas.weights import SharedWeights

_MEMORY = frozenset({WEIGHTS, KV_CACHE})


class SharedSleep:
    """For the front end's event loop, and one change at a time.

    It keeps the state itself, since there may be no replica to ask.
    """

    def __init__(self, members: Members, weights: SharedWeights) -> None:
        self._members, self._weights = members, weights
        self.is_sleeping, self.level = False, 0
        self.freed: frozenset[str] = frozenset()
        self._pause_clears_cache: bool | None = None  # None unless it is paused

    async def sleep(
        self, command: Command[..., SleepReport], level: int, *arguments: Any
    ) -> SleepReport:
        """`level` is what the command reaches, if no replica says otherwise."""
        members, start = self._members, time.perf_counter()
        outcomes = await members.each(members.up, command, *arguments)
        if outcomes.errors:
            await self._undo(outcomes.results)
        reports = outcomes.require_success().values()
        self.is_sleeping = True
        if level:
            levels = [member.snapshot().sleep_level for member in members.up]
            self.freed, self.level = _MEMORY, min(levels, default=max(self.level, level))
        return self._report(start, reports)

    async def wake_up(self, tags: Collection[str]) -> SleepReport:
        members, start, reports = self._members, time.perf_counter(), list[SleepReport]()
        # Only some may have files to read, and the others' kept requests must wait for a copy.
        goes_first = WEIGHTS in tags and len(members.complete) < len(members.up)
        for stage in [[WEIGHTS], tags] if goes_first else [tags]:
            outcomes = await members.each(members.up, ReplicaEngine.wake_up, stage)
            if outcomes.errors:
                await self._undo(members.up if reports else outcomes.results)
            reports += outcomes.require_some("wake_up").values()
            if WEIGHTS in stage:
                await self._weights.supply_missing()
        self.freed = self.freed.difference(tags)
        self.level = self.level if self.freed == _MEMORY else 0
        if not all(outcomes.results.values()) and any(outcomes.results.values()):
            await members.insist(members.up, ReplicaEngine.wake_up, [SCHEDULING])  # one is new
        self.is_sleeping = not any(outcomes.results.values())
        missing = {name for x in outcomes.results.values() for name in x.missing_weights}
        return self._report(start, reports, () if members.complete else missing)

    async def pause(self, mode: str, clears_cache: bool) -> None:
        await self._members.insist(self._members.up, ReplicaEngine.pause, mode, clears_cache)
        self._pause_clears_cache = clears_cache

    async def resume(self) -> None:
        self._pause_clears_cache = None
        await self._members.insist(self._members.up, ReplicaEngine.resume)

    @asynccontextmanager
    async def without_steps(self) -> AsyncIterator[None]:
        """No replica takes a step inside the block."""
        members = self._members
        if not self.is_sleeping:
            await members.insist(members.up, ReplicaEngine.sleep, 0, "keep")
        try:
            yield
        finally:
            if not self.is_sleeping:
                await members.insist(members.up, ReplicaEngine.wake_up, [SCHEDULING])

    async def align(self, replica: Replica) -> None:
        """Brings a replica from any state to that of the set, and loses nothing that it holds."""
        if self._pause_clears_cache is not None and not replica.snapshot().is_paused:
            await answer(replica.call(ReplicaEngine.pause, "keep", self._pause_clears_cache))
        if self.freed:
            await answer(replica.call(ReplicaEngine.sleep_without_loss))
        if held := _MEMORY - self.freed:
            await answer(replica.call(ReplicaEngine.wake_up, held))
        if self.is_sleeping and not self.freed:
            await answer(replica.call(ReplicaEngine.sleep, 0, "keep"))

    async def _undo(self, members: Iterable[Member]) -> None:
        for replica in [member.replica for member in members if member.replica]:
            try:
                await self.align(replica)
            except Exception as error:
                self._members.lose(replica, f"it could not undo a change: {error}")
        if WEIGHTS not in self.freed:
            await self._weights.supply_missing()  # level 2 may have dropped an update

    def _report(
        self, start: float, reports: Collection[SleepReport], missing: Iterable[str] = ()
    ) -> SleepReport:
        moved, freed = sum(x.moved_bytes for x in reports), sum(x.freed_bytes for x in reports)
        seconds = time.perf_counter() - start
        return SleepReport(seconds, moved, freed, self.is_sleeping, tuple(sorted(missing)))
