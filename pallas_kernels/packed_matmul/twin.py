"""The packed matmul in plain JAX: the kernel's specification. CPUs and long prompts run it."""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.dense_matmul.ordered import ordered_dot
from pallas_kernels.packed_matmul.inputs import PackedInputs
from pallas_kernels.rounding import rounded

MAX_DEQUANTIZED = 2**28  # values at once


def multiply(inputs: PackedInputs, invariant: bool) -> jax.Array:
    x, weights, out_dtype = inputs.x, inputs.weights, inputs.out_dtype
    num_rows, in_size = weights.shape
    band, results = max(1, MAX_DEQUANTIZED // in_size), list[jax.Array]()
    for start in range(0, num_rows, band):
        # Or XLA could dequantize many matrices ahead of their inputs, and hold them all.
        x, weights, results = lax.optimization_barrier((x, weights, results))
        rows = jnp.arange(start, min(start + band, num_rows))
        matrix = (weights.take_rows(rows) if band < num_rows else weights).dequantize(x.dtype)
        if invariant:
            y = rounded(ordered_dot(x, rounded(matrix)), out_dtype)
        else:
            exact = lax.Precision.HIGHEST if x.dtype == jnp.float32 else None
            y = jnp.matmul(x, matrix.T, precision=exact, preferred_element_type=out_dtype)
        results.append(y)
    return jnp.concatenate(results, axis=-1)
