"""Calls into the CUDA driver."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import jax

from jaxllm.errors import EngineError

_CU_DEVICE_ATTRIBUTE_INTEGRATED = 18


def is_cuda(device: jax.Device) -> bool:
    return device.platform == "gpu" and "cuda" in device.client.platform_version.lower()


def is_integrated(device: jax.Device) -> bool:
    """Whether the GPU's memory is the host's, as on a GB10."""
    handle, value = ctypes.c_int(), ctypes.c_int()
    call("cuDeviceGet", ctypes.byref(handle), device.local_hardware_id)
    call("cuDeviceGetAttribute", ctypes.byref(value), _CU_DEVICE_ATTRIBUTE_INTEGRATED, handle)
    return bool(value.value)


def newest_cuda() -> tuple[int, int] | None:
    """The major and minor version that the driver supports, if there is one. Starts no GPU."""
    version = ctypes.c_int()
    try:
        call("cuDriverGetVersion", ctypes.byref(version))
    except EngineError:
        return None
    return version.value // 1000, version.value % 1000 // 10


def count_gpus() -> int:
    """The GPUs that this process may use. Counting takes no memory on any of them."""
    count = ctypes.c_int()
    try:
        call("cuInit", 0)
        call("cuDeviceGetCount", ctypes.byref(count))
    except EngineError:
        return 0
    return count.value


def call(function: str, *arguments: Any) -> None:
    if status := getattr(_library(), function)(*arguments):
        name = ctypes.c_char_p()
        _library().cuGetErrorName(status, ctypes.byref(name))
        raise EngineError(f"{function} failed with {(name.value or b'error').decode()} ({status})")


@contextmanager
def context_of(device: jax.Device) -> Iterator[None]:
    """Makes the context that XLA uses current on this thread."""
    handle, context = ctypes.c_int(), ctypes.c_void_p()
    call("cuDeviceGet", ctypes.byref(handle), device.local_hardware_id)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), handle)
    try:
        call("cuCtxPushCurrent_v2", context)
        try:
            yield
        finally:
            call("cuCtxPopCurrent_v2", ctypes.byref(context))
    finally:
        call("cuDevicePrimaryCtxRelease_v2", handle)


@cache
def _library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise EngineError(
            f"a GPU needs NVIDIA's driver ({error}). To use the CPU, set JAX_PLATFORMS=cpu"
        ) from None
