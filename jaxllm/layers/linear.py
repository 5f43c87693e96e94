"""Linear and embedding layers. Weights have the names and shapes of Hugging Face checkpoints."""

import itertools

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike


def declare(shape: tuple[int, ...], dtype: DTypeLike) -> nnx.Param:
    """A parameter without a value: models are built abstract and loaded afterwards."""
    return nnx.Param(jax.ShapeDtypeStruct(shape, dtype))


def split_heads(x: jax.Array, head_dim: int) -> jax.Array:
    return x.reshape(*x.shape[:-1], -1, head_dim)


def precision_for(weight: jax.Array) -> lax.Precision | None:
    """A GPU would otherwise round float32 operands to TF32."""
    return lax.Precision.HIGHEST if weight.dtype == jnp.float32 else None


def _multiply(x: jax.Array, weight: jax.Array, out_dtype: DTypeLike | None) -> jax.Array:
    return jnp.einsum(
        "...k,nk->...n",
        x,
        weight,
        precision=precision_for(weight),
        preferred_element_type=out_dtype,
    )


class Linear(nnx.Module):
    def __init__(self, in_size: int, out_size: int, dtype: DTypeLike, bias: bool = False) -> None:
        self.in_size, self.out_size, self.dtype = in_size, out_size, dtype
        self.weight = declare((out_size, in_size), dtype)
        self.bias = declare((out_size,), dtype) if bias else None

    def __call__(self, x: jax.Array, out_dtype: DTypeLike | None = None) -> jax.Array:
        y = _multiply(x, self.weight[...], out_dtype)
        return y if self.bias is None else y + self.bias[...]


class Embedding(nnx.Module):
    def __init__(self, vocab_size: int, size: int, dtype: DTypeLike, scale: float = 1.0) -> None:
        self.scale = scale
        self.weight = declare((vocab_size, size), dtype)

    def __call__(self, token_ids: jax.Array) -> jax.Array:
        # An id outside the vocabulary gives NaN, where plain indexing would pick another token.
        rows = jnp.asarray(self.weight[...]).at[token_ids]
        embedded = rows.get(mode="fill", wrap_negative_indices=False)
        # Gemma was trained with its scale rounded like this.
        return embedded if self.scale == 1 else embedded * jnp.asarray(self.scale, embedded.dtype)

    def attend(self, x: jax.Array, out_dtype: DTypeLike | None = None) -> jax.Array:
        return _multiply(x, self.weight[...], out_dtype)


class ParallelProjections(nnx.Module):
    """A layer in which several `Linear`s read one input, so that one matmul can serve them.

    Users always see them apart. Only the engine's private copy of a model calls `fuse`.
    """

    def declare_projections(
        self, in_size: int, dtype: DTypeLike, bias: bool, /, **out_sizes: int
    ) -> None:
        self.projections = tuple(out_sizes)
        for name, out_size in out_sizes.items():
            setattr(self, name, Linear(in_size, out_size, dtype, bias))

    def project(self, x: jax.Array) -> list[jax.Array]:
        if hasattr(self, "fused"):
            return jnp.split(self.fused(x), self.fused_splits, axis=-1)
        return [getattr(self, name)(x) for name in self.projections]

    def fuse(self) -> None:
        """Replaces the projections by `fused`, whose rows are theirs in order."""
        parts: list[Linear] = [getattr(self, name) for name in self.projections]
        *splits, out_size = itertools.accumulate(part.out_size for part in parts)
        first = parts[0]
        self.fused: Linear = Linear(first.in_size, out_size, first.dtype, first.bias is not None)
        self.fused_splits: tuple[int, ...] = tuple(splits)
        for name in self.projections:
            delattr(self, name)
