"""Divides the cache's bytes among pages, slots and snapshots."""

import bisect
from collections import Counter
from dataclasses import replace

import jax

from jaxllm._reporting import format_bytes
from jaxllm.engine.options import EngineOptions
from jaxllm.engine.scheduling.capacity import Capacity
from jaxllm.layers.state import PageSpec, SlotSpec, StateTree
from jaxllm.models.decoder import CausalLM
from jaxllm.runtime.devices import total_bytes
from pallas_kernels.backend import Backend
from pallas_kernels.window import NO_WINDOW, Window

USEFUL_LENGTH = 16_384  # an agent's instructions and tools, and a few turns
_TYPICAL_LENGTH = 4096


def abstract_state(specs: StateTree, capacity: Capacity, backend: Backend) -> StateTree:
    def array(spec: PageSpec | SlotSpec) -> jax.ShapeDtypeStruct:
        if isinstance(spec, PageSpec):
            return spec.array(1 + capacity.num_pages[spec.window], backend, capacity.page_dtype)
        return spec.array(1 + capacity.max_num_seqs + capacity.num_snapshots)

    return jax.tree.map(array, specs)


class StateCosts:
    """The bytes of one page in each pool, and of one slot, over all layers."""

    def __init__(self, model: CausalLM, backend: Backend, page_dtype: str | None = None) -> None:
        self.page_bytes: Counter[Window] = Counter()
        self.slot_bytes, self.is_recurrent = 0, False
        for spec in jax.tree.leaves(model.state_specs()):
            if isinstance(spec, PageSpec):
                self.page_bytes[spec.window] += total_bytes(spec.array(1, backend, page_dtype))
            else:
                self.slot_bytes += total_bytes(spec.array(1))
                self.is_recurrent |= not spec.is_scratch

    def of_pages(self, num_pages: dict[Window, int]) -> int:
        return sum((1 + count) * self.page_bytes[window] for window, count in num_pages.items())

    def of_slots(self, capacity: Capacity) -> int:
        return (1 + capacity.max_num_seqs + capacity.num_snapshots) * self.slot_bytes

    def describe(self, capacity: Capacity) -> str:
        held_as = f" in {capacity.page_dtype}" if capacity.page_dtype else ""
        parts = [
            f"{count * capacity.page_size:,} tokens{held_as} for {window} "
            f"({format_bytes(self.of_pages({window: count}))})"
            for window, count in capacity.num_pages.items()
        ]
        if capacity.is_recurrent:
            parts.append(
                f"the recurrent state of {capacity.max_num_seqs} sequences and "
                f"{capacity.num_snapshots} snapshots ({format_bytes(self.of_slots(capacity))})"
            )
        return "; ".join(parts)


def divide_cache(
    capacity: Capacity, options: EngineOptions, costs: StateCosts, budget: int, length: int
) -> Capacity | None:
    """None if a sequence of `length` tokens would not fit."""
    capacity = replace(capacity, max_model_len=length)
    least = {window: capacity.pages_held(window, length) for window in sorted(costs.page_bytes)}
    if costs.is_recurrent:
        # Slots yield to a length that the user asked for.
        room = budget - costs.of_pages(least) if options.max_model_len else budget
        share, most = (size // costs.slot_bytes - 1 for size in (min(budget // 2, room), room))
        capacity = _plan_slots(capacity, options, share, most)
    budget -= costs.of_slots(capacity)
    if costs.of_pages(least) > budget:
        return None
    # A length may take pages from the windows only if it is short, or the user asked for it.
    insists = options.max_model_len or length <= USEFUL_LENGTH
    floors = {window: n if window or insists else 0 for window, n in least.items()}
    pools = _plan_pages(capacity, options, costs, budget, floors)
    fits = all(pools[window] >= count for window, count in least.items())
    return replace(capacity, num_pages=pools) if fits else None


def _plan_slots(capacity: Capacity, options: EngineOptions, share: int, most: int) -> Capacity:
    """Snapshots get a third of `share`. For the user's `max_num_seqs`, slots may go beyond it."""
    max_seqs = capacity.max_num_seqs
    if options.max_num_seqs is None:
        max_seqs = max(1, min(max_seqs, share * 2 // 3 if options.enable_prefix_caching else share))
    fewest = max(0, min(max(2, max_seqs // 4), (most - max_seqs) // 2))
    snapshots = min(max(share - max_seqs, fewest), 4 * max_seqs) * options.enable_prefix_caching
    return replace(capacity, max_num_seqs=max_seqs, is_recurrent=True, num_snapshots=snapshots)


def _plan_pages(
    capacity: Capacity,
    options: EngineOptions,
    costs: StateCosts,
    budget: int,
    floors: dict[Window, int],
) -> dict[Window, int]:
    """Pools grow so as to hold equally many sequences of a typical length."""
    typical_len = min(_TYPICAL_LENGTH, capacity.max_model_len)

    def held(window: Window, length: int) -> int:
        """The pages that a decoding sequence of this length holds."""
        return capacity.pages_for(min(window.size or length, length)) + 1

    def ceiling(window: Window) -> int:
        """Twice what running sequences can hold, which leaves as much for finished ones."""
        if not window and options.kv_cache_memory_bytes:
            return budget
        in_flight = capacity.pages_for(capacity.max_num_batched_tokens)
        return 2 * (capacity.max_num_seqs * held(window, capacity.max_model_len) + in_flight)

    def pools(count: int) -> dict[Window, int]:
        """`count` is the size of a pool for global attention."""
        whole = held(NO_WINDOW, typical_len)
        return {
            window: max(floor, min(count * held(window, typical_len) // whole, ceiling(window)))
            for window, floor in floors.items()
        }

    count = bisect.bisect_right(range(2**31), budget, key=lambda n: costs.of_pages(pools(n))) - 1
    if options.kv_cache_memory_bytes is None:
        # A pool's size is part of the compile cache's key, and free memory varies a little.
        dropped_bits = max(0, count.bit_length() - 6)
        count = count >> dropped_bits << dropped_bits
    return pools(count)
