"""The layers that take a picture's patches into a tower and out of it."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike

from jaxllm.layers.linear import declare, precision_for
from jaxllm.media.pixels import NUM_CHANNELS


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


class PatchProjection(nnx.Module):
    """A convolution whose stride is its size. `shape` is `(out, channel, [frame,] y, x)`."""

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike, bias: bool) -> None:
        self.weight = declare(shape, dtype)
        self.bias = declare(shape[:1], dtype) if bias else None

    def __call__(self, arrays: Mapping[str, jax.Array]) -> jax.Array:
        weight = self.weight[...]
        num_frames = math.prod(weight.shape[2:-2])  # a picture fills them all
        x = jnp.tile(pixel_values(arrays).astype(weight.dtype), num_frames)
        matrix = jnp.moveaxis(weight, 1, -1).reshape(len(weight), -1)
        y = jnp.einsum("...k,nk->...n", x, matrix, precision=precision_for(weight))
        return y if self.bias is None else y + self.bias[...]


def patch_shapes(num_patches: int, patch_size: int) -> dict[str, jax.ShapeDtypeStruct]:
    """Those of `Pixels.arrays`."""
    return {
        "patches": jax.ShapeDtypeStruct((num_patches, patch_size**2 * NUM_CHANNELS), jnp.uint8),
        "levels": jax.ShapeDtypeStruct((2, NUM_CHANNELS), jnp.float32),
    }


def pixel_values(arrays: Mapping[str, jax.Array]) -> jax.Array:
    """Float32 `[..., patch, (y, x, channel)]`, from `Pixels.arrays`."""
    patches, (scale, shift) = arrays["patches"], arrays["levels"]
    values = patches.reshape(*patches.shape[:-1], -1, NUM_CHANNELS) * scale + shift
    return values.reshape(patches.shape)


def group_squares(x: jax.Array, side: int) -> jax.Array:
    """From a square grid `[..., patch, size]` to `[..., square, side * side, size]`, row by row.

    A pixel shuffle joins the last two axes, and pooling averages over the first of them.
    """
    *outer, num_patches, size = x.shape
    count = math.isqrt(num_patches) // side
    squares = x.reshape(*outer, count, side, count, side, size).swapaxes(-4, -3)
    return squares.reshape(*outer, count**2, side**2, size)
