"""GPU memory as the CUDA driver sees it, and giving it back.

XLA's default allocator never returns memory. With `cuda_async`, freed arrays go to a CUDA memory
pool, and trimming that pool hands them to the driver.
"""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import jax
import numpy as np

from jaxllm.errors import EngineError

_CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE = 17
_CU_MEMPOOL_ATTR_RELEASE_THRESHOLD = 4


def select_allocator() -> None:
    """Has an effect only before JAX starts its backend, and yields to the user's settings."""
    if os.environ.setdefault("XLA_PYTHON_CLIENT_ALLOCATOR", "cuda_async") == "cuda_async":
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:  # JAX refuses both spellings at once
            os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", "0.95")
    # Pinned host memory stops at 64 GB by default. We check the host's real limits ourselves.
    os.environ.setdefault("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", "4096")


class GpuMemory:
    def __init__(self, device: jax.Device) -> None:
        self._device = device
        self._pool = ctypes.c_void_p()  # stays null under any other allocator
        probe = jax.device_put(np.zeros(1, np.float32), device).block_until_ready()
        address = ctypes.c_uint64(probe.unsafe_buffer_pointer())
        with self._context():
            attribute = _CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE
            if _driver().cuPointerGetAttribute(ctypes.byref(self._pool), attribute, address):
                self._pool = ctypes.c_void_p()

    @property
    def can_release(self) -> bool:
        return bool(self._pool)

    def keep_until_released(self) -> None:
        """Or the pool unmaps a step's temporaries at every wait, and maps them again next step."""
        if self.can_release:
            never = ctypes.c_uint64(2**64 - 1)
            with self._context():
                attribute = _CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
                _call("cuMemPoolSetAttribute", self._pool, attribute, ctypes.byref(never))

    def release(self) -> None:
        """Returns the memory of deleted arrays to the driver."""
        if self.can_release:
            with self._context():
                _call("cuCtxSynchronize")  # frees are queued on a stream
                _call("cuMemPoolTrimTo", self._pool, ctypes.c_size_t(0))

    def free_and_total_bytes(self) -> tuple[int, int]:
        """For the whole GPU, other processes included."""
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        with self._context():
            _call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        return free.value, total.value

    def allocatable_bytes(self) -> int:
        """What JAX can still allocate in this process."""
        self.release()
        free, total = self.free_and_total_bytes()
        stats = self._device.memory_stats() or {}
        in_use = stats.get("bytes_in_use", 0)
        if not self.can_release:  # the default allocator keeps its spare memory from the driver
            free += max(0, stats.get("pool_bytes", 0) - in_use)
        return min(free, (stats.get("bytes_limit") or total) - in_use)

    @contextmanager
    def _context(self) -> Iterator[None]:
        device, context = ctypes.c_int(), ctypes.c_void_p()
        _call("cuDeviceGet", ctypes.byref(device), self._device.local_hardware_id)
        _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        try:
            _call("cuCtxPushCurrent_v2", context)
            try:
                yield
            finally:
                _call("cuCtxPopCurrent_v2", ctypes.byref(context))
        finally:
            _call("cuDevicePrimaryCtxRelease_v2", device)


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(_driver(), function)(*arguments):
        name = ctypes.c_char_p()
        _driver().cuGetErrorName(status, ctypes.byref(name))
        raise EngineError(f"{function} failed with {(name.value or b'error').decode()} ({status})")
