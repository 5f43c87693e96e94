"""A matmul in which each tile of rows has its own expert. Only those experts are read.

groups = group_by_expert(expert_ids, num_experts, backend)
rows = spread(x, groups, backend)
y = grouped_matmul(GroupedInputs(rows, weights, None, groups.tile_experts), backend)
groups.combine(y, shares, backend)  # [token, out]
"""

import jax
import jax.numpy as jnp

from pallas_kernels import packed_matmul
from pallas_kernels.backend import MOSAIC_CHANNEL_MULTIPLE, Backend
from pallas_kernels.grouped_matmul import twin
from pallas_kernels.grouped_matmul.groups import Groups, group_by_expert
from pallas_kernels.grouped_matmul.inputs import GroupedInputs
from pallas_kernels.packed_matmul import Packed

__all__ = [
    "GroupedInputs",
    "Groups",
    "group_by_expert",
    "grouped_matmul",
    "kernel_obstacle",
    "spread",
]

_MAX_PORTABLE_TILES = 128  # more keep every SM of the kernel for many tokens busy


def kernel_obstacle(in_size: int, out_size: int) -> str | None:
    """Why the kernel cannot take these sizes, if it cannot."""
    if in_size % MOSAIC_CHANNEL_MULTIPLE or out_size % MOSAIC_CHANNEL_MULTIPLE:
        return f"no kernel takes experts of {out_size} x {in_size}"
    return None


def spread(x: jax.Array, groups: Groups, backend: Backend) -> jax.Array:
    """`[token, size]` to `[row, size]`, undefined in spare rows."""
    if groups.tiles_are_alike:
        tile = jnp.pad(x, ((0, groups.tile_rows - len(x)), (0, 0)))
        return jnp.tile(tile, (len(groups.tile_experts), 1))
    if backend.mosaic and not backend.portable:
        from pallas_kernels.grouped_matmul import hopper_spread

        if hopper_spread.takes(x):
            return hopper_spread.spread(x, groups.rows, len(groups.tokens))
    return jnp.take(x, groups.tokens, axis=0, mode="clip")


def grouped_matmul(inputs: GroupedInputs, backend: Backend) -> jax.Array:
    """`[row, out]`, undefined in unused tiles."""
    x, weights, is_packed = inputs.x, inputs.weights, isinstance(inputs.weights, Packed)
    has_kernel = backend.has_kernel("packed_matmul" if is_packed else "grouped_matmul")
    if not has_kernel or kernel_obstacle(weights.shape[3], weights.shape[2]):
        return twin.multiply(inputs, backend)
    # Imported late: the modules need a newer JAX than the twin does.
    from pallas_kernels.grouped_matmul import hopper, portable
    from pallas_kernels.packed_matmul import hopper_prefill as packed_hopper
    from pallas_kernels.packed_matmul import portable as packed_portable

    if is_packed:
        is_short = inputs.tile_rows <= packed_matmul.MAX_PORTABLE_TILE
        is_small = is_short and len(inputs.tile_experts) <= _MAX_PORTABLE_TILES
        if backend.portable or (is_small and not backend.invariant):
            return packed_portable.multiply_grouped(inputs, backend.num_sms, not backend.invariant)
        return packed_hopper.multiply_grouped(inputs, backend.num_sms)
    if x.dtype != weights.dtype or x.dtype.itemsize != 2:
        raise ValueError(f"need one 16-bit dtype, got {x.dtype} rows and {weights.dtype} weights")
    return (portable if backend.portable else hopper).multiply(inputs)
