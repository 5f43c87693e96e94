"""The queue of sequences that wait for a slot."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterator

from jaxllm.engine.scheduling.sequence import Sequence


class WaitingQueue:
    """By priority, and then by arrival."""

    def __init__(self) -> None:
        # Ordered sets, so that an abort costs the same however long the queue is.
        self._by_priority: dict[int, OrderedDict[Sequence, None]] = {}
        self._priorities: list[int] = []  # sorted
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Sequence]:
        for priority in self._priorities:
            yield from self._by_priority[priority]

    def add(self, sequence: Sequence, goes_first: bool = False) -> None:
        """`goes_first` puts it before the others of its priority."""
        if (equals := self._by_priority.get(sequence.priority)) is None:
            equals = self._by_priority[sequence.priority] = OrderedDict()
            insort(self._priorities, sequence.priority)
        equals[sequence] = None
        equals.move_to_end(sequence, last=not goes_first)
        self._length += 1

    def discard(self, sequence: Sequence) -> None:
        equals = self._by_priority.get(sequence.priority)
        if equals is None or sequence not in equals:
            return
        del equals[sequence]
        self._length -= 1
        if not equals:
            del self._by_priority[sequence.priority]
            del self._priorities[bisect_left(self._priorities, sequence.priority)]
