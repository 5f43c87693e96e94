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
from pallas_kernels import _mosaic as mosaic
from pallas_kernels import _portable as portable
from pallas_kernels._mosaic import BY_ROW, Ref, div, load_untiled, per_row, rem, select
from pallas_kernels._portable import MMA_DEPTH, PANEL
from pallas_kernels.backend import Backend
from pallas_kernels.paged_attention import _shared as shared
from pallas_kernels.paged_attention._shared import NO_SCORE, PAGE, ROWS, Plan, Softmax
from pallas_kernels.paged_attention.fp8 import FP8, KVScales
from pallas_kernels.paged_attention.inputs import AttentionInputs
from pallas_kernels.paged_attention.spans import Reach
from pallas_kernels.ragged import Tiles, plan_tiles

_BLOCKS_PER_SM = 2
# A thread converts 8 channels at a time, and a warp 4 rows.
_EIGHT_CHANNELS = plgpu.Layout.TILED(
    plgpu.Tiling(((16, 64), (4, 64), (8,))), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1
)


class _Scratch(NamedTuple):
    q: Ref  # and at the end the output
    k: Ref
    v: Ref
    converted: Ref | None  # for FP8 pages: keys and values in turn


@partial(jax.jit, static_argnames="backend")
def attend(inputs: AttentionInputs, backend: Backend) -> jax.Array:
    plan = shared.make_plan(inputs, lambda blocks: _BLOCKS_PER_SM * backend.num_sms // blocks)
    if backend.invariant:
        plan = plan._replace(num_splits=1, invariant=True)
    q, pages, (num_tokens, _, dim) = inputs.q, inputs.pages, inputs.q.shape
    head_blocks, num_splits, num_parts = plan.head_blocks, plan.num_splits, plan.num_parts
    tiles = plan_tiles(inputs.ragged, num_tokens, plan.tile_tokens)
    num_tiles, sinks = len(tiles.sequence), inputs.sinks
    if sinks is not None:  # by row, in base 2
        by_head = sinks.astype(jnp.float32).reshape(head_blocks, plan.tile_heads) / math.log(2)
        sinks = jnp.tile(by_head, math.ceil(ROWS / plan.tile_heads))[:, :ROWS]
    kv_scales = jax.tree.map(jnp.atleast_1d, inputs.kv_scales)
    reach = shared.reach_of_rows(inputs, plan, tiles)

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
    )(q, pages, inputs.page_table, sinks, kv_scales, tiles, reach)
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
    plan: Plan,
    q_ref: Ref,
    pages_ref: Ref,
    table_ref: Ref,
    sinks: Ref | None,
    kv_scales: KVScales | None,
    tiles: Tiles,
    reach: Reach | None,
    out_ref: Ref,
    log_total_ref: Ref,
    *scratch_refs: Ref,
) -> None:
    smem = _Scratch(*scratch_refs)
    head_block, split, part_dim = lax.axis_index("heads"), lax.axis_index("split"), smem.v.shape[1]

    def attend_tile(tile: jax.Array, own: Tiles) -> None:
        sequence, first_token, num_tokens, kv_end = own
        key_end, row_ends = shared.own_reach(reach, tile, kv_end)
        heads = pl.ds(head_block * plan.tile_heads, plan.tile_heads)
        inline.start_copy(q_ref.at[:, heads], smem.q, first_token, num_tokens)

        peak = plgpu.layout_cast(jnp.full(ROWS, NO_SCORE, jnp.float32), BY_ROW)
        total = plgpu.layout_cast(jnp.zeros(ROWS, jnp.float32), BY_ROW)
        if sinks is not None:  # a key without a value, which only one split may count
            peak = select(split == 0, load_untiled(sinks.at[head_block], BY_ROW), peak)
            total = select(split == 0, total + 1, total)
        k_scale, v_scale = (1, 1) if kv_scales is None else (kv_scales.k[0], kv_scales.v[0])
        channels = pl.ds(lax.axis_index("part") * part_dim, part_dim)
        kv_head = div(head_block, plan.blocks_per_kv_head)
        acc, peak, total = _walk_keys(
            plan,
            smem,
            (pages_ref.at[:, kv_head, 0], pages_ref.at[:, kv_head, 1, :, channels]),
            table_ref.at[sequence],
            (portable.zeros(ROWS, part_dim), peak, total),
            scale=k_scale * plan.log2_scale,
            split=split,
            first_position=kv_end - num_tokens,
            key_end=key_end,
            row_ends=row_ends,
        )

        total, rows = jnp.maximum(total, 1e-30), smem.q.at[:, :part_dim]
        inline.wait(0)  # an empty split has not yet waited for its queries
        rows[...] = (acc * per_row(v_scale / total, acc)).astype(rows.dtype)
        inline.barrier()
        inline.copy_out(rows, out_ref.at[split, :, heads, channels], first_token, num_tokens)
        if plan.num_splits > 1:
            log_total = peak + jnp.log(total) / math.log(2)
            mosaic.store_untiled(log_total_ref.at[split, tile, head_block], log_total)

    shared.on_own_tile(plan, tiles, attend_tile)


