"""Normalisation."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike

from jaxllm.layers.linear import declare


class RMSNorm(nnx.Module):
    def __init__(self, size: int, eps: float, dtype: DTypeLike) -> None:
        self.eps = eps
        self.weight = declare((size,), dtype)

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        normed = wide * lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.eps)
        return (normed * self.weight[...]).astype(x.dtype)
