"""A product in plain JAX whose sums have one order, whatever else is multiplied with them.

XLA chooses a dot's order by its shape. A CPU therefore multiplies tiles of one shape. A GPU chooses
by timing too, so it gets no dot, and adds exact products in a tree.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.rounding import rounded

_CPU_TILE = 16, 128  # tokens by rows of the weights
_MAX_TERMS = 2**26  # of a GPU's tile


@jax.jit
def ordered_dot(x: jax.Array, weights: jax.Array) -> jax.Array:
    """`x [..., in] @ weights [out, in].T` in float32. Each value depends only on its two rows."""
    rows = x.reshape(-1, x.shape[-1])
    y = lax.platform_dependent(rows, weights, cpu=in_equal_tiles, default=in_trees)
    return rounded(y).reshape(*x.shape[:-1], len(weights))


def in_equal_tiles(x: jax.Array, weights: jax.Array) -> jax.Array:
    def multiply_band(band: jax.Array) -> jax.Array:
        right = _wide(band)
        return _by_tiles(lambda tile: multiply(_wide(tile), right), x, _CPU_TILE[0], axis=0)

    multiply = partial(jnp.einsum, "mk,nk->mn", precision=lax.Precision.HIGHEST)
    return _by_tiles(multiply_band, weights, _CPU_TILE[1], axis=1)


def in_trees(x: jax.Array, weights: jax.Array) -> jax.Array:
    def multiply_band(band: jax.Array) -> jax.Array:
        return _by_tiles(lambda tile: multiply(tile, band), x, num_tokens, axis=0)

    def multiply(tile: jax.Array, band: jax.Array) -> jax.Array:
        first, *others = (a[:, None] * b for a in _short_parts(tile) for b in _short_parts(band))
        terms = jnp.pad(sum(others, first), ((0, 0), (0, 0), (0, width - x.shape[1])))
        while terms.shape[2] > 1:
            terms = jnp.add(*jnp.split(terms, 2, axis=2))
        return terms[..., 0]

    width = 1 << (x.shape[1] - 1).bit_length()
    num_rows = min(len(weights), _MAX_TERMS // width)
    num_tokens = min(len(x), _MAX_TERMS // (width * num_rows))
    return _by_tiles(multiply_band, weights, num_rows, axis=1)


def _short_parts(x: jax.Array) -> list[jax.Array]:
    """Of at most 12 bits. Their products are exact, so it is no matter which become an FMA."""
    if x.dtype.itemsize <= 2:
        return [_wide(x)]
    high = lax.reduce_precision(x, 8, 11)
    return [rounded(x) - high, high]


def _wide(x: jax.Array) -> jax.Array:
    return rounded(x).astype(jnp.float32)


def _by_tiles(
    multiply: Callable[[jax.Array], jax.Array], rows: jax.Array, size: int, axis: int
) -> jax.Array:
    """Joins the results for tiles of `size` rows along `axis`. The last two tiles may overlap."""
    if len(rows) <= size:
        y = multiply(jnp.pad(rows, ((0, size - len(rows)), (0, 0))))
        return lax.slice_in_dim(y, 0, len(rows), axis=axis)

    def visit(index: jax.Array, y: jax.Array) -> jax.Array:
        tile = lax.dynamic_slice_in_dim(rows, index * size, size)
        return lax.dynamic_update_slice_in_dim(y, multiply(tile), index * size, axis)

    shape = list(jax.eval_shape(multiply, rows[:size]).shape)
    shape[axis] = len(rows)
    return lax.fori_loop(0, -(-len(rows) // size), visit, jnp.zeros(shape, jnp.float32))
