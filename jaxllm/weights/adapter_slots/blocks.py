"""An adapter's matrices for a run of alike matmuls, padded to shapes that never vary.

A program has fixed shapes, and an adapter has any ranks, dtypes and targets. NumPy pads the host's
arrays. A device's are copied end to end as bytes, and one program then finds them by a table.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxllm.files.adapters.adapter import LowRank
from jaxllm.layers.embedding import LOOK_UP
from jaxllm.weights.adapter_slots.layout import Form

Matrices = Sequence[Sequence[LowRank | None]]  # by site and part

_DTYPES = tuple(map(np.dtype, (jnp.bfloat16, np.float16, np.float32)))
_FLOAT16, _FLOAT32 = 1, 2
_Spec = jax.ShapeDtypeStruct


class Block(NamedTuple):
    """Each array is whole, and there is one for each part. Absent matrices are zeros."""

    a: tuple[Any, ...]  # [site, expert, rank, in]
    b: tuple[Any, ...]  # [site, expert, out, rank], times the scale
    magnitudes: tuple[Any, ...]  # [site, expert, out]


class Table(NamedTuple):
    """Where the arrays lie among 16-bit words. A last axis of 3 is for `Block`'s fields."""

    starts: Any  # [site, part, 3]
    dtypes: Any  # [site, part, 3], as indices into `_DTYPES`
    ranks: Any  # [site, part, 3]; 0 if it is absent, and 1 for a magnitude
    is_transposed: Any  # [site, part]
    scales: Any  # [site, part]


def block_shapes(form: Form, size: int) -> Block:
    shapes, rank = [part.whole_shape for part in form.parts], form.rank
    return Block(
        tuple(_Spec((size, e, rank, columns), form.dtype) for e, _, columns in shapes),
        tuple(_Spec((size, e, rows, rank), form.dtype) for e, rows, _ in shapes),
        tuple(_Spec((size, e, rows), np.float32) for e, rows, _ in shapes),
    )


def words_shape(form: Form, size: int) -> _Spec:
    return _Spec((2 * size * form.values_per_site,), np.uint16)


def empty_table(form: Form, size: int) -> Table:
    shape = size, len(form.parts)
    starts, dtypes, ranks = np.zeros((3, *shape, 3), np.int32)
    return Table(starts, dtypes, ranks, np.zeros(shape, bool), np.zeros(shape, np.float32))


def pad_on_host(form: Form, matrices: Matrices) -> Block:
    block = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), block_shapes(form, len(matrices)))
    for site, part, matrix in _present(form, matrices):
        a, b, scale, magnitude, _ = matrix.upright()
        block.a[part][site, :, : matrix.rank] = a
        with np.errstate(over="ignore"):
            block.b[part][site, ..., : matrix.rank] = b.astype(np.float32) * np.float32(scale)
        if magnitude is not None:
            block.magnitudes[part][site] = magnitude
    return block


def list_arrays(form: Form, matrices: Matrices) -> tuple[list[Any], Table]:
    """The arrays to copy end to end, and the table that then finds them."""
    arrays, start, table = [], 0, empty_table(form, len(matrices))
    for site, part, matrix in _present(form, matrices):
        table.is_transposed[site, part] = matrix.is_transposed
        table.scales[site, part] = matrix.scale
        table.ranks[site, part] = (rank := matrix.rank), rank, matrix.magnitude is not None
        for index, array in enumerate(matrix.arrays):
            table.starts[site, part, index] = start
            table.dtypes[site, part, index] = _DTYPES.index(array.dtype)
            start += array.nbytes // 2
            arrays.append(array)
    return arrays, table


def pad_on_device(form: Form, words: jax.Array, table: Table) -> Block:
    def read(part: int, field: int, spec: _Spec, rank_axis: int) -> jax.Array:
        """In float32."""
        shape = (*spec.shape, 1)[:4]
        start, dtype, rank = (x[:, part, field, None, None, None] for x in table[:3])
        is_rank_last = table.is_transposed[:, part, None, None, None] ^ (rank_axis == 3)
        expert, r, n = (
            lax.broadcasted_iota(jnp.int32, shape, x) for x in (1, rank_axis, 5 - rank_axis)
        )
        size, is_wide = shape[5 - rank_axis], (dtype == _FLOAT32).astype(jnp.int32)
        index = expert * rank * size + jnp.where(is_rank_last, n * rank + r, r * size + n)
        low, high = (
            words.at[start + (index << is_wide) + offset].get(mode="clip")
            for offset in (0, is_wide)
        )
        # bfloat16 is the upper half of float32.
        bits = high.astype(jnp.uint32) << 16 | jnp.where(is_wide, low, 0)
        half = lax.bitcast_convert_type(low, jnp.float16)
        values = jnp.where(dtype == _FLOAT16, half, lax.bitcast_convert_type(bits, jnp.float32))
        return jnp.where(r < rank, values, 0).reshape(spec.shape)

    a, b, magnitudes = map(enumerate, block_shapes(form, len(table.scales)))
    scales = table.scales[..., None, None, None]
    return Block(
        tuple(read(part, 0, x, 2).astype(x.dtype) for part, x in a),
        tuple((read(part, 1, x, 3) * scales[:, part]).astype(x.dtype) for part, x in b),
        tuple(read(part, 2, x, 3) for part, x in magnitudes),
    )


def _present(form: Form, matrices: Matrices) -> Iterator[tuple[int, int, LowRank]]:
    for site, parts in enumerate(matrices):
        for part, x in enumerate(parts):
            if x and form.use == LOOK_UP:  # the transpose of `b @ a` is `a.T @ b.T`
                x = x._replace(a=x.b, b=x.a, is_transposed=not x.is_transposed)
            if x:
                yield site, part, x
