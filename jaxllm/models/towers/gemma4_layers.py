"""The layers that Gemma 4's towers for images and for audio both have."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxllm.layers.linear import Linear, OutputProjection, declare
from jaxllm.layers.norm import rms_normalize
from jaxllm.layers.splitting import Indices, Splitter


class ClippedLinear(nnx.Module):
    """The small models clamp what enters and leaves a matrix. The others only have its name."""

    def __init__(self, linear: Linear, is_clipped: bool) -> None:
        self.linear, self.is_clipped = linear, is_clipped
        for name in ("input_min", "input_max", "output_min", "output_max") if is_clipped else ():
            setattr(self, name, declare((), linear.dtype))

    @property
    def in_size(self) -> int:
        return self.linear.in_size

    @property
    def out_size(self) -> int:
        return self.linear.out_size

    def keep_rows(self, splitter: Splitter, rows: Indices) -> None:
        self.linear.keep_rows(splitter, rows)

    def keep_columns(self, splitter: Splitter) -> None:
        assert isinstance(self.linear, OutputProjection)
        self.linear.keep_columns(splitter)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self._clip(self.linear(self._clip(x, "input")), "output")

    def _clip(self, x: jax.Array, side: str) -> jax.Array:
        if not self.is_clipped:
            return x
        return jnp.clip(x, getattr(self, f"{side}_min")[...], getattr(self, f"{side}_max")[...])


class Embedder(nnx.Module):
    """From a tower's rows, which may be float32, to the language model's."""

    def __init__(self, in_size: int, out_size: int, eps: float, dtype: DTypeLike) -> None:
        self.eps, self.embedding_projection = eps, Linear(in_size, out_size, dtype)

    def __call__(self, x: jax.Array) -> jax.Array:
        projection = self.embedding_projection
        return projection(rms_normalize(x, self.eps).astype(projection.dtype))
