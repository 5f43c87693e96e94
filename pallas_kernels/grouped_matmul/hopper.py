"""The grouped matmul in Mosaic GPU, for Hopper.

A block streams a band of one expert's weights past one tile of rows. The weights are the wgmma's
left operand, which must have 64 rows, so that the tile can have as few as 8.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import _mosaic as mosaic
from pallas_kernels._mosaic import Ref, Refs
from pallas_kernels.grouped_matmul.inputs import GroupedInputs

_BAND = 64
_DEPTH = 64  # input channels in a stage
_STAGE_BYTES = 96 * 1024  # for all stages, so that two blocks share an SM
_MAX_STAGES = 6


@jax.jit
def multiply(inputs: GroupedInputs[jax.Array]) -> jax.Array:
    x, tile_rows = inputs.x, inputs.tile_rows
    _, num_parts, out_size, in_size = inputs.weights.shape
    # With tall tiles the limit is how often the rows are read again, so bands are wider.
    band = min(out_size, 2 * _BAND) if num_parts == 1 and tile_rows >= 64 else _BAND
    affordable = _STAGE_BYTES // ((num_parts * band + tile_rows) * _DEPTH * 2)
    num_stages = max(2, min(affordable, _MAX_STAGES, in_size // _DEPTH))
    return plgpu.kernel(
        _kernel,
        out_type=jax.ShapeDtypeStruct((len(x), out_size), x.dtype),
        scratch_types=(
            mosaic.swizzled(x.dtype, num_stages, tile_rows, _DEPTH),
            mosaic.swizzled(x.dtype, num_stages, num_parts, band, _DEPTH),
            plgpu.Barrier(num_arrivals=num_parts + 1, num_barriers=num_stages),
        ),
        grid=(len(inputs.tile_experts), pl.cdiv(out_size, band)),
        grid_names=("tile", "band"),
        compiler_params=mosaic.FAST_MATH,
        kernel_name="grouped_matmul",
    )(inputs)


def _kernel(refs: Refs, out: Ref, x: Ref, weights: Ref, ready: Ref) -> None:
    num_experts, num_parts, out_size, in_size = refs.weights.shape
    (num_stages, tile_rows, _), band = x.shape, weights.shape[2]
    tile, num_steps = lax.axis_index("tile"), in_size // _DEPTH
    expert, rows = refs.tile_experts[tile], pl.ds(tile * tile_rows, tile_rows)
    # The last band may overlap its neighbour, and then writes the same values again.
    first_column = _BAND * jnp.minimum(
        lax.axis_index("band") * (band // _BAND), (out_size - band) // _BAND
    )
    columns = pl.ds(first_column, band)

    def fetch(step: jax.Array | int, stage: jax.Array | int) -> None:
        depth, barrier = pl.ds(step * _DEPTH, _DEPTH), ready.at[stage]
        for part in range(num_parts):
            source = refs.weights.at[expert, part, columns, depth]
            plgpu.copy_gmem_to_smem(source, weights.at[stage, part], barrier)
        plgpu.copy_gmem_to_smem(refs.x.at[rows, depth], x.at[stage], barrier)

    def accumulate(*accs: Ref) -> list[jax.Array]:
        @pl.loop(0, num_steps)
        def multiply_stage(step: jax.Array) -> None:
            stage = mosaic.rem(step, num_stages)
            plgpu.barrier_wait(ready.at[stage])
            for part, acc in enumerate(accs):
                plgpu.wgmma(acc, weights.at[stage, part], x.at[stage].transpose((1, 0)))
            plgpu.wgmma_wait(num_parts)  # the step before has now finished with its stage
            ahead = step - 1 + num_stages
            refill = partial(fetch, ahead, mosaic.rem(ahead, num_stages))
            pl.when((step > 0) & (ahead < num_steps))(refill)

        return [acc[...] for acc in accs]

    @pl.when(expert < num_experts)
    def compute_band() -> None:
        for step in range(min(num_stages, num_steps)):
            fetch(step, step)
        parts = pl.run_scoped(accumulate, *[plgpu.ACC((band, tile_rows), jnp.float32)] * num_parts)
        if refs.bias is not None:
            for part, acc in enumerate(parts):
                shift = mosaic.load_untiled(refs.bias.at[expert, part, columns], mosaic.BY_ROW)
                parts[part] = acc + mosaic.per_row(shift.astype(jnp.float32), acc)
        result = refs.activation(*parts) if refs.activation else parts[0]
        # The stages of `x` are free now, and have the shape of 64 columns of the output.
        for index in range(band // _BAND):
            mosaic.store_transposed(x.at[index], result[index * _BAND : (index + 1) * _BAND])
            plgpu.commit_smem()
            target = out.at[rows, pl.ds(first_column + index * _BAND, _BAND)]
            plgpu.copy_smem_to_gmem(x.at[index], target)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
