"""The low-rank product in Mosaic GPU, for Hopper. Both kernels take tiles of 64 tokens.

The first *shrinks*: a block multiplies a run of input channels by all slots' `a`, and keeps each
token's own ranks. The second *expands*: a block adds those partial sums, multiplies them by a band
of all slots' `b`, and finishes that band of the matmul.
"""

import itertools
import math
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import _mosaic as mosaic
from pallas_kernels import _portable as portable
from pallas_kernels._mosaic import BY_COLUMN, BY_ROW, Ref, Refs
from pallas_kernels.adapters import Adapters
from pallas_kernels.low_rank.inputs import LowRankInputs

_TILE = 64
_DEPTH = 128  # input channels in a stage
_STAGE_BYTES = 160 * 1024  # for all stages
_MAX_PARTIAL_SUMS = 256  # of a token, which each block of the second kernel reads
_MAX_BANDS = 192  # output channels, over both halves


@partial(jax.jit, static_argnames="num_sms")
def multiply(inputs: LowRankInputs, num_sms: int) -> jax.Array:
    ids = jnp.pad(inputs.adapters.ids, (0, -len(inputs.x) % _TILE))
    adapters = replace(inputs.adapters, ids=ids)
    shrunk = _shrink(inputs.x, adapters, num_sms)
    return _expand(replace(inputs, x=shrunk, adapters=adapters), len(inputs.x), num_sms)


