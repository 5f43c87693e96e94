"""The steps after an invariant product, in Mosaic GPU for Hopper.

XLA's exponential differs from a kernel's in its last bits. A product that another kernel or an
adapter made is therefore gated by a kernel too.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels import _mosaic as mosaic
from pallas_kernels._mosaic import Ref
from pallas_kernels.dense_matmul.inputs import Activation

_THREADS, _MAX_VECTOR = 128, 8


def finish(
    sums: list[jax.Array], shifts: list[jax.Array], gating: Activation | None, dtype: DTypeLike
) -> jax.Array:
    """Inside a kernel, for each part's sums and bias. It rounds after each step."""
    parts = [each.astype(dtype) for each in sums]
    for part, shift in enumerate(shifts):
        wide = parts[part].astype(jnp.float32)
        parts[part] = (wide + mosaic.per_column(shift.astype(jnp.float32), wide)).astype(dtype)
    return gating(*(x.astype(jnp.float32) for x in parts)).astype(dtype) if gating else parts[0]


@partial(jax.jit, static_argnames="gating")
def gate(y: jax.Array, gating: Activation) -> jax.Array:
    """Of the two halves of `y`'s last axis."""
    size = y.shape[-1] // 2
    halves = jnp.pad(y.reshape(-1, 2, size), ((0, 0), (0, 0), (0, -size % _THREADS)))
    num_tokens, _, padded = halves.shape
    width = math.gcd(padded, _THREADS * _MAX_VECTOR)

    def kernel(halves: Ref, out: Ref) -> None:
        block, num_runs = lax.axis_index("run"), padded // width
        token, run = mosaic.div(block, num_runs), pl.ds(mosaic.rem(block, num_runs) * width, width)
        layout = plgpu.Layout.WG_STRIDED((width,), vec_size=width // _THREADS)
        parts = [mosaic.load_untiled(halves.at[token, part, run], layout) for part in range(2)]
        mosaic.store_untiled(out.at[token, run], finish(parts, [], gating, y.dtype))

    gated = plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((num_tokens, padded), y.dtype),
        grid=(num_tokens * padded // width,),
        grid_names=("run",),
        compiler_params=mosaic.OWN_BARRIERS,
        kernel_name="gating",
    )(halves)
    return gated[:, :size].reshape(*y.shape[:-1], size)
