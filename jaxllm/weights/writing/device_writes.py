"""The programs that write a logical tensor into a layout's array, and read it back."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxllm.layers.quantized.formats import QuantTensor
from jaxllm.layers.rearranged import Arrangement

_Spec = jax.ShapeDtypeStruct


def zeros(spec: _Spec) -> jax.Array:
    return jnp.zeros(spec.shape, spec.dtype)


def equal(first: jax.Array, second: jax.Array) -> jax.Array:
    return jnp.array_equal(first, second, equal_nan=True)[None]


def write_rows(
    arrangement: Arrangement | None, target: jax.Array, values: jax.Array, position: jax.Array
) -> jax.Array:
    rows = values.astype(target.dtype)
    if not rows.ndim:
        return rows
    if arrangement is None:
        return lax.dynamic_update_slice_in_dim(target, rows, position[0], axis=0)
    # An arrangement may move the first axis, but does not divide it.
    longer = jax.eval_shape(arrangement, _Spec((len(rows) + 1, *rows.shape[1:]), rows.dtype))
    rows = arrangement(rows)
    [axis] = np.flatnonzero(np.not_equal(longer.shape, rows.shape))
    return lax.dynamic_update_slice_in_dim(target, rows, position[0], int(axis))


def write_piece(
    part: int,
    arrangement: Arrangement | None,
    target: jax.Array,
    values: jax.Array,
    position: jax.Array,
) -> jax.Array:
    """Without an arrangement, `target` is `[expert, part, out, in]` already."""
    (expert, first_row), rows = position, values.astype(target.dtype)[None, None]
    if arrangement is None:
        return lax.dynamic_update_slice(target, rows, (expert, part, first_row, 0))
    own = lax.dynamic_slice_in_dim(target, expert, 1)
    parts = lax.dynamic_update_slice(arrangement(own), rows, (0, part, first_row, 0))
    return lax.dynamic_update_slice_in_dim(target, _undo(arrangement, own, parts), expert, axis=0)


def read_rows(
    first_row: int, spec: _Spec, arrangement: Arrangement | None, array: jax.Array
) -> jax.Array:
    if arrangement:
        return jnp.copy(_undo(arrangement, spec, array))
    return jnp.copy(array[first_row : first_row + spec.shape[0]] if spec.shape else array)


def write_packed(
    field: QuantTensor,
    part: int | None,
    target: jax.Array,
    values: jax.Array,
    position: jax.Array,
    order: jax.Array | None = None,
) -> jax.Array:
    """`part` is given for one expert's tensor."""
    values, start = field.to_device(values, order), list[Any]([0] * target.ndim)
    if part is None:
        start[0 if field.stacking else field.row_axis] = position[0]
    else:
        values = values[None, None]
        start[:2] = position[0], part
        start[field.row_axis] = position[1]
    return lax.dynamic_update_slice(target, values, start)


def read_packed(
    first_row: int, field: QuantTensor, array: jax.Array, order: jax.Array | None = None
) -> jax.Array:
    if not field.stacking and field.role != "order":
        rows = first_row, first_row + field.num_rows
        array = lax.slice_in_dim(array, *rows, axis=array.ndim + field.row_axis)
    return jnp.copy(field.from_device(array, order))


def write_if_own(
    write: Callable[..., jax.Array], target: jax.Array, values: jax.Array, position: jax.Array
) -> jax.Array:
    """For one expert's tensor, where devices have different experts. The others get expert -1."""
    (expert, first_row), index = position, jnp.maximum(position[0], 0)
    old = lax.dynamic_slice_in_dim(target, index, 1)
    new = write(old, values, jnp.stack([0, first_row]))
    return lax.dynamic_update_slice_in_dim(target, jnp.where(expert < 0, old, new), index, axis=0)


def _undo(arrangement: Arrangement, original: Any, arranged: jax.Array) -> jax.Array:
    """A permutation's transpose is its inverse."""
    return jax.linear_transpose(arrangement, original)(arranged)[0]
