"""What the audio towers share. Their arrays begin with time, and end with channels."""

import math
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.typing import DTypeLike

from jaxllm.layers.linear import declare, precision_for
from jaxllm.models.towers.tower import Tower

MAX_MELS, MAX_TAPS = 1024, 64
# About 8 and 30 seconds. These towers are so small that more sizes would save little.
_BUCKETS = 768, 3072


class Convolution(nnx.Module):
    """`shape` is torch's `(out, in, *kernel)`. A depthwise one has an `in` of 1.

    It is written as shifted slices, so it needs neither cuDNN nor its search for an algorithm.
    """

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike, bias: bool) -> None:
        self.weight = declare(shape, dtype)
        self.bias = declare(shape[:1], dtype) if bias else None

    def __call__(self, x: jax.Array, stride: int = 1, is_causal: bool = False) -> jax.Array:
        """Zeros stand beyond the ends, so that an axis of `n` gives `ceil(n / stride)`."""
        weight = self.weight[...]
        kernel, sides = weight.shape[2:], x.shape[:-1]
        margins = [(size - 1, 0) if is_causal else (size // 2, size // 2) for size in kernel]
        padded = jnp.pad(x, [*margins, (0, 0)])
        taps = [
            padded[tuple(slice(a, a + n, stride) for a, n in zip(corner, sides, strict=True))]
            for corner in product(*map(range, kernel))
        ]
        weight = weight.reshape(*weight.shape[:2], -1)
        if weight.shape[1] != x.shape[-1]:  # depthwise
            y = sum(tap * weight[:, 0, i].astype(jnp.float32) for i, tap in enumerate(taps))
        else:
            y = jnp.einsum(
                "...tc,oct->...o", jnp.stack(taps, -2), weight, precision=precision_for(weight)
            )
        return jnp.asarray(y if self.bias is None else y + self.bias[...], x.dtype)

    def halve(self, x: jax.Array, length: jax.Array) -> tuple[jax.Array, jax.Array]:
        """With a stride of 2. `length` counts the real frames, before and after."""
        return self(without_padding(x, length), stride=2), (length + 1) // 2


class MelTower(Tower):
    """A crop is a clip's `frames [frame, mel]`, and its size is their number."""

    buckets = _BUCKETS
    num_mels: int
    frames_per_row: int
    bytes_per_frame: int

    def input_shapes(self, bucket: int) -> dict[str, jax.ShapeDtypeStruct]:
        return {"frames": jax.ShapeDtypeStruct((bucket, self.num_mels), jnp.float32)}

    def num_rows(self, bucket: int) -> int:
        return bucket // self.frames_per_row

    def working_bytes(self, bucket: int) -> int:
        return bucket * self.bytes_per_frame


def without_padding(x: jax.Array, length: jax.Array) -> jax.Array:
    return jnp.where(lax.broadcasted_iota(jnp.int32, x.shape, 0) < length, x, 0)


def sinusoids(distances: np.ndarray, count: int, endpoint: bool) -> jax.Array:
    """Float32 `[distance, frequency, 2]`: sines and cosines, at rates that fall from 1 to 1e-4."""
    rates = np.exp(-math.log(1e4) * np.linspace(0, 1, count, endpoint=endpoint))
    angles = jnp.asarray(distances, jnp.float32)[:, None] * rates.astype(np.float32)
    return jnp.stack([jnp.sin(angles), jnp.cos(angles)], axis=-1)
