"""The dense matmul in plain JAX: the kernel's specification, and what larger batches run."""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.dense_matmul.inputs import Activation, DenseInputs


def multiply(inputs: DenseInputs) -> jax.Array:
    x, weights, dtype = inputs.x, inputs.weights, inputs.out_dtype
    # A GPU would otherwise round float32 operands to TF32.
    exact = lax.Precision.HIGHEST if weights.dtype == jnp.float32 else None
    x = inputs.norm(x) if inputs.norm else x
    if len(weights) == 1:  # XLA would copy `x` into float32 for cuBLAS
        y = jnp.sum(x.astype(jnp.float32) * weights[0], -1, keepdims=True).astype(dtype)
    else:
        y = jnp.einsum("...k,nk->...n", x, weights, precision=exact, preferred_element_type=dtype)
    return finish(y, inputs.bias, inputs.gating, inputs.residual)


def finish(
    y: jax.Array, bias: jax.Array | None, gating: Activation | None, residual: jax.Array | None
) -> jax.Array:
    """What follows the product."""
    y = y if bias is None else y + bias
    if gating:
        y = gating(*jnp.split(y.astype(jnp.float32), 2, axis=-1)).astype(y.dtype)
    return y if residual is None else residual + y
