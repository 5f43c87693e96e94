"""Paged attention in plain JAX: the kernel's specification, and what CPUs run.

It walks tiles of queries and blocks of keys up to their true lengths, so neither its time nor
its memory depends on the width of the page table.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from pallas_kernels.paged_attention.fp8 import FP8
from pallas_kernels.paged_attention.inputs import AttentionInputs
from pallas_kernels.paged_attention.spans import plan_reach
from pallas_kernels.ragged import Tiles, plan_tiles

_BLOCK_KEYS = 128
_PREFILL_TILE_TOKENS = 32
_PASS_TOKENS = 128
_MAX_PASS_TILES = 32

Softmax = tuple[jax.Array, jax.Array, jax.Array]  # weighted values, peak score, sum of weights


@jax.jit
def attend(inputs: AttentionInputs) -> jax.Array:
    q, num_tokens, decode = inputs.q, len(inputs.q), inputs.ragged.is_decode
    tile_tokens = min(_PREFILL_TILE_TOKENS, inputs.ragged.tokens_per_sequence or num_tokens)
    tiles = plan_tiles(inputs.ragged, num_tokens, tile_tokens)
    pass_tiles = min(_MAX_PASS_TILES, max(1, min(num_tokens, _PASS_TOKENS) // tile_tokens))
    attend_tiles = partial(_attend_tiles, inputs)
    if decode and pass_tiles == num_tokens:
        return attend_tiles(q[:, None], tiles)[:, 0]

    tiles = Tiles(*(jnp.pad(x, (0, -x.shape[0] % pass_tiles)) for x in tiles))

    def run_pass(index: jax.Array, out: jax.Array) -> jax.Array:
        some = Tiles(*(lax.dynamic_slice_in_dim(x, index * pass_tiles, pass_tiles) for x in tiles))
        offset = jnp.arange(tile_tokens)
        owned = offset < some.num_tokens[:, None]
        token = jnp.where(owned, some.first_token[:, None] + offset, num_tokens)
        return out.at[token].set(attend_tiles(q.at[token].get(mode="clip"), some), mode="drop")

    num_passes = (jnp.count_nonzero(tiles.num_tokens) + pass_tiles - 1) // pass_tiles
    return lax.fori_loop(0, num_passes, run_pass, jnp.zeros_like(q))


def _attend_tiles(inputs: AttentionInputs, q: jax.Array, tiles: Tiles) -> jax.Array:
    """Online softmax for `q [tile, token, head, dim]`, over one block of keys at a time."""
    pages, window, sinks, kv_scales = inputs.pages, inputs.window, inputs.sinks, inputs.kv_scales
    num_tiles, tile_tokens, _, dim = q.shape
    _, num_kv_heads, _, page_size, _ = pages.shape
    block_pages = max(1, _BLOCK_KEYS // page_size)
    block_keys = block_pages * page_size
    grouped = q.reshape(num_tiles, tile_tokens, num_kv_heads, -1, dim)
    einsum = partial(
        jnp.einsum, preferred_element_type=jnp.float32, precision=lax.Precision.HIGHEST
    )
    score_scale = inputs.scale if kv_scales is None else inputs.scale * kv_scales.k

    first_position = tiles.kv_end - tiles.num_tokens
    position = first_position[:, None] + jnp.arange(tile_tokens)
    first_page = window.first_visible(first_position) // page_size
    reach = plan_reach(inputs, tiles, np.arange(tile_tokens))
    key_end = tiles.kv_end if reach is None else reach.of_tile

    def visit(block: jax.Array, softmax: Softmax) -> Softmax:
        acc, peak, total = softmax
        page_index = first_page[:, None] + block * block_pages + jnp.arange(block_pages)
        page_ids = inputs.page_table.at[tiles.sequence[:, None], page_index].get(mode="clip")
        kv = read_pages(pages, page_ids, q.dtype)
        k, v = kv.transpose(3, 0, 2, 1, 4, 5).reshape(2, num_tiles, num_kv_heads, block_keys, dim)
        key = first_page[:, None] * page_size + block * block_keys + jnp.arange(block_keys)
        # Select, because 0 * NaN would let a reused page's leftovers through.
        v = jnp.where((key < key_end[:, None])[:, None, :, None], v, 0)

        if reach is None:
            visible = window.sees(position[:, :, None], key[:, None, :])
            visible &= (key < key_end[:, None])[:, None, :]
        else:
            visible = window.first_visible(position[:, :, None]) <= key[:, None, :]
            visible &= key[:, None, :] < reach.of_rows[:, :, None]
        scores = einsum("nthgd,nhkd->nhtgk", grouped, k) * score_scale
        scores = jnp.where(visible[:, None, :, None, :], scores, -jnp.inf)

        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        decay, weights = jnp.exp(peak - new_peak), jnp.exp(scores - new_peak)
        acc = acc * decay + einsum("nhtgk,nhkd->nhtgd", weights.astype(v.dtype), v)
        return acc, new_peak, total * decay + weights.sum(-1, keepdims=True)

    rows = (num_tiles, num_kv_heads, tile_tokens, grouped.shape[3])
    empty = (
        jnp.zeros((*rows, dim), jnp.float32),
        jnp.full((*rows, 1), -1e30, jnp.float32),
        jnp.zeros((*rows, 1), jnp.float32),
    )
    if sinks is not None:  # a key without a value
        peak = sinks.astype(jnp.float32).reshape(num_kv_heads, 1, -1, 1)
        empty = (empty[0], jnp.broadcast_to(peak, empty[1].shape), empty[2] + 1)
    num_blocks = (jnp.max(key_end - first_page * page_size) + block_keys - 1) // block_keys
    acc, _, total = lax.fori_loop(0, num_blocks, visit, empty)
    out = acc / jnp.maximum(total, 1e-30)
    out = out if kv_scales is None else out * kv_scales.v
    return out.transpose(0, 2, 1, 3, 4).reshape(q.shape).astype(q.dtype)


def read_pages(pages: jax.Array, page_ids: jax.Array, dtype: DTypeLike) -> jax.Array:
    if pages.dtype != FP8:
        return pages.at[page_ids].get(mode="clip")
    # Or on a CPU, XLA would convert all of the pages ahead of the loop.
    pages, page_ids = lax.optimization_barrier((pages, page_ids))
    return pages.at[page_ids].get(mode="clip").astype(dtype)
