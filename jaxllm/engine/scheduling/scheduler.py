"""Decides what each step computes. Plain Python over integers.

Prefill, chunked prefill and decode are one case: a sequence gets as many of its unscheduled
tokens as the step has room for. They go by priority and then by age, and the last is preempted.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Protocol

from jaxllm.engine.scheduling.adapter_pool import AdapterPool
from jaxllm.engine.scheduling.cache_manager import CacheManager
from jaxllm.engine.scheduling.capacity import Capacity
from jaxllm.engine.scheduling.media import PlacedCrop, PromptMedia, num_blocks
from jaxllm.engine.scheduling.sequence import Sequence
from jaxllm.engine.scheduling.waiting import WaitingQueue

# Beside other sequences, a step may cost this many times a full chunk at the start of a prompt.
_MAX_RELATIVE_COST = 1.25
_MIN_CHUNK = 512  # a smaller one would wait for the weights, and end no sooner
_MAX_REUSED_PAGES = 2**16  # by the sequences that one step admits; each takes the host about 1 µs
_MAX_DESCRIBED = 256


@dataclass(slots=True)
class Chunk:
    sequence: Sequence
    start: int
    end: int
    samples: bool = False  # it reaches the sequence's last known token
    snapshot: int | None = None  # takes a copy of the sequence's slot after the step
    # The rest is only for an engine that speculates.
    is_first: bool = False  # since the sequence got its slot
    is_decoding: bool = False  # it goes on from the token that the sequence's last chunk gave
    is_provisional: bool = False  # it lies earlier by as many drafts as the step in flight rejects
    num_drafts: int = 0  # its last tokens


@dataclass
class Plan:
    chunks: list[Chunk] = field(default_factory=list)
    # The sequences that got a slot in this step, each with the snapshot that it starts from.
    admitted: list[tuple[Sequence, int | None]] = field(default_factory=list)
    num_tokens: int = 0
    max_tokens: int = 0  # lowered by a chunk that is deep in its prompt
    num_pairs: int = 0  # of a token in a prompt, and an earlier one that it attends to
    width: int = 1  # the most tokens that it gives a sequence
    has_media: bool = False  # in some chunk's prompt
    crops: dict[bytes, PlacedCrop] = field(default_factory=dict)  # whose rows it reads, by key
    encoded: list[PlacedCrop] = field(default_factory=list)  # those that it must encode first
    media_blocks: dict[bytes, list[int]] = field(default_factory=dict)  # for each of `crops`
    encoder_cost: float = 0  # in tokens
    is_closed: bool = False  # a running sequence found no room, and no newcomer may pass it

    def __str__(self) -> str:
        """It is for the log, so it has nothing that users wrote."""
        spans = ", ".join(f"{chunk.start}-{chunk.end}" for chunk in self.chunks[:_MAX_DESCRIBED])
        return f"{self.num_tokens} tokens of {len(self.chunks)} sequences, at positions {spans}"


class DraftPolicy(Protocol):
    def num_drafts(self, plan: Plan, num_able: int) -> int:
        """How many drafts each of the `num_able` chunks that could take some should get."""

    def note(self, num_accepted: int) -> None:
        """Learns how many of one chunk's drafts were accepted."""


