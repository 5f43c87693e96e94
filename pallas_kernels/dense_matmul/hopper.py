"""The dense matmul in Mosaic GPU, for Hopper.

A block streams a band of weights past all the tokens. The weights are the wgmma's right operand, so
a band can have any multiple of 8 rows, and every SM gets an equal one without splitting the sums.
The left operand needs 64 rows: after the tokens come other stages' rows, whose results are dropped.

A copy reads zeros beyond its array, and writes nothing there, so nothing needs padding.

An adapter's `a` follows each band as further rows. Their sums then meet the band's rows of `b`.
"""

import itertools
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import _mosaic as mosaic
from pallas_kernels import _portable as portable
from pallas_kernels._mosaic import BY_COLUMN, BY_ROW, Ref, Refs
from pallas_kernels.dense_matmul.inputs import DenseInputs

_ROWS = 64
_MAX_BANDS = 112  # rows, over both parts
# For all stages, by their depth. Two blocks with shallow ones can share an SM.
_STAGE_BYTES = {128: 100_000, 256: 140_000}
_MAX_ADAPTED_BANDS, _ADAPTED_BYTES = 192, 224_000


@dataclass(frozen=True)
class _Plan:
    num_rows: int  # of tokens, in a stage
    band: int
    depth: int  # input channels in a stage
    num_stages: int
    runs: tuple[int, ...]  # of rows; no band crosses from one into the next


class _Scratch(NamedTuple):
    x: Ref
    weights: Ref
    gains: Ref  # None without a norm
    results: Ref  # holds the residual until then
    ready: Ref
    residual_ready: Ref
    b: Ref  # None without adapters, like the next
    b_ready: Ref


@partial(jax.jit, static_argnames="num_sms")
def multiply(inputs: DenseInputs, num_sms: int) -> jax.Array:
    x, norm, out_dtype = inputs.x, inputs.norm, jnp.dtype(inputs.out_dtype)
    weights = inputs.weights.reshape(2 if inputs.gating else 1, -1, x.shape[1])
    num_parts, out_size, in_size = weights.shape
    plan, adapters, rank = _plan(len(x), num_parts, out_size, in_size, num_sms), inputs.adapters, 0
    if adapters:
        plan, rank = _plan_with_adapters(inputs, num_sms), adapters.rank
        adapters = replace(adapters, ids=jnp.pad(adapters.ids, (0, _ROWS - len(x))))
    num_stages, num_copies = plan.num_stages, num_parts * (1 + bool(adapters)) + 1 + bool(norm)
    bias = None if inputs.bias is None else inputs.bias.reshape(num_parts, -1)
    residual = None if inputs.residual is None else inputs.residual.astype(out_dtype)
    return plgpu.kernel(
        partial(_kernel, plan),
        out_type=jax.ShapeDtypeStruct((len(x), out_size), out_dtype),
        scratch_types=_Scratch(
            x=mosaic.swizzled(x.dtype, (num_stages - 1) * plan.num_rows + _ROWS, plan.depth),
            weights=mosaic.swizzled(x.dtype, num_stages, num_parts, plan.band + rank, plan.depth),
            gains=norm and plgpu.SMEM((num_stages, plan.depth), norm.weight.dtype),
            results=plgpu.SMEM((_ROWS, plan.band), out_dtype),
            ready=plgpu.Barrier(num_arrivals=num_copies, num_barriers=num_stages),
            residual_ready=plgpu.Barrier(),
            b=adapters and portable.swizzled(x.dtype, num_parts, plan.band, rank, panel=16),
            b_ready=adapters and plgpu.Barrier(num_arrivals=num_parts),
        ),
        grid=(_count_bands(plan.runs, plan.band),),
        grid_names=("band",),
        compiler_params=mosaic.OWN_BARRIERS,
        kernel_name="dense_matmul",
    )(replace(inputs, weights=weights, bias=bias, residual=residual, adapters=adapters))


