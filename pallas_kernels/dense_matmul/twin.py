"""The dense matmul in plain JAX: the kernel's specification, and what larger batches run."""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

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


def multiply(
    x: jax.Array,
    weights: jax.Array,
    norm: Norm | None,
    bias: jax.Array | None,
    residual: jax.Array | None,
    *,
    gating: Activation | None,
    out_dtype: DTypeLike,
) -> jax.Array:
    # A GPU would otherwise round float32 operands to TF32.
    exact = lax.Precision.HIGHEST if weights.dtype == jnp.float32 else None
    x = norm(x) if norm else x
    y = jnp.einsum("...k,nk->...n", x, weights, precision=exact, preferred_element_type=out_dtype)
    return finish(y, bias, gating, residual)


def finish(
    y: jax.Array, bias: jax.Array | None, gating: Activation | None, residual: jax.Array | None
) -> jax.Array:
    """What follows the product."""
    y = y if bias is None else y + bias
    if gating:
        y = gating(*jnp.split(y.astype(jnp.float32), 2, axis=-1)).astype(y.dtype)
    return y if residual is None else residual + y
