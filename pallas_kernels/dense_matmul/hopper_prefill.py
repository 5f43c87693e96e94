"""The invariant dense matmul for many tokens, in Mosaic GPU for Hopper.

Each worker multiplies half of a tile of tokens by a band of the weights. As in the kernel for few
tokens, the tokens are the left operand, and one accumulator takes all input channels in turn. The
bits are thus the same for any band, which is chosen to fill the SMs.

A copy reads zeros beyond its array, and writes nothing there, so nothing needs padding.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import _mosaic as mosaic
from pallas_kernels import _persistent as persistent
from pallas_kernels import _portable as portable
from pallas_kernels._mosaic import Ref, Refs
from pallas_kernels._persistent import WORKERS, Ring, Unit, Work
from pallas_kernels.dense_matmul.hopper_finish import finish
from pallas_kernels.dense_matmul.inputs import DenseInputs
from pallas_kernels.grouped_matmul.inputs import GroupedInputs

BAND_MULTIPLE = 32
_ROWS = 64  # of a wgmma
_TILE = WORKERS * _ROWS
_MAX_WIDTH = 256  # of a wgmma: a band's rows over all parts
_STAGING_BYTES = 16 * 1024  # of a worker
_MAX_STAGES = 8
# What an SM multiplies and reads in a microsecond, and what a unit costs beyond its steps.
_PRODUCTS_PER_US, _BYTES_PER_US, _UNIT_US = 2.7e6, 7e4, 1.5


@dataclass(frozen=True)
class Plan:
    band: int  # rows of each part of the weights
    depth: int  # input channels in a stage

    def work(self, num_tokens: int, out_size: int, in_size: int) -> Work:
        sizes = (num_tokens, _TILE), (out_size, self.band), (in_size, self.depth)
        return Work(*(pl.cdiv(*pair) for pair in sizes))


class _Scratch(NamedTuple):
    x: Ref
    weights: Ref  # the parts lie end to end, so that one wgmma takes them all
    results: Ref


def plans(inputs: DenseInputs, num_sms: int) -> list[Plan]:
    """First the one that should finish soonest."""
    (num_tokens, in_size), num_parts = inputs.x.shape, 2 if inputs.gating else 1

    def duration(plan: Plan) -> float:
        width, work = num_parts * plan.band, plan.work(num_tokens, out_size, in_size)
        multiplying = _TILE * width / _PRODUCTS_PER_US
        reading = 2 * (min(_TILE, num_tokens) + width) / _BYTES_PER_US
        step_us = plan.depth * max(multiplying, reading)
        return work.duration(0, step_us, _UNIT_US, num_sms)

    out_size = len(inputs.weights) // num_parts
    bands = range(BAND_MULTIPLE, 1 + _MAX_WIDTH // num_parts, BAND_MULTIPLE)
    options = (Plan(band, 128 if num_parts * band <= 64 else 64) for band in bands)
    return sorted(options, key=duration)


@partial(jax.jit, static_argnames=("plan", "num_sms"))
def multiply(inputs: DenseInputs, plan: Plan, num_sms: int) -> jax.Array:
    """Without a norm. The copies out of shared memory add the result onto a residual."""
    x, bias, out_dtype = inputs.x, inputs.bias, jnp.dtype(inputs.out_dtype)
    weights = inputs.weights.reshape(1, 2 if inputs.gating else 1, -1, x.shape[1])
    _, num_parts, out_size, _ = weights.shape
    if bias is not None:
        bias = jnp.pad(bias.reshape(num_parts, -1), ((0, 0), (0, -out_size % plan.band)))
    operands, width = GroupedInputs(x, weights, bias, None, inputs.gating), num_parts * plan.band
    room = persistent.SHARED_BYTES - WORKERS * _STAGING_BYTES
    num_stages = min(_MAX_STAGES, room // (2 * plan.depth * (_TILE + width)))
    panel = math.gcd(plan.band, out_size, 128 // out_dtype.itemsize)
    num_slots = _STAGING_BYTES // (_ROWS * panel * out_dtype.itemsize)
    scratch = _Scratch(
        mosaic.swizzled(x.dtype, num_stages, _TILE, plan.depth),
        mosaic.swizzled(x.dtype, num_stages, width, plan.depth),
        portable.swizzled(out_dtype, WORKERS, num_slots, _ROWS, panel, panel=panel),
    )
    sizes = scratch, num_stages, 1 + num_parts, num_sms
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
    worker = lax.axis_index("warpgroup")

    def starts_of(unit: Unit) -> tuple[jax.Array, jax.Array]:
        """Its first token and first row of weights."""
        return unit.tile * _TILE, unit.column * band

    def fetch(unit: Unit, step: jax.Array, stage: jax.Array) -> None:
        copy = partial(plgpu.copy_gmem_to_smem, barrier=ring.ready.at[stage])
        (token, row), channels = starts_of(unit), pl.ds(step * plan.depth, plan.depth)
        copy(refs.x.at[pl.ds(token, _TILE), channels], smem.x.at[stage])
        for part in range(num_parts):
            source = refs.weights.at[0, part, pl.ds(row, band), channels]
            copy(source, smem.weights.at[stage, pl.ds(part * band, band)])

    def accumulate(unit: Unit, acc: Ref) -> jax.Array:
        # A stage is freed during the next, so that the tensor cores never run dry.
        def multiply_stage(stage: jax.Array, previous: jax.Array) -> jax.Array:
            left = smem.x.at[stage, pl.ds(worker * _ROWS, _ROWS)]
            plgpu.wgmma(acc, left, smem.weights.at[stage].transpose((1, 0)))
            plgpu.wgmma_wait(1)
            pl.when(previous >= 0)(lambda: plgpu.barrier_arrive(ring.free.at[previous]))
            return stage

        last = ring.each_step(unit, multiply_stage, jnp.int32(-1))
        sums = acc[...]
        plgpu.barrier_arrive(ring.free.at[last])
        return sums

    def multiply_unit(unit: Unit) -> None:
        sums = mosaic.with_accumulators(partial(accumulate, unit), 1, _ROWS, num_parts * band)
        (first_token, first_column), (_, num_slots, _, panel) = starts_of(unit), smem.results.shape
        for index, column in enumerate(range(0, band, panel)):
            columns = pl.ds(first_column + column, panel)
            shifts = [
                mosaic.load_untiled(refs.bias.at[part, columns], mosaic.BY_COLUMN)
                for part in range(num_parts)
                if refs.bias is not None
            ]
            starts = range(column, num_parts * band, band)
            parts = [sums[:, start : start + panel] for start in starts]
            result = finish(parts, shifts, refs.activation, out.dtype)
            if index == 0 or index >= num_slots:  # until the slot's last values have left
                plgpu.wait_smem_to_gmem(num_slots - 1 if index else 0, wait_read_only=True)
            staging = smem.results.at[worker, index % num_slots]
            staging[...] = result
            plgpu.commit_smem()
            tokens = pl.ds(first_token + worker * _ROWS, _ROWS)
            plgpu.copy_smem_to_gmem(staging, out.at[tokens, columns], reduction_op=reduction)

    persistent.run(plan.work(out.shape[0], out_size, in_size), refs, ring, fetch, multiply_unit)