def _walk_keys(
    plan: Plan,
    smem: _Scratch,
    pages: tuple[Ref, Ref],
    table_row: Ref,
    softmax: Softmax,
    *,
    scale: jax.Array | float,
    split: jax.Array,
    first_position: jax.Array,
    key_end: jax.Array,
    row_ends: jax.Array | None,
) -> Softmax:
    """Online softmax over this split's share of the keys that the tile can see."""
    step_keys, dim = smem.k.shape
    start = div(plan.window.first_visible(first_position), step_keys)
    start, stop = shared.own_share(plan, split, start, div(key_end + step_keys - 1, step_keys))
    end = jnp.minimum(key_end, stop * step_keys)

    def look_up(step: jax.Array) -> jax.Array:
        return table_row[div(jnp.minimum(step * step_keys, key_end - 1), PAGE)]

    def fetch(step: jax.Array, page: jax.Array, values: bool) -> None:
        # Rows past the end become zeros, since a zero weight would not cancel a NaN.
        key, buffer = step * step_keys, smem.v if values else smem.k
        inline.start_copy(pages[values].at[page], buffer, rem(key, PAGE), end - key)
        inline.commit()

    def visit(step: jax.Array, softmax: Softmax, masked: bool) -> Softmax:
        acc, peak, total = softmax
        next_page = look_up(step + 1)  # early, to hide the load behind the wait

        k, scores = _arrived(smem.k, smem.converted), portable.zeros(ROWS, step_keys)
        for channels in (pl.ds(column, PANEL) for column in range(0, dim, PANEL)):
            q = mosaic.load_tiled(smem.q.at[:, channels])
            right = portable.load_right(k.at[:, channels].transpose((1, 0)))
            scores = inline.add_product(scores, q, right)
        inline.barrier()
        fetch(step + 1, next_page, values=False)

        scores = shared.scaled(plan, scores, scale)
        if masked:
            scores = shared.masked(plan, scores, step * step_keys, first_position, row_ends)
        new_peak, decay, weights = shared.weigh(scores, peak)
        acc, rounded = acc * per_row(decay, acc), weights.astype(smem.q.dtype)

        v = _arrived(smem.v, smem.converted)
        for key in range(0, step_keys, MMA_DEPTH):
            keys = slice(key, key + MMA_DEPTH)
            acc = inline.add_product(acc, rounded[:, keys], portable.load_right(v.at[keys]))
        inline.barrier()
        fetch(step + 1, next_page, values=True)
        return acc, new_peak, shared.new_total(plan, total, decay, weights)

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


def _merge(plan: Plan, tiles: Tiles, partials: jax.Array, log_totals: jax.Array) -> jax.Array:
    """Of `[split, token, head, dim]` and `[split, tile, head block, row]`."""
    num_splits, num_tokens, num_heads, _ = partials.shape
    used = log_totals[..., : plan.tile_tokens * plan.tile_heads]
    logs = used.reshape(*used.shape[:3], plan.tile_tokens, -1).swapaxes(2, 3)
    logs = logs.reshape(num_splits, -1, num_heads)
    if not plan.decode:
        place = shared.token_places(tiles, plan.tile_tokens, num_tokens)
        logs = jnp.take(logs, place, axis=1, mode="clip")
    return shared.merge_splits(partials, logs)
