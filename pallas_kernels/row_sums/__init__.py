"""Sums over the last axis, in an order that depends only on its length.

XLA's own reductions choose their order by the whole shape, so batch invariance cannot use them.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp

from pallas_kernels import softmax
from pallas_kernels.backend import Backend
from pallas_kernels.rounding import rounded
from pallas_kernels.row_sums import twin
from pallas_kernels.row_sums.inputs import NormInputs

__all__ = ["NormInputs", "log_sum_exp", "rms_norm", "row_sum"]

# A head is narrower, and its norm fuses with rope. Wider rows do not fit in a block's registers.
_MIN_KERNEL_SIZE, _MAX_KERNEL_SIZE = 576, 16384


def row_sum(x: jax.Array) -> jax.Array:
    """`[..., 1]`, in float32."""
    return twin.add(x)


def rms_norm(inputs: NormInputs, backend: Backend) -> jax.Array:
    inputs = replace(inputs, out_dtype=jnp.dtype(inputs.out_dtype or inputs.x.dtype))
    size = inputs.x.shape[-1]
    fits = _MIN_KERNEL_SIZE <= size <= _MAX_KERNEL_SIZE and size % 8 == 0
    if not (fits and backend.has_kernel("rms_norm")):
        return twin.normalize(inputs)
    # Imported late: the module needs a newer JAX than the twin does.
    from pallas_kernels.row_sums import portable

    return portable.normalize(inputs)


def log_sum_exp(x: jax.Array) -> jax.Array:
    """`[..., 1]`, in float32. A row needs one finite entry."""
    x = rounded(x).astype(jnp.float32)
    peak = x.max(-1, keepdims=True)
    return peak + softmax.log(row_sum(jnp.exp(x - peak)))
