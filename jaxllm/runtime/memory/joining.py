"""Copies arrays into one by their bytes, where a program would be compiled for their shapes."""

import ctypes
import math
from collections.abc import Sequence
from itertools import accumulate

import jax

from jaxllm.runtime.memory import cuda_driver as cuda
from jaxllm.runtime.memory.pinned import wait_for_copies


def copy_end_to_end(arrays: Sequence[jax.Array], target: jax.Array) -> None:
    """Writes over the start of `target`, of which the caller must be the only user, and waits.

    All are on one device, and lie in its memory row by row.
    """
    [device], sizes = target.devices(), [math.prod(x.shape) * x.dtype.itemsize for x in arrays]
    if sum(sizes) > target.nbytes:
        raise ValueError(f"{sum(sizes)} bytes do not fit in {target.nbytes}")
    start, *sources = (x.unsafe_buffer_pointer() for x in jax.block_until_ready([target, *arrays]))
    copies = zip(accumulate(sizes, initial=start), sources, sizes, strict=False)
    if device.platform == "cpu":
        for copy in copies:
            ctypes.memmove(*copy)
        return
    try:
        with cuda.context_of(device):
            for copy in copies:
                cuda.call("cuMemcpyDtoDAsync_v2", *map(ctypes.c_uint64, copy), None)
    finally:
        wait_for_copies([device])
