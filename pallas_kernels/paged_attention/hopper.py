"""Paged attention in Mosaic GPU, for Hopper.

A block takes one tile of queries, the query heads that share one KV head, and one split of the
tile's pages. Tokens times heads fill the 64 rows of a wgmma, so a page is read once for all of
them. When tiles are too few to fill the GPU, their pages are split among several blocks and XLA
merges the partial results; no block waits on another. Heads wider than 256 would not fit in
registers, so two blocks each take half of their value channels.

An invariant backend has `fixed_splits`, which a block takes in turn where tiles fill the GPU.

FP8 pages pass through one float16 buffer, keys and values in turn. The queries are float16 too,
with every scale folded in: what is then outside its range adds nothing to a score, or thousands.
"""

import itertools
import math
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import _inline as inline
from pallas_kernels import _mosaic as mosaic
from pallas_kernels._mosaic import BY_ROW, MATRIX, Ref, div, per_row, store_untiled
from pallas_kernels.backend import Backend
from pallas_kernels.paged_attention import _shared as shared
from pallas_kernels.paged_attention import fixed_splits, hopper_fp8
from pallas_kernels.paged_attention._shared import NO_SCORE, PAGE, ROWS, Plan, Softmax
from pallas_kernels.paged_attention.fp8 import FP8, KVScales
from pallas_kernels.paged_attention.inputs import AttentionInputs
from pallas_kernels.paged_attention.spans import Reach
from pallas_kernels.ragged import Tiles, plan_tiles

_BUSY_SMS = 0.95  # splitting stops once this share has a block: more would only slow the merge
# Without the room for sums across warps, two blocks that take splits in turn still share an SM.
_IN_TURN = plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0)


class _Scratch(NamedTuple):
    rows: Ref  # row-major, so that single tokens can be copied in and out
    q: Ref
    k: Ref
    v: Ref
    q_ready: Ref
    k_ready: Ref
    v_ready: Ref
    converted: Ref | None  # for FP8 pages: the values, or one part of the keys


