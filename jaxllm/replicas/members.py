"""The places of a set of replicas: which of them are filled, and commands that go to several."""

import asyncio
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Generic

from jaxllm._reporting import logger
from jaxllm.engine.handle import EngineSnapshot
from jaxllm.engine.stats import Stats, live_sum
from jaxllm.errors import ReplicaLostError
from jaxllm.replicas.replica import LOSSES, Command, Replica, T


@dataclass(eq=False)
class Member:
    """One place, which a new replica fills when the last is lost."""

    index: int
    replica: Replica | None  # that serves
    previous: Replica | None = None
    past_stats: Stats = field(default_factory=Stats)
    num_restarts: int = 0

    def snapshot(self) -> EngineSnapshot:
        """For any thread. Its counts go on over restarts."""
        past, replica = self.past_stats, self.replica
        if replica is None:
            return EngineSnapshot(
                health="down",
                is_sleeping=True,
                sleep_level=0,
                weight_version="",
                has_all_weights=False,
                has_requests=False,
                num_running=0,
                num_waiting=0,
                cache_usage=0.0,
                stats=past,
                num_restarts=self.num_restarts,
            )
        now = replica.snapshot()
        return now._replace(stats=live_sum([past, now.stats]), num_restarts=self.num_restarts)


@dataclass
class Outcomes(Generic[T]):
    """The answers to one command. A replica that was lost meanwhile has none."""

    results: dict[Member, T] = field(default_factory=dict)
    errors: dict[Member, Exception] = field(default_factory=dict)

    def require_success(self) -> dict[Member, T]:
        """Raises the error that all replicas had, or else one that names its replica."""
        for member, error in self.errors.items():
            if self.results or len(set(map(str, self.errors.values()))) > 1:
                error.args = (f"replica {member.index}: {error}",)
            raise error
        return self.results

    def require_some(self, action: str) -> dict[Member, T]:
        if not self.require_success():
            raise ReplicaLostError(f"every replica was lost during {action}")
        return self.results


class Members:
    """For the front end's event loop."""

    def __init__(self, replicas: Iterable[Replica]) -> None:
        self.all = [Member(index, replica) for index, replica in enumerate(replicas)]
        self.on_loss: Callable[[Member, str], None] = lambda member, reason: None

    @property
    def up(self) -> list[Member]:
        return [member for member in self.all if member.replica]

    @property
    def complete(self) -> list[Member]:
        """The members whose replica lacks no weight."""
        return [x for x in self.all if x.replica and x.replica.snapshot().has_all_weights]

    def lose(self, replica: Replica, reason: str) -> None:
        """Ends the replica, unless it is already lost."""
        for member in self.all:
            if member.replica is replica:
                logger.error("replica %d is lost: %s", member.index, reason)
                past = member.snapshot().stats
                member.replica, member.previous = None, replica
                member.past_stats = Stats(**{name: getattr(past, name) for name in vars(Stats())})
                replica.close()
                self.on_loss(member, reason)

    async def each(
        self, members: Iterable[Member], command: Command[..., T], *arguments: Any
    ) -> Outcomes[T]:
        """Sends the command to all these members at once, and waits for their answers."""
        sent = [(x, x.replica, x.replica.call(command, *arguments)) for x in members if x.replica]
        outcomes = Outcomes[T]()
        for member, replica, future in sent:
            try:
                outcomes.results[member] = await answer(future)
            except LOSSES as error:
                self.lose(replica, str(error))
            except Exception as error:
                outcomes.errors[member] = error
        return outcomes

    async def insist(
        self, members: Iterable[Member], command: Command[..., Any], *arguments: Any
    ) -> None:
        """A replica that fails the command would be out of step, so it is ended."""
        for member, error in (await self.each(members, command, *arguments)).errors.items():
            if member.replica:
                self.lose(member.replica, f"it could not follow the others: {error}")


def answer(future: Future[T]) -> asyncio.Future[T]:
    """A replica goes on with a command, even if nobody waits for it any more."""
    return asyncio.shield(asyncio.wrap_future(future))
