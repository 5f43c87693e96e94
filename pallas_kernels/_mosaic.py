"""Small pieces that the Mosaic GPU kernels share."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

T = TypeVar("T")
Ref = Any
Refs = Any  # an operation's inputs, with a `Ref` for each array

MATRIX = plgpu.Layout.WGMMA
BY_ROW = MATRIX.reduce(1)
BY_COLUMN = MATRIX.reduce(0)
FAST_MATH = plgpu.CompilerParams(approx_math=True)
# Each `commit_smem` has a barrier. Pallas would add one for every copy, of which a stage has many.
OWN_BARRIERS = plgpu.CompilerParams(
    approx_math=True, unsafe_no_auto_barriers=True, lowering_semantics=plgpu.LoweringSemantics.Lane
)


def swizzled(dtype: DTypeLike, *shape: int) -> Any:
    """Shared memory for matrices, laid out for wgmma and free of bank conflicts."""
    tile = 8, 128 // jnp.dtype(dtype).itemsize
    transforms = (plgpu.TilingTransform(tile), plgpu.SwizzleTransform(128))
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def load_tiled(ref: Ref, layout: Any = MATRIX) -> jax.Array:
    return plgpu.load(ref, layout=layout)


def load_untiled(ref: Ref, layout: Any = MATRIX) -> jax.Array:
    return plgpu.load(ref, layout=layout, optimized=False)


def store_untiled(ref: Ref, value: jax.Array) -> None:
    # For a plain store, JAX 0.12 searches without end for a layout free of bank conflicts.
    if store := getattr(plgpu, "store", None):
        store(ref, value, optimized=False)
    else:
        ref[...] = value


def load_transposed(ref: Ref) -> jax.Array:
    loaded = plgpu.load(ref.transpose((1, 0)), layout=plgpu.Layout.WGMMA_TRANSPOSED)
    return plgpu.layout_cast(loaded, MATRIX)


def store_transposed(ref: Ref, value: jax.Array) -> None:
    rounded = plgpu.layout_cast(value.astype(ref.dtype), MATRIX)
    ref.transpose((1, 0))[...] = plgpu.layout_cast(rounded, plgpu.Layout.WGMMA_TRANSPOSED)


def product(left: Ref | jax.Array, right: Ref) -> jax.Array:
    """`left @ right` in float32. `right` is in shared memory, and `left` may be."""

    def multiply(acc: Ref) -> jax.Array:
        plgpu.wgmma(acc, left, right)
        return acc[...]

    return pl.run_scoped(multiply, plgpu.ACC((left.shape[0], right.shape[1]), jnp.float32))


def add_product(acc: jax.Array, left: jax.Array, right: Ref) -> jax.Array:
    return pl.run_state(lambda acc_ref: plgpu.wgmma(acc_ref, left, right))(plgpu.ACC.init(acc))


def with_accumulators(work: Callable[..., T], count: int, num_rows: int, num_columns: int) -> T:
    """Calls `work` with so many float32 accumulators, which start at zero."""
    return pl.run_scoped(work, *[plgpu.ACC((num_rows, num_columns), jnp.float32)] * count)


def start_product(acc: Ref, left: jax.Array, right: Ref) -> None:
    """Adds `left @ right` to `acc` without waiting."""
    plgpu.wgmma(acc, left, right)


def add_splits(sums: jax.Array) -> jax.Array:
    """Over the first axis, after a kernel. Unlike a reduction, it fuses with whatever reads it."""
    first, *others = sums
    return sum(others, first)


def keep_rows(ref: Ref, start: jax.Array | int, stop: jax.Array) -> None:
    """Zeroes the other rows, since a zero weight does not cancel a NaN."""

    @pl.when((start > 0) | (stop < ref.shape[0]))
    def _() -> None:
        loaded, row = load_tiled(ref), iota(ref.shape, 0)
        ref[...] = jnp.where((start <= row) & (row < stop), loaded, jnp.zeros_like(loaded))
        plgpu.commit_smem()


def select(condition: jax.Array, chosen: jax.Array, other: jax.Array | float) -> jax.Array:
    """`jnp.where` for a scalar condition, which Mosaic does not broadcast by itself."""
    return jnp.where(jnp.broadcast_to(condition, chosen.shape), chosen, other)


def iota(shape: tuple[int, ...], axis: int) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=MATRIX)


def per_row(x: jax.Array, like: jax.Array) -> jax.Array:
    return lax.broadcast_in_dim(x, like.shape, [0])


def per_column(x: jax.Array, like: jax.Array) -> jax.Array:
    return lax.broadcast_in_dim(x, like.shape, [1])


def div(x: jax.Array, divisor: int) -> jax.Array:
    """For `x >= 0`, without the corrections that `//` makes for negative numbers."""
    return lax.div(x, jnp.int32(divisor))


def rem(x: jax.Array, divisor: int) -> jax.Array:
    return lax.rem(x, jnp.int32(divisor))
