"""The dense matmul in Mosaic GPU, for Hopper.

A block streams a band of weights past all the tokens. The weights are the wgmma's right operand, so
a band can have any multiple of 8 rows, and every SM gets an equal one without splitting the sums.
The left operand needs 64 rows: after the tokens come other stages' rows, whose results are dropped.
For batch invariance it also takes narrow matrices with more tokens, in tiles of 64.

A copy reads zeros beyond its array, and writes nothing there, so nothing needs padding.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import _mosaic as mosaic
from pallas_kernels._mosaic import BY_COLUMN, BY_ROW, Ref, Refs
from pallas_kernels.dense_matmul.hopper_finish import finish
from pallas_kernels.dense_matmul.inputs import DenseInputs

_ROWS = 64
_MAX_BANDS = 112  # rows, over both parts
# For all stages, by their depth. Two blocks with shallow ones can share an SM.
_STAGE_BYTES = {128: 100_000, 256: 140_000}
_FEW_TOKENS = 32
_LONE_STAGE_BYTES = 200_000  # for more tokens, if no SM has a second block


@dataclass(frozen=True)
class _Plan:
    num_rows: int  # of tokens, in a stage
    band: int
    depth: int  # input channels in a stage
    num_stages: int


class _Scratch(NamedTuple):
    x: Ref
    weights: Ref
    gains: Ref  # None without a norm
    results: Ref  # holds the residual until then
    ready: Ref
    residual_ready: Ref


def is_faster(inputs: DenseInputs, num_sms: int) -> bool:
    """Than the kernel for many tokens, whose taller tiles would leave SMs idle."""
    num_tiles = pl.cdiv(len(inputs.x), _ROWS)
    return len(inputs.x) <= _FEW_TOKENS or num_tiles * len(inputs.weights) <= num_sms * _ROWS


@partial(jax.jit, static_argnames=("num_sms", "rounds"))
def multiply(inputs: DenseInputs, num_sms: int, rounds: bool = False) -> jax.Array:
    """If it `rounds` after each step, it has the bits of the kernel for many tokens."""
    x, norm, out_dtype = inputs.x, inputs.norm, jnp.dtype(inputs.out_dtype)
    weights = inputs.weights.reshape(2 if inputs.gating else 1, -1, x.shape[1])
    num_parts, out_size, in_size = weights.shape
    plan = _plan(len(x), num_parts, out_size, in_size, num_sms)
    num_stages, num_copies = plan.num_stages, num_parts + 1 + bool(norm)
    bias = None if inputs.bias is None else inputs.bias.reshape(num_parts, -1)
    residual = None if inputs.residual is None else inputs.residual.astype(out_dtype)
    return plgpu.kernel(
        partial(_kernel, plan, rounds),
        out_type=jax.ShapeDtypeStruct((len(x), out_size), out_dtype),
        scratch_types=_Scratch(
            x=mosaic.swizzled(x.dtype, (num_stages - 1) * plan.num_rows + _ROWS, plan.depth),
            weights=mosaic.swizzled(x.dtype, num_stages, num_parts, plan.band, plan.depth),
            gains=norm and plgpu.SMEM((num_stages, plan.depth), norm.weight.dtype),
            results=plgpu.SMEM((_ROWS, plan.band), out_dtype),
            ready=plgpu.Barrier(num_arrivals=num_copies, num_barriers=num_stages),
            residual_ready=plgpu.Barrier(),
        ),
        grid=(pl.cdiv(len(x), _ROWS) * pl.cdiv(out_size, plan.band),),
        grid_names=("band",),
        compiler_params=mosaic.OWN_BARRIERS,
        kernel_name="dense_matmul",
    )(replace(inputs, weights=weights, bias=bias, residual=residual))


def _plan(num_tokens: int, num_parts: int, out_size: int, in_size: int, num_sms: int) -> _Plan:
    own_sms = max(1, num_sms // pl.cdiv(num_tokens, _ROWS))  # of a tile
    num_blocks = own_sms * pl.cdiv(num_parts * out_size, own_sms * _MAX_BANDS)
    band, num_rows = 8 * pl.cdiv(out_size, 8 * num_blocks), min(max(8, num_tokens), _ROWS)
    # A step takes a fixed time at least, in which a narrow band must still bring enough bytes.
    depth = 256 if num_parts * band <= 40 and num_rows == 8 and in_size >= 256 else 128
    is_lone = num_tokens > _FEW_TOKENS and num_blocks == own_sms
    room = _LONE_STAGE_BYTES if is_lone else _STAGE_BYTES[depth]
    affordable = (room // (2 * depth) - _ROWS + num_rows) // (num_parts * band + num_rows)
    return _Plan(num_rows, band, depth, min(max(2, affordable), pl.cdiv(in_size, depth)))


def _kernel(plan: _Plan, rounds: bool, refs: Refs, out: Ref, *scratch_refs: Ref) -> None:
    """The weights and the bias have a first axis for their parts."""
    smem, (num_parts, out_size, in_size) = _Scratch(*scratch_refs), refs.weights.shape
    norm, bias, residual, gating = refs.norm, refs.bias, refs.residual, refs.gating
    num_steps, num_stages = pl.cdiv(in_size, plan.depth), plan.num_stages
    block, first_token, num_tiles = lax.axis_index("band"), None, pl.cdiv(out.shape[0], _ROWS)
    if num_tiles > 1:
        block, first_token = mosaic.div(block, num_tiles), mosaic.rem(block, num_tiles) * _ROWS
    # The last band may overlap its neighbour, and then writes the same values again.
    band = pl.ds(8 * jnp.minimum(block * (plan.band // 8), (out_size - plan.band) // 8), plan.band)
    # Pallas would check a static start against the array.
    tokens = pl.ds(0 * block if first_token is None else first_token, plan.num_rows)

    def fetch(step: jax.Array, stage: jax.Array) -> None:
        channels, barrier = pl.ds(step * plan.depth, plan.depth), smem.ready.at[stage]
        for part in range(num_parts):
            source = refs.weights.at[part, band, channels]
            plgpu.copy_gmem_to_smem(source, smem.weights.at[stage, part], barrier)
        rows = smem.x.at[pl.ds(stage * plan.num_rows, plan.num_rows)]
        plgpu.copy_gmem_to_smem(refs.x.at[tokens, channels], rows, barrier)
        if norm:
            plgpu.copy_gmem_to_smem(norm.weight.at[channels], smem.gains.at[stage], barrier)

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
                fetch(step + num_stages, stage)

            return squares

        squares = plgpu.layout_cast(jnp.zeros(_ROWS, jnp.float32), BY_ROW)
        squares = lax.fori_loop(0, num_steps, multiply_stage, squares)
        sums = [acc[...] for acc in accs]
        if norm:
            factor = lax.rsqrt(squares / in_size + norm.eps)
            sums = [each * mosaic.per_row(factor, each) for each in sums]
        return sums

    pl.loop(0, num_stages)(lambda step: fetch(step, step))
    results = smem.results.at[pl.ds(0, plan.num_rows)]
    if residual is not None:
        plgpu.copy_gmem_to_smem(residual.at[tokens, band], results, smem.residual_ready)
    shifts = [
        mosaic.load_untiled(bias.at[part, band], BY_COLUMN).astype(jnp.float32)
        for part in range(num_parts)
        if bias is not None
    ]
    sums = pl.run_scoped(accumulate, *[plgpu.ACC((_ROWS, plan.band), jnp.float32)] * num_parts)
    if rounds:
        y = finish(sums, shifts, gating, out.dtype).astype(jnp.float32)
    else:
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
