"""Paged attention in Mosaic GPU, for Hopper.

A block takes one tile of queries, the query heads that share one KV head, and one split of the
tile's pages. Tokens times heads fill the 64 rows of a wgmma, so a page is read once for all of
them. When tiles are too few to fill the GPU, their pages are split among several blocks and XLA
merges the partial results; no block waits on another.
"""

import math
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.backend import MOSAIC_CHANNEL_MULTIPLE, MOSAIC_PAGE_SIZE
from pallas_kernels.paged_attention.tiles import Tiles, plan_tiles

_ROWS = 64
_PAGE = MOSAIC_PAGE_SIZE
_STAGES = 2
_BUSY_SMS = 0.95  # splitting stops once this share has a block: more would only slow the merge
_MAX_SPLITS = 32
_NO_SCORE = -1e30  # finite, so that a row that has seen no key yet subtracts no infinities

_Ref = Any
_Softmax = tuple[jax.Array, jax.Array, jax.Array]  # weighted values, peak score, sum of weights


@dataclass(frozen=True)
class _Plan:
    """What the kernel is specialised for."""

    tile_tokens: int
    tile_heads: int  # row r of a tile is token r // tile_heads, head r % tile_heads
    blocks_per_kv_head: int  # above 1 only for groups wider than a tile
    num_splits: int
    log2_scale: float  # scores are kept in base 2
    window: int | None
    decode: bool


class _Scratch(NamedTuple):
    rows: _Ref  # row-major, so that single tokens can be copied in and out
    q: _Ref
    k: _Ref
    v: _Ref
    q_ready: _Ref
    k_ready: _Ref
    v_ready: _Ref


@partial(jax.jit, static_argnames=("scale", "window", "decode", "num_sms"))
def attend(
    q: jax.Array,
    pages: jax.Array,
    page_table: jax.Array,
    query_starts: jax.Array,
    kv_lens: jax.Array,
    *,
    scale: float,
    window: int | None,
    decode: bool,
    num_sms: int,
) -> jax.Array:
    num_tokens, num_heads, dim = q.shape
    if pages.shape[3] != _PAGE or dim % MOSAIC_CHANNEL_MULTIPLE:
        raise ValueError(f"pages of shape {pages.shape} were not laid out by pages_shape()")
    if q.dtype != pages.dtype or q.dtype.itemsize != 2:
        raise ValueError(f"need one 16-bit dtype, got {q.dtype} queries and {pages.dtype} pages")

    group = num_heads // pages.shape[1]
    tile_heads = max(n for n in range(1, _ROWS + 1) if group % n == 0)
    head_blocks = num_heads // tile_heads
    tile_tokens = 1 if decode else min(_ROWS // tile_heads, num_tokens)
    min_blocks = math.ceil(num_tokens / tile_tokens) * head_blocks
    wanted_splits = math.ceil(_BUSY_SMS * num_sms / min_blocks)
    plan = _Plan(
        tile_tokens=tile_tokens,
        tile_heads=tile_heads,
        blocks_per_kv_head=group // tile_heads,
        num_splits=min(wanted_splits, _MAX_SPLITS, page_table.shape[1]),
        log2_scale=scale * math.log2(math.e),
        window=window,
        decode=decode,
    )
    tiles = plan_tiles(query_starts, kv_lens, num_tokens, tile_tokens, decode)
    grid = (plan.num_splits, head_blocks, tiles.sequence.shape[0])

    def swizzled(*shape: int) -> Any:
        transforms = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))
        return plgpu.SMEM(shape, q.dtype, transforms=transforms)

    partials, log_totals = plgpu.kernel(
        partial(_kernel, plan),
        out_type=(
            jax.ShapeDtypeStruct((plan.num_splits, *q.shape), q.dtype),
            jax.ShapeDtypeStruct((*grid, _ROWS), jnp.float32),
        ),
        scratch_types=_Scratch(
            rows=plgpu.SMEM((_ROWS, dim), q.dtype),
            q=swizzled(_ROWS, dim),
            k=swizzled(_STAGES, _PAGE, dim),
            v=swizzled(_STAGES, _PAGE, dim),
            q_ready=plgpu.Barrier(num_arrivals=tile_tokens),
            k_ready=plgpu.Barrier(num_barriers=_STAGES),
            v_ready=plgpu.Barrier(num_barriers=_STAGES),
        ),
        grid=grid[::-1],
        grid_names=("tile", "heads", "split"),
        compiler_params=plgpu.CompilerParams(approx_math=True),
        kernel_name="paged_attention",
    )(q, pages, page_table, tiles)
    if plan.num_splits == 1:
        return partials[0]
    return _merge_splits(partials, _by_token(log_totals, tiles, plan, num_tokens))


