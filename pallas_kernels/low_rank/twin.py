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
    # Or XLA would join `a` to the matrix that also takes `x`, and so copy that in every step.
    shrunk = product(lax.optimization_barrier(x), a.reshape(-1, a.shape[-1]))
    own = (adapters.own_ranks(h, adapters.ids) for h in jnp.split(shrunk, len(parts), axis=1))
    return jnp.concatenate(list(map(product, own, parts)), axis=1)


def multiply_one(x: jax.Array, adapters: Adapters) -> jax.Array:
    """One token reads only its own slot. Unlike cuBLAS, these sums fit beside a matmul."""
    layer, id_, rank = adapters.layer[0], adapters.ids[0], adapters.rank
    a, b = (
        lax.dynamic_slice_in_dim(stack[layer, 0], jnp.maximum(id_ - 1, 0) * rank, rank, axis=1)
        for stack in (adapters.a, adapters.b)
    )
    own, *later = jnp.where(id_ > 0, (a.astype(jnp.float32) * x[0]).sum(axis=-1), 0)
    for start, h in zip(itertools.accumulate(adapters.part_sizes), later, strict=False):
        own = jnp.where(jnp.arange(len(b))[:, None] >= start, h, own)
    return (b * own).sum(axis=-1)[None]


def product(x: jax.Array, weights: jax.Array) -> jax.Array:
    # A GPU would otherwise round float32 operands to TF32.
    exact = lax.Precision.HIGHEST if weights.dtype == jnp.float32 else None
    return jnp.matmul(x.astype(weights.dtype), weights.mT, precision=exact)
