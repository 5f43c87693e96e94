"""Reads a square table of learnt positions between its entries."""

import math

import jax
import jax.numpy as jnp


def sample_table(table: jax.Array, exact: jax.Array) -> jax.Array:
    """Bilinearly, at the rows and columns `exact [patch, 2]` of `table [side * side, size]`."""
    side, below = math.isqrt(len(table)), jnp.floor(exact)
    taps = (below, 1 - (exact - below)), (jnp.minimum(below + 1, side - 1), exact - below)
    terms = [
        table[(y[:, 0] * side + x[:, 1]).astype(jnp.int32)] * (y_share[:, :1] * x_share[:, 1:])
        for y, y_share in taps
        for x, x_share in taps
    ]
    return sum(terms[1:], terms[0])
