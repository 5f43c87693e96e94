"""Gets adapters to replicas. One in another process is sent each once, with its first request.

A replica that restarts therefore needs no catching up, and never reads an adapter's files.
"""

import itertools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace

from jaxllm.engine.requests.adapter_library import AdapterLibrary
from jaxllm.engine.requests.request import LoadedAdapter, Request
from jaxllm.files.adapters.adapter import Adapter
from jaxllm.replicas.backends.wire import AdapterChange


def with_own_adapters(
    requests: list[Request], own: Callable[[LoadedAdapter], LoadedAdapter]
) -> list[Request]:
    return [replace(x, adapter=own(x.adapter)) if x.adapter else x for x in requests]


class AdapterSender:
    """For the thread that writes to one replica."""

    def __init__(self, post: Callable[[AdapterChange], None]) -> None:
        """The garbage collector may call `post` on any thread."""
        self._post, self._new_keys = post, itertools.count()
        self._keys = weakref.WeakKeyDictionary[LoadedAdapter, int]()

    def introduce(self, requests: list[Request]) -> Iterator[AdapterChange]:
        for adapter in (request.adapter for request in requests):
            if adapter and adapter not in self._keys:
                self._keys[adapter] = key = next(self._new_keys)
                weakref.finalize(adapter, self._post, AdapterChange(key, None)).atexit = False
                yield AdapterChange(key, adapter.content)

    def reference(self, adapter: LoadedAdapter) -> LoadedAdapter:
        return LoadedAdapter(adapter.digest, self._keys[adapter])


class AdapterReceiver:
    """For the thread that gives a replica its calls."""

    def __init__(self) -> None:
        self._by_key: dict[int, Adapter | LoadedAdapter] = {}

    def apply(self, change: AdapterChange) -> None:
        if change.content is None:
            del self._by_key[change.key]
        else:
            self._by_key[change.key] = change.content

    def resolve(self, library: AdapterLibrary, reference: LoadedAdapter) -> LoadedAdapter:
        """The engine's copy is made here, so that a failure reaches a request, and is retried."""
        if isinstance(held := self._by_key[reference.content], Adapter):
            held = self._by_key[reference.content] = library.read(held)
        return held