class Scheduler:
    def __init__(
        self,
        capacity: Capacity,
        prefix_caching: bool,
        pairs_per_token: float = math.inf,
        draft_policy: DraftPolicy | None = None,
        can_encode: Callable[[], bool] = lambda: True,
    ) -> None:
        """Attention over `pairs_per_token` pairs costs as much as the rest of one token."""
        self._capacity, self._pairs_per_token = capacity, pairs_per_token
        self.draft_policy, full = draft_policy, capacity.max_num_batched_tokens
        self._max_cost = _MAX_RELATIVE_COST * (full + _num_pairs(0, full) / pairs_per_token)
        self.cache = CacheManager(capacity, prefix_caching)
        self.adapters = AdapterPool(capacity.max_loras) if capacity.max_loras else None
        self._waiting = WaitingQueue()
        self._running: dict[Sequence, None] = {}  # by priority, and then by admission
        self._num_chunks_in_flight = 0
        self.num_preemptions, self.can_encode = 0, can_encode

    @property
    def has_work(self) -> bool:
        return bool(self._waiting or self._running or self._num_chunks_in_flight)

    @property
    def running(self) -> list[Sequence]:
        return list(self._running)

    def load(self) -> tuple[int, int, float]:
        """Sequences running and waiting, and the share held of the fullest pool. For any thread."""
        shares = (1 - pool.num_available / pool.size for pool in self.cache.pools.values())
        return len(self._running), len(self._waiting), max(shares, default=0.0)

    def can_ever_run(self, media: PromptMedia) -> bool:
        most = self._capacity.max_num_batched_tokens
        return all(end - start <= most for start, end in media.whole_spans)

    def add(self, sequence: Sequence) -> None:
        self._waiting.add(sequence)
        if self.adapters:
            self.adapters.add(sequence)

    def finish(self, sequence: Sequence) -> None:
        sequence.is_finished = True
        self._waiting.discard(sequence)
        if sequence in self._running:
            del self._running[sequence]
            self.cache.release(sequence)
        if self.adapters:
            self.adapters.forget(sequence)

    def preempt(self, sequence: Sequence) -> None:
        """No step may be in flight."""
        del self._running[sequence]
        self.cache.release(sequence)
        if self.adapters:
            self.adapters.release(sequence)
        self._waiting.add(sequence, goes_first=True)

    def preempt_all(self) -> None:
        """No step may be in flight."""
        while self._running:
            self._preempt_last()

    def schedule(self) -> Plan | None:
        """The next step, or None if nothing can run until the step in flight is complete."""
        plan = Plan(max_tokens=self._capacity.max_num_batched_tokens)
        num_preemptions = self.num_preemptions
        if not self._continue_running(plan):
            return None
        if self._waiting and self.num_preemptions == num_preemptions and not plan.is_closed:
            self._admit_waiting(plan)
        if plan.crops:  # only now is it certain that the step will run
            plan.media_blocks = self.cache.media.assign(plan.crops.values())
        if self.draft_policy and plan.chunks:
            self._add_drafts(plan, self.draft_policy)
        for chunk in plan.chunks:
            sequence = chunk.sequence
            sequence.num_scheduled = chunk.end
            chunk.samples = chunk.end >= sequence.num_known
            sequence.num_unread += chunk.samples + chunk.num_drafts
            if not (chunk.num_drafts or chunk.is_provisional):  # or its end is not known yet
                chunk.snapshot = self.cache.take_snapshot(chunk.end)
        self._num_chunks_in_flight += len(plan.chunks)
        return plan if plan.chunks else None

    def complete(self, chunk: Chunk, token_ids: list[int]) -> None:
        """Records a result. Finish a sequence first if its result must not be cached."""
        self._num_chunks_in_flight -= 1
        sequence, end = chunk.sequence, chunk.end
        if not sequence.is_finished:
            if chunk.samples:
                sequence.num_unread -= 1 + chunk.num_drafts
                sequence.extend(token_ids)
            if chunk.is_decoding:
                end = sequence.length - 1
                sequence.num_scheduled -= 1 + chunk.num_drafts - len(token_ids)
            if chunk.num_drafts and self.draft_policy:
                self.draft_policy.note(max(0, len(token_ids) - 1))
                # No token means non-finite logits. A step without drafts shows whose fault it is.
                sequence.may_draft &= bool(token_ids)
            self.cache.advance(sequence, end, chunk.snapshot)
        if chunk.snapshot is not None:
            self.cache.snapshots.release(chunk.snapshot)

    def _continue_running(self, plan: Plan) -> bool:
        """A sequence leaves a token for every later one, so that no prefill holds up a decode."""
        for count, sequence in enumerate(running := list(self._running), start=1):
            if sequence.num_known == sequence.max_length:  # its last token is in flight
                continue
            while sequence.slot and not self._add_chunk(plan, sequence, len(self._running) - count):
                # The step in flight may free pages, and it holds tokens that a victim would need.
                if self._num_chunks_in_flight:
                    return False
                self._preempt_last()
                self.num_preemptions += 1
        if plan.is_closed and not plan.chunks and len(self._running) < len(running):
            plan.is_closed = False  # it had left tokens for sequences that were then preempted
            return self._continue_running(plan)
        return True

    def _add_drafts(self, plan: Plan, policy: DraftPolicy) -> None:
        """Drafts get the tokens and pages that are left, and so never hold up other work."""
        admitted, able = {sequence for sequence, _ in plan.admitted}, []
        for chunk in plan.chunks:
            sequence = chunk.sequence
            chunk.is_first = sequence in admitted
            is_latest = chunk.start == sequence.num_known - 1 >= len(sequence.prompt.token_ids)
            chunk.is_decoding = is_latest and not chunk.is_first
            chunk.is_provisional = sequence.num_unread > 1
            if chunk.is_decoding and sequence.may_draft:
                able.append(chunk)
        plan.chunks.sort(key=lambda chunk: not chunk.is_decoding)  # as recurrent layers need
        wanted = policy.num_drafts(plan, len(able))
        for chunk in able if wanted else ():
            room = chunk.sequence.max_length - 1 - chunk.end
            count = min(wanted, room, plan.max_tokens - plan.num_tokens)
            if count > 0 and self.cache.grow(chunk.sequence, chunk.end + count):
                chunk.end += count
                plan.num_tokens += count
                chunk.num_drafts, plan.width = count, 1 + self._capacity.num_drafts

    def _preempt_last(self) -> None:
        self.preempt(next(reversed(self._running)))

    def _admit_waiting(self, plan: Plan) -> None:
        seats = len(self.cache.free_slots)
        if not seats or plan.num_tokens == plan.max_tokens:
            return
        coming = {key for running in self._running for key in self.cache.keys_in_progress(running)}
        num_reused = 0
        for sequence in self.adapters.admissible(self._waiting) if self.adapters else self._waiting:
            if not seats or plan.num_tokens == plan.max_tokens or num_reused > _MAX_REUSED_PAGES:
                break
            if (media := sequence.prompt.media) and not self.can_encode():
                continue
            seats -= 1
            if (cached := self._find_prefix(sequence, coming)) is None:
                continue
            num_reused += len(cached)
            if not self.cache.can_admit(sequence, cached):
                break
            if media and not self._can_begin(plan, media, len(cached) * self._capacity.page_size):
                break
            plan.admitted.append((sequence, self.cache.admit(sequence, cached)))
            if self.adapters:
                self.adapters.hold(sequence)
            if sequence.num_cached_tokens is None:
                sequence.num_cached_tokens = sequence.num_computed
            self._running[sequence] = None
            has_pages = self._add_chunk(plan, sequence)
            assert has_pages, "can_admit found room for them"
            coming.update(self.cache.keys_in_progress(sequence))
        for sequence, _ in plan.admitted:
            self._waiting.discard(sequence)
        if plan.admitted:
            self._running = dict.fromkeys(sorted(self._running, key=attrgetter("priority")))

    def _find_prefix(self, sequence: Sequence, coming: set[bytes]) -> list[bytes] | None:
        """None while another sequence computes more of it, so that n samples prefill once."""
        is_all_prompt = sequence.reads_cache and not sequence.output_ids
        if is_all_prompt and sequence.prompt.awaited_key in coming:
            return None
        keys = self.cache.reusable_keys(sequence)
        num_cached = self.cache.count_cached_pages(keys, sequence.prompt.media)
        awaited = next(filter(coming.__contains__, reversed(keys[num_cached:])), None)
        if awaited and is_all_prompt:
            sequence.prompt.awaited_key = awaited
        return None if awaited else keys[:num_cached]

    def _add_chunk(self, plan: Plan, sequence: Sequence, num_reserved: int = 0) -> bool:
        start, end, max_tokens = sequence.num_scheduled, sequence.num_known, plan.max_tokens
        if is_prefill := end - start > 1:
            num_taken = plan.num_tokens + num_reserved
            if len(self._running) > 1:
                max_tokens = self._affordable_tokens(plan, num_taken, start, end)
            end = self.cache.chunk_end(sequence, min(end, start + max_tokens - num_taken))
        if (media := sequence.prompt.media) and start < media.end:
            if not self._can_begin(plan, media, start, num_reserved):
                plan.is_closed = True
                return True
            end = self._end_among_crops(plan, media, start, max(end, media.least_end(start)))
            max_tokens = max(max_tokens, plan.num_tokens + num_reserved + end - start)
        if not self.cache.grow(sequence, end):
            return False
        if media:
            plan.has_media = True
            self._add_crops(plan, media.crops_in(start, end))
        plan.chunks.append(Chunk(sequence, start, end))
        plan.num_tokens += end - start
        if is_prefill:
            plan.max_tokens = max_tokens
            plan.num_pairs += _num_pairs(start, end)
        return True

    def _can_begin(self, plan: Plan, media: PromptMedia, start: int, num_reserved: int = 0) -> bool:
        """Whether the least chunk from there fits. It does in a step that has nothing else."""
        end = media.least_end(start)
        has_tokens = plan.num_tokens + num_reserved + end - start <= plan.max_tokens
        return has_tokens and self._end_among_crops(plan, media, start, end) == end

    def _end_among_crops(self, plan: Plan, media: PromptMedia, start: int, end: int) -> int:
        """Where the cache of encoder outputs is full, or encoding has made the step too dear.

        A step may always encode what its first span needs, and then read those rows.
        """
        pool, taken, is_encoding = self.cache.media, set(plan.crops), bool(plan.encoded)
        room = pool.blocks.size - sum(num_blocks(x.crop.num_rows) for x in plan.crops.values())
        spent = plan.num_tokens + plan.num_pairs / self._pairs_per_token + plan.encoder_cost
        reach, least = start + self._max_cost - spent, start  # the end that the step can afford
        for crop in media.crops_in(start, end):
            if crop.key in taken or crop.start >= end:
                continue
            taken.add(crop.key)
            if (room := room - num_blocks(crop.crop.num_rows)) < 0:
                end = crop.start
            elif not pool.has(crop):
                reach -= crop.cost
                if is_encoding and crop.start >= least and reach < crop.end:
                    end = crop.start
                else:
                    is_encoding, least = True, media.least_end(crop.end - 1)
                    end = min(end, max(least, int(reach)))
        return media.last_cut(max(start, end))

    def _add_crops(self, plan: Plan, crops: tuple[PlacedCrop, ...]) -> None:
        for crop in crops:
            if crop.key not in plan.crops and not self.cache.media.has(crop):
                plan.encoded.append(crop)
                plan.encoder_cost += crop.cost
            plan.crops[crop.key] = crop

    def _affordable_tokens(self, plan: Plan, num_taken: int, start: int, end: int) -> int:
        """The whole step's size. It is a bucket, since padding would cost as much as tokens."""
        size = plan.max_tokens
        for smaller in reversed(self._capacity.token_buckets):
            stop = min(end, start + size - num_taken)
            num_pairs = plan.num_pairs + _num_pairs(start, stop)
            cost = num_taken + stop - start + num_pairs / self._pairs_per_token + plan.encoder_cost
            if cost <= self._max_cost or smaller <= num_taken or smaller < _MIN_CHUNK:
                break
            size = min(size, smaller)
        return size


def _num_pairs(start: int, end: int) -> int:
    return (end - start) * (start + end) // 2
