"""Attention in a tower in plain JAX, a block of queries at a time."""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.tower_attention.inputs import TowerInputs

MAX_SCORES = 2**25  # that are held at once


def attend(inputs: TowerInputs, max_scores: int = MAX_SCORES) -> jax.Array:
    q, k, v = inputs.q, inputs.k, inputs.v
    (num_tiles, size, num_heads, dim), num_kv_heads = q.shape, k.shape[2]
    precision = lax.Precision.HIGHEST if q.dtype == jnp.float32 else None
    k, v = k.swapaxes(1, 2), v.swapaxes(1, 2)  # once, and not for each block

    def attend_block(own: jax.Array) -> jax.Array:
        """Axes: tile, query, key, KV head, head of its group, and channel."""
        scores = inputs.scale * jnp.einsum(
            "tqhgd,thkd->thgqk", own, k, precision=precision, preferred_element_type=jnp.float32
        )
        if inputs.length is not None:
            scores = jnp.where(jnp.arange(size) < inputs.length, scores, -jnp.inf)
        weights = jax.nn.softmax(scores).astype(v.dtype)
        return jnp.einsum("thgqk,thkd->tqhgd", weights, v, precision=precision)

    num_blocks = -(-size // max(max_scores // (num_tiles * num_heads * size), 1))
    block = -(-size // num_blocks)
    padded = jnp.pad(q, [(0, 0), (0, num_blocks * block - size), (0, 0), (0, 0)])
    blocks = padded.reshape(num_tiles, num_blocks, block, num_kv_heads, -1, dim).swapaxes(0, 1)
    return lax.map(attend_block, blocks).swapaxes(0, 1).reshape(padded.shape)[:, :size]
