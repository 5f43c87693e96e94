"""Patches for the engines that start while they are in force."""

from contextlib import contextmanager
from unittest import mock

import jax
import jax.numpy as jnp

from jaxllm.engine import build
from jaxllm.sleep.sleeper import Sleeper
from pallas_kernels.backend import Backend


def keeping_host_copies():
    """As on a discrete GPU."""
    start = Sleeper.start

    def start_keeping(sleeper, makes_host_copy):
        sleeper.keeps_host_copy = True
        start(sleeper, makes_host_copy)

    return mock.patch.object(Sleeper, "start", start_keeping)


def sleeping_through(gpu):
    """`gpu` stands in for the driver's `GpuMemory`, but has no say in the memory plan."""
    init = Sleeper.__init__

    def init_with_gpu(sleeper, parts):
        object.__setattr__(parts, "gpu", gpu)
        init(sleeper, parts)

    return mock.patch.object(Sleeper, "__init__", init_with_gpu)


@contextmanager
def as_first_shard_of(num_devices):
    """One device runs its part of the model alone, so its sums lack the others' shares."""
    split = build.split_model
    with (
        mock.patch.object(build, "split_model", lambda model, _: split(model, num_devices)),
        mock.patch.object(jax.lax, "all_gather", lambda x, *_, **__: jnp.tile(x, num_devices)),
    ):
        yield


def without_kernels():
    return mock.patch.object(build, "choose_backend", return_value=Backend())


def with_fp8_activations():
    """On the twins, which otherwise never quantize them."""
    return mock.patch.object(build, "choose_backend", return_value=Backend(fp8_activations=True))
