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
    start, *sources = [x.block_until_ready().unsafe_buffer_pointer() for x in (target, *arrays)]
    copies = zip(accumulate(sizes, initial=start), sources, sizes, strict=False)
    if device.platform == "cpu":
        for copy in copies:
            ctypes.memmove(*copy)
        return
    word = ctypes.c_uint64
    try:
        with cuda.context_of(device):
            for to, source, size in copies:
                cuda.call("cuMemcpyDtoDAsync_v2", word(to), word(source), word(size), None)
    finally:
        wait_for_copies([device])
