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
from pallas_kernels.rounding import rounded
from pallas_kernels.row_sums import row_sum

_BAND_VALUES = 2**23  # of a matrix, that DoRA holds in float32 at once
_RANKS_IN_A_PASS = 8  # over a band, where the order of the sum is fixed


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
    norms = _OrderedNorms() if form.is_invariant else _Norms()
    if isinstance(layer, Experts):

        def of_expert(expert: jax.Array) -> jax.Array:
            own = layer.matrices(form.use)[expert]
            own = own.dequantize(form.dtype) if isinstance(own, Packed) else own
            return norms.of_rows(own.reshape(sizes[0], -1), 0, a[expert, 0], b[expert])

        squares = lax.map(of_expert, jnp.arange(len(a)))
    elif form.use == LOOK_UP:
        squares = norms.of_columns(layer.matrix(), b[0].T, a[0, 0].T, form.parts[0])[None]
    else:
        starts = np.cumsum([0, *sizes[:-1]])
        parts = zip(starts, a[0], jnp.split(b[0], starts[1:]), strict=True)
        squares = jnp.concatenate([norms.of_rows(layer.matrix(), *x) for x in parts])[None]
    squares = norms.add_shares(squares) if split and split.axis == COLUMNS else squares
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


class _Norms:
    """The squared norms of `weights + b @ a`, a band of rows at a time."""

    def of_rows(self, weights: Any, first: Any, a: jax.Array, b: jax.Array) -> jax.Array:
        """The rows of `b` start at row `first` of `weights`."""
        bands = _bands(len(b), a.shape[1])
        sums = lax.map(lambda rows: self._sum(self._squares(weights, first, a, b, rows), 1), bands)
        return sums.ravel()[: len(b)]

    def of_columns(self, weights: Any, a: jax.Array, b: jax.Array, part: Part) -> jax.Array:
        """An embedding's are over the vocabulary, whose last row may be repeated as padding."""
        count = jnp.int32(len(b))
        if part.split:
            count = part.whole_shape[COLUMNS] - lax.axis_index(AXIS) * len(b)

        def of_band(rows: jax.Array) -> jax.Array:
            is_counted = (rows < jnp.minimum(count, len(b)))[:, None]
            return self._sum(jnp.where(is_counted, self._squares(weights, 0, a, b, rows), 0), 0)

        return self._sum(lax.map(of_band, _bands(len(b), a.shape[1])), 0)

    def add_shares(self, squares: jax.Array) -> jax.Array:
        return lax.psum(squares, AXIS)

    def _squares(
        self, weights: Any, first: Any, a: jax.Array, b: jax.Array, rows: jax.Array
    ) -> jax.Array:
        if isinstance(weights, Packed):
            base = weights.take_rows(first + rows).dequantize(jnp.float32)
            a = a if weights.order is None else a[:, weights.order]
        else:
            base = jnp.take(weights, first + rows, axis=0, mode="clip")
        return jnp.square(self._adapted(base, a, jnp.take(b, rows, axis=0, mode="clip")))

    def _adapted(self, base: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
        return base + jnp.matmul(b, a, precision=lax.Precision.HIGHEST)

    def _sum(self, x: jax.Array, axis: int) -> jax.Array:
        return x.sum(axis)


class _OrderedNorms(_Norms):
    """For batch invariance. XLA's order would follow the rank to which the slots are padded."""

    def add_shares(self, squares: jax.Array) -> jax.Array:
        return self._sum(lax.all_gather(squares, AXIS), 0)

    def _adapted(self, base: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
        def add_rank(total: jax.Array, pair: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
            return total + rounded(jnp.outer(*pair)), None

        start = rounded(base).astype(jnp.float32)
        return lax.scan(add_rank, start, (b.T, a), unroll=_RANKS_IN_A_PASS)[0]

    def _sum(self, x: jax.Array, axis: int) -> jax.Array:
        return row_sum(jnp.moveaxis(x, axis, -1))[..., 0]
