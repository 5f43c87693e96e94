"""Paged attention in Mosaic GPU, for GPUs without `wgmma`.

Tiles and splits are those of the Hopper kernel, and decoding is a tile of one token. There is one
buffer for keys and one for values, and each is refilled while the other is read. With heads of up
to 128 channels a block then needs 48 KiB, and two share the smallest SM. Wide heads take a part of
a page at a time. FP8 pages pass through one more buffer, in the queries' dtype.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import _inline as inline
from pallas_kernels import _portable as portable
from pallas_kernels._mosaic import (
    BY_ROW,
    Ref,
    div,
    load_untiled,
    per_row,
    rem,
    select,
    store_untiled,
)
from pallas_kernels._portable import MMA_DEPTH, PANEL
from pallas_kernels._portable import MMA_ROWS as ROWS
from pallas_kernels.backend import MOSAIC_PAGE_SIZE as PAGE
from pallas_kernels.backend import MOSAIC_PART_DIM
from pallas_kernels.paged_attention._shared import merge_splits, token_places, visible
from pallas_kernels.paged_attention.fp8 import FP8, KVScales
from pallas_kernels.paged_attention.inputs import AttentionInputs
from pallas_kernels.ragged import Tiles, plan_tiles
from pallas_kernels.window import Window

_BLOCKS_PER_SM = 2
_MAX_SPLITS = 32
_NO_SCORE = -1e30  # finite, so that a row that has seen no key yet subtracts no infinities
# A thread converts 8 channels at a time, and a warp 4 rows.
_EIGHT_CHANNELS = plgpu.Layout.TILED(
    plgpu.Tiling(((16, 64), (4, 64), (8,))), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1
)

_Softmax = tuple[jax.Array, jax.Array, jax.Array]  # weighted values, peak score, sum of weights


class _Plan(NamedTuple):
    tile_tokens: int
    tile_heads: int  # row r of a tile is token r // tile_heads, head r % tile_heads
    num_splits: int
    log2_scale: float  # scores are kept in base 2
    window: Window
    decode: bool


class _Scratch(NamedTuple):
    q: Ref  # and at the end the output
    k: Ref
    v: Ref
    converted: Ref | None  # for FP8 pages: keys and values in turn


@partial(jax.jit, static_argnames="num_sms")
def attend(inputs: AttentionInputs, num_sms: int) -> jax.Array:
    q, pages, page_table, window = inputs.q, inputs.pages, inputs.page_table, inputs.window
    (num_tokens, num_heads, dim), decode = q.shape, inputs.ragged.is_decode
    num_parts = math.ceil(dim / MOSAIC_PART_DIM)
    tile_heads = max(n for n in range(1, ROWS + 1) if num_heads // pages.shape[1] % n == 0)
    head_blocks = num_heads // tile_heads
    tile_tokens = 1 if decode else min(ROWS // tile_heads, num_tokens)
    min_blocks = math.ceil(num_tokens / tile_tokens) * head_blocks * num_parts
    max_pages = min(page_table.shape[1], window.size // PAGE + 1 if window else _MAX_SPLITS)
    num_splits = max(1, min(_BLOCKS_PER_SM * num_sms // min_blocks, _MAX_SPLITS, max_pages))
    plan = _Plan(tile_tokens, tile_heads, num_splits, inputs.scale / math.log(2), window, decode)
    tiles = plan_tiles(inputs.ragged, num_tokens, tile_tokens)
    num_tiles, sinks = len(tiles.sequence), inputs.sinks
    if sinks is not None:  # by row, in base 2
        by_head = sinks.astype(jnp.float32).reshape(head_blocks, tile_heads) / math.log(2)
        sinks = jnp.tile(by_head, math.ceil(ROWS / tile_heads))[:, :ROWS]

    partials, log_totals = plgpu.kernel(
        partial(_kernel, plan),
        out_type=(
            jax.ShapeDtypeStruct((num_splits, *q.shape), q.dtype),
            jax.ShapeDtypeStruct((num_splits, num_tiles, head_blocks, ROWS), jnp.float32),
        ),
        scratch_types=_scratch(q.dtype, pages.dtype, dim, dim // num_parts),
        grid=(num_tiles, head_blocks, num_splits, num_parts),
        grid_names=("tile", "heads", "split", "part"),
        compiler_params=portable.PARAMS,
        kernel_name="portable_paged_attention",
    )(q, pages, page_table, sinks, jax.tree.map(jnp.atleast_1d, inputs.kv_scales), tiles)
    return partials[0] if num_splits == 1 else _merge(plan, tiles, partials, log_totals)


def _scratch(dtype: jnp.dtype, page_dtype: jnp.dtype, dim: int, part_dim: int) -> _Scratch:
    """With as many keys as fit."""
    is_fp8 = page_dtype == FP8
    key_bytes = (dim + part_dim) * page_dtype.itemsize + is_fp8 * 2 * dim
    room = portable.MAX_SHARED_BYTES - 2 * ROWS * dim
    num_keys = next(n for n in (PAGE, PAGE // 2, PAGE // 4) if n * key_bytes <= room)
    return _Scratch(
        q=portable.swizzled(dtype, ROWS, dim),
        k=portable.swizzled(page_dtype, num_keys, dim),
        v=portable.swizzled(page_dtype, num_keys, part_dim),
        converted=portable.swizzled(dtype, num_keys, dim) if is_fp8 else None,
    )


def _kernel(
    plan: _Plan,
    q_ref: Ref,
    pages_ref: Ref,
    table_ref: Ref,
    sinks: Ref | None,
    kv_scales: KVScales | None,
    tiles: Tiles,
    out_ref: Ref,
    log_total_ref: Ref,
    *scratch_refs: Ref,
) -> None:
    smem = _Scratch(*scratch_refs)
    head_block, split, part_dim = lax.axis_index("heads"), lax.axis_index("split"), smem.v.shape[1]
    # A prompt's last tiles see the most keys, so start them first.
    tile = tiles.kv_end.shape[0] - 1 - lax.axis_index("tile")
    kv_end = tiles.kv_end[tile]

    @pl.when(kv_end > 0)
    def _() -> None:
        if plan.decode:  # spares three loads that everything else would wait for
            sequence, first_token, num_tokens = tile, tile, jnp.int32(1)
        else:
            sequence, first_token, num_tokens = (field[tile] for field in tiles[:3])
        heads = pl.ds(head_block * plan.tile_heads, plan.tile_heads)
        inline.start_copy(q_ref.at[:, heads], smem.q, first_token, num_tokens)

        peak = plgpu.layout_cast(jnp.full(ROWS, _NO_SCORE, jnp.float32), BY_ROW)
        total = plgpu.layout_cast(jnp.zeros(ROWS, jnp.float32), BY_ROW)
        if sinks is not None:  # a key without a value, which only one split may count
            peak = select(split == 0, load_untiled(sinks.at[head_block], BY_ROW), peak)
            total = select(split == 0, total + 1, total)
        k_scale, v_scale = (1, 1) if kv_scales is None else (kv_scales.k[0], kv_scales.v[0])
        channels = pl.ds(lax.axis_index("part") * part_dim, part_dim)
        kv_head = div(head_block, q_ref.shape[1] // pages_ref.shape[1] // plan.tile_heads)
        acc, peak, total = _walk_keys(
            plan,
            smem,
            (pages_ref.at[:, kv_head, 0], pages_ref.at[:, kv_head, 1, :, channels]),
            table_ref.at[sequence],
            (portable.zeros(ROWS, part_dim), peak, total),
            scale=k_scale * plan.log2_scale,
            split=split,
            first_position=kv_end - num_tokens,
            kv_end=kv_end,
        )

        total, rows = jnp.maximum(total, 1e-30), smem.q.at[:, :part_dim]
        inline.wait(0)  # an empty split has not yet waited for its queries
        rows[...] = (acc * per_row(v_scale / total, acc)).astype(rows.dtype)
        inline.barrier()
        inline.copy_out(rows, out_ref.at[split, :, heads, channels], first_token, num_tokens)
        if plan.num_splits > 1:
            log_total = peak + jnp.log(total) / math.log(2)
            store_untiled(log_total_ref.at[split, tile, head_block], log_total)


def _walk_keys(
    plan: _Plan,
    smem: _Scratch,
    pages: tuple[Ref, Ref],
    table_row: Ref,
    softmax: _Softmax,
    *,
    scale: jax.Array | float,
    split: jax.Array,
    first_position: jax.Array,
    kv_end: jax.Array,
) -> _Softmax:
    """Online softmax over this split's share of the keys that the tile can see."""
    step_keys, dim = smem.k.shape
    start = div(plan.window.first_visible(first_position), step_keys)
    stop = div(kv_end + step_keys - 1, step_keys)
    if plan.num_splits > 1:
        share = div(stop - start + plan.num_splits - 1, plan.num_splits)
        start = jnp.minimum(start + split * share, stop)
        stop = jnp.minimum(start + share, stop)
    end = jnp.minimum(kv_end, stop * step_keys)

    def look_up(step: jax.Array) -> jax.Array:
        return table_row[div(jnp.minimum(step * step_keys, kv_end - 1), PAGE)]

    def fetch(step: jax.Array, page: jax.Array, values: bool) -> None:
        # Rows past the end become zeros, since a zero weight would not cancel a NaN.
        key, buffer = step * step_keys, smem.v if values else smem.k
        inline.start_copy(pages[values].at[page], buffer, rem(key, PAGE), end - key)
        inline.commit()

    def visit(step: jax.Array, softmax: _Softmax, masked: bool) -> _Softmax:
        acc, peak, total = softmax
        next_page = look_up(step + 1)  # early, to hide the load behind the wait

        k, scores = _arrived(smem.k, smem.converted), portable.zeros(ROWS, step_keys)
        for channels in (pl.ds(column, PANEL) for column in range(0, dim, PANEL)):
            q = portable.load_left(smem.q.at[:, channels])
            right = portable.load_right(k.at[:, channels].transpose((1, 0)))
            scores = inline.add_product(scores, q, right)
        inline.barrier()
        fetch(step + 1, next_page, values=False)

        scores *= scale
        if masked:
            seen = visible(
                plan.window, plan.tile_heads, scores.shape, step * step_keys, first_position
            )
            scores = jnp.where(seen, scores, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(axis=1))
        decay = jnp.exp2(peak - new_peak)
        weights = jnp.exp2(scores - per_row(new_peak, scores))
        acc, rounded = acc * per_row(decay, acc), weights.astype(smem.q.dtype)

        v = _arrived(smem.v, smem.converted)
        for key in range(0, step_keys, MMA_DEPTH):
            keys = slice(key, key + MMA_DEPTH)
            acc = inline.add_product(acc, rounded[:, keys], portable.load_right(v.at[keys]))
        inline.barrier()
        fetch(step + 1, next_page, values=True)
        return acc, new_peak, total * decay + weights.sum(axis=1)

    first_page = look_up(start)
    fetch(start, first_page, values=False)
    fetch(start, first_page, values=True)
    first_masked = start
    if not plan.window:  # every row sees the whole of the steps before the first query
        first_masked = jnp.clip(div(first_position + 1, step_keys), start, stop)
        softmax = lax.fori_loop(start, first_masked, partial(visit, masked=False), softmax)
    return lax.fori_loop(first_masked, stop, partial(visit, masked=True), softmax)


def _arrived(buffer: Ref, converted: Ref | None) -> Ref:
    """Waits for the older of the two copies, and gives it as an operand."""
    inline.wait(1)
    if converted is None:
        return buffer
    operand, codes = converted.at[:, : buffer.shape[1]], load_untiled(buffer, _EIGHT_CHANNELS)
    operand[...] = codes.astype(jnp.float32).astype(operand.dtype)
    inline.barrier()
    return operand


def _merge(plan: _Plan, tiles: Tiles, partials: jax.Array, log_totals: jax.Array) -> jax.Array:
    """Of `[split, token, head, dim]` and `[split, tile, head block, row]`."""
    num_splits, num_tokens, num_heads, _ = partials.shape
    used = log_totals[..., : plan.tile_tokens * plan.tile_heads]
    logs = used.reshape(*used.shape[:3], plan.tile_tokens, -1).swapaxes(2, 3)
    logs = logs.reshape(num_splits, -1, num_heads)
    if not plan.decode:
        place = token_places(tiles, plan.tile_tokens, num_tokens)
        logs = jnp.take(logs, place, axis=1, mode="clip")
    return merge_splits(partials, logs)
