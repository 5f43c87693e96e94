"""A matmul for a few tokens, with the norm before it and what follows it in the same kernel.

For so few, a kernel of their own would cost each of those more than the work does.
"""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.backend import MOSAIC_CHANNEL_MULTIPLE, Backend
from pallas_kernels.dense_matmul import twin
from pallas_kernels.dense_matmul.twin import Activation, Norm, finish

__all__ = ["MIN_KERNEL_ROWS", "Activation", "Norm", "dense_matmul", "finish"]

MAX_KERNEL_TOKENS = 32  # with more, cuBLAS is as fast
MIN_KERNEL_ROWS = 256  # fewer would leave one or two SMs to do it all


def dense_matmul(
    x: jax.Array,
    weights: jax.Array,
    *,
    backend: Backend,
    norm: Norm | None = None,
    bias: jax.Array | None = None,
    gating: Activation | None = None,
    residual: jax.Array | None = None,
    out_dtype: DTypeLike | None = None,
) -> jax.Array:
    """`gating(norm(x) @ weights.T + bias) + residual`. Other sizes than the kernel's get the twin.

    Args:
      x: `[..., in]`.
      weights: `[out, in]`.
      backend: kernel or twin.
      norm: of `x`.
      bias: `[out]`.
      gating: elementwise, from the two halves of the outputs, in float32, to one. It must be
        hashable, and is traced into the kernel.
      residual: like the result.
      out_dtype: of the result, if not that of `x`.
    """
    out_dtype = jnp.dtype(out_dtype or x.dtype)
    if backend.mosaic and not backend.portable and _suits_kernel(x, weights, 2 if gating else 1):
        # Imported late: the module needs a newer JAX than the twin does.
        from pallas_kernels.dense_matmul import hopper

        if norm and x.dtype != jnp.bfloat16:  # the kernel scales last, and float16 could overflow
            x, norm = norm(x), None
        options = {"gating": gating, "out_dtype": out_dtype, "num_sms": backend.num_sms}
        return hopper.multiply(x, weights, norm, bias, residual, **options)
    return twin.multiply(x, weights, norm, bias, residual, gating=gating, out_dtype=out_dtype)


def _suits_kernel(x: jax.Array, weights: jax.Array, num_parts: int) -> bool:
    out_size, in_size = weights.shape
    has_few_tokens = x.ndim == 2 and len(x) <= MAX_KERNEL_TOKENS and (len(x) < 8 or len(x) % 8 == 0)
    is_aligned = in_size % MOSAIC_CHANNEL_MULTIPLE == 0 and out_size % (8 * num_parts) == 0
    is_16_bit = x.dtype == weights.dtype and x.dtype.itemsize == 2
    return has_few_tokens and is_aligned and is_16_bit and out_size >= MIN_KERNEL_ROWS
