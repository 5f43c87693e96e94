"""Timers and random arrays, which the benchmarks share."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.cli.bench import measure_copy_rate
from pallas_kernels.backend import Backend, choose_backend


def start() -> tuple[Backend, float]:
    """The backend, and the device's copy rate in bytes a second."""
    device = jax.devices()[0]
    backend, rate = choose_backend(device, jnp.bfloat16), measure_copy_rate(2**31)
    print(f"{device.device_kind}, JAX {jax.__version__}, {backend}, copy {rate / 1e12:.2f} TB/s")
    return backend, rate


def normal(*shape: int, scale: float = 1.0) -> jax.Array:
    """Repeats a long random run, which takes no time to compile."""
    run = np.random.default_rng(shape).standard_normal(2**20 + 7) * scale
    return jax.jit(jnp.resize, static_argnums=1)(run.astype(jnp.bfloat16), shape)


def seconds_of(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> float:
    begin = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - begin


def median_seconds(
    step: Callable[..., Any], carry: Any, *constants: Any, num_queued: int = 10
) -> float:
    """Of `carry = step(carry, *constants)`, queued ahead so that launches do not count."""
    options = {"xla_gpu_enable_dynamic_slice_fusion": False}  # as in the engine
    step, times = jax.jit(step, donate_argnums=0, compiler_options=options), []
    for _ in range(6):
        begin = time.perf_counter()
        for _ in range(num_queued):
            carry = step(carry, *constants)
        jax.block_until_ready(carry)
        times.append((time.perf_counter() - begin) / num_queued)
    return statistics.median(times[1:])
