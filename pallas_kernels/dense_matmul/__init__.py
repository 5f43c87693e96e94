"""A matmul of unquantized weights, with the norm before it and the steps after it.

A few tokens take all of those in one kernel, since a launch for each would cost more than its work.
More tokens go to cuBLAS, unless the backend is invariant.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp

from pallas_kernels.backend import MOSAIC_CHANNEL_MULTIPLE, Backend
from pallas_kernels.dense_matmul import invariant, twin
from pallas_kernels.dense_matmul.inputs import Activation, DenseInputs, Norm

__all__ = ["MAX_ROUTER_ROWS", "Activation", "DenseInputs", "Norm", "dense_matmul", "finish"]

MAX_KERNEL_TOKENS = 32  # with more, cuBLAS is as fast
_MIN_KERNEL_ROWS = 256  # fewer would leave one or two SMs to do it all
# With so few, the kernel would spend longer on a norm than on the weights, and XLA is the faster
# for one token.
MAX_ROUTER_ROWS = 512


def dense_matmul(inputs: DenseInputs, backend: Backend) -> jax.Array:
    """Other sizes than the kernel's get the twin, which on a GPU is cuBLAS."""
    inputs = replace(inputs, out_dtype=jnp.dtype(inputs.out_dtype or inputs.x.dtype))
    if backend.invariant:
        return invariant.multiply(inputs, backend)
    if not backend.mosaic or backend.portable or not _suits_kernel(inputs):
        return twin.multiply(inputs)
    # Imported late: the module needs a newer JAX than the twin does.
    from pallas_kernels.dense_matmul import hopper

    is_router = len(inputs.weights) <= MAX_ROUTER_ROWS
    if inputs.norm and (is_router or inputs.x.dtype != jnp.bfloat16):  # float16 could overflow
        inputs = replace(inputs, x=inputs.norm(inputs.x), norm=None)
    return hopper.multiply(inputs, backend.num_sms)


def finish(
    y: jax.Array,
    bias: jax.Array | None,
    gating: Activation | None,
    residual: jax.Array | None,
    backend: Backend | None = None,
) -> jax.Array:
    """What `dense_matmul` does after its product, for one that was computed elsewhere."""
    if backend and backend.invariant:
        return invariant.finish(y, bias, gating, residual, backend)
    return twin.finish(y, bias, gating, residual)


def _suits_kernel(inputs: DenseInputs) -> bool:
    x, weights, num_parts = inputs.x, inputs.weights, 2 if inputs.gating else 1
    out_size, in_size = weights.shape
    has_few_tokens = x.ndim == 2 and len(x) <= MAX_KERNEL_TOKENS and (len(x) < 8 or len(x) % 8 == 0)
    is_aligned = in_size % MOSAIC_CHANNEL_MULTIPLE == 0 and out_size % (8 * num_parts) == 0
    is_16_bit = x.dtype == weights.dtype and x.dtype.itemsize == 2
    is_large = out_size > MAX_ROUTER_ROWS if len(x) == 1 else out_size >= _MIN_KERNEL_ROWS
    return has_few_tokens and is_aligned and is_16_bit and is_large
