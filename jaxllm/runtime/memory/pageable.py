"""Host copies of GPU arrays in ordinary memory, for hosts that cannot pin.

XLA crashes on host memory that the driver does not know, so these are not JAX arrays.
"""

import ctypes
import platform
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm._reporting import logger
from jaxllm.runtime.jax_settings import default_jax_settings
from jaxllm.runtime.memory import cuda_driver as cuda
from jaxllm.runtime.memory import pinned

_MIN_BYTES = 4096  # smaller arrays find room in XLA's pinned pool

_is_needed = False


def is_needed() -> bool:
    # WSL pins about a GiB in all, and XLA needs that for its own transfers.
    if "microsoft" in platform.release().lower():
        stop_pinning("WSL allows little of it")
    return _is_needed


def stop_pinning(reason: str) -> None:
    global _is_needed
    if not _is_needed:
        _is_needed = True
        logger.warning("host memory cannot be pinned (%s), so sleep and waking are slower", reason)


def takes(array: jax.Array) -> bool:
    return pinned.shard_bytes(array) > _MIN_BYTES and pinned.is_plain(array) and is_needed()


@dataclass(eq=False, repr=False)
class PageableArray:
    """What `jaxllm.restore` turns back into a JAX array."""

    shape: tuple[int, ...]
    dtype: np.dtype
    sharding: jax.sharding.Sharding
    committed: bool
    shards: dict[jax.Device, np.ndarray]

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        whole = np.empty(self.shape, self.dtype)
        places = self.sharding.devices_indices_map(self.shape)
        for device, values in self.shards.items():
            whole[places[device]] = values
        return np.asarray(whole, dtype)

    def is_deleted(self) -> bool:
        return not self.shards

    def delete(self) -> None:
        self.shards = {}


def copy_to_host(array: jax.Array, earlier_copy: object) -> PageableArray:
    """Writes over `earlier_copy`, if that is one of these."""
    shards = earlier_copy.shards if isinstance(earlier_copy, PageableArray) else {}
    for shard in array.block_until_ready().addressable_shards:
        if shard.device not in shards:
            shards[shard.device] = np.empty(shard.data.shape, array.dtype)
        with cuda.context_of(shard.device):
            cuda.call(
                "cuMemcpyDtoH_v2",
                ctypes.c_void_p(shards[shard.device].ctypes.data),
                ctypes.c_uint64(shard.data.unsafe_buffer_pointer()),
                ctypes.c_size_t(shard.data.nbytes),
            )
    return PageableArray(array.shape, array.dtype, array.sharding, array.committed, shards)


def copy_to_device(copy: PageableArray) -> jax.Array:
    """`jax.device_put` would pass each array through pinned memory of its full size."""
    parts = []
    for device, values in copy.shards.items():
        with default_jax_settings(), jax.default_device(device):
            parts.append(jnp.zeros(values.shape, values.dtype).block_until_ready())
        with cuda.context_of(device):
            cuda.call(
                "cuMemcpyHtoD_v2",
                ctypes.c_uint64(parts[-1].unsafe_buffer_pointer()),
                ctypes.c_void_p(values.ctypes.data),
                ctypes.c_size_t(values.nbytes),
            )
    pinned.wait_for_copies(copy.shards)  # the call returns once the driver has staged the bytes
    if not copy.committed:
        return parts[0]
    return jax.make_array_from_single_device_arrays(copy.shape, copy.sharding, parts)
