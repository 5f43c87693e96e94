"""Paged attention in plain JAX, in which a query's bits do not depend on the rest of its step.

Tiles of queries and blocks of keys have one shape, and lie at multiples of their size in the
sequence. A query therefore always has the same row, and a block that it cannot see changes nothing.
"""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.paged_attention.inputs import AttentionInputs
from pallas_kernels.paged_attention.twin import Softmax, read_pages
from pallas_kernels.rounding import rounded
from pallas_kernels.row_sums import row_sum

_TILE_TOKENS, _BLOCK_KEYS = 8, 64


@jax.jit
def attend(inputs: AttentionInputs) -> jax.Array:
    q, starts, kv_lens = inputs.q, inputs.ragged.query_starts, inputs.ragged.kv_lens

    def visit(sequence: jax.Array, out: jax.Array) -> jax.Array:
        stop, shift = kv_lens[sequence], kv_lens[sequence] - starts[sequence + 1]
        start = starts[sequence] + shift

        def visit_tile(tile: jax.Array, out: jax.Array) -> jax.Array:
            # Rows outside the chunk repeat its first or its last token.
            position = jnp.clip(tile * _TILE_TOKENS + jnp.arange(_TILE_TOKENS), start, stop - 1)
            token, ends = position - shift, position + 1
            if inputs.visible_end is not None:
                ends = jnp.clip(inputs.visible_end[token], ends, stop)
            result = _attend_tile(inputs, q[token], sequence, position, ends)
            is_own = position % _TILE_TOKENS == jnp.arange(_TILE_TOKENS)
            return out.at[jnp.where(is_own, token, len(q))].set(result, mode="drop")

        return lax.fori_loop(start // _TILE_TOKENS, -(-stop // _TILE_TOKENS), visit_tile, out)

    return lax.fori_loop(0, jnp.count_nonzero(kv_lens), visit, jnp.zeros_like(q))


def _attend_tile(
    inputs: AttentionInputs, q: jax.Array, sequence: jax.Array, position: jax.Array, ends: jax.Array
) -> jax.Array:
    """Online softmax for `q [token, head, dim]`. Each token sees no key from its end on."""
    (_, num_kv_heads, _, page_size, dim), kv_scales = inputs.pages.shape, inputs.kv_scales
    block_pages, group = max(1, _BLOCK_KEYS // page_size), q.shape[1] // num_kv_heads
    block_keys, firsts = block_pages * page_size, inputs.window.first_visible(position)
    rows = q.astype(jnp.float32).swapaxes(0, 1).reshape(num_kv_heads, -1, dim)
    scale = inputs.scale if kv_scales is None else rounded(inputs.scale * kv_scales.k)

    def visit(block: jax.Array, softmax: Softmax) -> Softmax:
        acc, peak, total = softmax
        page_index = block * block_pages + jnp.arange(block_pages)
        page_ids = inputs.page_table.at[sequence, page_index].get(mode="clip")
        kv = read_pages(inputs.pages, page_ids, jnp.float32).astype(jnp.float32)
        k, v = kv.transpose(2, 1, 0, 3, 4).reshape(2, num_kv_heads, block_keys, dim)
        key = block * block_keys + jnp.arange(block_keys)
        visible = (firsts[:, None] <= key) & (key < ends[:, None])
        # Select, because 0 * NaN would let a reused page's leftovers through.
        v = jnp.where(visible.any(axis=0)[:, None], v, 0)

        scores = rounded(_product(rows, k.mT) * scale)
        scores = jnp.where(jnp.tile(visible, (group, 1)), scores, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        decay, weights = rounded(jnp.exp(peak - new_peak)), jnp.exp(scores - new_peak)
        acc = rounded(acc * decay) + _product(rounded(weights, q.dtype).astype(jnp.float32), v)
        return acc, new_peak, rounded(total * decay) + row_sum(weights)

    total = jnp.zeros((*rows.shape[:2], 1), jnp.float32)
    peak = total - 1e30
    if inputs.sinks is not None:  # a key without a value
        peak, total = inputs.sinks.astype(jnp.float32).repeat(len(q)).reshape(peak.shape), total + 1
    blocks = firsts[0] // block_keys, -(-ends.max() // block_keys)
    acc, _, total = lax.fori_loop(*blocks, visit, (jnp.zeros_like(rows), peak, total))
    out = rounded(acc / total)
    out = out if kv_scales is None else out * kv_scales.v
    return rounded(out, q.dtype).reshape(-1, len(q), dim).swapaxes(0, 1)


def _product(left: jax.Array, right: jax.Array) -> jax.Array:
    """On a CPU, the order of a dot's sums depends only on the shapes."""
    return rounded(jnp.matmul(left, right, precision=lax.Precision.HIGHEST))
