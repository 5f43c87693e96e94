"""Paged attention in Mosaic GPU, for Hopper.

A block takes one tile of queries, the query heads that share one KV head, and one split of the
tile's pages. Tokens times heads fill the 64 rows of a wgmma, so a page is read once for all of
them. When tiles are too few to fill the GPU, their pages are split among several blocks and XLA
merges the partial results; no block waits on another. Heads wider than 256 would not fit in
registers, so two blocks each take half of their value channels.

FP8 pages pass through one float16 buffer, keys and values in turn. The queries are float16 too,
with every scale folded in: what is then outside its range adds nothing to a score, or thousands.
"""

import itertools
import math
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import _mosaic as mosaic
from pallas_kernels._mosaic import BY_ROW, MATRIX, Ref, div, per_row, store_untiled
from pallas_kernels.backend import MOSAIC_PAGE_SIZE, MOSAIC_PART_DIM
from pallas_kernels.paged_attention import hopper_fp8
from pallas_kernels.paged_attention._shared import merge_splits, token_places, visible
from pallas_kernels.paged_attention.fp8 import FP8, KVScales
from pallas_kernels.paged_attention.inputs import AttentionInputs
from pallas_kernels.ragged import Tiles, plan_tiles
from pallas_kernels.window import Window

_ROWS = 64
_PAGE = MOSAIC_PAGE_SIZE
_BUSY_SMS = 0.95  # splitting stops once this share has a block: more would only slow the merge
_MAX_SPLITS = 32
_NO_SCORE = -1e30  # finite, so that a row that has seen no key yet subtracts no infinities

_Softmax = tuple[jax.Array, jax.Array, jax.Array]  # weighted values, peak score, sum of weights


@dataclass(frozen=True)
class _Plan:
    """What the kernel is specialised for."""

    tile_tokens: int
    tile_heads: int  # row r of a tile is token r // tile_heads, head r % tile_heads
    blocks_per_kv_head: int  # above 1 only for groups wider than a tile
    num_splits: int
    log2_scale: float  # scores are kept in base 2
    window: Window
    decode: bool


class _Scratch(NamedTuple):
    rows: Ref  # row-major, so that single tokens can be copied in and out
    q: Ref
    k: Ref
    v: Ref
    q_ready: Ref
    k_ready: Ref
    v_ready: Ref
    converted: Ref | None  # for FP8 pages: the values, or one part of the keys


