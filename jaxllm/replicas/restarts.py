"""Starts a replica in the place of each that is lost, and lets it serve once it has caught up."""

import asyncio
import time
from dataclasses import dataclass

from jaxllm._reporting import logger
from jaxllm.engine.requests.inputs import InputProcessor
from jaxllm.errors import CheckpointError, EngineError, EngineStalledError
from jaxllm.replicas.engine import Identity, Launch
from jaxllm.replicas.members import Member, Members
from jaxllm.replicas.replica import Backend, Replica
from jaxllm.replicas.sleeping import SharedSleep
from jaxllm.replicas.weights import SharedWeights

_POLL_S = 0.02
_MAX_LEAVING_S = 30  # a process that hangs in a driver may never end
_FIRST_PAUSE_S, _MAX_PAUSE_S = 1.0, 60.0
_MAX_FAILURES = 3  # in a row in each place, after which a set without a replica gives up


@dataclass
class _Vacancy:
    starting: Replica | None = None
    num_failures: int = 0
    not_before: float = 0.0
    last_error: str = ""


class Restarter:
    """For the front end's event loop. Its coroutines count as changes, and run one at a time."""

    def __init__(
        self,
        members: Members,
        backend: Backend,
        launch: Launch,
        identity: Identity,
        inputs: InputProcessor,
        weights: SharedWeights,
        sleep: SharedSleep,
    ) -> None:
        self._members, self._backend, self.launch = members, backend, launch
        self._identity, self._inputs, self._weights, self._sleep = identity, inputs, weights, sleep
        self._vacancies = {member: _Vacancy() for member in members.all}

    @property
    def is_hopeless(self) -> bool:
        if self._members.up:
            return False
        failures = (x.num_failures for x in self._vacancies.values())
        return not self._backend.can_restart or min(failures) >= _MAX_FAILURES

    def hopeless_error(self) -> EngineStalledError:
        errors = (x.last_error for x in self._vacancies.values() if x.last_error)
        cause = next(errors, "a thread's device may be hung")
        return EngineStalledError(f"every replica is lost, and none could be restarted: {cause}")

    @property
    def has_work(self) -> bool:
        """A replica takes its devices when it starts, so none starts while the others sleep."""
        may_start = not self._sleep.freed and any(map(self._is_due, self._members.all))
        return may_start or any(replica.started.done() for replica in self.starting)

    @property
    def starting(self) -> list[Replica]:
        return [x.starting for x in self._vacancies.values() if x.starting]

    async def advance(self, may_start: bool) -> None:
        for member, vacancy in self._vacancies.items():
            if may_start and self._is_due(member):
                logger.info("restarting replica %d", member.index)
                try:
                    vacancy.starting = self._backend.start(member.index, self.launch)
                except Exception as error:
                    self._note_failure(member, error)
            if vacancy.starting and vacancy.starting.started.done():
                await self._join(member, vacancy.starting)

    async def require_one(self) -> None:
        """For a change that needs a replica, even if that must start during a sleep."""
        if self._members.up:
            return
        while not self._members.up:
            if self.is_hopeless:
                raise self.hopeless_error()
            await self.advance(may_start=True)
            await asyncio.sleep(_POLL_S)
        if self._sleep.freed:
            await self.finish_starts()

    async def finish_starts(self) -> None:
        """So that a sleep frees every device. Ending them instead might never let one start."""
        for member, vacancy in self._vacancies.items():
            if vacancy.starting and not vacancy.starting.is_placed:
                self._dismiss(member)
        deadline = time.monotonic() + _MAX_LEAVING_S
        while self.starting or (
            time.monotonic() < deadline and not all(map(_has_left, self._members.all))
        ):
            await self.advance(may_start=False)
            await asyncio.sleep(_POLL_S)

    def _is_due(self, member: Member) -> bool:
        vacancy = self._vacancies[member]
        is_vacant = not (member.replica or vacancy.starting) and _has_left(member)
        return is_vacant and self._backend.can_restart and time.monotonic() >= vacancy.not_before

    async def _join(self, member: Member, replica: Replica) -> None:
        try:
            self._check(replica.started.result(), member.index)
            replica.inputs = self._inputs
            await self._weights.catch_up(replica)
            await self._sleep.align(replica)
        except Exception as error:
            self._dismiss(member)
            self._note_failure(member, error)
            return
        self._vacancies[member], member.replica, member.previous = _Vacancy(), replica, None
        member.num_restarts += 1
        if replica.snapshot().has_all_weights:
            logger.info("replica %d is back, at version %s", member.index, self._weights.version)
        else:
            logger.warning("replica %d is back, and waits for update_weights", member.index)

    def _check(self, found: Identity, index: int) -> None:
        found.require_same_platform(self._identity, index)
        if found.model_hash != self._identity.model_hash:
            raise CheckpointError("the model's config or tokenizer has changed since the start")
        if (length := found.info.capacity.max_model_len) < self._inputs.max_model_len:
            raise EngineError(
                f"its device now has memory for only {length:,} tokens of context, and the others "
                f"take {self._inputs.max_model_len:,}"
            )

    def _dismiss(self, member: Member) -> None:
        vacancy = self._vacancies[member]
        if vacancy.starting:
            vacancy.starting.close()
            member.previous, vacancy.starting = vacancy.starting, None

    def _note_failure(self, member: Member, error: Exception) -> None:
        vacancy = self._vacancies[member]
        pause_s = min(_FIRST_PAUSE_S * 2 ** min(vacancy.num_failures, 16), _MAX_PAUSE_S)
        vacancy.num_failures += 1
        vacancy.not_before, vacancy.last_error = time.monotonic() + pause_s, str(error)
        logger.error("replica %d did not start; again in %g s: %s", member.index, pause_s, error)


def _has_left(member: Member) -> bool:
    return member.previous is None or member.previous.ended.done()
