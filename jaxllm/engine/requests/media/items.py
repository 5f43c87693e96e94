"""Prepares one image or clip for its tower, and keeps the latest results by their content."""

import hashlib
import threading
from collections import OrderedDict
from typing import Any, NamedTuple

import numpy as np

from jaxllm.media.decoding import decode_audio, decode_image
from jaxllm.media.processor import Crop, Prepared, Processor


class MediaItem(NamedTuple):
    processor: Processor
    prepared: Prepared
    keys: tuple[bytes, ...]  # for each crop, a digest of all that its tower is given

    @property
    def num_bytes(self) -> int:
        arrays = (x for crop in self.prepared.crops for x in crop.arrays.values())
        return len(self.prepared.text) + sum(x.nbytes for x in arrays)


class ItemCache:
    """For any thread. A chat sends all of its earlier pictures again with each turn."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self._num_bytes, self._lock = max_bytes, 0, threading.Lock()
        self._items: OrderedDict[tuple[str, bytes], MediaItem] = OrderedDict()

    def __reduce__(self) -> tuple[Any, ...]:
        return ItemCache, (self._max_bytes,)

    def prepare(self, processor: Processor, source: Any) -> MediaItem:
        """A file that is known is not decoded. Pixels and samples are, since they can change."""
        decoded = None if isinstance(source, bytes) else _decode(processor, source)
        content = hashlib.sha256(source).digest() if decoded is None else _digest(decoded)
        with self._lock:
            if item := self._items.get(key := (repr(processor), content)):
                self._items.move_to_end(key)
                return item
        prepared = processor.prepare(_decode(processor, source) if decoded is None else decoded)
        item = MediaItem(processor, prepared, tuple(map(_crop_key, prepared.crops)))
        with self._lock:
            if key not in self._items and item.num_bytes <= self._max_bytes:
                self._items[key] = item
                self._num_bytes += item.num_bytes
            while self._num_bytes > self._max_bytes:
                self._num_bytes -= self._items.popitem(last=False)[1].num_bytes
        return item

    def clear(self) -> None:
        with self._lock:
            self._items.clear()
            self._num_bytes = 0


def _decode(processor: Processor, source: Any) -> Any:
    if processor.modality == "audio":
        return decode_audio(source, processor.sampling_rate)
    return decode_image(source)


def _digest(values: Any) -> bytes:
    """It is longer than a file's digest, so that no file can pass for an array."""
    array = np.ascontiguousarray(values)
    content = hashlib.sha256(array.reshape(-1).view(np.uint8).data).digest()
    return content + f"{array.dtype.name}{array.shape}".encode()


def _crop_key(crop: Crop) -> bytes:
    arrays = [(name, _digest(array)) for name, array in sorted(crop.arrays.items())]
    return hashlib.sha256(repr((crop.size, crop.num_rows, arrays)).encode()).digest()
