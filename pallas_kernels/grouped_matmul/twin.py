"""The grouped matmul in plain JAX: the kernel's specification, and what CPUs run."""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.grouped_matmul.inputs import GroupedInputs
from pallas_kernels.packed_matmul import Packed


@jax.jit
def multiply(inputs: GroupedInputs) -> jax.Array:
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
        parts = jnp.einsum(
            "rk,pnk->prn",
            tiles[tile],
            own.dequantize(x.dtype) if isinstance(own, Packed) else own,
            precision=lax.Precision.HIGHEST,
            preferred_element_type=jnp.float32,
        )
        if bias is not None:
            parts += bias[expert][:, None]
        return out.at[tile].set((activation(*parts) if activation else parts[0]).astype(x.dtype))

    out = jnp.zeros((*tiles.shape[:2], out_size), x.dtype)
    return lax.fori_loop(0, is_used.sum(), visit, out).reshape(-1, out_size)
