"""The invariant dense matmul for many tokens, in Mosaic GPU for Hopper.

Each worker multiplies half of a tile of tokens by a band of the weights. As in the kernel for few
tokens, the tokens are the left operand, and one accumulator takes all input channels in turn. The
bits are thus the same for any tile and band, which are chosen to fill the SMs.

A copy reads zeros beyond its array, and writes nothing there, so nothing needs padding.
"""

import itertools
import math
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import _mosaic as mosaic
from pallas_kernels import _persistent as persistent
from pallas_kernels import _portable as portable
from pallas_kernels._mosaic import Ref, Refs
from pallas_kernels._persistent import PAIR, WORKERS, Ring, Unit, Work
from pallas_kernels.dense_matmul.hopper_finish import finish
from pallas_kernels.dense_matmul.inputs import DenseInputs
from pallas_kernels.grouped_matmul.inputs import GroupedInputs

BAND_MULTIPLE = 32
_ROWS = 64  # of a wgmma
_TILES = 128, 256
_MAX_SUMS = 128 * 256  # of a unit, which take half of the workers' registers
_STAGING_BYTES = 16 * 1024  # of a worker
_MAX_STAGES = 8
# What an SM multiplies and reads in a microsecond, and what a unit costs beyond its steps.
_PRODUCTS_PER_US, _BYTES_PER_US, _UNIT_US = 2.7e6, 7e4, 1.5


@dataclass(frozen=True)
class Plan:
    tile_rows: int
    band: int  # rows of each part of the weights
    depth: int  # input channels in a stage
    shared: Literal["tile", "band"] | None = None  # what a pair of blocks reads only once

    def work(self, num_tokens: int, out_size: int, in_size: int) -> Work:
        num_tiles = pl.cdiv(num_tokens, self.tile_rows * (2 if self.shared == "band" else 1))
        num_columns = pl.cdiv(out_size, self.band * (2 if self.shared == "tile" else 1))
        return Work(num_tiles, num_columns, pl.cdiv(in_size, self.depth))


class _Scratch(NamedTuple):
    x: Ref
    weights: Ref  # the parts lie end to end, so that one wgmma takes them all
    results: Ref