def _plan(num_tokens: int, num_parts: int, out_size: int, in_size: int, num_sms: int) -> _Plan:
    num_blocks = num_sms * pl.cdiv(num_parts * out_size, num_sms * _MAX_BANDS)
    band, num_rows = 8 * pl.cdiv(out_size, 8 * num_blocks), max(8, num_tokens)
    # A step takes a fixed time at least, in which a narrow band must still bring enough bytes.
    depth = 256 if num_parts * band <= 40 and num_rows == 8 and in_size >= 256 else 128
    affordable = (_STAGE_BYTES[depth] // (2 * depth) - _ROWS + num_rows) // (
        num_parts * band + num_rows
    )
    num_stages = min(max(2, affordable), pl.cdiv(in_size, depth))
    return _Plan(num_rows, band, depth, num_stages, (out_size,))


def fits_parts(inputs: DenseInputs, num_sms: int) -> bool:
    """Whether each band can lie within one of the adapters' parts."""
    plan = _plan_with_adapters(inputs, num_sms)
    return all(size % 8 == 0 and size >= plan.band for size in plan.runs)


def _plan_with_adapters(inputs: DenseInputs, num_sms: int) -> _Plan:
    """Every block reads all of `a`, so an SM has one wide band at a time."""
    assert inputs.adapters
    sizes, rank = inputs.adapters.part_sizes, inputs.adapters.rank
    num_tokens, in_size = inputs.x.shape
    runs, num_parts = (sizes[:1], 2) if inputs.gating else (sizes, 1)
    plan = _plan(num_tokens, num_parts, sum(runs), in_size, num_sms)
    num_blocks = num_sms * pl.cdiv(sum(sizes), num_sms * _MAX_ADAPTED_BANDS)
    band = next(x for x in itertools.count(8, 8) if _count_bands(runs, x) <= num_blocks)
    room = _ADAPTED_BYTES - band * (4 * _ROWS + 2 * num_parts * rank)  # less the results, and `b`
    rows = room // (2 * plan.depth) - _ROWS + plan.num_rows
    affordable = rows // (num_parts * (band + rank) + plan.num_rows)
    num_stages = min(affordable, pl.cdiv(in_size, plan.depth))
    return replace(plan, band=band, num_stages=num_stages, runs=runs)


def _count_bands(runs: tuple[int, ...], band: int) -> int:
    return sum(pl.cdiv(size, band) for size in runs)