def _kernel(
    plan: _Plan,
    q_ref: _Ref,
    pages_ref: _Ref,
    table_ref: _Ref,
    tiles: Tiles,
    out_ref: _Ref,
    log_total_ref: _Ref,
    *scratch_refs: _Ref,
) -> None:
    smem = _Scratch(*scratch_refs)
    head_block, split = lax.axis_index("heads"), lax.axis_index("split")
    # A prompt's last tiles see the most keys, so start them first.
    tile = tiles.kv_end.shape[0] - 1 - lax.axis_index("tile")
    kv_end = tiles.kv_end[tile]

    @pl.when(kv_end > 0)
    def _() -> None:
        if plan.decode:  # spares three loads that everything else would wait for
            sequence, first_token, num_tokens = tile, tile, jnp.int32(1)
        else:
            sequence, first_token = tiles.sequence[tile], tiles.first_token[tile]
            num_tokens = tiles.num_tokens[tile]
        heads = pl.ds(head_block * plan.tile_heads, plan.tile_heads)

        def rows_of(token: jax.Array | int) -> _Ref:
            return smem.rows.at[pl.ds(token * plan.tile_heads, plan.tile_heads)]

        for offset in range(plan.tile_tokens):
            # The barrier counts a whole tile, so a short one repeats its last token.
            token = first_token + jnp.minimum(offset, num_tokens - 1)
            plgpu.copy_gmem_to_smem(q_ref.at[token, heads], rows_of(offset), smem.q_ready)

        acc, peak, total = _walk_pages(
            plan,
            smem,
            pages_ref,
            table_ref.at[sequence],
            kv_head=_div(head_block, plan.blocks_per_kv_head),
            split=split,
            first_position=kv_end - num_tokens,
            kv_end=kv_end,
        )

        total = jnp.maximum(total, 1e-30)
        _store_untiled(smem.rows, (acc * _per_row(1 / total, acc)).astype(smem.rows.dtype))
        plgpu.commit_smem()

        @pl.loop(0, 1 if plan.decode else num_tokens)
        def _(offset: jax.Array) -> None:
            plgpu.copy_smem_to_gmem(rows_of(offset), out_ref.at[split, first_token + offset, heads])

        if plan.num_splits > 1:
            log_total = peak + jnp.log(total) * math.log2(math.e)
            _store_untiled(log_total_ref.at[split, head_block, tile], log_total)
        plgpu.wait_smem_to_gmem(0)


def _walk_pages(
    plan: _Plan,
    smem: _Scratch,
    pages_ref: _Ref,
    table_row: _Ref,
    *,
    kv_head: jax.Array,
    split: jax.Array,
    first_position: jax.Array,
    kv_end: jax.Array,
) -> _Softmax:
    """Online softmax over this split's share of the pages that the tile can see."""
    start = jnp.int32(0)
    if plan.window:
        start = _div(jnp.maximum(first_position - plan.window + 1, 0), _PAGE)
    stop = _div(kv_end + _PAGE - 1, _PAGE)
    last_page = stop - 1
    if plan.num_splits > 1:
        share = _div(stop - start + plan.num_splits - 1, plan.num_splits)
        start = jnp.minimum(start + split * share, stop)
        stop = jnp.minimum(start + share, stop)

    def look_up(index: jax.Array) -> jax.Array:
        return table_row[jnp.minimum(index, last_page)]

    def fetch(index: jax.Array, page: jax.Array, stage: jax.Array | int, values: bool) -> None:
        buffer, ready = (smem.v, smem.v_ready) if values else (smem.k, smem.k_ready)

        @pl.when(index < stop)
        def _() -> None:
            source = pages_ref.at[page, kv_head, int(values)]
            plgpu.copy_gmem_to_smem(source, buffer.at[stage], ready.at[stage])

    for stage, page in enumerate([look_up(start + stage) for stage in range(_STAGES)]):
        fetch(start + stage, page, stage, values=False)
        fetch(start + stage, page, stage, values=True)

    plgpu.barrier_wait(smem.q_ready)
    smem.q[...] = plgpu.load(smem.rows, layout=plgpu.Layout.WGMMA, optimized=False)
    plgpu.commit_smem()

    def visit(index: jax.Array, softmax: _Softmax, masked: bool) -> _Softmax:
        acc, peak, total = softmax
        stage = lax.rem(index - start, jnp.int32(_STAGES))
        next_page = look_up(index + _STAGES)  # early, to hide the load behind the waits

        plgpu.barrier_wait(smem.k_ready.at[stage])
        scores = _scores(smem.q, smem.k.at[stage]) * plan.log2_scale
        fetch(index + _STAGES, next_page, stage, values=False)
        if masked:
            scores = jnp.where(_visible(plan, index * _PAGE - first_position), scores, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(axis=1))
        decay = jnp.exp2(peak - new_peak)
        weights = jnp.exp2(scores - _per_row(new_peak, scores))

        plgpu.barrier_wait(smem.v_ready.at[stage])
        if masked:
            _clear_rows_from(smem.v.at[stage], kv_end - index * _PAGE)
        acc = _add_product(acc * _per_row(decay, acc), weights, smem.v.at[stage])
        fetch(index + _STAGES, next_page, stage, values=True)
        return acc, new_peak, total * decay + weights.sum(axis=1)

    by_row = plgpu.Layout.WGMMA.reduce(1)
    softmax = (
        plgpu.layout_cast(jnp.zeros(smem.q.shape, jnp.float32), plgpu.Layout.WGMMA),
        plgpu.layout_cast(jnp.full((_ROWS,), _NO_SCORE, jnp.float32), by_row),
        plgpu.layout_cast(jnp.zeros((_ROWS,), jnp.float32), by_row),
    )
    first_masked = start
    if not plan.window:  # every row sees the whole of the pages before the first query
        first_masked = jnp.clip(_div(first_position + 1, _PAGE), start, stop)
        softmax = lax.fori_loop(start, first_masked, partial(visit, masked=False), softmax)
    return lax.fori_loop(first_masked, stop, partial(visit, masked=True), softmax)


