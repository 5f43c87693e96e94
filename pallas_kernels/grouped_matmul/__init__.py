"""A matmul in which each tile of rows has its own expert. Only those experts are read.

groups = group_by_expert(expert_ids, num_experts, backend)
y = grouped_matmul(GroupedInputs(groups.spread(x), weights, None, groups.tile_experts), backend)
y[groups.rows]  # [token, choice, out]
"""

import jax

from pallas_kernels import packed_matmul
from pallas_kernels.backend import MOSAIC_CHANNEL_MULTIPLE, Backend
from pallas_kernels.grouped_matmul import twin
from pallas_kernels.grouped_matmul.groups import Groups, group_by_expert
from pallas_kernels.grouped_matmul.inputs import GroupedInputs
from pallas_kernels.packed_matmul import Packed

__all__ = ["GroupedInputs", "Groups", "group_by_expert", "grouped_matmul", "kernel_obstacle"]


def kernel_obstacle(in_size: int, out_size: int) -> str | None:
    """Why the kernel cannot take these sizes, if it cannot."""
    if in_size % MOSAIC_CHANNEL_MULTIPLE or out_size % MOSAIC_CHANNEL_MULTIPLE:
        return f"no kernel takes experts of {out_size} x {in_size}"
    return None


def grouped_matmul(inputs: GroupedInputs, backend: Backend) -> jax.Array:
    """`[row, out]`, undefined in unused tiles."""
    x, weights, is_packed = inputs.x, inputs.weights, isinstance(inputs.weights, Packed)
    has_kernel = backend.has_kernel("packed_matmul" if is_packed else "grouped_matmul")
    if not has_kernel or kernel_obstacle(weights.shape[3], weights.shape[2]):
        return twin.multiply(inputs)
    # Imported late: the modules need a newer JAX than the twin does.
    from pallas_kernels.grouped_matmul import hopper, portable
    from pallas_kernels.packed_matmul import hopper as packed_hopper
    from pallas_kernels.packed_matmul import portable as packed_portable

    if is_packed:
        is_portable = backend.portable or inputs.tile_rows <= packed_matmul.MAX_PORTABLE_TILE
        return (packed_portable if is_portable else packed_hopper).multiply_grouped(inputs)
    if x.dtype != weights.dtype or x.dtype.itemsize != 2:
        raise ValueError(f"need one 16-bit dtype, got {x.dtype} rows and {weights.dtype} weights")
    return (portable if backend.portable else hopper).multiply(inputs)
