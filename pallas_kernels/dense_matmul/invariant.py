"""The dense matmul for batch invariance, in which a value depends only on its two rows.

The product is rounded, and so is each step after it. A step thus gives the same bits inside a
matmul's kernel, and after an adapter or a quantized product.
"""

import jax
import jax.numpy as jnp

from pallas_kernels.backend import Backend
from pallas_kernels.dense_matmul.inputs import Activation, DenseInputs
from pallas_kernels.dense_matmul.ordered import ordered_dot
from pallas_kernels.rounding import rounded
from pallas_kernels.row_sums import NormInputs, rms_norm


def multiply(inputs: DenseInputs, backend: Backend) -> jax.Array:
    x, norm = inputs.x, inputs.norm
    x = rms_norm(NormInputs(x, norm.weight, norm.eps, norm.offset), backend) if norm else x
    y = ordered_dot(x, inputs.weights).astype(inputs.out_dtype)
    return finish(y, inputs.bias, inputs.gating, inputs.residual, backend)


def finish(
    y: jax.Array,
    bias: jax.Array | None,
    gating: Activation | None,
    residual: jax.Array | None,
    backend: Backend,
) -> jax.Array:
    y = rounded(y)
    if bias is not None:
        y = rounded(y + rounded(bias))
    if gating:
        y = rounded(gating(*jnp.split(y.astype(jnp.float32), 2, axis=-1)), y.dtype)
    return y if residual is None else rounded(rounded(residual) + y)