def _visible(plan: _Plan, first_key: jax.Array) -> jax.Array:
    """`[row, key]`, for a page that starts `first_key` positions after the tile's first query."""
    row, key = _iota((_ROWS, _PAGE), 0), _iota((_ROWS, _PAGE), 1) + first_key
    # key <= row // tile_heads, without the division
    visible = key * plan.tile_heads <= row
    if plan.window:
        visible &= row < (key + plan.window) * plan.tile_heads
    return visible


def _clear_rows_from(values: _Ref, first_unused: jax.Array) -> None:
    """A zero weight does not cancel a NaN that the page's last owner left behind."""

    @pl.when(first_unused < _PAGE)
    def _() -> None:
        loaded = plgpu.load(values, layout=plgpu.Layout.WGMMA)
        used = _iota(loaded.shape, 0) < first_unused
        values[...] = jnp.where(used, loaded, jnp.zeros_like(loaded))
        plgpu.commit_smem()


def _scores(q: _Ref, keys: _Ref) -> jax.Array:
    def multiply(acc: _Ref) -> jax.Array:
        plgpu.wgmma(acc, q, keys.transpose((1, 0)))
        return acc[...]

    return pl.run_scoped(multiply, plgpu.ACC((_ROWS, _PAGE), jnp.float32))


def _add_product(acc: jax.Array, weights: jax.Array, values: _Ref) -> jax.Array:
    def multiply(acc_ref: _Ref) -> None:
        plgpu.wgmma(acc_ref, weights.astype(values.dtype), values)

    return pl.run_state(multiply)(plgpu.ACC.init(acc))


def _store_untiled(ref: _Ref, value: jax.Array) -> None:
    # For a plain store, JAX 0.12 searches without end for a layout free of bank conflicts.
    if store := getattr(plgpu, "store", None):
        store(ref, value, optimized=False)
    else:
        ref[...] = value


def _by_token(log_totals: jax.Array, tiles: Tiles, plan: _Plan, num_tokens: int) -> jax.Array:
    """`[split, head block, tile, row]` to `[split, token, head]`."""
    used = log_totals[..., : plan.tile_tokens * plan.tile_heads]
    by_slot = used.reshape(*used.shape[:2], -1, plan.tile_heads)
    if not plan.decode:
        token = jnp.arange(num_tokens)
        tile = jnp.sum(token[:, None] >= tiles.first_token + tiles.num_tokens, axis=1)
        slot = tile * plan.tile_tokens + token - tiles.first_token.at[tile].get(mode="clip")
        by_slot = jnp.take(by_slot, slot, axis=2, mode="clip")
    return by_slot.transpose(0, 2, 1, 3).reshape(plan.num_splits, num_tokens, -1)


def _merge_splits(partials: jax.Array, log_totals: jax.Array) -> jax.Array:
    # Unrolled, XLA makes one or two small kernels of this; written as a reduction, four.
    logs = [log_total[..., None] for log_total in log_totals]
    peak = reduce(jnp.maximum, logs)
    weights = [jnp.exp2(log - peak) for log in logs]
    weighted = sum(weight * part for weight, part in zip(weights, partials, strict=True))
    return jnp.divide(weighted, sum(weights)).astype(partials.dtype)


def _iota(shape: tuple[int, ...], axis: int) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=plgpu.Layout.WGMMA)


def _per_row(x: jax.Array, like: jax.Array) -> jax.Array:
    return lax.broadcast_in_dim(x, like.shape, [0])


def _div(x: jax.Array, divisor: int) -> jax.Array:
    return lax.div(x, jnp.int32(divisor))
