"""Makes an engine's own copies of adapters, and takes them off the device when it sleeps."""

import threading
from weakref import WeakKeyDictionary

import jax

from jaxllm.engine.requests.request import LoadedAdapter
from jaxllm.files.adapters.adapter import Adapter
from jaxllm.runtime.memory.moves import require_host_memory
from jaxllm.weights.adapter_slots.slots import AdapterSlots


def needs_gathering(adapter: Adapter) -> bool:
    arrays = (array for matrix in adapter.matrices.values() for array in matrix.arrays)
    return any(isinstance(x, jax.Array) and not x.is_fully_replicated for x in arrays)


class AdapterCopies:
    """For any thread. A copy outlasts its slot, and is freed with the last request that has it."""

    def __init__(self, slots: AdapterSlots, spans_hosts: bool) -> None:
        self._slots, self._spans_hosts = slots, spans_hosts
        self._on_device = WeakKeyDictionary[LoadedAdapter, None]()  # the oldest first
        self._lock, self._may_use_device = threading.Lock(), False

    def keep(self, adapter: Adapter) -> LoadedAdapter:
        if adapter.is_borrowed and not self._spans_hosts:
            with self._lock:
                if self._may_use_device:
                    # Not the latest, which this one is likely to replace.
                    self._move_to_host(list(self._on_device)[:-1])
                    loaded = LoadedAdapter(adapter.digest, self._slots.pack(adapter))
                    self._on_device[loaded] = None
                    return loaded
        padded_bytes = adapter.num_bytes * self._slots.layout.limits.max_rank // adapter.rank
        advice = ". Lower max_cpu_loras, or use fewer adapters in one call"
        require_host_memory(padded_bytes, "keeping an adapter", advice)
        return LoadedAdapter(adapter.digest, self._slots.pack(adapter.on_host()))

    def leave_device(self) -> None:
        """Until `use_device`, new copies go to the host too."""
        with self._lock:
            self._may_use_device = False
            self._move_to_host(list(self._on_device))

    def use_device(self) -> None:
        self._may_use_device = True

    def _move_to_host(self, adapters: list[LoadedAdapter]) -> None:
        for adapter in adapters:
            adapter.content = jax.device_get(adapter.content)
            del self._on_device[adapter]