def plans(inputs: DenseInputs, num_sms: int) -> list[Plan]:
    """First the one that should finish soonest."""
    (num_tokens, in_size), num_parts = inputs.x.shape, 2 if inputs.gating else 1

    def duration(plan: Plan) -> tuple[float, int]:
        width, work = num_parts * plan.band, plan.work(num_tokens, out_size, in_size)
        multiplying = plan.tile_rows * width / _PRODUCTS_PER_US
        reading = 2 * (min(plan.tile_rows, num_tokens) + width) / _BYTES_PER_US
        step_us = plan.depth * max(multiplying, reading)
        return work.duration(0, step_us, _UNIT_US, num_sms), plan.tile_rows

    out_size = len(inputs.weights) // num_parts
    options = (
        Plan(tile_rows, band, 128 if tile_rows + num_parts * band <= 192 else 64)
        for tile_rows in _TILES
        for band in range(BAND_MULTIPLE, 1 + _MAX_SUMS // tile_rows // num_parts, BAND_MULTIPLE)
    )
    return sorted(options, key=duration)


@partial(jax.jit, static_argnames=("plan", "num_sms"))
def multiply(inputs: DenseInputs, plan: Plan, num_sms: int) -> jax.Array:
    """Without a norm. The copies out of shared memory add the result onto a residual."""
    x, bias, out_dtype = inputs.x, inputs.bias, jnp.dtype(inputs.out_dtype)
    weights = inputs.weights.reshape(1, 2 if inputs.gating else 1, -1, x.shape[1])
    _, num_parts, out_size, _ = weights.shape
    if bias is not None:
        bias = jnp.pad(bias.reshape(num_parts, -1), ((0, 0), (0, -out_size % (2 * plan.band))))
    operands, width = GroupedInputs(x, weights, bias, None, inputs.gating), num_parts * plan.band
    room = persistent.SHARED_BYTES - WORKERS * _STAGING_BYTES
    num_stages = min(_MAX_STAGES, room // (2 * plan.depth * (plan.tile_rows + width)))
    panel = math.gcd(plan.band, out_size, 128 // out_dtype.itemsize)
    num_slots = _STAGING_BYTES // (_ROWS * panel * out_dtype.itemsize)
    scratch = _Scratch(
        mosaic.swizzled(x.dtype, num_stages, plan.tile_rows, plan.depth),
        mosaic.swizzled(x.dtype, num_stages, width, plan.depth),
        portable.swizzled(out_dtype, WORKERS, num_slots, _ROWS, panel, panel=panel),
    )
    sizes = scratch, num_stages, 1 + num_parts, num_sms, plan.shared is not None
    if inputs.residual is None:
        out_type = jax.ShapeDtypeStruct((len(x), out_size), out_dtype)
        body = partial(_kernel, plan, None)
        return persistent.kernel(body, "dense_prefill", out_type, *sizes)(operands)
    sums = jax.new_ref(inputs.residual)

    def add(refs: Refs, *others: Any) -> None:
        _kernel(plan, "add", refs, sums, *others)

    persistent.kernel(add, "dense_prefill", (), *sizes)(operands)
    return jax.freeze(sums)


def _kernel(plan: Plan, reduction: Any, refs: Refs, out: Ref, smem: _Scratch, ring: Ring) -> None:
    (_, num_parts, out_size, in_size), band = refs.weights.shape, plan.band
    worker, own_rows = lax.axis_index("warpgroup"), plan.tile_rows // WORKERS

    def starts_of(unit: Unit) -> tuple[jax.Array, jax.Array]:
        """This block's first token and first row of weights."""
        tile = 2 * unit.tile + lax.axis_index(PAIR) if plan.shared == "band" else unit.tile
        column = 2 * unit.column + lax.axis_index(PAIR) if plan.shared == "tile" else unit.column
        return tile * plan.tile_rows, column * band

    def fetch(unit: Unit, step: jax.Array, stage: jax.Array) -> None:
        def copy(name: str, source: Ref, target: Ref) -> None:
            axes = PAIR if plan.shared == name else None
            plgpu.copy_gmem_to_smem(source, target, ring.ready.at[stage], collective_axes=axes)

        (token, row), channels = starts_of(unit), pl.ds(step * plan.depth, plan.depth)
        copy("tile", refs.x.at[pl.ds(token, plan.tile_rows), channels], smem.x.at[stage])
        for part in range(num_parts):
            source = refs.weights.at[0, part, pl.ds(row, band), channels]
            copy("band", source, smem.weights.at[stage, pl.ds(part * band, band)])

    def accumulate(unit: Unit, acc: Ref) -> jax.Array:
        # A stage is freed during the next, so that the tensor cores never run dry.
        def multiply_stage(stage: jax.Array, previous: jax.Array) -> jax.Array:
            left = smem.x.at[stage, pl.ds(worker * own_rows, own_rows)]
            plgpu.wgmma(acc, left, smem.weights.at[stage].transpose((1, 0)))
            plgpu.wgmma_wait(1)
            pl.when(previous >= 0)(lambda: plgpu.barrier_arrive(ring.free.at[previous]))
            return stage

        last = ring.each_step(unit, multiply_stage, jnp.int32(-1))
        sums = acc[...]
        plgpu.barrier_arrive(ring.free.at[last])
        return sums

    def multiply_unit(unit: Unit) -> None:
        sums = mosaic.with_accumulators(partial(accumulate, unit), 1, own_rows, num_parts * band)
        (first_token, first_column), (_, num_slots, _, panel) = starts_of(unit), smem.results.shape
        pieces = itertools.product(range(0, band, panel), range(0, own_rows, _ROWS))
        for index, (column, row) in enumerate(pieces):
            columns = pl.ds(first_column + column, panel)
            shifts = [
                mosaic.load_untiled(refs.bias.at[part, columns], mosaic.BY_COLUMN)
                for part in range(num_parts)
                if refs.bias is not None
            ]
            starts = range(column, num_parts * band, band)
            parts = [sums[row : row + _ROWS, start : start + panel] for start in starts]
            result = finish(parts, shifts, refs.activation, out.dtype)
            if index == 0 or index >= num_slots:  # until the slot's last values have left
                plgpu.wait_smem_to_gmem(num_slots - 1 if index else 0, wait_read_only=True)
            staging = smem.results.at[worker, index % num_slots]
            staging[...] = result
            plgpu.commit_smem()
            tokens = pl.ds(first_token + worker * own_rows + row, _ROWS)
            plgpu.copy_smem_to_gmem(staging, out.at[tokens, columns], reduction_op=reduction)

    persistent.run(plan.work(out.shape[0], out_size, in_size), refs, ring, fetch, multiply_unit)
