"""The grouped matmul in Mosaic GPU, for GPUs without `wgmma`.

As on Hopper, a block streams bands of one expert's weights past one tile of rows, and the weights
are the left operand.
"""

from collections.abc import Iterator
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
from pallas_kernels._portable import MMA_DEPTH, PANEL
from pallas_kernels._portable import MMA_ROWS as BAND
from pallas_kernels.grouped_matmul.inputs import GroupedInputs


@partial(jax.jit, static_argnames="out_dtype")
def multiply(inputs: GroupedInputs[jax.Array], out_dtype: DTypeLike | None = None) -> jax.Array:
    x, tile_rows, (_, num_parts, out_size, _) = inputs.x, inputs.tile_rows, inputs.weights.shape
    num_bands = matmul.count_bands(tile_rows, num_parts, out_size)
    stage_bytes = 2 * PANEL * (num_bands * num_parts * BAND + tile_rows)
    num_stages = matmul.count_stages(stage_bytes, num_blocks=1)
    return plgpu.kernel(
        _kernel,
        out_type=jax.ShapeDtypeStruct((len(x), out_size), out_dtype or x.dtype),
        scratch_types=(
            portable.swizzled(x.dtype, num_stages, tile_rows, PANEL),
            portable.swizzled(x.dtype, num_stages, num_bands * num_parts, BAND, PANEL),
        ),
        grid=(len(inputs.tile_experts), pl.cdiv(out_size, num_bands * BAND)),
        grid_names=("tile", "band"),
        compiler_params=portable.PARAMS,
        kernel_name="portable_grouped_matmul",
    )(inputs)


def _kernel(refs: Refs, out: Ref, x: Ref, weights: Ref) -> None:
    num_experts, num_parts, out_size, in_size = refs.weights.shape
    tile, tile_rows = lax.axis_index("tile"), x.shape[1]
    expert, tokens = refs.tile_experts[tile], pl.ds(tile * tile_rows, tile_rows)
    bands = matmul.own_bands(weights.shape[1] // num_parts, out_size)
    lanes = [(expert, part, rows) for rows in bands for part in range(num_parts)]

    def fetch(step: jax.Array, stage: jax.Array) -> None:
        columns = pl.ds(step * PANEL, PANEL)
        for lane, index in enumerate(lanes):
            inline.start_copy(refs.weights.at[(*index, columns)], weights.at[stage, lane])
        inline.start_copy(refs.x.at[tokens, columns], x.at[stage])

    def operands(stage: jax.Array, lane: int) -> Iterator[jax.Array]:
        panel = mosaic.load_tiled(weights.at[stage, lane])
        return (panel[:, start : start + MMA_DEPTH] for start in range(0, PANEL, MMA_DEPTH))

    @pl.when(expert < num_experts)
    def compute() -> None:
        sums = matmul.stream_products(x, 0, in_size // PANEL, len(lanes), fetch, operands)
        if refs.bias is not None:
            for lane, index in enumerate(lanes):
                shift = mosaic.load_untiled(refs.bias.at[index], mosaic.BY_ROW).astype(jnp.float32)
                sums[lane] += mosaic.per_row(shift, sums[lane])
        matmul.store_bands(out.at[tokens], bands, sums, refs.activation)
