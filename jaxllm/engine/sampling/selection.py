"""Finds the largest entries of long rows. A GPU would take milliseconds to sort them."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

_GROUP = 16
_BLOCK = 128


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
    """From each row's softmax, or else its largest. A random row's largest logit must be 0.

    With Gumbel noise added, the largest logit is a draw. Drawing a block and then one of its
    entries gives the same distribution for a hundredth of the noise.
    """
    blocks = _padded(logits, _BLOCK).reshape(len(logits), -1, _BLOCK)
    num_blocks = blocks.shape[1]
    noise = jax.vmap(lambda key: jax.random.gumbel(key, (num_blocks + _BLOCK,), jnp.float32))(keys)
    for_blocks, within = jnp.split(jnp.where(is_random, noise, 0), [num_blocks], axis=1)
    weights = jnp.where(is_random, jnp.log(jnp.exp(blocks).sum(-1)), blocks.max(-1))
    first = jnp.argmax(weights + for_blocks, axis=1) * _BLOCK
    return first + jnp.argmax(
        _entries(logits, first[:, None] + jnp.arange(_BLOCK)) + within, axis=1
    )


def _padded(rows: jax.Array, multiple: int) -> jax.Array:
    return jnp.pad(rows, ((0, 0), (0, -rows.shape[1] % multiple)), constant_values=-jnp.inf)


def _entries(rows: jax.Array, indices: jax.Array) -> jax.Array:
    return jnp.take_along_axis(rows, indices, axis=1, mode="fill", fill_value=-jnp.inf)
