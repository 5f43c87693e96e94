"""Finds the largest entries of long rows. A GPU would take milliseconds to sort them."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels import softmax
from pallas_kernels.row_sums import row_sum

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


def largest_in_order(rows: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """As `largest`, but of equal entries the first comes first, whatever the count."""
    num_rows, size = rows.shape
    if size <= count * _GROUP:
        return lax.top_k(rows, min(count, size))
    groups = _padded(rows, _GROUP).reshape(num_rows, -1, _GROUP)
    best = jnp.sort(largest_in_order(groups.max(axis=2), count)[1])
    members = (best[:, :, None] * _GROUP + jnp.arange(_GROUP)).reshape(num_rows, -1)
    values, chosen = lax.top_k(_entries(rows, members), count)
    return values, jnp.take_along_axis(members, chosen, axis=1)


def add_up(weights: jax.Array, invariant: bool) -> jax.Array:
    """Sums the last axis, and keeps it with a size of 1."""
    return softmax.add_weights(weights) if invariant else weights.sum(-1, keepdims=True)


def keep_largest(
    logits: jax.Array,
    weigh: Callable[[jax.Array], jax.Array | int],
    target: jax.Array,
    invariant: bool = False,
) -> jax.Array:
    """Keeps the fewest top logits, ties included, whose weights add up to `target`.

    No logit may be above 0. The bits of their magnitudes then order them like integers, so the
    threshold can be searched for two bits at a time.
    """
    depth = lax.bitcast_convert_type(jnp.abs(logits), jnp.uint32)
    num_bits = 1 if invariant else 2  # XLA would write out the terms of three integer sums

    def refine(index: jax.Array, limit: jax.Array) -> jax.Array:
        # `limit` is the deepest found so far above which the weights still fall short.
        unit = jnp.uint32(1) << (32 - num_bits - num_bits * index).astype(jnp.uint32)
        falls_short = [
            add_up(jnp.where(depth < limit + digit * unit, weigh(logits), 0), invariant) < target
            for digit in range(1, 2**num_bits)
        ]
        return limit + unit * sum(short.astype(jnp.uint32) for short in falls_short)

    limit = lax.fori_loop(0, 32 // num_bits, refine, jnp.zeros(target.shape, jnp.uint32))
    return jnp.where(depth <= limit, logits, -jnp.inf)


def draw(logits: jax.Array, keys: jax.Array, is_random: jax.Array, invariant: bool) -> jax.Array:
    """Samples each random row, whose largest logit must be 0, and takes the others' largest."""
    return _draw_several(logits, keys, is_random, invariant)[0][:, 0]


def draw_from_nucleus(
    logits: jax.Array, keys: jax.Array, is_random: jax.Array, top_p: jax.Array, invariant: bool
) -> jax.Array:
    """As `draw` after a cut at `top_p`, which takes one pass here and sixteen in `keep_largest`.

    It is the first of several draws that the cut would keep. The last is the largest logit, and is
    reached only if all others miss. A row whose `top_p` is 0 gets what `draw` gives.
    """
    is_drawn = is_random & (jnp.arange(NUM_DRAWS + 1) < NUM_DRAWS)
    tokens, total = _draw_several(logits, keys, is_drawn, invariant)
    find_inside = _search_nucleus if invariant else _compare_with_nucleus
    is_inside = find_inside(logits, _entries(logits, tokens), top_p * total)
    first = jnp.argmax(is_inside | (top_p == 0), axis=1, keepdims=True)
    return jnp.take_along_axis(tokens, first, axis=1)[:, 0]


def _compare_with_nucleus(logits: jax.Array, drawn: jax.Array, target: jax.Array) -> jax.Array:
    """Whether the logits above each drawn one weigh less than `target`."""
    spans = _padded(logits, _SPAN).reshape(len(logits), -1, _SPAN)
    likelier = [
        jnp.where(spans > drawn[:, n, None, None], jnp.exp(spans), 0) for n in range(NUM_DRAWS)
    ]
    # One reduction with many results, or XLA would read the logits more than once.
    sums = lax.reduce(likelier, [np.float32(0)] * NUM_DRAWS, partial(jax.tree.map, lax.add), [2])
    return jnp.pad(jnp.stack(sums, axis=1).sum(-1), ((0, 0), (0, 1))) < target


def _search_nucleus(logits: jax.Array, drawn: jax.Array, target: jax.Array) -> jax.Array:
    """The same by bisection, since XLA would not fuse the integer sums of all the draws."""
    ranked, num_passes = jnp.sort(drawn, descending=True), NUM_DRAWS.bit_length()

    def refine(index: jax.Array, last: jax.Array) -> jax.Array:
        trial = last + (2 ** (num_passes - 1) >> index)
        above = softmax.add_weights(
            jnp.exp(jnp.where(logits > _entries(ranked, trial), logits, -jnp.inf))
        )
        return jnp.where(above < target, trial, last)

    last = lax.fori_loop(0, num_passes, refine, jnp.zeros(target.shape, jnp.int32))
    return drawn >= _entries(ranked, last)


def _draw_several(
    logits: jax.Array, keys: jax.Array, is_random: jax.Array, invariant: bool
) -> tuple[jax.Array, jax.Array]:
    """A token for each entry of `is_random [row, draw]`, and each row's total weight.

    With Gumbel noise added, the largest logit is a draw. Drawing a block and then one of its
    entries gives the same distribution for a hundredth of the noise.
    """
    blocks = _padded(logits, _BLOCK).reshape(len(logits), -1, _BLOCK)
    is_random = is_random[..., None]
    shape = is_random.shape[1], blocks.shape[1] + _BLOCK
    noise = jax.vmap(lambda key: jax.random.gumbel(key, shape, jnp.float32))(keys)
    for_blocks, within = jnp.split(jnp.where(is_random, noise, 0), [blocks.shape[1]], axis=2)
    if invariant:
        sums, peaks = softmax.add_weights(jnp.exp(blocks))[..., 0], blocks.max(axis=2)
    else:
        sums, peaks = lax.reduce(
            (jnp.exp(blocks), blocks),
            (np.float32(0), np.float32(-np.inf)),
            lambda a, b: (a[0] + b[0], jnp.maximum(a[1], b[1])),
            [2],
        )
    logs = softmax.log(sums) if invariant else jnp.log(sums)
    weights = jnp.where(is_random, logs[:, None], peaks[:, None])
    first = jnp.argmax(weights + for_blocks, axis=2) * _BLOCK
    members = (first[..., None] + jnp.arange(_BLOCK)).reshape(len(logits), -1)
    entries = _entries(logits, members).reshape(within.shape)
    tokens = first + jnp.argmax(entries + within, axis=2)
    return tokens, row_sum(sums) if invariant else sums.sum(-1, keepdims=True)


def _padded(rows: jax.Array, multiple: int) -> jax.Array:
    return jnp.pad(rows, ((0, 0), (0, -rows.shape[1] % multiple)), constant_values=-jnp.inf)


def _entries(rows: jax.Array, indices: jax.Array) -> jax.Array:
    return jnp.take_along_axis(rows, indices, axis=1, mode="fill", fill_value=-jnp.inf)
