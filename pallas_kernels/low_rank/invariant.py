"""The low-rank product for batch invariance, whatever the slot, the slots and their rank.

It is two invariant matmuls, each rounded. In the second, other slots and spare ranks only add
zeros. A kernel takes 16 ranks at a time, so a slot must start at a multiple of 16. Plain JAX adds
in a tree, which has the same sums for a run of terms wherever it lies.
"""

import itertools

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.backend import MOSAIC_CHANNEL_MULTIPLE, Backend
from pallas_kernels.dense_matmul import DenseInputs, dense_matmul
from pallas_kernels.dense_matmul.invariant import has_kernel
from pallas_kernels.dense_matmul.ordered import in_trees
from pallas_kernels.grouped_matmul import GroupedInputs, grouped_matmul, kernel_obstacle
from pallas_kernels.low_rank.inputs import RANK_MULTIPLE, Adapters
from pallas_kernels.rounding import rounded


def multiply(x: jax.Array, adapters: Adapters, backend: Backend) -> jax.Array:
    layer, ends = adapters.layer[0], list(itertools.accumulate(adapters.part_sizes))
    a, parts = adapters.a[layer, 0], jnp.split(adapters.b[layer, 0], ends[:-1])
    shrunk = dense_matmul(DenseInputs(x.astype(a.dtype), a.reshape(-1, a.shape[-1])), backend)
    own = (adapters.own_ranks(h, adapters.ids) for h in jnp.split(shrunk, len(parts), axis=1))
    return jnp.concatenate([expand(*pair, backend) for pair in zip(own, parts, strict=True)], 1)


def expand(h: jax.Array, b: jax.Array, backend: Backend) -> jax.Array:
    if has_kernel(h, b, backend):
        return dense_matmul(DenseInputs(h, b), backend)
    return rounded(in_trees(h, b), b.dtype)


def multiply_experts(
    x: jax.Array, experts: jax.Array, ids: jax.Array, adapters: Adapters, backend: Backend
) -> jax.Array:
    """`experts` has each tile's among those of all layers, and `ids` each row's slot."""
    a, b = (stack.reshape(-1, *stack.shape[-2:]) for stack in (adapters.a, adapters.b))
    h = adapters.own_ranks(_by_tile(x, a, experts, backend), ids)
    if not has_kernel(h, b, backend):
        tiles = h.reshape(len(experts), -1, h.shape[1]), experts
        added = lax.map(lambda tile: expand(tile[0], b[tile[1]], backend), tiles)
        return added.reshape(len(x), -1)
    if adapters.rank % RANK_MULTIPLE:
        b, experts = _gathered(b, experts)
        h, b = _aligned(h, adapters), _aligned(b, adapters)
    return _by_tile(h, b, experts, backend)


def _by_tile(x: jax.Array, weights: jax.Array, experts: jax.Array, backend: Backend) -> jax.Array:
    _, out_size, in_size = weights.shape
    if has_kernel(x, weights, backend) and kernel_obstacle(in_size, out_size):
        weights, experts = _gathered(weights, experts)
        rows, columns = ((0, -size % MOSAIC_CHANNEL_MULTIPLE) for size in (out_size, in_size))
        x, weights = jnp.pad(x, ((0, 0), columns)), jnp.pad(weights, ((0, 0), rows, columns))
    return grouped_matmul(GroupedInputs(x, weights[:, None], None, experts), backend)[:, :out_size]


def _gathered(weights: jax.Array, experts: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A copy for each tile, which costs less to pad than all experts would."""
    own = jnp.where(experts < len(weights), jnp.arange(len(experts)), len(experts))
    return jnp.take(weights, experts, axis=0, mode="clip"), own


def _aligned(x: jax.Array, adapters: Adapters) -> jax.Array:
    """With zeros after each slot's ranks in the last axis."""
    num_slots, rank = adapters.factors.shape[2] - 1, adapters.rank
    by_slot = x[..., : num_slots * rank].reshape(*x.shape[:-1], num_slots, rank)
    padded = jnp.pad(by_slot, [(0, 0)] * x.ndim + [(0, -rank % RANK_MULTIPLE)])
    return padded.reshape(*x.shape[:-1], -1)
