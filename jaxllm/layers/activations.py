"""Elementwise float32 functions, in the few operations that a kernel can also run."""

import math

import jax
import jax.numpy as jnp
from jax import lax


def swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    return gate * lax.logistic(gate) * up


def geglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    """With GELU's tanh approximation, written through `1 + tanh(x) = 2 * logistic(2 * x)`."""
    inner = gate + 0.044715 * gate * gate * gate
    return gate * lax.logistic(2 * math.sqrt(2 / math.pi) * inner) * up


def squared_relu(x: jax.Array) -> jax.Array:
    return jnp.maximum(x, 0) * x
