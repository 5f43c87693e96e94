"""Writes the adapters that a step needs into the slots that the scheduler gave them."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax

from jaxllm.engine.requests.completion import Completion
from jaxllm.files.adapters.adapter import Adapter
from jaxllm.weights.adapter_slots.blocks import Block
from jaxllm.weights.adapter_slots.slots import AdapterSlots, PackedBlock


class AdapterFill(NamedTuple):
    slot: int  # from 1, as in the scheduler
    packed: list[Any]  # a `PackedAdapter`, whose tuples come from another host as lists


class AdapterWriter:
    """Slots are written when a step needs them, so a wake or an update only has to forget."""

    def __init__(self, slots: AdapterSlots, weights: list[jax.Array]) -> None:
        self.slots, self._weights = slots, weights
        self._digests: dict[int, bytes] = {}
        self._with_dora: set[int] = set()

    def missing(self, rows: Iterable[Completion]) -> Iterator[AdapterFill]:
        """The caller must write each fill, or else free the slots."""
        for row in rows:
            adapter, slot = row.request.adapter, row.sequence.adapter_slot
            if adapter and self._digests.get(slot) != adapter.digest:
                self._digests[slot], content = adapter.digest, adapter.content
                is_packed = not isinstance(content, Adapter)
                yield AdapterFill(slot, content if is_packed else self.slots.pack(content))

    def write(self, fill: AdapterFill) -> None:
        packed = [x and PackedBlock(Block(*map(tuple, x[0])), x[1]) for x in fill.packed]
        self.slots.write(fill.slot - 1, packed, self._weights)
        self._with_dora.discard(fill.slot)
        if any(x and x.is_dora.any() for x in packed):
            self._with_dora.add(fill.slot)

    def forget_base(self) -> None:
        """DoRA's factors depend on the weights."""
        while self._with_dora:
            self._digests.pop(self._with_dora.pop(), None)

    def free(self) -> None:
        self._digests.clear()
        self.slots.free()
