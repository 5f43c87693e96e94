"""The small layers that towers for images and for audio both have."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike

from jaxllm.layers.linear import declare


class LayerNorm(nnx.Module):
    def __init__(self, size: int, eps: float, dtype: DTypeLike, bias: bool = True) -> None:
        self.eps, self.weight = eps, declare((size,), dtype)
        self.bias = declare((size,), dtype) if bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        centred = wide - wide.mean(-1, keepdims=True)
        normed = centred * lax.rsqrt(jnp.mean(centred * centred, -1, keepdims=True) + self.eps)
        scaled = normed * self.weight[...]
        return (scaled if self.bias is None else scaled + self.bias[...]).astype(x.dtype)


class Group(nnx.Module):
    """A level of a checkpoint's names that computes nothing itself."""

    def __init__(self, **members: object) -> None:
        for name, member in members.items():
            setattr(self, name, member)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