def _own_band(plan: _Plan, block: jax.Array) -> tuple[jax.Array | int, jax.Array]:
    """The run, and the first row over 8."""
    # A run's last band may overlap its neighbour, and then writes the same values again.
    run: jax.Array | int = 0
    first = jnp.minimum(block * (plan.band // 8), (plan.runs[0] - plan.band) // 8)
    for index in range(1, len(plan.runs)):
        own = block - _count_bands(plan.runs[:index], plan.band)
        offset = jnp.minimum(own * (plan.band // 8), (plan.runs[index] - plan.band) // 8)
        run = jnp.where(own >= 0, index, run)
        first = jnp.where(own >= 0, sum(plan.runs[:index]) // 8 + offset, first)
    return run, first


def _kernel(plan: _Plan, refs: Refs, out: Ref, *scratch_refs: Ref) -> None:
    """The weights and the bias have a first axis for their parts."""
    smem, (num_parts, out_size, in_size) = _Scratch(*scratch_refs), refs.weights.shape
    norm, bias, residual, gating = refs.norm, refs.bias, refs.residual, refs.gating
    num_steps, num_stages = pl.cdiv(in_size, plan.depth), plan.num_stages
    block = lax.axis_index("band")
    (run, first), adapters = _own_band(plan, block), refs.adapters
    band = pl.ds(8 * first, plan.band)
    if adapters:
        layer, slot = adapters.layer[0], jnp.maximum(adapters.ids[0] - 1, 0)
        ranks = pl.ds(16 * (slot * (adapters.rank // 16)), adapters.rank)
    tokens = pl.ds(0 * block, plan.num_rows)  # Pallas would check a static start against the array

    def fetch(step: jax.Array, stage: jax.Array) -> None:
        channels, barrier = pl.ds(step * plan.depth, plan.depth), smem.ready.at[stage]
        for part in range(num_parts):
            source = refs.weights.at[part, band, channels]
            target = smem.weights.at[(stage, part, *[pl.ds(0, plan.band)] * bool(adapters))]
            plgpu.copy_gmem_to_smem(source, target, barrier)
        rows = smem.x.at[pl.ds(stage * plan.num_rows, plan.num_rows)]
        plgpu.copy_gmem_to_smem(refs.x.at[tokens, channels], rows, barrier)
        if norm:
            plgpu.copy_gmem_to_smem(norm.weight.at[channels], smem.gains.at[stage], barrier)

    def fetch_a(step: jax.Array, stage: jax.Array) -> None:
        for part in range(num_parts if adapters else 0):
            channels = pl.ds(step * plan.depth, plan.depth)
            source = adapters.a.at[layer, 0, run + part, ranks, channels]
            target = smem.weights.at[stage, part, plan.band :]
            plgpu.copy_gmem_to_smem(source, target, smem.ready.at[stage])

    def accumulate(*accs: Ref) -> list[jax.Array]:
        def multiply_stage(step: jax.Array, squares: jax.Array) -> jax.Array:
            stage = mosaic.rem(step, num_stages)
            plgpu.barrier_wait(smem.ready.at[stage])
            left = smem.x.at[pl.ds(stage * plan.num_rows, _ROWS)]
            if norm:
                x = mosaic.load_tiled(left).astype(jnp.float32)
                gains = mosaic.load_untiled(smem.gains.at[stage], BY_COLUMN).astype(jnp.float32)
                gains = gains + norm.offset if norm.offset else gains
                squares += (x * x).sum(axis=1)
                left = (x * mosaic.per_column(gains, x)).astype(left.dtype)
            for part, acc in enumerate(accs):
                mosaic.start_product(acc, left, smem.weights.at[stage, part].transpose((1, 0)))
            plgpu.wgmma_wait(0)

            @pl.when(step + num_stages < num_steps)
            def refill() -> None:
                plgpu.commit_smem()
                fetch(ahead := step + num_stages, stage)
                fetch_a(ahead, stage)

            return squares

        squares = plgpu.layout_cast(jnp.zeros(_ROWS, jnp.float32), BY_ROW)
        squares = lax.fori_loop(0, num_steps, multiply_stage, squares)
        sums = [acc[...] for acc in accs]
        if norm:
            factor = lax.rsqrt(squares / in_size + norm.eps)
            sums = [each * mosaic.per_row(factor, each) for each in sums]
        return sums

    pl.loop(0, num_stages)(lambda step: fetch(step, step))
    if adapters:
        # After the weights, which need not wait for the layer and the slot to be read.
        pl.loop(0, num_stages)(lambda step: fetch_a(step, step))
        factors, ids = [], mosaic.load_untiled(adapters.ids, BY_ROW)
        for part in range(num_parts):
            rows = pl.ds(8 * (first + part * out_size // 8), plan.band)
            b, own = adapters.b.at[layer, 0, rows, ranks], adapters.factors.at[layer, 0, 1 + slot]
            plgpu.copy_gmem_to_smem(b, smem.b.at[part], smem.b_ready)
            factors.append(mosaic.load_untiled(own.at[rows], BY_COLUMN))
    results = smem.results.at[pl.ds(0, plan.num_rows)]
    if residual is not None:
        plgpu.copy_gmem_to_smem(residual.at[tokens, band], results, smem.residual_ready)
    shifts = [
        mosaic.load_untiled(bias.at[part, band], BY_COLUMN).astype(jnp.float32)
        for part in range(num_parts)
        if bias is not None
    ]
    sums = mosaic.with_accumulators(accumulate, num_parts, _ROWS, smem.weights.shape[2])
    if adapters:
        plgpu.barrier_wait(smem.b_ready)
        for part, both in enumerate(sums):
            y, h = both[:, : plan.band], both[:, plan.band :].astype(smem.b.dtype)
            adapted = y + mosaic.product(h, smem.b.at[part].transpose((1, 0)))
            adapted *= mosaic.per_column(factors[part], y)
            sums[part] = jnp.where(mosaic.per_row(ids, y) > 0, adapted, y)
    for part, shift in enumerate(shifts):
        sums[part] += mosaic.per_column(shift, sums[part])
    y = gating(*sums) if gating else sums[0]
    if residual is not None:
        plgpu.barrier_wait(smem.residual_ready)
        y += mosaic.load_untiled(smem.results).astype(jnp.float32)
    mosaic.store_untiled(smem.results, y.astype(out.dtype))
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(results, out.at[tokens, band])
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
