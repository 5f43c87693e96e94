"""The FP8 matmul in Mosaic GPU, for Hopper: dense, or with an expert for each tile of tokens.

Each worker multiplies 64 tokens by one or two lanes of 128 rows of weights. The tensor cores add
FP8 products with too few bits, so a worker scales each group's sum into float32 registers. The
workers take turns, so that one's product runs while the other does that.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import _inline as inline
from pallas_kernels import _mosaic as mosaic
from pallas_kernels import _persistent as persistent
from pallas_kernels._mosaic import Ref, Refs
from pallas_kernels._persistent import WORKERS, Ring, Unit, Work
from pallas_kernels.dense_matmul import finish
from pallas_kernels.fp8_matmul import rows
from pallas_kernels.fp8_matmul.hopper_quantize import ROWS, quantize, store_group
from pallas_kernels.fp8_matmul.inputs import Fp8Inputs
from pallas_kernels.fp8_matmul.rows import GROUP, TILE, Fp8Rows

LANE = 128
_WORDS = GROUP // 2
# By a unit's lanes: its stages, and how many 128 bytes of each result's row wait in shared memory.
_BUFFERS = {1: (5, 2), 2: (4, 1)}
_TIMES_US = {1: (0.47, 0.8), 2: (0.8, 1.6)}  # of a step, and what a unit costs beyond its steps
_MIN_WIDE_STEPS = 8  # for experts to have two bands in a unit


@dataclass(frozen=True)
class _Plan:
    num_parts: int
    num_bands: int  # in a unit; each has a lane for each part
    out_size: int
    work: Work


class _Scratch(NamedTuple):
    words: Ref
    scales: Ref
    x: Ref
    x_scales: Ref
    results: Ref


@partial(jax.jit, static_argnames="num_sms")
def multiply(inputs: Fp8Inputs, num_sms: int) -> Any:
    if inputs.tile_experts is None:
        return _multiply_dense(inputs, num_sms)
    _, num_parts, out_size, in_size = inputs.weights.shape
    is_wide = num_parts == 1 and in_size >= _MIN_WIDE_STEPS * GROUP
    return _launch(_plan(inputs, num_parts, 1 + is_wide, out_size), inputs, num_sms)


def _multiply_dense(inputs: Fp8Inputs, num_sms: int) -> Any:
    """If the units would leave many SMs idle, smaller ones multiply, and XLA does the rest."""
    bias, out_dtype, num_parts = inputs.bias, inputs.out_dtype, 2 if inputs.activation else 1
    whole = replace(inputs, weights=inputs.weights[None, None], bias=None, residual=None)
    num_rows, residual = inputs.weights.shape[0], inputs.residual
    size, options = len(inputs.x) * num_rows, []
    for num_bands in (1, 2):
        plan, costs = _plan(inputs, 1, num_bands, num_rows), (size, *_TIMES_US[num_bands], num_sms)
        work = plan.work.split(*costs)
        options.append((work.duration(*costs), replace(plan, work=work)))
    time, plan = min(options, key=lambda option: option[0])
    if inputs.activation and num_rows % (num_parts * LANE) == 0:
        gated = _plan(inputs, num_parts, 1, num_rows // num_parts)
        if gated.work.duration(size, *_TIMES_US[2], num_sms) < time + 2 * persistent.pass_us(
            2 * size
        ):
            stacked = replace(whole, bias=None if bias is None else bias[None, None])
            y = _launch(gated, stacked, num_sms)
            return y if out_dtype is None else finish(y, None, None, residual)
    if plan.work.num_splits == 1 and bias is None and not inputs.activation:
        # A band that is repeated would be added twice.
        is_even = num_rows % (plan.num_bands * LANE) == 0 and len(inputs.x) % 8 == 0
        if residual is not None and residual.dtype == out_dtype and is_even:
            return _launch(plan, whole, num_sms, onto=residual)
        y = _launch(plan, whole, num_sms)
        return y if out_dtype is None else finish(y, None, None, residual)
    sum_dtype = jnp.float32 if plan.work.num_splits > 1 else out_dtype or jnp.bfloat16
    sums = _launch(plan, replace(whole, activation=None, out_dtype=sum_dtype), num_sms)
    y = finish(sums, bias, inputs.activation, None)
    if out_dtype is None:
        return quantize(y.astype(jnp.bfloat16))
    return finish(y.astype(out_dtype), None, None, residual)


def _plan(inputs: Fp8Inputs, num_parts: int, num_bands: int, out_size: int) -> _Plan:
    num_steps, num_columns = inputs.weights.shape[-1] // GROUP, pl.cdiv(out_size, num_bands * LANE)
    work = Work(pl.cdiv(len(inputs.x), TILE), num_columns, num_steps)
    return _Plan(num_parts, num_bands, out_size, work)


def _launch(plan: _Plan, inputs: Fp8Inputs, num_sms: int, onto: jax.Array | None = None) -> Any:
    """The copies out of shared memory add the result `onto` an array, in its place."""
    num_rows, scales, out_dtype = len(inputs.x), inputs.weights.scales, inputs.out_dtype
    num_lanes, staged = plan.num_parts * plan.num_bands, jnp.dtype(out_dtype or jnp.uint16)
    stages, num_slots = _BUFFERS[num_lanes]
    scratch = _Scratch(
        mosaic.swizzled(jnp.uint16, stages, num_lanes, LANE, _WORDS),
        None if scales is None else plgpu.SMEM((stages, num_lanes, LANE), scales.dtype),
        mosaic.swizzled(jnp.uint16, stages, TILE, _WORDS),
        plgpu.SMEM((stages, TILE), jnp.float32),
        mosaic.swizzled(staged, WORKERS, num_slots, ROWS, 128 // staged.itemsize),
    )
    out_type: Any = rows.shapes(num_rows, plan.out_size)
    if out_dtype is not None:  # TMA writes whole tiles of 8 rows
        shape = plan.work.num_splits, num_rows + -num_rows % 8, plan.out_size
        out_type = jax.ShapeDtypeStruct(shape, out_dtype)
    num_copies = 2 + num_lanes * (1 if scales is None else 2)
    sizes = scratch, stages, num_copies, num_sms
    if onto is not None:
        sums = jax.new_ref(onto[None])

        def add(refs: Refs, *others: Any) -> None:
            _kernel(plan, "add", refs, sums, *others)

        persistent.kernel(add, "fp8_matmul", (), *sizes)(inputs)
        return jax.freeze(sums)[0]
    out = persistent.kernel(partial(_kernel, plan, None), "fp8_matmul", out_type, *sizes)(inputs)
    return out if out_dtype is None else mosaic.add_splits(out[:, :num_rows])


def _kernel(plan: _Plan, reduction: Any, refs: Refs, out: Any, smem: _Scratch, ring: Ring) -> None:
    weights, num_parts, num_bands = refs.weights, plan.num_parts, plan.out_size // LANE
    worker = lax.axis_index("warpgroup")
    own = pl.ds(worker * ROWS, ROWS)

    def bands_of(unit: Unit) -> list[jax.Array]:
        """A last unit may repeat a band, and then writes the same values again."""
        first = unit.column * plan.num_bands
        return [jnp.minimum(first + n, num_bands - 1) for n in range(plan.num_bands)]

    def lanes_of(unit: Unit) -> list[tuple[int, pl.Slice]]:
        pairs = [(part, band) for band in bands_of(unit) for part in range(num_parts)]
        if weights.shape[1] < num_parts:  # they are the halves of a dense matrix
            pairs = [(0, part * num_bands + band) for part, band in pairs]
        return [(part, pl.Slice(band * LANE, LANE)) for part, band in pairs]

    def fetch(unit: Unit, step: jax.Array, stage: jax.Array) -> None:
        copy = partial(plgpu.copy_gmem_to_smem, barrier=ring.ready.at[stage])
        tokens, columns = pl.ds(unit.tile * TILE, TILE), pl.ds(step * _WORDS, _WORDS)
        copy(refs.x.words.at[tokens, columns], smem.x.at[stage])
        copy(refs.x.scales.at[step, tokens], smem.x_scales.at[stage])
        for lane, (part, band) in enumerate(lanes_of(unit)):
            copy(weights.words.at[unit.expert, part, band, columns], smem.words.at[stage, lane])
            if weights.scales is not None:
                copy(weights.scales.at[unit.expert, part, step, band], smem.scales.at[stage, lane])

    def add_group(stage: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
        sums = list(sums)
        factors = [mosaic.load_untiled(smem.x_scales.at[stage, own], mosaic.BY_ROW)] * len(sums)
        if weights.scales is not None:  # a lane's rows share one
            factors = [x * smem.scales[stage, n, 0].astype(x.dtype) for n, x in enumerate(factors)]
        for lane, factor in enumerate(factors):
            product = inline.fp8_product(smem.x.at[stage, own], smem.words.at[stage, lane])
            if lane == len(sums) - 1:
                plgpu.barrier_arrive(ring.free.at[stage])
            sums[lane] += product * mosaic.per_row(factor, product)
        return sums

    def multiply_unit(unit: Unit) -> None:
        def by_column(ref: Ref, *index: Any) -> jax.Array:
            loaded = mosaic.load_untiled(ref.at[(unit.expert, *index)], mosaic.BY_COLUMN)
            return mosaic.per_column(loaded.astype(jnp.float32), zeros)

        zeros, lanes = plgpu.layout_cast(jnp.zeros((ROWS, LANE)), mosaic.MATRIX), lanes_of(unit)
        sums = ring.each_step(unit, add_group, [zeros] * len(lanes))
        for lane, (part, band) in enumerate(lanes):
            if weights.row_scales is not None:
                sums[lane] *= by_column(weights.row_scales, part, 0, band)
            if refs.bias is not None:
                sums[lane] += by_column(refs.bias, part, band)
        if refs.activation:
            sums = [
                refs.activation(*sums[n : n + num_parts]) for n in range(0, len(sums), num_parts)
            ]
        tokens = pl.Slice(unit.tile * TILE + worker * ROWS, ROWS)
        target = out if isinstance(out, Fp8Rows) else out.at[unit.split]
        results = zip(bands_of(unit), sums, strict=True)
        _store(results, smem.results.at[worker], target, tokens, reduction)

    pl.when(worker == 1)(inline.pass_turn)
    persistent.run(plan.work, refs, ring, fetch, multiply_unit)
    pl.when(worker == 0)(inline.await_turn)


def _store(results: Any, staging: Ref, out: Any, tokens: pl.Slice, reduction: Any) -> None:
    """`results` has each band's number and values."""
    num_slots, _, width = staging.shape
    if isinstance(out, Fp8Rows):
        for band, values in results:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            store_group(values, staging.at[0], out, tokens, band)
        return
    chunks = [
        (band * LANE + start, values[:, start : start + width])
        for band, values in results
        for start in range(0, LANE, width)
    ]
    for first in range(0, len(chunks), num_slots):
        batch = list(enumerate(chunks[first : first + num_slots]))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        for slot, (_, values) in batch:
            staging[slot] = values.astype(out.dtype)
        plgpu.commit_smem()
        for slot, (column, _) in batch:
            target = out.at[tokens, pl.ds(column, width)]
            plgpu.copy_smem_to_gmem(staging.at[slot], target, reduction_op=reduction)