@partial(jax.jit, static_argnames="backend")
def attend(inputs: AttentionInputs, backend: Backend) -> jax.Array:
    num_sms = backend.num_sms
    plan = shared.make_plan(inputs, lambda num_blocks: math.ceil(_BUSY_SMS * num_sms / num_blocks))
    q, pages, (num_tokens, _, dim) = inputs.q, inputs.pages, inputs.q.shape
    tiles, num_parts = plan_tiles(inputs.ragged, num_tokens, plan.tile_tokens), plan.num_parts
    if backend.invariant:
        is_split = 2 * len(tiles.sequence) * plan.head_blocks * num_parts <= num_sms
        num_splits = fixed_splits.count(plan.window) if is_split else 1
        plan = plan._replace(num_splits=num_splits, invariant=True)
    grid = (plan.num_splits, plan.head_blocks, tiles.sequence.shape[0])

    part_dim, num_stages = dim // num_parts, 2 if num_parts == 1 else 1  # what fits on an SM
    is_fp8 = pages.dtype == FP8
    operand = partial(mosaic.swizzled, hopper_fp8.OPERAND_DTYPE if is_fp8 else q.dtype)
    staging = partial(hopper_fp8.staging, part_dim) if is_fp8 else operand

    # XLA would compute the unused ones again for every layer.
    used_tiles = Tiles(*[inputs.ragged.kv_lens] * len(tiles)) if plan.decode else tiles
    kv_scales = jax.tree.map(jnp.atleast_1d, inputs.kv_scales)
    reach = shared.reach_of_rows(inputs, plan, tiles)
    rows, merged = plgpu.SMEM((num_parts, ROWS, part_dim), q.dtype), None
    if plan.invariant and plan.num_splits < fixed_splits.count(plan.window):
        merged = mosaic.swizzled(jnp.float32, ROWS, part_dim)
    partials, log_totals = plgpu.kernel(
        partial(_kernel, plan),
        out_type=(
            jax.ShapeDtypeStruct((plan.num_splits, *q.shape), q.dtype),
            jax.ShapeDtypeStruct((*grid, ROWS), jnp.float32),
        ),
        scratch_types=_Scratch(
            rows=plgpu.RefUnion(rows, merged) if merged else (rows, None),
            q=operand(ROWS, dim),
            k=staging(num_stages, PAGE, dim),
            v=staging(num_stages, PAGE, part_dim),
            q_ready=plgpu.Barrier(num_arrivals=plan.tile_tokens * num_parts),
            k_ready=plgpu.Barrier(num_barriers=num_stages),
            v_ready=plgpu.Barrier(num_barriers=num_stages),
            converted=operand(PAGE, part_dim) if is_fp8 else None,
        ),
        grid=(*grid[::-1], num_parts),
        grid_names=("tile", "heads", "split", "part"),
        compiler_params=_IN_TURN if merged else mosaic.FAST_MATH,
        kernel_name="paged_attention",
    )(q, pages, inputs.page_table, inputs.sinks, kv_scales, used_tiles, reach)
    if plan.num_splits == 1:
        return partials[0]
    if plan.invariant:
        return fixed_splits.merge(plan, partials, log_totals, used_tiles, reach)
    return shared.merge_splits(partials, _by_token(log_totals, tiles, plan, num_tokens))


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
    buffers: tuple[Ref, Ref | None],
    *scratch_refs: Ref,
) -> None:
    smem, merged = _Scratch(buffers[0], *scratch_refs), buffers[1]
    head_block, split = lax.axis_index("heads"), lax.axis_index("split")

    def attend_tile(tile: jax.Array, own: Tiles) -> None:
        sequence, first_token, num_tokens, kv_end = own
        key_end, row_ends = shared.own_reach(reach, tile, kv_end)
        heads = pl.ds(head_block * plan.tile_heads, plan.tile_heads)
        num_parts, _, part_dim = smem.rows.shape

        def rows_of(part: int, token: jax.Array | int) -> Ref:
            return smem.rows.at[part, pl.ds(token * plan.tile_heads, plan.tile_heads)]

        for index, offset in itertools.product(range(num_parts), range(plan.tile_tokens)):
            # The barrier counts a whole tile, so a short one repeats its last token.
            token = first_token + jnp.minimum(offset, num_tokens - 1)
            source = q_ref.at[token, heads, pl.ds(index * part_dim, part_dim)]
            plgpu.copy_gmem_to_smem(source, rows_of(index, offset), smem.q_ready)

        k_scale, v_scale = (1, 1) if kv_scales is None else (kv_scales.k[0], kv_scales.v[0])
        channels = pl.ds(lax.axis_index("part") * part_dim, part_dim)

        def attend_split(split: jax.Array, is_first: jax.Array | None = None) -> Softmax:
            acc, peak, total = _walk_pages(
                plan,
                smem,
                pages_ref,
                table_ref.at[sequence],
                _empty_softmax(plan, part_dim, sinks, head_block, split),
                k_scale=k_scale,
                kv_head=div(head_block, plan.blocks_per_kv_head),
                value_channels=channels,
                split=split,
                is_first=is_first,
                first_position=kv_end - num_tokens,
                key_end=key_end,
                row_ends=row_ends,
            )
            total = jnp.maximum(total, 1e-30)
            return (acc * per_row(v_scale / total, acc)).astype(smem.rows.dtype), peak, total

        def part_of(split: jax.Array) -> tuple[jax.Array, jax.Array]:
            out, peak, total = attend_split(split, is_first=split == 0)
            return out, _log_total(plan, peak, total)

        if merged is not None:
            out = fixed_splits.in_turn(part_of, key_end, merged).astype(smem.rows.dtype)
        else:
            out, peak, total = attend_split(split)
        store_untiled(smem.rows.at[0], out)
        plgpu.commit_smem()

        @pl.loop(0, 1 if plan.decode else num_tokens)
        def copy_out(offset: jax.Array) -> None:
            target = out_ref.at[split, first_token + offset, heads, channels]
            plgpu.copy_smem_to_gmem(rows_of(0, offset), target)

        if plan.num_splits > 1:
            log_total = _log_total(plan, peak, total)
            store_untiled(log_total_ref.at[split, head_block, tile], log_total)
        plgpu.wait_smem_to_gmem(0)

    def attend_if_used(tile: jax.Array, own: Tiles) -> None:
        key_end = own.kv_end if reach is None else reach.of_tile[tile]
        pl.when(split < fixed_splits.count_used(key_end))(partial(attend_tile, tile, own))

    skips = plan.invariant and plan.num_splits > 1
    shared.on_own_tile(plan, tiles, attend_if_used if skips else attend_tile)


def _log_total(plan: Plan, peak: jax.Array, total: jax.Array) -> jax.Array:
    log, factor = jnp.log(total), math.log2(math.e)
    return inline.fma(log, factor, peak, BY_ROW) if plan.invariant else peak + log * factor


def _empty_softmax(
    plan: Plan, dim: int, sinks: Ref | None, head_block: jax.Array, split: jax.Array
) -> Softmax:
    acc = plgpu.layout_cast(jnp.zeros((ROWS, dim), jnp.float32), MATRIX)
    peak = plgpu.layout_cast(jnp.full((ROWS,), NO_SCORE, jnp.float32), BY_ROW)
    total = plgpu.layout_cast(jnp.zeros((ROWS,), jnp.float32), BY_ROW)
    if sinks is not None:  # a key without a value, which only one split may count
        row = plgpu.broadcasted_iota(jnp.int32, (ROWS, 8), 0, layout=MATRIX).max(axis=1)
        head = lax.rem(row, jnp.full_like(row, plan.tile_heads))
        for index in range(plan.tile_heads):
            sink = sinks[head_block * plan.tile_heads + index].astype(jnp.float32)
            peak = jnp.where(
                head == index, jnp.where(split == 0, sink * math.log2(math.e), NO_SCORE), peak
            )
        total = mosaic.select(split == 0, total + 1, total)
    return acc, peak, total


