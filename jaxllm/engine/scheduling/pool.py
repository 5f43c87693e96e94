"""The allocator for pages, snapshots, adapters' slots and blocks of encoder output."""

from collections import OrderedDict
from itertools import takewhile


class Pool:
    """Hands out reference-counted ids.

    An id can be published under a key. It can then be found after its last holder has released
    it, until it is the least recently used and someone needs a fresh id.
    """

    def __init__(self, ids: range) -> None:
        self.size = len(ids)
        self._blank = list(reversed(ids))
        self._num_holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._id_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def num_available(self) -> int:
        return len(self._blank) + len(self._idle)

    def held_ids(self) -> list[int]:
        return sorted(self._num_holders)

    def take(self) -> int:
        if self._blank:
            id_ = self._blank.pop()
        else:
            id_, _ = self._idle.popitem(last=False)
            del self._id_of[self._key_of.pop(id_)]
        self._num_holders[id_] = 1
        return id_

    def hold(self, key: bytes) -> int:
        id_ = self._id_of[key]
        self._idle.pop(id_, None)
        self._num_holders[id_] = self._num_holders.get(id_, 0) + 1
        return id_

    def release(self, id_: int) -> None:
        self._num_holders[id_] -= 1
        if self._num_holders[id_]:
            return
        del self._num_holders[id_]
        if id_ in self._key_of:
            self._idle[id_] = None
        else:
            self._blank.append(id_)

    def publish(self, id_: int, key: bytes) -> None:
        if key not in self._id_of:
            self._id_of[key], self._key_of[id_] = id_, key

    def evict_next(self, key: bytes) -> None:
        if self.has(key) and self.is_idle(key):
            self._idle.move_to_end(self._id_of[key], last=False)

    def has(self, key: bytes) -> bool:
        return key in self._id_of

    def count_found(self, keys: list[bytes]) -> int:
        """How many keys it has before the first that is missing."""
        return len(list(takewhile(self._id_of.__contains__, keys)))

    def count_held(self, keys: list[bytes]) -> int:
        return sum(map(self._num_holders.__contains__, map(self._id_of.__getitem__, keys)))

    def is_idle(self, key: bytes) -> bool:
        return self._id_of[key] in self._idle

    def forget_keys(self) -> None:
        self._blank += self._idle
        self._idle.clear()
        self._id_of.clear()
        self._key_of.clear()
