"""The packed matmul in Mosaic GPU, for GPUs without `wgmma`: dense, or with experts.

As on Hopper, a block unpacks bands of 64 rows into the left operand, and a dense matrix's columns
are split among blocks too.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels import _inline as inline
from pallas_kernels import _mosaic as mosaic
from pallas_kernels import _portable as portable
from pallas_kernels import _portable_matmul as matmul
from pallas_kernels._mosaic import Ref, Refs
from pallas_kernels._portable import PANEL
from pallas_kernels.grouped_matmul.inputs import GroupedInputs
from pallas_kernels.packed_matmul import _shared as shared
from pallas_kernels.packed_matmul import registers
from pallas_kernels.packed_matmul.inputs import PackedInputs
from pallas_kernels.packed_matmul.packed import ROW_MULTIPLE as BAND
from pallas_kernels.packed_matmul.packed import Packed

_BLOCKS_PER_SM, _MAX_SPLITS, _MIN_SPLIT_COLUMNS = 4, 8, 512


@partial(jax.jit, static_argnames=("num_sms", "may_split"))
def multiply(inputs: PackedInputs, num_sms: int, may_split: bool) -> jax.Array:
    x, weights, out_dtype = inputs.x, inputs.weights[None, None], jnp.dtype(inputs.out_dtype)
    tile_rows = shared.count_tile_rows(len(x))
    num_blocks = pl.cdiv(len(x), tile_rows) * pl.cdiv(weights.shape[2], BAND)
    most = min(_MAX_SPLITS, weights.encoding.width // _MIN_SPLIT_COLUMNS) if may_split else 1
    num_splits = max(1, min(most, _BLOCKS_PER_SM * num_sms // num_blocks))
    sum_dtype = out_dtype if num_splits == 1 else jnp.float32
    sums = _launch(GroupedInputs(x, weights, None, None), sum_dtype, tile_rows, num_splits)
    return mosaic.add_splits(sums[:, 0, : len(x)]).astype(out_dtype)


@partial(jax.jit, static_argnames=("num_sms", "may_split"))
def multiply_grouped(inputs: GroupedInputs[Packed], num_sms: int, may_split: bool) -> jax.Array:
    x, (_, _, out_size, in_size) = inputs.x, inputs.weights.shape
    # One token's small experts would leave most SMs idle.
    num_blocks = len(inputs.tile_experts) * pl.cdiv(out_size, BAND)
    num_splits = min(in_size // _MIN_SPLIT_COLUMNS, 2 * num_sms // num_blocks)
    if num_splits < 2 or not may_split:
        return _launch(inputs, x.dtype, inputs.tile_rows, 1)[0, 0]
    plain = replace(inputs, bias=None, activation=None)
    parts = mosaic.add_splits(_launch(plain, jnp.float32, inputs.tile_rows, num_splits))
    if inputs.bias is not None:
        bias = jnp.take(inputs.bias, inputs.tile_experts, axis=0, mode="clip")
        parts += bias.swapaxes(0, 1).repeat(inputs.tile_rows, axis=1)
    return (inputs.activation(*parts) if inputs.activation else parts[0]).astype(x.dtype)


def _launch(
    inputs: GroupedInputs[Packed], out_dtype: DTypeLike, tile_rows: int, num_splits: int
) -> jax.Array:
    """Gives `[split, part, row, out]`, in whole tiles. An activation leaves one part."""
    x, weights = inputs.x, inputs.weights
    (_, num_parts, out_size, in_size), encoding = weights.shape, weights.encoding
    x = jnp.pad(x.astype(jnp.bfloat16), ((0, 0), (0, -in_size % PANEL)))
    is_four_bits = 4 * weights.words.shape[-1] == encoding.width
    # A row of a stage is then a whole cache line, where the tokens leave room for it.
    depth = 256 if is_four_bits and tile_rows <= 16 and encoding.width % 256 == 0 else 128
    num_bands = matmul.count_bands(tile_rows, num_parts, out_size)

    def scratch(num_stages: int) -> tuple[Ref, dict[str, Ref]]:
        buffers = shared.weight_buffers(weights, num_stages, num_parts * num_bands, depth)
        return portable.swizzled(x.dtype, num_stages, tile_rows, depth), buffers

    x_stage, buffers = scratch(1)
    stage_bytes = sum(math.prod(b.shape) * b.dtype.itemsize for b in (x_stage, *buffers.values()))
    num_tiles = pl.cdiv(len(x), tile_rows)
    shape = num_splits, 1 if inputs.activation else num_parts, num_tiles * tile_rows, out_size
    return plgpu.kernel(
        _kernel,
        out_type=jax.ShapeDtypeStruct(shape, out_dtype),
        scratch_types=scratch(matmul.count_stages(stage_bytes, num_blocks=2)),
        grid=(num_splits, pl.cdiv(out_size, num_bands * BAND), num_tiles),
        grid_names=("split", "band", "tile"),
        compiler_params=portable.PARAMS,
        kernel_name="portable_packed_matmul",
    )(replace(inputs, x=x))


def _kernel(refs: Refs, out: Ref, x: Ref, buffers: dict[str, Ref]) -> None:
    x_ref, weights, tile_experts = refs.x, refs.weights, refs.tile_experts
    (num_experts, num_parts, out_size, _), encoding = weights.shape, weights.encoding
    (_, tile_rows, depth), tile, split = x.shape, lax.axis_index("tile"), lax.axis_index("split")
    expert, first_token = 0 if tile_experts is None else tile_experts[tile], tile * tile_rows
    first_step, end = (
        mosaic.div(n * (encoding.width // depth), out.shape[0]) for n in (split, split + 1)
    )
    bands = matmul.own_bands(buffers["words"].shape[1] // num_parts, out_size)
    lanes = [(expert, part, rows) for rows in bands for part in range(num_parts)]

    def fetch(step: jax.Array, stage: jax.Array) -> None:
        for lane, at in enumerate(lanes):
            for source, buffer, panel in shared.weight_sources(weights, buffers, at, step, depth):
                inline.start_copy(source, buffer.at[stage, lane], panel=panel)
        count = x_ref.shape[0] - first_token
        inline.start_copy(x_ref, x.at[stage], first_token, count, column=step * depth)

    def operands(stage: jax.Array, lane: int) -> Iterator[jax.Array]:
        own = {name: buffer.at[stage, lane] for name, buffer in buffers.items()}
        return registers.operands(Packed(encoding, **own), depth)

    @pl.when(expert < num_experts)
    def compute() -> None:
        sums = matmul.stream_products(x, first_step, end, len(lanes), fetch, operands)
        sums = [shared.finisher(refs, *lane)(acc) for acc, lane in zip(sums, lanes, strict=True)]
        for part in range(out.shape[1]):
            target = out.at[split, part, pl.ds(first_token, tile_rows)]
            matmul.store_bands(target, bands, sums[part :: out.shape[1]], refs.activation)
