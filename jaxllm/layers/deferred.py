"""Work that is put off, so that a matmul's kernel can do it on the way.

A block that is given a `Normed` input may return a `Product`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from pallas_kernels.dense_matmul import Norm


class Normed(NamedTuple):
    """`norm(x)`. For batch invariance no matmul applies a norm, and `x` is already normalised."""

    x: jax.Array
    norm: Norm | None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.x.shape

    @property
    def dtype(self) -> np.dtype:
        return self.x.dtype


class Product(NamedTuple):
    """A block's last matmul."""

    onto: Callable[[jax.Array | None], jax.Array]  # computes it, and adds it to a residual


Input = jax.Array | Normed
Output = jax.Array | Product


def value_of(x: Input | Output) -> jax.Array:
    if isinstance(x, Normed):
        if x.norm is None:
            return x.x
        # XLA would add one token's residual in the norm's single block, which all must wait for.
        return x.norm(lax.optimization_barrier(x.x) if x.shape[:-1] == (1,) else x.x)
    return x.onto(None) if isinstance(x, Product) else x
