"""The sums in plain JAX. They are trees of additions, whose order no compiler changes."""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.rounding import rounded
from pallas_kernels.row_sums.inputs import NormInputs


@jax.jit
def add(x: jax.Array) -> jax.Array:
    x = rounded(x).astype(jnp.float32)
    while (width := x.shape[-1]) > 1:
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, 1)]) if width % 2 else x
        x = jnp.add(*jnp.split(x, 2, axis=-1))
    return x


@jax.jit
def normalize(inputs: NormInputs) -> jax.Array:
    x = rounded(inputs.x).astype(jnp.float32)
    mean = rounded(add(x * x) * (1 / x.shape[-1]))
    x = rounded(x * rounded(lax.rsqrt(mean + inputs.eps)))
    if inputs.weight is not None:
        x *= rounded(inputs.weight).astype(jnp.float32) + inputs.offset
    return rounded(x, inputs.out_dtype)
