"""Copies each token to its rows in Mosaic GPU. XLA's gather takes three times as long."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import _mosaic as mosaic
from pallas_kernels._mosaic import Ref

_THREADS, _MAX_VECTOR = 128, 8


def takes(x: jax.Array) -> bool:
    return x.shape[1] >= _THREADS and x.shape[1] % _MAX_VECTOR == 0 and x.dtype.itemsize == 2


@partial(jax.jit, static_argnames="num_rows")
def spread(x: jax.Array, rows: jax.Array, num_rows: int) -> jax.Array:
    """A block takes some channels of one token. Spare rows are left as they were found."""
    size = x.shape[1]
    vector = min(_MAX_VECTOR, 1 << (size // _THREADS).bit_length() - 1)
    layout = plgpu.Layout.WG_STRIDED((_THREADS * vector,), vec_size=vector)

    def kernel(x: Ref, rows: Ref, out: Ref) -> None:
        # The last block may overlap its neighbour, and then writes the same values again.
        first = jnp.minimum(lax.axis_index("channels") * _THREADS, size // vector - _THREADS)
        token, channels = lax.axis_index("token"), pl.ds(first * vector, _THREADS * vector)
        values = mosaic.load_untiled(x.at[token, channels], layout)
        for row in [rows[token, choice] for choice in range(rows.shape[1])]:
            out[jnp.minimum(row, num_rows - 1), channels] = values

    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((num_rows, size), x.dtype),
        grid=(len(rows), pl.cdiv(size, _THREADS * vector)),
        grid_names=("token", "channels"),
        compiler_params=mosaic.OWN_BARRIERS,
        kernel_name="spread_tokens",
    )(x, rows)
