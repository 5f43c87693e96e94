"""Keeps recent responses in memory, for later requests that refer to them."""

import threading
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, Literal

from jaxllm.server.transport.encoding import encode_in_blocks

# A response's id has its body and its conversation. Each item of its output has an id of its own.
Key = tuple[Literal["body", "conversation", "item"], str]

_BYTES_PER_ENTRY = 512  # for its key and its place in the table


class ResponseStore:
    """Values are JSON text in ASCII, so their size is exact. The least recently used go first."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes, self._num_bytes = max_bytes, 0
        self._texts: OrderedDict[Key, str] = OrderedDict()
        self._lock = threading.Lock()

    def add(self, values: Mapping[Key, Any]) -> bool:
        """Keeps all of them, or none if they would take more than half of the store."""
        texts = {key: "".join(encode_in_blocks(value)) for key, value in values.items()}
        if (size := sum(map(_size, texts.values()))) > self.max_bytes // 2:
            return False
        with self._lock:
            self._texts.update(texts)
            self._num_bytes += size
            while self._num_bytes > self.max_bytes:
                self._num_bytes -= _size(self._texts.popitem(last=False)[1])
        return True

    def get(self, key: Key) -> str | None:
        with self._lock:
            if key in self._texts:
                self._texts.move_to_end(key)
            return self._texts.get(key)

    def remove(self, key: Key) -> None:
        with self._lock:
            if key in self._texts:
                self._num_bytes -= _size(self._texts.pop(key))


def _size(text: str) -> int:
    return len(text) + _BYTES_PER_ENTRY
