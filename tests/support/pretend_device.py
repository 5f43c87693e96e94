"""Runs a scheduler as the engine does, and checks that every read finds the right data."""

from collections import Counter
from dataclasses import replace
from itertools import groupby
from types import SimpleNamespace

import numpy as np

from jaxllm.engine.scheduling.media import PlacedCrop, PromptMedia
from jaxllm.engine.scheduling.scheduler import Scheduler
from jaxllm.engine.scheduling.sequence import Sequence, SharedPrompt
from jaxllm.media.processor import Crop
from pallas_kernels.window import NO_WINDOW, Window
from tests.support.engine import assert_all_free

PAGE = 4
ROW, MAX_CROP_ROWS = 2, 6  # the token that takes a tower's row
KINDS = {
    "global": {"num_pages": {NO_WINDOW: 200}},
    "windowed": {"num_pages": {NO_WINDOW: 200, Window(6): 200}},
    "recurrent": {"num_pages": {NO_WINDOW: 200}, "is_recurrent": True, "num_snapshots": 16},
}


def next_token(prefix):
    return hash(tuple(prefix)) % 2


def salted(token_ids, adapter):
    return SharedPrompt(token_ids, ((0, adapter),) if adapter else ())


def with_media(token_ids, adapter, capacity, rng):
    """Each run of `ROW` is an item, mostly the same one wherever it is equally long."""
    crops, spans, salts = [], [], list(salted(token_ids, adapter).salts)
    for token, run in groupby(range(len(token_ids)), token_ids.__getitem__):
        if token != ROW:
            continue
        rows = np.array(list(run))
        if capacity.media.has_whole_spans:
            rows = rows[: min(MAX_CROP_ROWS, capacity.max_num_batched_tokens)]
            spans.append((rows[0], rows[-1] + 1))
        content = bytes([len(rows), rng.random() < 0.2])
        salts.append((int(rows[0]), content))
        for index, own in enumerate(np.array_split(rows, -(-len(rows) // MAX_CROP_ROWS))):
            fields = content + bytes([index]), rng.choice([0, 2, 99]), "image"
            crops.append(PlacedCrop(own[0], own[-1] + 1, own, *fields, Crop(1, {}, len(own))))
    media = PromptMedia(tuple(crops), tuple(spans)) if crops else None
    return SharedPrompt(token_ids, tuple(salts), media)


class Simulation:
    """A page's row, or a slot, holds the version, prefix and adapter that it came from."""

    def __init__(self, capacity, prefix_caching=True, rng=None):
        """`rng` decides which steps have drafts, and how many of them are right."""
        policy = capacity.num_drafts and SimpleNamespace(
            num_drafts=lambda *_: rng.choice([0, 1, *[capacity.num_drafts] * 4]), note=int
        )
        self.capacity, self.rng, self.rejected = capacity, rng, {}
        self.scheduler = Scheduler(capacity, prefix_caching, draft_policy=policy or None)
        self.rows, self.slots, self.last_token = {}, {}, {}
        self.truth, self.in_flight, self.num_computed = {}, None, 0
        self.num_overtaken = self.num_rejected = 0
        self.adapter_in, self.num_adapter_writes = {0: b""}, 0  # by its slot
        self.blocks, self.media_counts = {}, Counter()
        self.version, self.broken = 0, set()  # sequences that compute NaN

    def add(self, prompt, max_length, stop_length=None, reads_cache=True, priority=0, adapter=b""):
        """At `stop_length` it meets an EOS, which the scheduler cannot foresee."""
        shared = prompt if isinstance(prompt, SharedPrompt) else salted(prompt, adapter)
        sequence, truth = (
            Sequence(shared, max_length, reads_cache, priority, adapter),
            list(shared.token_ids),
        )
        while len(truth) < max_length:
            truth.append(next_token(truth))
        self.truth[sequence] = tuple(truth), stop_length or max_length
        self.scheduler.add(sequence)
        return sequence

    def step(self):
        results, before = None, self.scheduler.running
        plan = self.scheduler.schedule()
        self.assert_in_order(before, [x for x, _ in plan.admitted] if plan else [])
        if plan:
            assert plan.num_tokens == sum(chunk.end - chunk.start for chunk in plan.chunks)
            assert plan.num_tokens <= self.capacity.max_num_batched_tokens
            for sequence, snapshot in plan.admitted:
                assert sequence.reads_cache or not sequence.num_computed
                self.slots[sequence.slot] = self.slots.get(snapshot)
                self.last_token.pop(sequence.slot, None)
                self.num_adapter_writes += (
                    self.adapter_in.get(sequence.adapter_slot) != sequence.adapter
                )
                self.adapter_in[sequence.adapter_slot] = sequence.adapter
            self.encode(plan)
            results = [(chunk, self.compute(chunk)) for chunk in plan.chunks]
        else:
            assert self.in_flight, "deadlock"
        self.complete_step()
        self.in_flight = results

    def encode(self, plan):
        for crop in plan.encoded:
            for index, block in enumerate(plan.media_blocks[crop.key]):
                self.blocks[block] = self.version, crop.key, index
        for chunk in plan.chunks:
            if media := chunk.sequence.prompt.media:
                for start, end in media.whole_spans:
                    assert not any(start < x < end for x in (chunk.start, chunk.end))
                for crop in (x for x in media.crops if chunk.start < x.end and x.start < chunk.end):
                    held = [self.blocks[block] for block in plan.media_blocks[crop.key]]
                    assert held == [(self.version, crop.key, x) for x in range(len(held))]
                    is_again = crop.start < chunk.start and crop.key in (
                        x.key for x in plan.encoded
                    )
                    self.media_counts["a crop that is encoded from its middle"] += is_again
        self.media_counts["a crop that was cached"] += len(plan.crops) - len(plan.encoded)
        self.media_counts["a sequence that sits a step out"] += plan.is_closed

    def assert_in_order(self, before, admitted):
        """The least urgent are preempted. Only a wait for a prefix or adapter is passed."""
        preempted = [x for x in before if not x.slot]
        kept = [x for x in before if x.slot]
        assert all(x.priority >= y.priority for x in preempted for y in kept)
        assert [x.priority for x in admitted] == sorted(x.priority for x in admitted)
        self.num_overtaken += any(x.priority < y.priority for x in admitted for y in kept)
        for x in self.truth if admitted else ():
            may_wait = x.adapter or self.scheduler.cache.reusable_keys(x)
            assert x.slot or x.is_finished or may_wait or x.priority >= admitted[-1].priority

    def complete_step(self):
        previous, self.in_flight = self.in_flight, None
        for chunk, token_ids in previous or ():
            sequence = chunk.sequence
            if token_ids is None:
                self.scheduler.finish(sequence)
            self.scheduler.complete(chunk, token_ids)
            truth, stop_length = self.truth[sequence]
            assert tuple(sequence.tokens(0, len(truth))) == truth[: sequence.length]
            if sequence.length >= stop_length:
                self.scheduler.finish(sequence)

    def compute(self, chunk):
        sequence, (truth, _) = chunk.sequence, self.truth[chunk.sequence]
        is_broken = sequence in self.broken
        shift = self.rejected[sequence.slot] if chunk.is_provisional else 0
        tokens = sequence.tokens(chunk.start, chunk.end) or [self.last_token[sequence.slot]]
        chunk = replace(chunk, start=chunk.start - shift, end=chunk.end - shift)
        self.rejected[sequence.slot] = chunk.num_drafts and self.rng.randint(0, chunk.num_drafts)
        end = chunk.end - self.rejected[sequence.slot]
        self.num_rejected += chunk.end - end

        def state_after(length):
            is_good = not is_broken and length <= end
            salts = [x for x in sequence.prompt.salts if x[0] < length]
            return (self.version, truth[:length], sequence.adapter, salts) if is_good else "NaN"

        assert not sequence.is_finished
        assert self.adapter_in[sequence.adapter_slot] == sequence.adapter
        assert tuple(tokens) == truth[chunk.start : chunk.end - chunk.num_drafts]
        self.num_computed += len(tokens)
        tables = self.scheduler.cache.page_tables
        for window, table in zip(self.capacity.num_pages, tables, strict=True):
            size, pages = window.size or chunk.end, table[sequence.slot].tolist()
            first = chunk.start // size * size if window.chunked else chunk.start - size + 1
            for position in range(max(0, first), chunk.end):
                row = window, pages[position // PAGE], position % PAGE
                assert row[1] != 0
                if position >= chunk.start:
                    self.rows[row] = state_after(position + 1)
                assert is_broken or self.rows[row] == state_after(position + 1)
        if self.capacity.is_recurrent:
            if chunk.start and not is_broken:
                assert self.slots[sequence.slot] == state_after(chunk.start)
            self.slots[sequence.slot] = state_after(end)
            if chunk.snapshot is not None:
                self.slots[chunk.snapshot] = state_after(chunk.end)
        if chunk.samples:
            self.last_token[sequence.slot] = truth[end]
        return None if is_broken else list(truth[chunk.end - chunk.num_drafts : end + 1])

    def drain(self):
        for _ in range(20_000):
            if not self.scheduler.has_work:
                return assert_all_free(self.scheduler)
            self.step()
        raise AssertionError("livelock")

    def assert_nothing_leaks(self):
        """What is held is exactly what running sequences and the step in flight use."""
        cache, running = self.scheduler.cache, self.scheduler.running
        slots = [sequence.slot for sequence in running]
        assert sorted(slots + cache.free_slots) == list(range(1, 1 + self.capacity.max_num_seqs))
        assert all(x.num_computed <= x.num_scheduled <= x.num_known for x in running)
        assert not np.count_nonzero(cache.page_tables[:, [0, *cache.free_slots]])
        users = [table[table > 0].tolist() for table in cache.page_tables]
        users.append([x.snapshot for x, _ in self.in_flight or () if x.snapshot is not None])
        pools = [*cache.pools.values(), cache.snapshots, cache.media.blocks]
        users.append([])
        if adapters := self.scheduler.adapters:
            pools.append(adapters.slots)
            users.append([x.adapter_slot for x in running if x.adapter])
        for pool, used in zip(pools, users, strict=True):
            assert pool._num_holders == Counter(used)
            assert len({*used, *pool._blank, *pool._idle}) == pool.size
            assert pool.num_available == pool.size - len(set(used))

    def assert_only_good_state_is_cached(self):
        cache = self.scheduler.cache
        states = [self.slots[snapshot] for snapshot in cache.snapshots._key_of]
        for window, pool in cache.pools.items():
            states += [self.rows[window, page, PAGE - 1] for page in pool._key_of]
        assert all(state[0] == self.version and len(state[1]) % PAGE == 0 for state in states)
