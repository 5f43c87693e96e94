"""An adapter's matrices for a run of alike matmuls, padded to shapes that never vary.

A program has fixed shapes, and an adapter has any ranks, dtypes and targets. NumPy pads the host's
arrays. A device's are copied end to end as bytes, and one program then finds them by a table.
"""

import math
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

_BFLOAT16, _FLOAT16, _FLOAT32 = range(3)
_DTYPES = {np.dtype(jnp.bfloat16): _BFLOAT16, np.dtype("f2"): _FLOAT16, np.dtype("f4"): _FLOAT32}
_Spec = jax.ShapeDtypeStruct


class Block(NamedTuple):
    """Each array is whole, and there is one for each part. Absent matrices are zeros."""

    a: tuple[Any, ...]  # [site, expert, rank, in]
    b: tuple[Any, ...]  # [site, expert, out, rank], times the scale
    magnitudes: tuple[Any, ...]  # [site, expert, out]


class _Entry(NamedTuple):
    """A table has one for each site, part and field of a `Block`, and zeros for absent arrays."""

    start: Any  # among the 16-bit words
    dtype: Any  # as in `_DTYPES`
    rank: Any  # 1 for a magnitude
    is_rank_last: Any
    scale: Any  # the bits of a float32


def block_shapes(form: Form, size: int) -> Block:
    shapes, rank = [part.whole_shape for part in form.parts], form.rank
    return Block(
        tuple(_Spec((size, e, rank, columns), form.dtype) for e, _, columns in shapes),
        tuple(_Spec((size, e, rows, rank), form.dtype) for e, rows, _ in shapes),
        tuple(_Spec((size, e, rows), np.float32) for e, rows, _ in shapes),
    )


def table_shape(form: Form, size: int) -> _Spec:
    """It is one array, since each transfer costs the host time."""
    return _Spec((size, len(form.parts), len(Block._fields), len(_Entry._fields)), np.int32)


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


def list_arrays(form: Form, matrices: Matrices, start: int) -> tuple[list[Any], np.ndarray, int]:
    """The arrays to copy end to end from word `start` on, the table for them, and their end."""
    arrays, rows = list[Any](), list[float]()  # flat, since NumPy is slow for small pieces
    for site, part, x in _present(form, matrices):
        rank, is_transposed = x.rank, x.is_transposed
        fields = (rank, is_transposed, 1), (rank, not is_transposed, x.scale), (1, False, 1)
        for field, array in enumerate(x.arrays):
            rows += site, part, field, start, _DTYPES[dtype := array.dtype], *fields[field]
            start += math.prod(array.shape) * dtype.itemsize // 2
            arrays.append(array)
    table = np.zeros(table_shape(form, len(matrices)).shape, np.int32)
    places, entries = np.hsplit(np.array(rows, np.float64).reshape(len(arrays), -1), [3])
    entries[:, -1] = entries[:, -1].astype(np.float32).view(np.int32)
    table[*places.astype(int).T] = entries
    return arrays, table, start


def pad_on_device(form: Form, words: jax.Array, table: jax.Array) -> Block:
    def read(field: int, part: int, spec: _Spec) -> jax.Array:
        shape, rank_axis = (*spec.shape, 1)[:4], 3 if field else 2
        entry = _Entry(*table[:, part, field].T[..., None, None, None])
        expert, r, n = (
            lax.broadcasted_iota(jnp.int32, shape, x) for x in (1, rank_axis, 5 - rank_axis)
        )
        rank, size = entry.rank, shape[5 - rank_axis]
        index = expert * rank * size + jnp.where(entry.is_rank_last, n * rank + r, r * size + n)
        is_wide = (entry.dtype == _FLOAT32).astype(jnp.int32)
        first = entry.start + (index << is_wide)
        low, high = (words.at[first + offset].get(mode="clip") for offset in (0, is_wide))
        # bfloat16 is the upper half of float32.
        bits = high.astype(jnp.uint32) << 16 | jnp.where(is_wide, low, 0)
        values, scale = (lax.bitcast_convert_type(x, jnp.float32) for x in (bits, entry.scale))
        half = lax.bitcast_convert_type(low, jnp.float16)
        values = jnp.where(entry.dtype == _FLOAT16, half, values) * scale
        return jnp.where(r < rank, values, 0).reshape(spec.shape).astype(spec.dtype)

    shapes = enumerate(block_shapes(form, len(table)))
    return Block(*(tuple(read(n, *x) for x in enumerate(specs)) for n, specs in shapes))


def _present(form: Form, matrices: Matrices) -> Iterator[tuple[int, int, LowRank]]:
    for site, parts in enumerate(matrices):
        for part, x in enumerate(parts):
            if x and form.use == LOOK_UP:  # the transpose of `b @ a` is `a.T @ b.T`
                x = x._replace(a=x.b, b=x.a, is_transposed=not x.is_transposed)
            if x:
                yield site, part, x
