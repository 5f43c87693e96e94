"""Decides which adapters have the device's slots, and who waits for one."""

from collections.abc import Iterable, Iterator

from jaxllm.engine.scheduling.pool import Pool
from jaxllm.engine.scheduling.sequence import Sequence


class AdapterPool:
    """Slots go by an adapter's digest. Slot 0 is no adapter.

    Others may pass a sequence that finds every slot held. So that it cannot starve, one adapter
    then takes only those of its priority that had come by then, and its slot empties.
    """

    def __init__(self, num_slots: int) -> None:
        self.slots = Pool(range(1, 1 + num_slots))
        self._held: dict[bytes, None] = {}  # the one that has longest had no newcomer is first
        self._arrivals: dict[Sequence, int] = {}
        self._last_to_pass: dict[Sequence, int] = {}
        self._num_arrivals = 0
        self._is_stuck = False  # spares each step a walk through a long queue

    def add(self, sequence: Sequence) -> None:
        self._num_arrivals += 1
        self._arrivals[sequence], self._is_stuck = self._num_arrivals, False

    def forget(self, sequence: Sequence) -> None:
        self._arrivals.pop(sequence, None)
        self._last_to_pass.pop(sequence, None)
        self.release(sequence)

    def admissible(self, waiting: Iterable[Sequence]) -> Iterator[Sequence]:
        """The sequences that may get a slot. Each may be admitted before the next is asked for."""
        if self._is_stuck:
            return
        first, emptying, last_to_pass, is_stuck = None, b"", 0, True
        for sequence in waiting:
            adapter = sequence.adapter
            if adapter and adapter not in self._held and not self.slots.num_available:
                if first is None:
                    first, emptying = sequence, next(iter(self._held))
                    last_to_pass = self._last_to_pass.setdefault(first, self._num_arrivals)
                continue
            is_late = first and (
                sequence.priority > first.priority or self._arrivals[sequence] > last_to_pass
            )
            if not (is_late and adapter == emptying):
                is_stuck = False
                yield sequence
        self._is_stuck = is_stuck

    def hold(self, sequence: Sequence) -> None:
        if not (adapter := sequence.adapter):
            return
        if self.slots.has(adapter):
            sequence.adapter_slot = self.slots.hold(adapter)
        else:
            sequence.adapter_slot = self.slots.take()
            self.slots.publish(sequence.adapter_slot, adapter)
        self._held[adapter] = self._held.pop(adapter, None)
        self._last_to_pass.pop(sequence, None)

    def release(self, sequence: Sequence) -> None:
        """Safe with a step in flight: the slot is written over only after it."""
        self._is_stuck = False
        if sequence.adapter_slot:
            self.slots.release(sequence.adapter_slot)
            sequence.adapter_slot = 0
            if self.slots.is_idle(sequence.adapter):
                del self._held[sequence.adapter]
