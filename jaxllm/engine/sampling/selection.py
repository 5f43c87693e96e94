"""Finds the largest entries of long rows. A GPU would take milliseconds to sort them."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_GROUP = 16
_BLOCK = 128
_SPAN = 4096  # entries that one block of the GPU adds up
NUM_DRAWS = 15


def largest(rows: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """As `lax.top_k`, but ties come in any order. Only `count` groups can hold the answer."""
    num_rows, size = rows.shape
    if size <= count * _GROUP:
        return lax.top_k(rows, min(count, size))
    # A group's members are far apart, so that neighbouring threads read neighbouring entries.
    groups = _padded(rows, _GROUP).reshape(num_rows, _GROUP, -1)
    _, best = largest(groups.max(axis=1), count)
    members = (best[:, :, None] + jnp.arange(_GROUP) * groups.shape[2]).reshape(num_rows, -1)
    values, chosen = lax.top_k(_entries(rows, members), count)
    return values, jnp.take_along_axis(members, chosen, axis=1)


def keep_largest(
    logits: jax.Array, weigh: Callable[[jax.Array], jax.Array | int], target: jax.Array
) -> jax.Array:
    """Keeps the fewest top logits, ties included, whose weights add up to `target`.

    No logit may be above 0. The bits of their magnitudes then order them like integers, so the
    threshold can be searched for two bits at a time.
    """
    depth = lax.bitcast_convert_type(jnp.abs(logits), jnp.uint32)

    def refine(index: jax.Array, limit: jax.Array) -> jax.Array:
        # `limit` is the deepest found so far above which the weights still fall short.
        unit = jnp.uint32(1) << (30 - 2 * index).astype(jnp.uint32)
        falls_short = [
            jnp.where(depth < limit + digit * unit, weigh(logits), 0).sum(-1, keepdims=True)
            < target
            for digit in (1, 2, 3)
        ]
        return limit + unit * sum(short.astype(jnp.uint32) for short in falls_short)

    limit = lax.fori_loop(0, 16, refine, jnp.zeros(target.shape, jnp.uint32))
    return jnp.where(depth <= limit, logits, -jnp.inf)


def draw(logits: jax.Array, keys: jax.Array, is_random: jax.Array) -> jax.Array:
    """From each row's softmax, or else its largest. A random row's largest logit must be 0."""
    return _draw_several(logits, keys, is_random)[0][:, 0]


def draw_from_nucleus(
    logits: jax.Array, keys: jax.Array, is_random: jax.Array, top_p: jax.Array
) -> jax.Array:
    """As `draw` after a cut at `top_p`, which takes one pass here and sixteen in `keep_largest`.

    It is the first of several draws that the cut would keep. The last is the largest logit, and is
    reached only if all others miss. A row whose `top_p` is 0 gets what `draw` gives.
    """
    tokens, total = _draw_several(logits, keys, is_random & (jnp.arange(NUM_DRAWS + 1) < NUM_DRAWS))
    spans, drawn = _padded(logits, _SPAN).reshape(len(logits), -1, _SPAN), _entries(logits, tokens)
    likelier = [
        jnp.where(spans > drawn[:, n, None, None], jnp.exp(spans), 0) for n in range(NUM_DRAWS)
    ]
    # One reduction with many results, or XLA would read the logits more than once.
    sums = lax.reduce(likelier, [np.float32(0)] * NUM_DRAWS, partial(jax.tree.map, lax.add), [2])
    above = jnp.pad(jnp.stack(sums, axis=1).sum(-1), ((0, 0), (0, 1)))
    first = jnp.argmax((above < top_p * total) | (top_p == 0), axis=1, keepdims=True)
    return jnp.take_along_axis(tokens, first, axis=1)[:, 0]


def _draw_several(
    logits: jax.Array, keys: jax.Array, is_random: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """A token for each entry of `is_random [row, draw]`, and each row's total weight.

    With Gumbel noise added, the largest logit is a draw. Drawing a block and then one of its
    entries gives the same distribution for a hundredth of the noise.
    """
    blocks, is_random = (
        _padded(logits, _BLOCK).reshape(len(logits), -1, _BLOCK),
        is_random[..., None],
    )
    shape = is_random.shape[1], blocks.shape[1] + _BLOCK
    noise = jax.vmap(lambda key: jax.random.gumbel(key, shape, jnp.float32))(keys)
    for_blocks, within = jnp.split(jnp.where(is_random, noise, 0), [blocks.shape[1]], axis=2)
    sums, peaks = lax.reduce(
        (jnp.exp(blocks), blocks),
        (np.float32(0), np.float32(-np.inf)),
        lambda a, b: (a[0] + b[0], jnp.maximum(a[1], b[1])),
        [2],
    )
    weights = jnp.where(is_random, jnp.log(sums)[:, None], peaks[:, None])
    first = jnp.argmax(weights + for_blocks, axis=2) * _BLOCK
    members = (first[..., None] + jnp.arange(_BLOCK)).reshape(len(logits), -1)
    entries = _entries(logits, members).reshape(within.shape)
    return first + jnp.argmax(entries + within, axis=2), sums.sum(-1, keepdims=True)


def _padded(rows: jax.Array, multiple: int) -> jax.Array:
    return jnp.pad(rows, ((0, 0), (0, -rows.shape[1] % multiple)), constant_values=-jnp.inf)


def _entries(rows: jax.Array, indices: jax.Array) -> jax.Array:
    return jnp.take_along_axis(rows, indices, axis=1, mode="fill", fill_value=-jnp.inf)
