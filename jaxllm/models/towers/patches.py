"""What the image towers share: how a picture's patches enter a tower, and leave it as rows."""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxllm.layers.linear import declare, precision_for
from jaxllm.media.pixels import NUM_CHANNELS
from jaxllm.models.towers.encoder import BlockSizes
from jaxllm.models.towers.tower import Tower


class PatchTower(Tower):
    """A crop has the arrays of `Pixels.arrays`, and its size is the number of its patches."""

    patch_size: int
    merge: int  # a row is made from a square of this many patches a side
    block_sizes: BlockSizes
    takes_places = True  # whether a crop also gives each patch's row and column

    def input_shapes(self, bucket: int) -> dict[str, jax.ShapeDtypeStruct]:
        shapes = {
            "patches": jax.ShapeDtypeStruct((bucket, self.patch_size**2 * NUM_CHANNELS), jnp.uint8),
            "levels": jax.ShapeDtypeStruct((2, NUM_CHANNELS), jnp.float32),
        }
        if self.takes_places:
            shapes["places"] = jax.ShapeDtypeStruct((bucket, 2), jnp.int32)
        return shapes

    def num_rows(self, bucket: int) -> int:
        return bucket // self.merge**2

    def working_bytes(self, bucket: int) -> int:
        return self.block_sizes.working_bytes(bucket)


def patch_buckets(min_rows: int, max_rows: int, merge: int) -> tuple[int, ...]:
    """In patches. They double, with one more between each two from 4 to 32 times the smallest."""
    doubled = [min_rows << shift for shift in range(((max_rows - 1) // min_rows).bit_length())]
    between = [rows * 3 // 2 for rows in doubled[2:5]]
    smaller = sorted(rows for rows in doubled + between if rows < max_rows)
    return tuple(rows * merge**2 for rows in (*smaller, max_rows))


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


def sample_table(table: jax.Array, exact: jax.Array) -> jax.Array:
    """Reads `table [side * side, size]` bilinearly, at the rows and columns `exact [patch, 2]`."""
    side, below = math.isqrt(len(table)), jnp.floor(exact)
    taps = (below, 1 - (exact - below)), (jnp.minimum(below + 1, side - 1), exact - below)
    terms = [
        table[(y[:, 0] * side + x[:, 1]).astype(jnp.int32)] * (y_share[:, :1] * x_share[:, 1:])
        for y, y_share in taps
        for x, x_share in taps
    ]
    return sum(terms[1:], terms[0])
