"""Follows each request to its replica and back, and moves it if that replica is lost."""

import asyncio
import random
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import Future
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial

from jaxllm.engine.handle import EngineInfo
from jaxllm.engine.requests.delivery import Mailbox
from jaxllm.engine.requests.factory import CompletionFactory
from jaxllm.engine.requests.request import Request, SampleDelta, Sink
from jaxllm.errors import JaxLLMError, ReplicaLostError, as_jaxllm_error
from jaxllm.outputs import CompletionOutput
from jaxllm.replicas.engine import ReplicaEngine
from jaxllm.replicas.members import Member, Members
from jaxllm.replicas.replica import LOSSES, Replica
from jaxllm.replicas.routing import Router
from jaxllm.runtime.garbage import FewerCollections

_MAX_LOSSES = 3  # a request that has seen so many replicas die may be what kills them


@dataclass(eq=False)
class Submission:
    """One call of `submit`."""

    requests: list[Request]
    sink: Sink
    accepted: Future[None]
    num_unanswered: int = 0  # replicas that have been sent a part of it


@dataclass(eq=False, slots=True)
class _Ticket:
    request: Request
    submission: Submission
    unfinished: set[int]  # by the index of the sample
    member: Member | None = None
    latest: dict[int, CompletionOutput] = field(default_factory=dict)  # that its caller has had
    is_admitted: bool = False
    is_aborted: bool = False
    num_losses: int = 0


