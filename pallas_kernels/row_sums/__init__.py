"""Sums over the last axis, in an order that depends only on its length.

XLA's own reductions choose their order by the whole shape, so batch invariance cannot use them.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp

from pallas_kernels.backend import Backend
from pallas_kernels.rounding import rounded
from pallas_kernels.row_sums import twin
from pallas_kernels.row_sums.inputs import NormInputs

__all__ = ["NormInputs", "log_sum_exp", "rms_norm", "row_sum"]


def row_sum(x: jax.Array, backend: Backend) -> jax.Array:
    """`[..., 1]`, in float32."""
    return twin.add(x)


def rms_norm(inputs: NormInputs, backend: Backend) -> jax.Array:
    inputs = replace(inputs, out_dtype=jnp.dtype(inputs.out_dtype or inputs.x.dtype))
    return twin.normalize(inputs)


def log_sum_exp(x: jax.Array, backend: Backend) -> jax.Array:
    """`[..., 1]`, in float32. A row needs one finite entry."""
    x = rounded(x).astype(jnp.float32)
    peak = x.max(-1, keepdims=True)
    return peak + rounded(jnp.log(row_sum(jnp.exp(x - peak), backend)))
