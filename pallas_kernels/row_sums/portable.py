"""The norm in Mosaic GPU, for any GPU. A block holds one row in its registers."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import _mosaic as mosaic
from pallas_kernels._mosaic import Ref, Refs
from pallas_kernels.row_sums.inputs import NormInputs

_THREADS, _MAX_VECTOR_BYTES = 128, 16
_PARAMS = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane)


@jax.jit
def normalize(inputs: NormInputs) -> jax.Array:
    rows = inputs.x.reshape(-1, inputs.x.shape[-1])
    return plgpu.kernel(
        _kernel,
        out_type=jax.ShapeDtypeStruct(rows.shape, inputs.out_dtype),
        grid=(len(rows),),
        grid_names=("row",),
        compiler_params=_PARAMS,
        kernel_name="rms_norm",
    )(replace(inputs, x=rows)).reshape(inputs.x.shape)


def _kernel(refs: Refs, out: Ref) -> None:
    row, size = lax.axis_index("row"), refs.x.shape[1]
    # It follows from `x` alone, so that the sum is the same for any result.
    vector = min(
        _MAX_VECTOR_BYTES // refs.x.dtype.itemsize, 1 << (size // _THREADS).bit_length() - 1
    )
    width = _THREADS * vector
    layout = plgpu.Layout.WG_STRIDED((width,), vec_size=vector)
    # The last run may overlap its neighbour, and then writes the same values again.
    runs = [pl.ds(min(start, size - width), width) for start in range(0, size, width)]
    values = [mosaic.load_untiled(refs.x.at[row, run], layout) for run in runs]
    weights = [
        None if refs.weight is None else mosaic.load_untiled(refs.weight.at[run], layout)
        for run in runs
    ]
    *squares, last = (x.astype(jnp.float32) * x.astype(jnp.float32) for x in values)
    if overlap := -size % width:
        is_new = plgpu.broadcasted_iota(jnp.int32, (width,), 0, layout=layout) >= overlap
        last = jnp.where(is_new, last, 0.0)
    factor = lax.rsqrt(sum(squares, last).sum() + size * refs.eps) * size**0.5
    for run, x, weight in zip(runs, values, weights, strict=True):
        normed = x.astype(jnp.float32) * factor
        if weight is not None:
            normed *= weight.astype(jnp.float32) + refs.offset
        mosaic.store_untiled(out.at[row, run], normed.astype(out.dtype))
