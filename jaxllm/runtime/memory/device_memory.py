"""GPU memory as the CUDA driver sees it, and giving it back.

With the `cuda_async` allocator, freed arrays go to a CUDA memory pool, and trimming that pool hands
them to the driver.
"""

import ctypes
from contextlib import suppress
from functools import cache

import jax
import jax.numpy as jnp

from jaxllm.errors import EngineError
from jaxllm.runtime.jax_settings import default_jax_settings
from jaxllm.runtime.memory import cuda_driver as cuda
from jaxllm.runtime.memory.host_memory import available_host_bytes

_CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE = 17
_CU_MEMPOOL_ATTR_RELEASE_THRESHOLD = 4
# What an integrated GPU leaves to the system, which freezes if the GPU takes the last of it.
_SYSTEM_SHARE, _MIN_SYSTEM_BYTES = 0.1, 2**31


class GpuMemory:
    """The memory of one GPU, or of several that hold the same. The fullest speaks for all."""

    def __init__(self, *devices: jax.Device) -> None:
        self.count, self._pools = len(devices), {device: _find_pool(device) for device in devices}
        self.is_integrated = any(map(cuda.is_integrated, devices))

    @property
    def can_release(self) -> bool:
        return all(self._pools.values())

    def keep_until_released(self) -> None:
        """Otherwise the pool unmaps a step's temporaries at every wait, and maps them again."""
        never = ctypes.byref(ctypes.c_uint64(2**64 - 1))
        self._call_on_pools("cuMemPoolSetAttribute", _CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, never)

    def release(self) -> None:
        """Returns the memory of deleted arrays to the driver."""
        self.wait_for_frees()
        self.trim()

    def wait_for_frees(self) -> None:
        """Frees are queued on XLA's stream, so this waits for a program that runs behind them.

        Synchronizing the context would break a CUDA graph that another thread is capturing.
        """
        jax.block_until_ready([_run_no_op(device) for device in self._pools])

    def trim(self) -> None:
        self._call_on_pools("cuMemPoolTrimTo", ctypes.c_size_t(0))

    def free_and_total_bytes(self) -> tuple[int, int]:
        """For the whole GPU, other processes included."""
        free, total = zip(*map(self._free_and_total_bytes, self._pools), strict=True)
        return min(free), min(total)

    def allocatable_bytes(self) -> int:
        """What JAX can still allocate in this process."""
        self.release()
        return min(map(self._allocatable_bytes, self._pools))

    def _allocatable_bytes(self, device: jax.Device) -> int:
        free, total = self._free_and_total_bytes(device)
        if self.is_integrated:
            free = max(0, free - max(_MIN_SYSTEM_BYTES, int(_SYSTEM_SHARE * total)))
        stats = device.memory_stats() or {}
        in_use = stats.get("bytes_in_use", 0)
        if not self.can_release:  # the default allocator keeps its spare memory from the driver
            free += max(0, stats.get("pool_bytes", 0) - in_use)
        return min(free, (stats.get("bytes_limit") or total) - in_use)

    def _free_and_total_bytes(self, device: jax.Device) -> tuple[int, int]:
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        with cuda.context_of(device):
            cuda.call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        # There the driver counts the file cache as used, which the system would drop on demand.
        return available_host_bytes() if self.is_integrated else free.value, total.value

    def _call_on_pools(self, function: str, *arguments: object) -> None:
        for device, pool in self._pools.items() if self.can_release else ():
            with cuda.context_of(device):
                cuda.call(function, pool, *arguments)


def _find_pool(device: jax.Device) -> ctypes.c_void_p:
    """The pool that `cuda_async` allocates from. Null under any other allocator."""
    pool, probe = ctypes.c_void_p(), _run_no_op(device).block_until_ready()
    address = ctypes.c_uint64(probe.unsafe_buffer_pointer())
    with cuda.context_of(device), suppress(EngineError):
        attribute = _CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE
        cuda.call("cuPointerGetAttribute", ctypes.byref(pool), attribute, address)
    return pool


def _run_no_op(device: jax.Device) -> jax.Array:
    with default_jax_settings():  # `offload` comes here on a trainer's thread
        return _compile_no_op(device)()


@cache
def _compile_no_op(device: jax.Device) -> jax.stages.Compiled:
    sharding = jax.sharding.make_single_device_sharding(device)
    return jax.jit(lambda: jnp.zeros(2), out_shardings=sharding).lower().compile()
