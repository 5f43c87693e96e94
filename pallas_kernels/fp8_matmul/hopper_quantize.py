"""Quantizes activations in Mosaic GPU. XLA would read them twice, and reorder bytes slowly."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import _inline as inline
from pallas_kernels import _mosaic as mosaic
from pallas_kernels._mosaic import Ref, Refs
from pallas_kernels.dense_matmul import Norm
from pallas_kernels.fp8_matmul import rows
from pallas_kernels.fp8_matmul.rows import GROUP, LARGEST, MIN_PEAK, Fp8Rows
from pallas_kernels.packed_matmul.words import RUN

ROWS = 64


@jax.jit
def quantize(x: jax.Array, norm: Norm | None = None) -> Fp8Rows:
    """A block takes one group of 64 rows. A norm's factor changes only the scales, afterwards."""
    shapes = rows.shapes(*x.shape)
    out, squares = plgpu.kernel(
        _kernel,
        out_type=(shapes, norm and shapes.scales),
        scratch_types=(
            mosaic.swizzled(x.dtype, ROWS, GROUP),
            mosaic.swizzled(jnp.uint16, ROWS, GROUP // 2),
            plgpu.Barrier(),
        ),
        grid=(pl.cdiv(len(x), ROWS), x.shape[1] // GROUP),
        grid_names=("rows", "group"),
        compiler_params=mosaic.OWN_BARRIERS,
        kernel_name="fp8_quantize",
    )(jnp.pad(x, ((0, -len(x) % 8), (0, 0))), norm)
    if not norm:
        return out
    return replace(out, scales=out.scales * lax.rsqrt(squares.sum(axis=0) / x.shape[1] + norm.eps))


def _kernel(
    x_ref: Ref, norm: Refs, out: Fp8Rows, squares: Ref, x: Ref, staging: Ref, ready: Ref
) -> None:
    tokens, group = pl.Slice(lax.axis_index("rows") * ROWS, ROWS), lax.axis_index("group")
    channels = pl.ds(group * GROUP, GROUP)
    plgpu.copy_gmem_to_smem(x_ref.at[tokens, channels], x, ready)
    gains = norm and mosaic.load_untiled(norm.weight.at[channels], mosaic.BY_COLUMN)
    plgpu.barrier_wait(ready)
    values = mosaic.load_tiled(x).astype(jnp.float32)
    if norm:
        mosaic.store_untiled(squares.at[group, tokens], (values * values).sum(axis=1))
        values *= mosaic.per_column(gains.astype(jnp.float32) + norm.offset, values)
    store_group(values, staging, out, tokens, group)
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def store_group(
    values: jax.Array, staging: Ref, out: Fp8Rows, tokens: pl.Slice, group: jax.Array
) -> None:
    """Quantizes `values [ROWS, GROUP]` in registers, and starts their copy out of `staging`."""
    peaks = jnp.maximum(jnp.abs(values).max(axis=1), MIN_PEAK)
    values *= mosaic.per_row(LARGEST / peaks, values)
    runs = [values[:, start : start + RUN] for start in range(0, GROUP, RUN)]
    staging[...] = jnp.concatenate(list(map(inline.as_e4m3, runs[::2], runs[1::2])), axis=1)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(staging, out.words.at[tokens, pl.ds(group * (GROUP // 2), GROUP // 2)])
    mosaic.store_untiled(out.scales.at[group, tokens], peaks * (1 / LARGEST))
