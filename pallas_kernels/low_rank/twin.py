"""The low-rank product in plain JAX: the kernels' specification, and what other sizes run."""

import itertools

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.dense_matmul import finish
from pallas_kernels.low_rank.inputs import LowRankInputs


def multiply(inputs: LowRankInputs) -> jax.Array:
    """All slots make one dense product, of which each token keeps its own ranks."""
    x, adapters = inputs.x, inputs.adapters
    layer, ends = adapters.layer[0], list(itertools.accumulate(adapters.part_sizes))
    a, parts = adapters.a[layer, 0], jnp.split(adapters.b[layer, 0], ends[:-1])
    shrunk = jnp.split(product(x, a.reshape(-1, a.shape[-1])), len(parts), axis=1)
    own = (adapters.own_ranks(h, adapters.ids) for h in shrunk)
    added = jnp.concatenate(list(map(product, own, parts)), axis=1)
    y = adapters.scaled(inputs.y.astype(jnp.float32) + added, adapters.ids)
    return finish(y, inputs.bias, inputs.gating, inputs.residual).astype(inputs.y.dtype)


def product(x: jax.Array, weights: jax.Array) -> jax.Array:
    # A GPU would otherwise round float32 operands to TF32.
    exact = lax.Precision.HIGHEST if weights.dtype == jnp.float32 else None
    return jnp.matmul(x.astype(weights.dtype), weights.mT, precision=exact)
