"""The low-rank product in plain JAX: the kernels' specification, and what other sizes run."""

import itertools

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.low_rank.inputs import Adapters


def multiply(x: jax.Array, adapters: Adapters) -> jax.Array:
    """All slots make one dense product, of which each token keeps its own ranks."""
    layer, ends = adapters.layer[0], list(itertools.accumulate(adapters.part_sizes))
    a, parts = adapters.a[layer, 0], jnp.split(adapters.b[layer, 0], ends[:-1])
    shrunk = jnp.split(product(x, a.reshape(-1, a.shape[-1])), len(parts), axis=1)
    own = (adapters.own_ranks(h, adapters.ids) for h in shrunk)
    return jnp.concatenate(list(map(product, own, parts)), axis=1)


def product(x: jax.Array, weights: jax.Array) -> jax.Array:
    # A GPU would otherwise round float32 operands to TF32.
    exact = lax.Precision.HIGHEST if weights.dtype == jnp.float32 else None
    return jnp.matmul(x.astype(weights.dtype), weights.mT, precision=exact)
