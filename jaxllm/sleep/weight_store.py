"""Keeps track of where the weights are: on the device, on the host, or only in their source."""

from typing import Any

import jax
from jax.sharding import Sharding

from jaxllm._reporting import format_bytes
from jaxllm.errors import EngineError
from jaxllm.sleep.host_memory import available_host_bytes
from jaxllm.weights.layout import TensorSource, WeightLayout, total_bytes

_PINNING_OVERHEAD = 1.15


def delete_arrays(tree: Any) -> None:
    """Frees memory now, even if a traceback or a debugger still refers to the arrays."""
    for array in jax.tree.leaves(tree):
        if not array.is_deleted():
            array.delete()


class WeightStore:
    """Every method finishes or changes nothing, and repeating one is harmless."""

    def __init__(
        self, layout: WeightLayout, source: TensorSource, sharding: Sharding, show_progress: bool
    ) -> None:
        self._layout, self._source, self._sharding = layout, source, sharding
        self._show_progress = show_progress
        self.on_device: list[jax.Array] = []
        self._on_host: list[jax.Array] = []

    def load(self) -> None:
        if self.on_device:
            return
        if self._on_host:
            self.on_device = _copy(self._on_host, self._sharding)
            return
        self._source.check_unchanged()
        self.on_device = self._layout.load(self._source, self._sharding, self._show_progress)
        try:
            self._source.check_unchanged()  # it may have been rewritten while we read
        except EngineError:
            self.unload()
            raise

    def copy_to_host(self) -> None:
        """The copy is kept, so only the first sleep pays for pinning and copying."""
        if self._on_host or not self.on_device:
            return
        needed, available = total_bytes(self.on_device) * _PINNING_OVERHEAD, available_host_bytes()
        if needed > available:
            raise EngineError(
                f"level 1 sleep needs {format_bytes(needed)} of host memory, but only "
                f"{format_bytes(available)} is available. Level 2 needs none"
            )
        self._on_host = _copy(self.on_device, self._sharding.with_memory_kind("pinned_host"))

    def check_reloadable(self) -> None:
        if self.on_device or self._on_host:
            self._source.check_unchanged()

    def unload(self) -> None:
        delete_arrays(self.on_device)
        self.on_device = []

    def drop_host_copy(self) -> None:
        delete_arrays(self._on_host)
        self._on_host = []


def _copy(arrays: list[jax.Array], sharding: Sharding) -> list[jax.Array]:
    copies: list[jax.Array] = []
    try:
        for array in arrays:
            copies.append(jax.device_put(array, sharding, may_alias=False))
        return jax.block_until_ready(copies)
    except BaseException:
        delete_arrays(copies)
        raise