def _shrink(x: jax.Array, adapters: Adapters, num_sms: int) -> jax.Array:
    """`[part, split, token, rank]`."""
    (num_parts, width, in_size), rank = adapters.a.shape[2:], adapters.rank
    num_tiles, num_steps = len(adapters.ids) // _TILE, pl.cdiv(in_size, _DEPTH)
    most_splits = max(1, min(_MAX_PARTIAL_SUMS // rank, num_sms // (num_tiles * num_parts)))
    own_steps = pl.cdiv(num_steps, most_splits)
    num_splits = pl.cdiv(num_steps, own_steps)
    num_stages = min(own_steps, _STAGE_BYTES // (2 * _DEPTH * (_TILE + width)))
    return plgpu.kernel(
        partial(_shrink_kernel, rank, own_steps),
        out_type=jax.ShapeDtypeStruct((num_parts, num_splits, len(adapters.ids), rank), x.dtype),
        scratch_types=(
            mosaic.swizzled(x.dtype, num_stages, _TILE, _DEPTH),
            mosaic.swizzled(x.dtype, num_stages, width, _DEPTH),
            plgpu.Barrier(num_arrivals=2, num_barriers=num_stages),
        ),
        grid=(num_tiles, num_parts, num_splits),
        grid_names=("tile", "part", "split"),
        compiler_params=mosaic.OWN_BARRIERS,
        kernel_name="low_rank_shrink",
    )(x, adapters.a, adapters.layer, adapters.ids)


def _shrink_kernel(
    rank: int, num_steps: int, x: Ref, a: Ref, layer: Ref, ids: Ref, out: Ref, *scratch: Ref
) -> None:
    (rows, weights, ready), (num_stages, width, _) = scratch, scratch[1].shape
    tile, part, split = map(lax.axis_index, ("tile", "part", "split"))
    num_rows, own = _count_rows(x.shape[0]), a.at[layer[0], 0, part]

    def fetch(step: jax.Array, stage: jax.Array) -> None:
        channels, barrier = pl.ds((split * num_steps + step) * _DEPTH, _DEPTH), ready.at[stage]
        tokens = x.at[pl.ds(tile * _TILE, num_rows), channels]
        plgpu.copy_gmem_to_smem(tokens, rows.at[stage, pl.ds(0, num_rows)], barrier)
        plgpu.copy_gmem_to_smem(own.at[:, channels], weights.at[stage], barrier)

    def accumulate(acc: Ref) -> jax.Array:
        @pl.loop(0, num_steps)
        def multiply_stage(step: jax.Array) -> None:
            stage = mosaic.rem(step, num_stages)
            plgpu.barrier_wait(ready.at[stage])
            plgpu.wgmma(acc, rows.at[stage], weights.at[stage].transpose((1, 0)))
            plgpu.wgmma_wait(0)

            @pl.when(step + num_stages < num_steps)
            def refill() -> None:
                plgpu.commit_smem()
                fetch(step + num_stages, stage)

        return acc[...]

    tokens = pl.ds(tile * _TILE, _TILE)
    by_row = mosaic.load_untiled(ids.at[tokens], BY_ROW)
    pl.loop(0, num_stages)(lambda step: fetch(step, step))
    sums = mosaic.with_accumulators(accumulate, 1, _TILE, width)
    kept = sums[:, :rank]
    for start in range(rank, width, rank):
        is_own = mosaic.per_row(by_row, kept) == 1 + start // rank
        kept = jnp.where(is_own, sums[:, start : start + rank], kept)
    mosaic.store_untiled(out.at[part, split, tokens], kept.astype(out.dtype))


class _Scratch(NamedTuple):
    b: Ref
    y: Ref  # then holds the results
    factors: Ref
    residual: Ref
    ready: Ref


def _expand(inputs: LowRankInputs, num_tokens: int, num_sms: int) -> jax.Array:
    """`inputs.x` has been shrunk."""
    dtype, adapters, num_halves = inputs.y.dtype, inputs.adapters, 2 if inputs.gating else 1
    (out_size, width), num_tiles = adapters.b.shape[2:], len(adapters.ids) // _TILE
    out_size //= num_halves
    band = min(_MAX_BANDS // num_halves, 8 * pl.cdiv(out_size * num_tiles, 8 * num_sms), out_size)
    residual = None if inputs.residual is None else inputs.residual.astype(dtype)
    num_slots = 4 * pl.cdiv(width // adapters.rank, 4)  # a copy's bytes are a multiple of 128
    return plgpu.kernel(
        _expand_kernel,
        out_type=jax.ShapeDtypeStruct((num_tokens, out_size), dtype),
        scratch_types=_Scratch(
            b=portable.swizzled(
                inputs.x.dtype, num_halves, band, width, panel=math.gcd(width, portable.PANEL)
            ),
            y=plgpu.SMEM((num_halves, _TILE, band), dtype),
            factors=[plgpu.SMEM((num_slots, band), jnp.float32)] * num_halves,
            residual=None if residual is None else plgpu.SMEM((_TILE, band), dtype),
            ready=plgpu.Barrier(num_arrivals=3 * num_halves + (residual is not None)),
        ),
        grid=(num_tiles, pl.cdiv(out_size, band)),
        grid_names=("tile", "band"),
        compiler_params=mosaic.OWN_BARRIERS,
        kernel_name="low_rank_expand",
    )(replace(inputs, residual=residual))


def _expand_kernel(refs: Refs, out: Ref, *scratch_refs: Ref) -> None:
    smem, adapters, out_size = _Scratch(*scratch_refs), refs.adapters, out.shape[1]
    (num_halves, band, width), rank = smem.b.shape, adapters.rank
    tile, num_rows, layer = lax.axis_index("tile"), _count_rows(out.shape[0]), adapters.layer[0]
    tokens, whole_tile = pl.ds(tile * _TILE, num_rows), pl.ds(tile * _TILE, _TILE)
    # The last band may overlap its neighbour, and then writes the same values again.
    eighths = jnp.minimum(lax.axis_index("band") * (band // 8), (out_size - band) // 8)
    firsts = [8 * (eighths + half * out_size // 8) for half in range(num_halves)]
    ids, used = mosaic.load_untiled(adapters.ids.at[whole_tile], BY_ROW), pl.ds(0, num_rows)
    slots = pl.ds(1 + 0 * tile, smem.factors[0].shape[0])  # Pallas would check a static start
    copy = partial(plgpu.copy_gmem_to_smem, barrier=smem.ready)
    for half, first in enumerate(firsts):
        columns = pl.ds(first, band)
        copy(adapters.b.at[layer, 0, columns], smem.b.at[half])
        copy(adapters.factors.at[layer, 0, slots, columns], smem.factors[half])
        copy(refs.y.at[tokens, columns], smem.y.at[half, used])
    if refs.residual is not None:
        copy(refs.residual.at[tokens, pl.ds(firsts[0], band)], smem.residual.at[used])

    def own_ranks(part: jax.Array | int) -> jax.Array:
        """Zeros in every other slot's place."""
        splits = (refs.x.at[part, split, whole_tile] for split in range(refs.x.shape[1]))
        h = reduce(jnp.add, [mosaic.load_untiled(x).astype(jnp.float32) for x in splits])
        owners = (mosaic.per_row(ids, h) == 1 + slot for slot in range(width // rank))
        return jnp.concatenate([jnp.where(x, h, 0).astype(refs.x.dtype) for x in owners], axis=1)

    starts = list(itertools.accumulate(adapters.part_sizes[:-1]))

    def part_at(column: jax.Array) -> jax.Array:
        return sum(((column >= start).astype(jnp.int32) for start in starts), jnp.int32(0))

    def expand(half: int, left: jax.Array) -> jax.Array:
        first, right = firsts[half], smem.b.at[half].transpose((1, 0))

        def add_part(part: jax.Array, y: jax.Array) -> jax.Array:
            start = sum(jnp.where(part == n, x, 0) for n, x in enumerate(starts, 1))
            is_own = mosaic.iota(y.shape, 1) >= start - first
            return jnp.where(is_own, mosaic.product(own_ranks(part), right), y)

        y = mosaic.product(left, right)
        if starts and not refs.gating:  # a band may reach into further parts
            y = lax.fori_loop(part_at(first) + 1, part_at(first + band - 1) + 1, add_part, y)
        y += mosaic.load_untiled(smem.y.at[half]).astype(jnp.float32)
        y *= _own_factors(smem.factors[half], ids, y, width // rank)
        if refs.bias is not None:
            shift = mosaic.load_untiled(refs.bias.at[pl.ds(first, band)], BY_COLUMN)
            y += mosaic.per_column(shift.astype(jnp.float32), y)
        return y

    lefts = [own_ranks(part_at(first)) for first in firsts]
    plgpu.barrier_wait(smem.ready)
    halves = [expand(half, left) for half, left in enumerate(lefts)]
    y = refs.gating(*halves) if refs.gating else halves[0]
    if refs.residual is not None:
        y += mosaic.load_untiled(smem.residual).astype(jnp.float32)
    mosaic.store_untiled(smem.y.at[0], y.astype(out.dtype))
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(smem.y.at[0, used], out.at[tokens, pl.ds(firsts[0], band)])
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _own_factors(factors: Ref, ids: jax.Array, like: jax.Array, num_slots: int) -> jax.Array:
    own = plgpu.layout_cast(jnp.ones_like(like), mosaic.MATRIX)
    for slot in range(num_slots):
        of_slot = mosaic.per_column(mosaic.load_untiled(factors.at[slot], BY_COLUMN), like)
        own = jnp.where(mosaic.per_row(ids, like) == 1 + slot, of_slot, own)
    return own


def _count_rows(num_tokens: int) -> int:
    """That are copied for a tile. The others hold anything, and their results are dropped."""
    return min(_TILE, max(8, num_tokens))
