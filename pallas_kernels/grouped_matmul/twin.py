"""The grouped matmul in plain JAX: the kernel's specification, and what CPUs run."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.backend import Backend
from pallas_kernels.dense_matmul.ordered import ordered_dot
from pallas_kernels.grouped_matmul.inputs import GroupedInputs
from pallas_kernels.packed_matmul import Packed
from pallas_kernels.rounding import fence, rounded


@partial(jax.jit, static_argnames="backend")
def multiply(inputs: GroupedInputs, backend: Backend) -> jax.Array:
    x, weights, tile_experts = inputs.x, inputs.weights, inputs.tile_experts
    bias, activation = inputs.bias, inputs.activation
    num_experts, _, out_size, in_size = weights.shape
    tiles = x.reshape(len(tile_experts), -1, in_size)
    is_used = tile_experts < num_experts
    (used,) = jnp.nonzero(is_used, size=len(tiles))

    def visit(index: jax.Array, out: jax.Array) -> jax.Array:
        tile = used[index]
        expert = tile_experts[tile]
        own = weights[expert]
        rows = tiles[tile]
        own = own.dequantize(x.dtype) if isinstance(own, Packed) else own
        if backend.invariant:
            parts = ordered_dot(rows, rounded(own).reshape(-1, in_size))
            parts = parts.reshape(len(rows), -1, out_size).swapaxes(0, 1)
        else:
            exact, wide = lax.Precision.HIGHEST, jnp.float32
            parts = jnp.einsum(
                "rk,pnk->prn", rows, own, precision=exact, preferred_element_type=wide
            )
        if bias is not None:
            parts += bias[expert][:, None]
        result = activation(*parts) if activation else parts[0]
        return out.at[tile].set(fence(result, backend, x.dtype))

    out = jnp.zeros((*tiles.shape[:2], out_size), x.dtype)
    return lax.fori_loop(0, is_used.sum(), visit, out).reshape(-1, out_size)