@partial(jax.jit, static_argnames="num_sms")
def attend(inputs: AttentionInputs, num_sms: int) -> jax.Array:
    q, pages, page_table, window = inputs.q, inputs.pages, inputs.page_table, inputs.window
    (num_tokens, num_heads, dim), decode = q.shape, inputs.ragged.is_decode
    group = num_heads // pages.shape[1]
    tile_heads = max(n for n in range(1, _ROWS + 1) if group % n == 0)
    head_blocks, num_parts = num_heads // tile_heads, math.ceil(dim / MOSAIC_PART_DIM)
    tile_tokens = 1 if decode else min(_ROWS // tile_heads, num_tokens)
    min_blocks = math.ceil(num_tokens / tile_tokens) * head_blocks * num_parts
    max_pages = min(page_table.shape[1], window.size // _PAGE + 1 if window else _MAX_SPLITS)
    wanted_splits = math.ceil(_BUSY_SMS * num_sms / min_blocks)
    plan = _Plan(
        tile_tokens=tile_tokens,
        tile_heads=tile_heads,
        blocks_per_kv_head=group // tile_heads,
        num_splits=min(wanted_splits, _MAX_SPLITS, max_pages),
        log2_scale=inputs.scale * math.log2(math.e),
        window=window,
        decode=decode,
    )
    tiles = plan_tiles(inputs.ragged, num_tokens, tile_tokens)
    grid = (plan.num_splits, head_blocks, tiles.sequence.shape[0])

    part_dim, num_stages = dim // num_parts, 2 if num_parts == 1 else 1  # what fits on an SM
    is_fp8 = pages.dtype == FP8
    operand = partial(mosaic.swizzled, hopper_fp8.OPERAND_DTYPE if is_fp8 else q.dtype)
    staging = partial(hopper_fp8.staging, part_dim) if is_fp8 else operand

    # XLA would compute the unused ones again for every layer.
    used_tiles = Tiles(*[inputs.ragged.kv_lens] * len(tiles)) if decode else tiles
    partials, log_totals = plgpu.kernel(
        partial(_kernel, plan),
        out_type=(
            jax.ShapeDtypeStruct((plan.num_splits, *q.shape), q.dtype),
            jax.ShapeDtypeStruct((*grid, _ROWS), jnp.float32),
        ),
        scratch_types=_Scratch(
            rows=plgpu.SMEM((num_parts, _ROWS, part_dim), q.dtype),
            q=operand(_ROWS, dim),
            k=staging(num_stages, _PAGE, dim),
            v=staging(num_stages, _PAGE, part_dim),
            q_ready=plgpu.Barrier(num_arrivals=tile_tokens * num_parts),
            k_ready=plgpu.Barrier(num_barriers=num_stages),
            v_ready=plgpu.Barrier(num_barriers=num_stages),
            converted=operand(_PAGE, part_dim) if is_fp8 else None,
        ),
        grid=(*grid[::-1], num_parts),
        grid_names=("tile", "heads", "split", "part"),
        compiler_params=mosaic.FAST_MATH,
        kernel_name="paged_attention",
    )(
        q,
        pages,
        page_table,
        inputs.sinks,
        jax.tree.map(jnp.atleast_1d, inputs.kv_scales),
        used_tiles,
    )
    if plan.num_splits == 1:
        return partials[0]
    return merge_splits(partials, _by_token(log_totals, tiles, plan, num_tokens))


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
            first_position=kv_end - num_tokens,
            kv_end=kv_end,
        )

        total = jnp.maximum(total, 1e-30)
        out = acc * per_row(v_scale / total, acc)
        store_untiled(smem.rows.at[0], out.astype(smem.rows.dtype))
        plgpu.commit_smem()

        @pl.loop(0, 1 if plan.decode else num_tokens)
        def copy_out(offset: jax.Array) -> None:
            target = out_ref.at[split, first_token + offset, heads, channels]
            plgpu.copy_smem_to_gmem(rows_of(0, offset), target)

        if plan.num_splits > 1:
            log_total = peak + jnp.log(total) * math.log2(math.e)
            store_untiled(log_total_ref.at[split, head_block, tile], log_total)
        plgpu.wait_smem_to_gmem(0)


def _empty_softmax(
    plan: _Plan, dim: int, sinks: Ref | None, head_block: jax.Array, split: jax.Array
) -> _Softmax:
    acc = plgpu.layout_cast(jnp.zeros((_ROWS, dim), jnp.float32), MATRIX)
    peak = plgpu.layout_cast(jnp.full((_ROWS,), _NO_SCORE, jnp.float32), BY_ROW)
    total = plgpu.layout_cast(jnp.zeros((_ROWS,), jnp.float32), BY_ROW)
    if sinks is not None:  # a key without a value, which only one split may count
        row = plgpu.broadcasted_iota(jnp.int32, (_ROWS, 8), 0, layout=MATRIX).max(axis=1)
        head = lax.rem(row, jnp.full_like(row, plan.tile_heads))
        for index in range(plan.tile_heads):
            sink = sinks[head_block * plan.tile_heads + index].astype(jnp.float32)
            peak = jnp.where(
                head == index, jnp.where(split == 0, sink * math.log2(math.e), _NO_SCORE), peak
            )
        total = mosaic.select(split == 0, total + 1, total)
    return acc, peak, total


def _walk_pages(
    plan: _Plan,
    smem: _Scratch,
    pages_ref: Ref,
    table_row: Ref,
    softmax: _Softmax,
    *,
    k_scale: jax.Array | int,
    kv_head: jax.Array,
    value_channels: Any,
    split: jax.Array,
    first_position: jax.Array,
    kv_end: jax.Array,
) -> _Softmax:
    """Online softmax over this split's share of the pages that the tile can see."""
    num_stages, start = smem.k.shape[0], jnp.int32(0)
    if plan.window:
        start = div(plan.window.first_visible(first_position), _PAGE)
    stop = div(kv_end + _PAGE - 1, _PAGE)
    last_page = stop - 1
    if plan.num_splits > 1:
        share = div(stop - start + plan.num_splits - 1, plan.num_splits)
        start = jnp.minimum(start + split * share, stop)
        stop = jnp.minimum(start + share, stop)

    def look_up(index: jax.Array) -> jax.Array:
        return table_row[jnp.minimum(index, last_page)]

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

    plgpu.barrier_wait(smem.q_ready)
    num_parts, _, part_dim = smem.rows.shape
    parts = [pl.ds(part * part_dim, part_dim) for part in range(num_parts)]
    for part, channels in enumerate(parts):
        q = mosaic.load_untiled(smem.rows.at[part])
        if smem.converted is not None:
            q = (q.astype(jnp.float32) * (k_scale * plan.log2_scale)).astype(smem.q.dtype)
        smem.q[:, channels] = q
    plgpu.commit_smem()

    def visit(index: jax.Array, softmax: _Softmax, masked: bool) -> _Softmax:
        acc, peak, total = softmax
        stage = mosaic.rem(index - start, num_stages)
        next_page = look_up(index + num_stages)  # early, to hide the load behind the waits

        plgpu.barrier_wait(smem.k_ready.at[stage])
        if smem.converted is None:
            scores = mosaic.product(smem.q, smem.k.at[stage].transpose((1, 0))) * plan.log2_scale
        else:
            scores = reduce(jnp.add, [_fp8_scores(smem, stage, channels) for channels in parts])
        fetch(index + num_stages, next_page, stage, values=False)
        if masked:
            seen = visible(
                plan.window, plan.tile_heads, scores.shape, index * _PAGE, first_position
            )
            scores = jnp.where(seen, scores, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(axis=1))
        decay = jnp.exp2(peak - new_peak)
        weights = jnp.exp2(scores - per_row(new_peak, scores))

        plgpu.barrier_wait(smem.v_ready.at[stage])
        v = smem.v.at[stage]
        if smem.converted is not None:
            hopper_fp8.convert(v, smem.converted)
            v = smem.converted
        if masked:
            mosaic.keep_rows(v, 0, kv_end - index * _PAGE)
        rounded = weights.astype(v.dtype)
        acc = mosaic.add_product(acc * per_row(decay, acc), rounded, v)
        fetch(index + num_stages, next_page, stage, values=True)
        return acc, new_peak, total * decay + weights.sum(axis=1)

    first_masked = start
    if not plan.window:  # every row sees the whole of the pages before the first query
        first_masked = jnp.clip(div(first_position + 1, _PAGE), start, stop)
        softmax = lax.fori_loop(start, first_masked, partial(visit, masked=False), softmax)
    return lax.fori_loop(first_masked, stop, partial(visit, masked=True), softmax)


def _fp8_scores(smem: _Scratch, stage: jax.Array, channels: Any) -> jax.Array:
    """What one part of the channels adds to the scores."""
    keys: Ref = smem.converted
    hopper_fp8.convert(smem.k.at[stage, :, channels], keys)
    return mosaic.product(smem.q.at[:, channels], keys.transpose((1, 0)))


def _by_token(log_totals: jax.Array, tiles: Tiles, plan: _Plan, num_tokens: int) -> jax.Array:
    """`[split, head block, tile, row]` to `[split, token, head]`."""
    used = log_totals[..., : plan.tile_tokens * plan.tile_heads]
    by_slot = used.reshape(*used.shape[:2], -1, plan.tile_heads)
    if not plan.decode:
        slot = token_places(tiles, plan.tile_tokens, num_tokens)
        by_slot = jnp.take(by_slot, slot, axis=2, mode="clip")
    return by_slot.transpose(0, 2, 1, 3).reshape(plan.num_splits, num_tokens, -1)
