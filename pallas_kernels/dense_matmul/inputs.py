"""What the dense matmul takes."""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

# Elementwise, from float32 arrays to one. It must be hashable, and is traced into the kernel.
Activation = Callable[..., jax.Array]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Norm:
    """An RMS norm, whose result is multiplied by `weight + offset`."""

    weight: jax.Array
    eps: float = field(metadata={"static": True})
    offset: float = field(default=0.0, metadata={"static": True})

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.gained(x * self.factors(x)).astype(x.dtype)

    def factors(self, x: jax.Array) -> jax.Array:
        """`[..., 1]`, in float32: what brings each row to a mean square of 1."""
        wide = x.astype(jnp.float32)
        return lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.eps)

    def gained(self, x: jax.Array) -> jax.Array:
        return x * (self.weight.astype(jnp.float32) + self.offset)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DenseInputs:
    """For `gating(norm(x) @ weights.T + bias) + residual`."""

    x: jax.Array  # [..., in]
    weights: jax.Array  # [out, in]
    norm: Norm | None = None
    bias: jax.Array | None = None  # [out]
    residual: jax.Array | None = None  # like the result
    gating: Activation | None = field(default=None, metadata={"static": True})  # of the two halves
    out_dtype: DTypeLike | None = field(default=None, metadata={"static": True})  # if not that of x
