"""Operations whose derivatives are not the ones that JAX would choose."""

from typing import Any

import jax
import jax.numpy as jnp


@jax.custom_jvp
def with_derivative_of(value: jax.Array, proxy: jax.Array) -> jax.Array:
    """`value`, differentiated as `proxy` is. Under `jit`, the proxy itself is never computed."""
    return value


@with_derivative_of.defjvp
def _take_proxys_tangent(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return with_derivative_of(*primals), tangents[1].astype(primals[0].dtype)


@jax.custom_jvp
def move_rows(x: jax.Array, sources: jax.Array, targets: jax.Array) -> jax.Array:
    """A gather in both passes. `targets` is the inverse of `sources`; beyond the end is no row."""
    return x.at[sources].get(mode="fill", fill_value=0, unique_indices=True)


@move_rows.defjvp
def _scatter_tangents(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    moved, targets = move_rows(*primals), primals[2]
    zeros = jnp.zeros_like(moved)
    return moved, zeros.at[targets].add(tangents[0], mode="drop", unique_indices=True)