class Dispatcher:
    """For the front end's event loop."""

    def __init__(
        self, members: Members, info: EngineInfo, seed: int, loop: asyncio.AbstractEventLoop
    ) -> None:
        capacity = info.capacity
        num_pages = max(capacity.num_pages.values(), default=0) or capacity.pages_for(
            capacity.max_model_len * capacity.num_snapshots
        )
        self.router = Router(
            len(members.all),
            capacity.page_size,
            num_pages if info.has_prefix_caching else 0,
            capacity.max_num_seqs,
        )
        self._members, self._loop, self._mailbox = members, loop, Mailbox(loop)
        self._max_model_len, self._seeds = capacity.max_model_len, random.Random(seed)
        self._make_completions = CompletionFactory(None, frozenset(), self._max_model_len, 0)
        self._tickets: dict[int, _Ticket] = {}
        self._unplaced: dict[_Ticket, None] = {}  # admitted, and on no replica
        self.is_paused = False  # then they stay there
        self._fewer_collections = FewerCollections()

    @property
    def has_requests(self) -> bool:
        return bool(self._tickets)

    @property
    def has_admitted_requests(self) -> bool:
        return bool(self._unplaced) or any(self.router.loads)

    @property
    def num_unplaced(self) -> int:
        return len(self._unplaced)

    def register(self, submission: Submission) -> None:
        """From here on its requests can be aborted."""
        for request in submission.requests:
            self._tickets[request.id] = _Ticket(request, submission, set(range(request.params.n)))
        self._fewer_collections.switch(self.has_requests)

    def admit(self, submission: Submission) -> None:
        tickets = self._tickets_of(submission)
        for ticket in tickets:
            ticket.request, ticket.is_admitted = self._made_repeatable(ticket.request), True
        self._end([x for x in tickets if x.is_aborted])
        self._unplaced |= {x: None for x in tickets if not x.is_aborted}
        self.place()
        _accept_if_answered(submission)

    def place(self) -> None:
        """Sends off what is on no replica. If all lack weights, one of them says which."""
        if self.is_paused or not self._unplaced:
            return
        if not (able := self._members.complete or self._members.up):
            return
        parts = defaultdict[tuple[Member, Submission], list[Request]](list)
        indices = [member.index for member in able]
        tickets, self._unplaced = self._unplaced, {}
        for ticket in tickets:
            request = ticket.request
            index = self.router.route(request.prompt_token_ids, request.salts, indices)
            self.router.loads[index] += len(ticket.unfinished)
            ticket.member = self._members.all[index]
            parts[ticket.member, ticket.submission].append(request)
        for (member, submission), requests in parts.items():
            replica = member.replica
            assert replica is not None
            receive = partial(self._receive, member, replica, submission)
            submission.num_unanswered += 1
            added = replica.submit(requests, partial(self._mailbox.post, receive))
            note = partial(self._note_answer, member, replica, submission)
            asyncio.wrap_future(added, loop=self._loop).add_done_callback(note)

    async def abort(self, request_ids: Iterable[int]) -> None:
        by_member = defaultdict[Member, list[int]](list)
        for ticket in filter(None, map(self._tickets.get, request_ids)):
            ticket.is_aborted = True
            if ticket.member:
                by_member[ticket.member].append(ticket.request.id)
            elif ticket.is_admitted:
                self._end([ticket])
        each = self._members.each
        await asyncio.gather(*(each([x], ReplicaEngine.abort, ids) for x, ids in by_member.items()))

    def abort_unplaced(self) -> None:
        self._end(list(self._unplaced))

    def fail(self, submission: Submission, error: JaxLLMError) -> None:
        """Ends all that is left of the submission, on every replica."""
        tickets, by_member = self._tickets_of(submission), defaultdict[Member, list[int]](list)
        for ticket in tickets:
            if ticket.member:
                by_member[ticket.member].append(ticket.request.id)
            self._drop(ticket)
        for member, ids in by_member.items():
            if member.replica:
                member.replica.call(ReplicaEngine.abort, ids)
        if not submission.accepted.done():
            submission.accepted.set_exception(error)
        elif tickets:
            submission.sink(error)

    def fail_all(self, error: JaxLLMError) -> None:
        for submission in {ticket.submission: None for ticket in self._tickets.values()}:
            self.fail(submission, error)

    def take_back(self, member: Member, reason: str) -> None:
        """The requests of a lost replica wait for `place`, but for streams that have begun."""
        self.router.forget(member.index)
        self.router.loads[member.index] = 0
        for ticket in [x for x in self._tickets.values() if x.member is member]:
            ticket.member, ticket.num_losses = None, ticket.num_losses + 1
            has_begun = not ticket.unfinished.isdisjoint(ticket.latest)
            if ticket.is_aborted:
                self._end([ticket])
            elif has_begun or ticket.num_losses == _MAX_LOSSES:
                when = (
                    "during its stream" if has_begun else f"in the last of {_MAX_LOSSES} attempts"
                )
                message = f"the request's replica ({member.index}) was lost {when}: {reason}"
                member.past_stats.finished["error"] += len(ticket.unfinished)
                self._end([ticket], ReplicaLostError(message))
            else:
                self._unplaced[ticket] = None

    def _made_repeatable(self, request: Request) -> Request:
        """Fixes its seed and its length, so that no replica or second attempt changes them."""
        params = request.params
        room = self._max_model_len - len(request.prompt_token_ids)
        if not request.pooling and (params.max_tokens is None or params.max_tokens > room):
            params = copy(params)  # some replicas may have had memory for a longer context
            params.max_tokens = room
        # Drawn as one engine would draw it.
        seed = None if request.pooling or params.seed is not None else self._seeds.getrandbits(64)
        return replace(request, params=params, seed=seed)

    def _note_answer(
        self, member: Member, replica: Replica, submission: Submission, added: asyncio.Future[None]
    ) -> None:
        submission.num_unanswered -= 1
        if isinstance(error := added.exception(), Exception):
            self._receive(member, replica, submission, as_jaxllm_error("add", error))
        _accept_if_answered(submission)

    def _receive(
        self,
        member: Member,
        replica: Replica,
        submission: Submission,
        deltas: list[SampleDelta] | JaxLLMError,
    ) -> None:
        if member.replica is not replica:
            return
        if isinstance(deltas, LOSSES):
            self._members.lose(replica, str(deltas))
        elif isinstance(deltas, JaxLLMError):
            self.fail(submission, deltas)
        elif new := [delta for delta in deltas if self._record(delta)]:
            submission.sink(new)

    def _record(self, delta: SampleDelta) -> bool:
        """False for a request that has failed, and for a sample that an earlier attempt ended."""
        ticket, output = self._tickets.get(delta.request_id), delta.output
        if ticket is None or output.index not in ticket.unfinished:
            return False
        if output.finish_reason is None:
            ticket.latest[output.index] = output
            return True
        ticket.unfinished.remove(output.index)
        if ticket.member:
            self.router.loads[ticket.member.index] -= 1
        if not ticket.unfinished:
            self._drop(ticket)
        return True

    def _end(self, tickets: list[_Ticket], error: JaxLLMError | None = None) -> None:
        """Gives requests that are on no replica the last deltas that an engine would."""
        for ticket in tickets:
            deltas, completions = [], self._make_completions(ticket.request)
            for index in sorted(ticket.unfinished):
                if error:
                    completions[index].fail(error)
                else:
                    completions[index].finish("abort")
                deltas.append(delta := completions[index].take_delta())
                if latest := ticket.latest.get(index):
                    delta.output.cumulative_logprob = latest.cumulative_logprob
                    delta.output.weight_versions = latest.weight_versions.copy()
            self._drop(ticket)
            ticket.submission.sink(deltas)

    def _drop(self, ticket: _Ticket) -> None:
        if ticket.member:
            self.router.loads[ticket.member.index] -= len(ticket.unfinished)
        del self._tickets[ticket.request.id]
        self._unplaced.pop(ticket, None)
        self._fewer_collections.switch(self.has_requests)

    def _tickets_of(self, submission: Submission) -> list[_Ticket]:
        return [x for request in submission.requests if (x := self._tickets.get(request.id))]


def _accept_if_answered(submission: Submission) -> None:
    if not (submission.num_unanswered or submission.accepted.done()):
        submission.accepted.set_result(None)
