"""Decides which pages, slot and snapshots each sequence uses, and finds cached prefixes."""

import numpy as np

from jaxllm.engine.capacity import Capacity
from jaxllm.engine.pool import Pool
from jaxllm.engine.sequence import Sequence


class CacheManager:
    """Global attention is the case of a window that never lets go of a page."""

    def __init__(self, capacity: Capacity, prefix_caching: bool) -> None:
        self._capacity, self._page_size = capacity, capacity.page_size
        self.prefix_caching = prefix_caching
        num_slots = 1 + capacity.max_num_seqs
        self.free_slots = list(range(num_slots - 1, 0, -1))
        self.snapshots = Pool(range(num_slots, num_slots + capacity.num_snapshots))
        self.pools = {window: Pool(range(1, 1 + n)) for window, n in capacity.num_pages.items()}
        # A row for each slot. Entries that its sequence does not hold are 0.
        table_shape = (num_slots, capacity.pages_for(capacity.max_model_len))
        self.page_tables = {window: np.zeros(table_shape, np.int32) for window in self.pools}
        self._has_windows = any(self.pools)
        self._table_ends = [0] * num_slots

    def reusable_keys(self, sequence: Sequence, start: int = 0) -> list[bytes]:
        """The keys of pages that could spare it work. Its last token is always computed."""
        if not self.prefix_caching:
            return []
        stop = (len(sequence.token_ids) - 1) // self._page_size
        return sequence.page_keys(start, stop, self._page_size)

    def count_cached_pages(self, keys: list[bytes]) -> int:
        """The longest prefix that every kind of state can serve."""
        longest = 0
        after_last_miss = dict.fromkeys(self.pools, 0)
        for count, key in enumerate(keys, start=1):
            served = self.snapshots.has(key) or not self._capacity.is_recurrent
            for window, pool in self.pools.items():
                if not pool.has(key):
                    if not window:
                        return longest
                    after_last_miss[window] = count
                first_needed = self._first_visible_page(window, count * self._page_size)
                served &= after_last_miss[window] <= first_needed
            if served:
                longest = count
        return longest

    def can_admit(self, sequence: Sequence, cached: list[bytes]) -> bool:
        """Asks for room for all of the prompt, or it would only be preempted halfway."""
        chunk = self._capacity.max_num_batched_tokens
        for window, pool in self.pools.items():
            first = self._first_visible_page(window, len(cached) * self._page_size)
            peak = self._capacity.pages_for(len(sequence.token_ids)) - first
            if window:
                peak = min(peak, self._capacity.pages_for(window + chunk) + 1)
            shared = sum(not pool.is_idle(key) for key in cached[first:])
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
            self.page_tables[window][slot, first : len(cached)] = list(
                map(pool.hold, cached[first:])
            )
        if not (cached and self._capacity.is_recurrent):
            return None
        # It need not stay held: a step reads snapshots before it writes any.
        snapshot = self.snapshots.hold(cached[-1])
        self.snapshots.release(snapshot)
        return snapshot

    def grow(self, sequence: Sequence, length: int) -> bool:
        """Takes pages from every pool, or from none."""
        start, stop = self._table_ends[sequence.slot], self._capacity.pages_for(length)
        if stop <= start:
            return True
        if any(pool.num_available < stop - start for pool in self.pools.values()):
            return False
        for window, pool in self.pools.items():
            pages = [pool.take() for _ in range(start, stop)]
            self.page_tables[window][sequence.slot, start:stop] = pages
        self._table_ends[sequence.slot] = stop
        return True

    def chunk_end(self, sequence: Sequence, wanted: int) -> int:
        """Recurrent state cannot be rewound, so a prefill pauses where a snapshot is useful."""
        if self.snapshots.size:
            boundary = (len(sequence.token_ids) - 1) // self._page_size * self._page_size
            if sequence.num_scheduled < boundary < wanted:
                return boundary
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
        if self.prefix_caching and start < stop:
            keys = sequence.page_keys(start, stop, self._page_size)
            if snapshot is not None:
                self.snapshots.publish(snapshot, keys[-1])
        for window, pool in self.pools.items():
            for index, key in enumerate(keys, start):
                pool.publish(int(self.page_tables[window][sequence.slot, index]), key)
            if window:
                first, last = (self._first_visible_page(window, n) for n in (previous, length))
                self._release_pages(window, sequence.slot, first, last)

    def release(self, sequence: Sequence) -> None:
        """Safe with a step in flight: whoever gets these next runs after it."""
        for window in self.pools:
            first = self._first_visible_page(window, sequence.num_computed)
            self._release_pages(window, sequence.slot, first, self._table_ends[sequence.slot])
        self.free_slots.append(sequence.slot)
        sequence.slot = sequence.num_computed = sequence.num_scheduled = 0

    def forget_prefixes(self) -> None:
        for pool in (*self.pools.values(), self.snapshots):
            pool.forget_keys()

    def _release_pages(self, window: int, slot: int, start: int, stop: int) -> None:
        row = self.page_tables[window][slot, start:stop]
        for page in reversed(row.tolist()):  # so that a prefix is evicted from its end
            self.pools[window].release(page)
        row[:] = 0

    def _first_visible_page(self, window: int, position: int) -> int:
        return max(0, position - window + 1) // self._page_size if window else 0
