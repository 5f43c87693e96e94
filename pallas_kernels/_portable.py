"""What the portable kernels are made of, beside the copies and the `mma` in `_inline`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels._mosaic import MATRIX, Ref

MAX_SHARED_BYTES = 99 * 1024  # of a block on Ada and on the smaller Blackwells
MMA_ROWS, MMA_DEPTH = 64, 16
# The kernels place their own barriers, and reduce only within a warp.
PARAMS = plgpu.CompilerParams(
    approx_math=True,
    unsafe_no_auto_barriers=True,
    reduction_scratch_bytes=0,
    lowering_semantics=plgpu.LoweringSemantics.Lane,
)

_plgpu: Any = plgpu  # types are checked against the oldest JAX, which lacks `mma`
PANEL = 64  # channels that a swizzled row holds


def swizzled(dtype: DTypeLike, *shape: int, panel: int = PANEL) -> Any:
    """Shared memory for matrices, in panels of columns, and free of bank conflicts."""
    swizzle = plgpu.SwizzleTransform(panel * jnp.dtype(dtype).itemsize)
    return plgpu.SMEM(shape, dtype, transforms=(plgpu.TilingTransform((8, panel)), swizzle))


def zeros(*shape: int) -> jax.Array:
    return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), MATRIX)


def load_right(ref: Ref) -> jax.Array:
    return _plgpu.load(ref, layout=_plgpu.Layout.MMA_RHS(ref.dtype))
