"""Copies GPU arrays to host memory that we pin ourselves, and hands that to JAX.

XLA's own pool pins at 2 GB/s and never gives memory back. Huge pages, registered with the driver,
pin ten times as fast, and go back to the system when their array is deleted.
"""

import ctypes
import math
import mmap
import weakref
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.errors import EngineError
from jaxllm.runtime.memory import cuda_driver as cuda

_MIN_BYTES = 2**21  # one huge page
_CU_MEMHOSTREGISTER_PORTABLE = 1
_DEFAULT_STREAM = None  # XLA's streams do not wait for it
_DL_CUDA_HOST = 3
# Those that NumPy cannot export.
_DL_TYPE_CODES = {np.dtype(jnp.bfloat16): 4, np.dtype(jnp.float8_e4m3fn): 10}
_NUMPY_TYPES = frozenset(map(np.dtype, ["i1", "i2", "i4", "u1", "u2", "u4", "f2", "f4"]))

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class PinningError(EngineError):
    """The driver will pin no more of the host's memory."""


def can_pin(array: jax.Array) -> bool:
    return shard_bytes(array) >= _MIN_BYTES and is_plain(array)


def shard_bytes(array: jax.Array) -> int:
    return math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize


def new_view(host_array: jax.Array) -> jax.Array:
    """Another array over the same memory, to copy from.

    For each copy, XLA keeps about 1 KiB with the source array until that is deleted.
    """
    if not (isinstance(host_array, jax.Array) and is_plain(host_array)):
        return host_array
    shards = [jax.dlpack.from_dlpack(x.data, copy=False) for x in host_array.addressable_shards]
    return jax.make_array_from_single_device_arrays(host_array.shape, host_array.sharding, shards)


def start_copy(array: jax.Array, earlier_copy: jax.Array | None) -> jax.Array:
    """Writes over `earlier_copy`, if there is one: the caller must be its only user.

    Keep both arrays until `wait_for_copies` has returned.
    """
    shards = [shard.data for shard in array.block_until_ready().addressable_shards]
    copy = earlier_copy
    if copy is None:
        sharding = array.sharding.with_memory_kind("pinned_host")
        empty = [jax.dlpack.from_dlpack(_PinnedBuffer(shard)) for shard in shards]
        copy = jax.make_array_from_single_device_arrays(array.shape, sharding, empty)
    for source, target in zip(shards, copy.addressable_shards, strict=True):
        with cuda.context_of(target.device):
            cuda.call(
                "cuMemcpyDtoHAsync_v2",
                ctypes.c_void_p(target.data.unsafe_buffer_pointer()),
                ctypes.c_uint64(source.unsafe_buffer_pointer()),
                ctypes.c_size_t(source.nbytes),
                _DEFAULT_STREAM,
            )
    return copy


def wait_for_copies(devices: Iterable[jax.Device]) -> None:
    for device in devices:
        with cuda.context_of(device):
            cuda.call("cuStreamSynchronize", _DEFAULT_STREAM)


def is_plain(array: jax.Array) -> bool:
    """Whether it belongs to a GPU, and its bytes are those of a NumPy array."""
    if not all(map(cuda.is_cuda, array.sharding.addressable_devices)):
        return False
    layout = array.format.layout  # type: ignore[attr-defined]
    return (
        (array.dtype in _NUMPY_TYPES or array.dtype in _DL_TYPE_CODES)
        and not array.weak_type
        and layout.major_to_minor == tuple(range(array.ndim))
    )


class _DLTensor(ctypes.Structure):
    """The start of the struct in dlpack.h."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    )


class _PinnedBuffer:
    """Room for one shard, as a DLPack producer."""

    def __init__(self, shard: jax.Array) -> None:
        [self._device] = shard.devices()
        pages = mmap.mmap(-1, shard.nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        # Without the second, each fork() would copy it all, since pinned pages cannot be shared.
        for advice in ("MADV_HUGEPAGE", "MADV_DONTFORK"):
            with suppress(OSError):
                pages.madvise(getattr(mmap, advice))
        memory = np.frombuffer(pages, np.uint8)
        memory[:: mmap.PAGESIZE] = 0  # threads can take these faults together; the driver cannot
        address, size = ctypes.c_void_p(memory.ctypes.data), ctypes.c_size_t(shard.nbytes)
        with cuda.context_of(self._device):
            try:
                cuda.call("cuMemHostRegister_v2", address, size, _CU_MEMHOSTREGISTER_PORTABLE)
            except EngineError as error:
                raise PinningError(str(error)) from None
        weakref.finalize(memory, _unpin, self._device, address, pages).atexit = False
        self._type_code = _DL_TYPE_CODES.get(shard.dtype)
        dtype = f"u{shard.dtype.itemsize}" if self._type_code else shard.dtype
        self._values = memory.view(dtype).reshape(shard.shape)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DL_CUDA_HOST, self._device.local_hardware_id

    def __dlpack__(self, **_: Any) -> Any:
        capsule = self._values.__dlpack__()
        tensor = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        tensor.type_code = self._type_code or tensor.type_code
        return capsule


def _unpin(device: jax.Device, address: ctypes.c_void_p, _pages: mmap.mmap) -> None:
    """Holding the pages keeps them mapped until the driver has let go."""
    with cuda.context_of(device):
        cuda.call("cuMemHostUnregister", address)
