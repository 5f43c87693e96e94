"""Decides which pages, slot and snapshots each sequence uses, and finds cached prefixes."""

import numpy as np

from jaxllm.engine.scheduling.capacity import Capacity
from jaxllm.engine.scheduling.media import MediaPool, PromptMedia
from jaxllm.engine.scheduling.pool import Pool
from jaxllm.engine.scheduling.sequence import Sequence
from pallas_kernels.window import NO_WINDOW, Window

_SLACK_PAGES = 2


class CacheManager:
    """Global attention is the case of a window that never lets go of a page."""

    def __init__(self, capacity: Capacity, prefix_caching: bool) -> None:
        self._capacity, self._page_size = capacity, capacity.page_size
        can_resume = capacity.num_snapshots > 0 or not capacity.is_recurrent
        self.prefix_caching = prefix_caching and can_resume
        num_slots = 1 + capacity.max_num_seqs
        self.free_slots = list(range(num_slots - 1, 0, -1))
        self.snapshots = Pool(range(num_slots, num_slots + capacity.num_snapshots))
        self.pools = {window: Pool(range(1, 1 + n)) for window, n in capacity.num_pages.items()}
        self.media = MediaPool(capacity.media.num_blocks if capacity.media else 0)
        # Entries that a slot's sequence does not hold are 0.
        self.page_tables = np.zeros(capacity.page_tables_shape, np.int32)
        self._tables = dict(zip(self.pools, self.page_tables, strict=True))
        self._has_windows = any(self.pools)
        self._table_ends = [0] * num_slots

    def reusable_keys(self, sequence: Sequence) -> list[bytes]:
        """The keys of pages that could spare it work. Its last token is always computed."""
        if not (self.prefix_caching and sequence.reads_cache):
            return []
        stop = (sequence.length - 1) // self._page_size
        return sequence.page_keys(0, stop, self._page_size)

    def keys_in_progress(self, sequence: Sequence) -> list[bytes]:
        """The keys of prefixes that a running sequence's prefill will make reusable."""
        end = sequence.length - 1
        if self._capacity.is_recurrent:
            end = max(sequence.anchors, default=0)
        if not self.prefix_caching or sequence.num_computed >= end or sequence.kept_from:
            return []
        size = self._page_size
        return sequence.page_keys(sequence.num_computed // size, end // size, size)

    def count_cached_pages(self, keys: list[bytes], media: PromptMedia | None = None) -> int:
        """The longest prefix that every kind of state can serve."""
        everything = self.pools.get(NO_WINDOW)
        count = everything.count_found(keys) if everything else len(keys)
        count = self._outside_spans(count, media)
        while count and (num_missing := self._count_unserved(keys, count)):
            count = self._outside_spans(count - num_missing, media)
        return count

    def can_admit(self, sequence: Sequence, cached: list[bytes]) -> bool:
        """Asks for room for all of the prompt, or it would only be preempted halfway."""
        length = sequence.length
        for window, pool in self.pools.items():
            first = self._first_visible_page(window, len(cached) * self._page_size)
            peak = self._capacity.pages_held(window, length - first * self._page_size)
            shared = pool.count_held(cached[first:])
            if peak - shared > pool.num_available:
                return False
        return bool(self.free_slots)

    def admit(self, sequence: Sequence, cached: list[bytes]) -> int | None:
        """Gives it a slot and the cached pages. Returns the snapshot to start from, if any."""
        slot = sequence.slot = self.free_slots.pop()
        sequence.num_computed = sequence.num_scheduled = len(cached) * self._page_size
        self._table_ends[slot] = len(cached)
        for window, pool in self.pools.items():
            first = self._first_visible_page(window, sequence.num_computed)
            self._tables[window][slot, first : len(cached)] = list(map(pool.hold, cached[first:]))
        if self.prefix_caching:
            sequence.anchors = self._choose_anchors(sequence, len(cached))
        if not (cached and self._capacity.is_recurrent):
            return None
        # It need not stay held: a step reads snapshots before it writes any.
        snapshot = self.snapshots.hold(cached[-1])
        self.snapshots.release(snapshot)
        return snapshot

    def grow(self, sequence: Sequence, length: int) -> bool:
        """Takes pages from every pool, or from none."""
        start = self._table_ends[sequence.slot]
        if length <= start * self._page_size:  # most decode steps
            return True
        stop = self._capacity.pages_for(length)
        if any(pool.num_available < stop - start for pool in self.pools.values()):
            return False
        for window, pool in self.pools.items():
            pages = [pool.take() for _ in range(start, stop)]
            self._tables[window][sequence.slot, start:stop] = pages
        self._table_ends[sequence.slot] = stop
        return True

    def chunk_end(self, sequence: Sequence, wanted: int) -> int:
        """Recurrent state cannot be rewound, so a prefill pauses at its anchors."""
        for anchor in sequence.anchors if self._capacity.is_recurrent else ():
            if sequence.num_scheduled < anchor < wanted:
                return anchor
        return wanted

    def take_snapshot(self, length: int) -> int | None:
        at_boundary = length % self._page_size == 0
        return self.snapshots.take() if at_boundary and self.snapshots.num_available else None

    def advance(self, sequence: Sequence, length: int, snapshot: int | None) -> None:
        """Publishes what a finished step computed, and frees pages that fell behind a window."""
        previous, sequence.num_computed = sequence.num_computed, length
        start, stop = previous // self._page_size, length // self._page_size
        if start == stop and not self._has_windows:  # most decode steps
            return
        keys = []
        # Even the new pages of a sequence that outlived an update depend on the old weights.
        if self.prefix_caching and start < stop and not sequence.kept_from:
            keys = sequence.page_keys(start, stop, self._page_size)
            if snapshot is not None:
                self.snapshots.publish(snapshot, keys[-1])
                # Or a long answer would push out every snapshot of a prompt.
                self.snapshots.evict_next(sequence.passing_snapshot)
                sequence.passing_snapshot = b"" if length in sequence.anchors else keys[-1]
        for window, pool in self.pools.items():
            for index, key in enumerate(keys, start):
                pool.publish(int(self._tables[window][sequence.slot, index]), key)
            last = self._first_visible_page(window, length)
            if last and (first := self._first_visible_page(window, previous)) < last:
                self._release_pages(window, sequence.slot, first, last)
                if self.prefix_caching:
                    self._demote_pages(window, sequence, first, last)

    def release(self, sequence: Sequence) -> None:
        """Safe with a step in flight: whoever gets these next runs after it."""
        for window in self.pools:
            first = self._first_visible_page(window, sequence.num_computed)
            self._release_pages(window, sequence.slot, first, self._table_ends[sequence.slot])
        self.free_slots.append(sequence.slot)
        sequence.slot = sequence.num_computed = sequence.num_scheduled = 0
        sequence.kept_from = None

    def global_pages(self, sequence: Sequence) -> np.ndarray:
        return self._tables[NO_WINDOW][sequence.slot]

    def used_slots(self) -> list[int]:
        return sorted(set(range(1, len(self._table_ends))).difference(self.free_slots))

    def forget_prefixes(self) -> None:
        for pool in (*self.pools.values(), self.snapshots, self.media.blocks):
            pool.forget_keys()

    def _outside_spans(self, num_pages: int, media: PromptMedia | None) -> int:
        size = self._page_size
        return media.last_cut(num_pages * size, size) // size if media else num_pages

    def _count_unserved(self, keys: list[bytes], count: int) -> int:
        """How many pages at least must go from the end of a prefix of `count`; 0 if it is a hit."""
        if self._capacity.is_recurrent and not self.snapshots.has(keys[count - 1]):
            return 1
        for window, pool in self.pools.items():
            if window:
                first = self._first_visible_page(window, count * self._page_size)
                for index in reversed(range(first, count)):
                    if not pool.has(keys[index]):
                        return count - index
        return 0

    def _choose_anchors(self, sequence: Sequence, num_cached_pages: int) -> tuple[int, ...]:
        # A page short of the last boundary, since chat templates rewrite a prompt's last tokens.
        for_next_turn = (sequence.length - 1) // self._page_size - 1
        # Where it parts from an earlier prompt, as after a system message, others will too.
        fork, keys, pool = num_cached_pages, self.reusable_keys(sequence), self.pools.get(NO_WINDOW)
        while pool and fork < len(keys) and pool.has(keys[fork]):
            fork += 1
        counts = [fork, for_next_turn] if fork < for_next_turn else [for_next_turn]
        counts = [self._outside_spans(count, sequence.prompt.media) for count in counts]
        return tuple(count * self._page_size for count in counts if count > 0)

    def _release_pages(self, window: Window, slot: int, start: int, stop: int) -> None:
        row = self._tables[window][slot, start:stop]
        for page in reversed(row.tolist()):  # so that a prefix is evicted from its end
            self.pools[window].release(page)
        row[:] = 0

    def _demote_pages(self, window: Window, sequence: Sequence, start: int, stop: int) -> None:
        """Those that no anchor sees are evicted first, or one long sequence would flush a pool."""
        # The next turn may resume a little before the end of this one.
        start, stop = (max(0, index - _SLACK_PAGES) for index in (start, stop))
        for index, key in enumerate(sequence.page_keys(start, stop, self._page_size), start):
            if not any(
                self._first_visible_page(window, anchor) <= index
                and index < anchor // self._page_size + _SLACK_PAGES
                for anchor in sequence.anchors
            ):
                self.pools[window].evict_next(key)

    def _first_visible_page(self, window: Window, position: int) -> int:
        return window.first_visible(position) // self._page_size