def _walk_pages(
    plan: Plan,
    smem: _Scratch,
    pages_ref: Ref,
    table_row: Ref,
    softmax: Softmax,
    *,
    k_scale: jax.Array | int,
    kv_head: jax.Array,
    value_channels: Any,
    split: jax.Array,
    is_first: jax.Array | None,
    first_position: jax.Array,
    key_end: jax.Array,
    row_ends: jax.Array | None,
) -> Softmax:
    """Online softmax over this split's share of the pages that the tile can see.

    Of splits that a block takes in turn, only the one that `is_first` waits for the queries.
    """
    num_stages, start = smem.k.shape[0], jnp.int32(0)
    if plan.window:
        start = div(plan.window.first_visible(first_position), PAGE)
    stop = div(key_end + PAGE - 1, PAGE)
    last_page = stop - 1
    # From here on, an index counts the pages of `share`.
    share = fixed_splits.Share(split, fixed_splits.count(plan.window) if plan.invariant else 1)
    if plan.invariant:
        start, stop = share.count_before(start), share.count_before(stop)
    else:
        start, stop = shared.own_share(plan, split, start, stop)

    def look_up(index: jax.Array) -> jax.Array:
        return table_row[jnp.minimum(share.page(index), last_page)]

    def fetch(index: jax.Array, page: jax.Array, stage: jax.Array | int, values: bool) -> None:
        buffer, ready = (smem.v, smem.v_ready) if values else (smem.k, smem.k_ready)

        @pl.when(index < stop)
        def _() -> None:
            channels = value_channels if values else slice(None)
            source = pages_ref.at[page, kv_head, int(values), :, channels]
            plgpu.copy_gmem_to_smem(source, buffer.at[stage], ready.at[stage])

    for stage, page in enumerate([look_up(start + stage) for stage in range(num_stages)]):
        fetch(start + stage, page, stage, values=False)
        fetch(start + stage, page, stage, values=True)

    num_parts, _, part_dim = smem.rows.shape
    parts = [pl.ds(part * part_dim, part_dim) for part in range(num_parts)]

    def take_queries() -> None:
        plgpu.barrier_wait(smem.q_ready)
        for part, channels in enumerate(parts):
            q = mosaic.load_untiled(smem.rows.at[part])
            if smem.converted is not None:
                q = (q.astype(jnp.float32) * (k_scale * plan.log2_scale)).astype(smem.q.dtype)
            smem.q[:, channels] = q
        plgpu.commit_smem()

    pl.when(True if is_first is None else is_first)(take_queries)

    def visit(index: jax.Array, softmax: Softmax, masked: bool) -> Softmax:
        acc, peak, total = softmax
        stage, place = mosaic.rem(index - start, num_stages), share.page(index)
        next_page = look_up(index + num_stages)  # early, to hide the load behind the waits

        plgpu.barrier_wait(smem.k_ready.at[stage])
        if smem.converted is None:
            scores = mosaic.product(smem.q, smem.k.at[stage].transpose((1, 0)))
            scores = shared.scaled(plan, scores, plan.log2_scale)
        else:
            scores = reduce(jnp.add, [_fp8_scores(smem, stage, channels) for channels in parts])
        fetch(index + num_stages, next_page, stage, values=False)
        if masked:
            scores = shared.masked(plan, scores, place * PAGE, first_position, row_ends)
        new_peak, decay, weights = shared.weigh(scores, peak)

        plgpu.barrier_wait(smem.v_ready.at[stage])
        v = smem.v.at[stage]
        if smem.converted is not None:
            hopper_fp8.convert(v, smem.converted)
            v = smem.converted
        if masked:
            mosaic.keep_rows(v, 0, key_end - place * PAGE)
        rounded = weights.astype(v.dtype)
        acc = mosaic.add_product(acc * per_row(decay, acc), rounded, v)
        fetch(index + num_stages, next_page, stage, values=True)
        return acc, new_peak, shared.new_total(plan, total, decay, weights)

    first_masked = start
    if not plan.window:  # every row sees the whole of the pages before the first query
        first_masked = jnp.clip(share.count_before(div(first_position + 1, PAGE)), start, stop)
        softmax = lax.fori_loop(start, first_masked, partial(visit, masked=False), softmax)
    return lax.fori_loop(first_masked, stop, partial(visit, masked=True), softmax)


def _fp8_scores(smem: _Scratch, stage: jax.Array, channels: Any) -> jax.Array:
    """What one part of the channels adds to the scores."""
    keys: Ref = smem.converted
    hopper_fp8.convert(smem.k.at[stage, :, channels], keys)
    return mosaic.product(smem.q.at[:, channels], keys.transpose((1, 0)))


def _by_token(log_totals: jax.Array, tiles: Tiles, plan: Plan, num_tokens: int) -> jax.Array:
    """`[split, head block, tile, row]` to `[split, token, head]`."""
    used = log_totals[..., : plan.tile_tokens * plan.tile_heads]
    by_slot = used.reshape(*used.shape[:2], -1, plan.tile_heads)
    if not plan.decode:
        slot = shared.token_places(tiles, plan.tile_tokens, num_tokens)
        by_slot = jnp.take(by_slot, slot, axis=2, mode="clip")
    return by_slot.transpose(0, 2, 1, 3).reshape(plan.num_splits, num_tokens, -1)
