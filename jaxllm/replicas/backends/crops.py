"""Gets pictures and sounds to a replica in another process, once for all of a chat's turns."""

import pickle
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from jaxllm.engine.requests.request import Request
from jaxllm.replicas.backends.wire import CropChange


def with_crops(requests: list[Request], find: Callable[[bytes], Any]) -> list[Request]:
    """`find` gives what stands for the crop with a key."""

    def changed(request: Request) -> Request:
        if not request.media:
            return request
        crops = tuple(x._replace(crop=find(x.key)) for x in request.media.crops)
        return replace(request, media=replace(request.media, crops=crops))

    return list(map(changed, requests))


class CropSender:
    """For the thread that writes to one replica. It alone decides what the replica keeps."""

    def __init__(self, max_bytes: float) -> None:
        self._max_bytes, self._num_bytes = max_bytes, 0
        self._sizes = OrderedDict[bytes, int]()  # the least recently used first

    def introduce(self, requests: list[Request]) -> Iterator[CropChange]:
        for placed in (x for request in requests if request.media for x in request.media.crops):
            if placed.key not in self._sizes:
                self._sizes[placed.key] = size = sum(x.nbytes for x in placed.crop.arrays.values())
                self._num_bytes += size
                yield CropChange(placed.key, pickle.dumps(placed.crop, pickle.HIGHEST_PROTOCOL))
            self._sizes.move_to_end(placed.key)

    def trim(self) -> Iterator[CropChange]:
        """These follow the requests, which keep their own crops from then on."""
        while self._num_bytes > self._max_bytes:
            key, size = self._sizes.popitem(last=False)
            self._num_bytes -= size
            yield CropChange(key, None)
