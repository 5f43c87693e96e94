"""Gives engines on the CPU a GPU's driver, and its way of writing over an earlier host copy."""

from contextlib import contextmanager
from unittest import mock

import jax

from jaxllm.runtime.memory import pinned
from tests.support.engine import sleeping_through


class PretendGpu:
    count, can_release = 1, True

    def __init__(self, is_integrated):
        self.is_integrated, self.events = is_integrated, []

    def release(self):
        self.events.append("trim")

    def free_and_total_bytes(self):
        return 2**30, 2**31

    def allocatable_bytes(self):
        return 2**30


@contextmanager
def pretend_gpu(is_integrated=False):
    """For engines that start inside the block, for as long as it lasts."""
    gpu = PretendGpu(is_integrated)

    def start_copy(array, earlier_copy):
        gpu.events.append("copy")
        return jax.device_put(array, array.sharding.with_memory_kind("pinned_host"))

    with (
        sleeping_through(gpu),
        mock.patch.multiple(
            pinned,
            can_pin=lambda array: array.nbytes > 1024,
            start_copy=start_copy,
            wait_for_copies=lambda devices: gpu.events.extend(["wait"] * bool(devices)),
        ),
    ):
        yield gpu
