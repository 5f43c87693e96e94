"""The programs that write a device's part of an adapter into a slot."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from jaxllm.layers.embedding import LOOK_UP
from jaxllm.layers.experts import Experts
from jaxllm.layers.splitting import COLUMNS, EXPERTS, ROWS
from jaxllm.runtime.devices import AXIS
from jaxllm.weights.adapter_slots.blocks import Block
from jaxllm.weights.adapter_slots.layout import Form, Part, Stack
from pallas_kernels.packed_matmul import Packed

_BAND_VALUES = 2**23  # of a matrix, that DoRA holds in float32 at once


def blank_stacks(shapes: tuple[Stack, ...]) -> list[Stack]:
    return [Stack(jnp.zeros_like(a), jnp.zeros_like(b), jnp.ones_like(f)) for a, b, f in shapes]


def clear_slot(ranks: tuple[int, ...], stacks: tuple[Stack, ...], slot: jax.Array) -> list[Stack]:
    cleared = []
    for rank, (a, b, factors) in zip(ranks, stacks, strict=True):
        blank_a, blank_b = jnp.zeros_like(a[..., :rank, :]), jnp.zeros_like(b[..., :rank])
        cleared.append(_put(Stack(a, b, factors), blank_a, blank_b, 0, slot))
    return cleared


def write_block(form: Form, stack: Stack, block: Block, position: jax.Array) -> Stack:
    """`position` is the first site and the slot."""
    a = [
        _own(x, part, {EXPERTS: 1, COLUMNS: 3}) for x, part in zip(block.a, form.parts, strict=True)
    ]
    joined = _own_rows(form, block.b)
    # Other tokens multiply `b` by zeros, so what is not finite in it must move to `a`.
    is_finite = jnp.isfinite(joined)
    is_sound = is_finite.all(axis=(2, 3))[..., None, None, None]
    own = jnp.where(is_sound, jnp.stack(a, axis=2), jnp.nan), jnp.where(is_finite, joined, 0)
    return _put(stack, *own, *position)


def write_factors(
    form: Form,
    stack: Stack,
    weights: tuple[jax.Array, ...],
    magnitudes: tuple[jax.Array, ...],
    is_dora: jax.Array,
    position: jax.Array,
) -> Stack:
    """DoRA's, for one site whose slot is written. `position` is as above, then the site's offset.

    A factor is a magnitude over the norm of its row of `weights + b @ a`.
    """
    (first, slot, offset), rank = position, form.rank
    site, layer = first + offset, nnx.merge(form.graph, jax.tree.unflatten(form.tree, weights))
    a = lax.dynamic_slice_in_dim(stack.a[site], slot * rank, rank, axis=2).astype(jnp.float32)
    b = lax.dynamic_slice_in_dim(stack.b[site], slot * rank, rank, axis=2).astype(jnp.float32)
    sizes, split = [part.shape[ROWS] for part in form.parts], form.parts[0].split
    if isinstance(layer, Experts):

        def of_expert(expert: jax.Array) -> jax.Array:
            own = layer.matrices(form.use)[expert]
            own = own.dequantize(form.dtype) if isinstance(own, Packed) else own
            return _row_squares(own.reshape(sizes[0], -1), 0, a[expert, 0], b[expert])

        squares = lax.map(of_expert, jnp.arange(len(a)))
    elif form.use == LOOK_UP:
        squares = _column_squares(layer.matrix(), b[0].T, a[0, 0].T, form.parts[0])[None]
    else:
        starts = np.cumsum([0, *sizes[:-1]])
        parts = zip(starts, a[0], jnp.split(b[0], starts[1:]), strict=True)
        squares = jnp.concatenate([_row_squares(layer.matrix(), *x) for x in parts])[None]
    squares = lax.psum(squares, AXIS) if split and split.axis == COLUMNS else squares
    factors = _own_rows(form, magnitudes)[offset] * lax.rsqrt(squares)
    factors = jnp.where(is_dora.repeat(np.array(sizes)), factors, 1)[None, :, None]
    return stack._replace(
        factors=lax.dynamic_update_slice(stack.factors, factors, (site, 0, 1 + slot, 0))
    )


def _put(stack: Stack, a: jax.Array, b: jax.Array, first: Any, slot: jax.Array) -> Stack:
    start, ones = slot * b.shape[-1], jnp.ones((*b.shape[:2], 1, b.shape[2]), jnp.float32)
    return Stack(
        lax.dynamic_update_slice(stack.a, a, (first, 0, 0, start, 0)),
        lax.dynamic_update_slice(stack.b, b, (first, 0, 0, start)),
        lax.dynamic_update_slice(stack.factors, ones, (first, 0, 1 + slot, 0)),
    )


def _own(whole: jax.Array, part: Part, axes: dict[int, int]) -> jax.Array:
    """This device's part. `axes` says where `whole` has those of the matrix."""
    if part.split is None or part.split.axis not in axes:
        return whole
    return jnp.take(whole, _own_indices(part), axes[part.split.axis], mode="clip")


def _own_indices(part: Part) -> jax.Array:
    assert part.split
    return jnp.asarray(part.split.indices, jnp.int32)[lax.axis_index(AXIS)]


def _own_rows(form: Form, wholes: tuple[jax.Array, ...]) -> jax.Array:
    """From `[site, expert, out, ...]` for each part, in the order of the engine's matmul."""
    parts = [
        _own(x, part, {EXPERTS: 1, ROWS: 2}) for x, part in zip(wholes, form.parts, strict=True)
    ]
    if form.is_interleaved:
        parts = [parts[0][:, :, 0::2], parts[0][:, :, 1::2]]
    return jnp.concatenate(parts, axis=2)


def _bands(count: int, in_size: int) -> jax.Array:
    """`[band, row]`. The last band may go past the end."""
    size = min(count, max(1, _BAND_VALUES // in_size))
    return jnp.arange(count + -count % size).reshape(-1, size)


def _squares(weights: Any, first: Any, a: jax.Array, b: jax.Array, rows: jax.Array) -> jax.Array:
    """Of some `rows` of the sum. Those of `b` start at row `first` of `weights`."""
    if isinstance(weights, Packed):
        base = weights.take_rows(first + rows).dequantize(jnp.float32)
        a = a if weights.order is None else a[:, weights.order]
    else:
        base = jnp.take(weights, first + rows, axis=0, mode="clip")
    added = jnp.matmul(jnp.take(b, rows, axis=0, mode="clip"), a, precision=lax.Precision.HIGHEST)
    return jnp.square(base + added)


def _row_squares(weights: Any, first: Any, a: jax.Array, b: jax.Array) -> jax.Array:
    bands = _bands(len(b), a.shape[1])
    sums = lax.map(lambda rows: _squares(weights, first, a, b, rows).sum(axis=1), bands)
    return sums.ravel()[: len(b)]


def _column_squares(weights: Any, a: jax.Array, b: jax.Array, part: Part) -> jax.Array:
    """An embedding's norms are over the vocabulary, whose last row may be repeated as padding."""
    count = jnp.int32(len(b))
    if part.split:
        count = part.whole_shape[COLUMNS] - lax.axis_index(AXIS) * len(b)

    def of_band(rows: jax.Array) -> jax.Array:
        is_counted = (rows < jnp.minimum(count, len(b)))[:, None]
        return jnp.where(is_counted, _squares(weights, 0, a, b, rows), 0).sum(axis=0)

    return lax.map(of_band, _bands(len(b), a.shape[1])).sum(axis=0)
