"""Roundings that happen in every program, whatever XLA fuses.

XLA may keep a 16-bit value in float32, and its code generators may join a product and a sum into
one FMA. Both follow fusion, and so the shapes. An optimization barrier does not prevent that on
every CPU backend, and on a GPU it would cost a kernel.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from pallas_kernels.backend import Backend


def rounded(x: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
    """`x` in `dtype` or its own, which no rewrite sees through. It has no derivative."""
    x = x.astype(dtype or x.dtype)
    bits = lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")
    nan = jnp.iinfo(bits.dtype).max
    # Without a selection between them, the two casts would cancel.
    return lax.bitcast_convert_type(jnp.where(x == x, bits, nan), x.dtype)


def fence(x: jax.Array, backend: Backend, dtype: DTypeLike | None = None) -> jax.Array:
    """`rounded` on an invariant backend, and otherwise at most a cast."""
    return rounded(x, dtype) if backend.invariant else x.astype(dtype or x.dtype)
