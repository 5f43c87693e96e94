"""The low-rank product in Mosaic GPU, for Hopper. Both kernels take tiles of 64 tokens.

The first *shrinks*: a block multiplies a run of input channels by all slots' `a`, and keeps each
token's own ranks. The second *expands*: a block adds those partial sums, multiplies them by a band
of all slots' `b`.

For batch invariance the input channels are not split. A block may then take one slot's `a` instead,
and its sums are zeros for the tokens of others.
"""

import itertools
import math
from dataclasses import replace
from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import _mosaic as mosaic
from pallas_kernels import _portable as portable
from pallas_kernels._mosaic import BY_ROW, Ref
from pallas_kernels.low_rank.inputs import Adapters

_TILE = 64
_DEPTH = 128  # input channels in a stage
_STAGE_BYTES = 160 * 1024  # for all stages
_MAX_PARTIAL_SUMS = 256  # of a token, which each block of the second kernel reads
_MAX_BAND = 192  # output channels


@partial(jax.jit, static_argnames=("num_sms", "may_split"))
def multiply(x: jax.Array, adapters: Adapters, num_sms: int, may_split: bool = True) -> jax.Array:
    adapters = replace(adapters, ids=jnp.pad(adapters.ids, (0, -len(x) % _TILE)))
    return _expand(_shrink(x, adapters, num_sms, may_split), adapters, len(x), num_sms)


def _shrink(x: jax.Array, adapters: Adapters, num_sms: int, may_split: bool) -> jax.Array:
    """`[part, split, token, rank]`."""
    (num_parts, width, in_size), rank = adapters.a.shape[2:], adapters.rank
    num_tiles, num_steps = len(adapters.ids) // _TILE, pl.cdiv(in_size, _DEPTH)
    most_splits = max(1, min(_MAX_PARTIAL_SUMS // rank, num_sms // (num_tiles * num_parts)))
    own_steps = pl.cdiv(num_steps, most_splits) if may_split else num_steps
    num_splits = pl.cdiv(num_steps, own_steps)
    if not may_split and width // rank <= most_splits:
        num_splits, width = width // rank, rank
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
    has_one_slot = width < own.shape[0]
    if has_one_slot:
        own = own.at[pl.ds(split * rank, rank)]

    def fetch(step: jax.Array, stage: jax.Array) -> None:
        step = step if has_one_slot else split * num_steps + step
        channels, barrier = pl.ds(step * _DEPTH, _DEPTH), ready.at[stage]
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
    if has_one_slot:
        kept = jnp.where(mosaic.per_row(by_row, kept) == 1 + split, kept, 0.0)
    for start in range(rank, width, rank):
        is_own = mosaic.per_row(by_row, kept) == 1 + start // rank
        kept = jnp.where(is_own, sums[:, start : start + rank], kept)
    mosaic.store_untiled(out.at[part, split, tokens], kept.astype(out.dtype))


def _expand(shrunk: jax.Array, adapters: Adapters, num_tokens: int, num_sms: int) -> jax.Array:
    (out_size, width), num_tiles = adapters.b.shape[2:], len(adapters.ids) // _TILE
    band = min(_MAX_BAND, 8 * pl.cdiv(out_size * num_tiles, 8 * num_sms), out_size)
    return plgpu.kernel(
        partial(_expand_kernel, tuple(itertools.accumulate(adapters.part_sizes[:-1]))),
        out_type=jax.ShapeDtypeStruct((num_tokens, out_size), shrunk.dtype),
        scratch_types=(
            portable.swizzled(shrunk.dtype, band, width, panel=math.gcd(width, portable.PANEL)),
            plgpu.SMEM((_TILE, band), shrunk.dtype),
            plgpu.Barrier(),
        ),
        grid=(num_tiles, pl.cdiv(out_size, band)),
        grid_names=("tile", "band"),
        compiler_params=mosaic.OWN_BARRIERS,
        kernel_name="low_rank_expand",
    )(shrunk, adapters.b, adapters.layer, adapters.ids)


def _expand_kernel(
    starts: tuple[int, ...], shrunk: Ref, b: Ref, layer: Ref, ids: Ref, out: Ref, *scratch: Ref
) -> None:
    """`starts` are the first columns of all parts but the first."""
    (weights, results, ready), (band, width) = scratch, scratch[0].shape
    (num_tokens, out_size), (_, num_splits, _, rank) = out.shape, shrunk.shape
    tile, num_rows = lax.axis_index("tile"), _count_rows(num_tokens)
    # The last band may overlap its neighbour, and then writes the same values again.
    first = 8 * jnp.minimum(lax.axis_index("band") * (band // 8), (out_size - band) // 8)
    tokens, columns = pl.ds(tile * _TILE, _TILE), pl.ds(first, band)
    by_row, right = mosaic.load_untiled(ids.at[tokens], BY_ROW), weights.transpose((1, 0))
    plgpu.copy_gmem_to_smem(b.at[layer[0], 0, columns], weights, ready)

    def own_ranks(part: jax.Array) -> jax.Array:
        """Zeros in every other slot's place."""
        splits = (mosaic.load_untiled(shrunk.at[part, n, tokens]) for n in range(num_splits))
        h = reduce(jnp.add, [split.astype(jnp.float32) for split in splits])
        owners = (mosaic.per_row(by_row, h) == 1 + slot for slot in range(width // rank))
        return jnp.concatenate([jnp.where(x, h, 0).astype(out.dtype) for x in owners], axis=1)

    def part_at(column: jax.Array) -> jax.Array:
        return sum(((column >= start).astype(jnp.int32) for start in starts), jnp.int32(0))

    def add_part(part: jax.Array, y: jax.Array) -> jax.Array:
        start = sum(jnp.where(part == n, x, 0) for n, x in enumerate(starts, 1))
        is_own = mosaic.iota(y.shape, 1) >= start - first
        return jnp.where(is_own, mosaic.product(own_ranks(part), right), y)

    left = own_ranks(part_at(first))
    plgpu.barrier_wait(ready)
    y = mosaic.product(left, right)
    if starts:  # a band may reach into further parts
        y = lax.fori_loop(part_at(first) + 1, part_at(first + band - 1) + 1, add_part, y)
    mosaic.store_untiled(results, y.astype(out.dtype))
    plgpu.commit_smem()
    target = out.at[pl.ds(tile * _TILE, num_rows), columns]
    plgpu.copy_smem_to_gmem(results.at[pl.ds(0, num_rows)], target)
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _count_rows(num_tokens: int) -> int:
    """That are copied for a tile. The others hold anything, and their results are dropped."""
    return min(_TILE, max(8, num_tokens))
