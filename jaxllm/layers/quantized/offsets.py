"""A packed matrix whose groups each add a float of their own, which the kernels cannot."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.backend import Backend
from pallas_kernels.packed_matmul import Packed, PackedInputs, packed_matmul, takes_kernel
from pallas_kernels.rounding import fence


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PackedWithOffsets(Packed):
    """`code * scale + offset`, as in GGUF's Q4_1 and Q5_1."""

    offsets: Any = None  # [group, row]

    def dequantize(self, dtype: DTypeLike) -> jax.Array:
        offsets = jnp.repeat(self.offsets.mT, self.encoding.group_size, axis=-1)
        values = super().dequantize(jnp.float32)
        return (values + offsets[..., : self.encoding.in_size]).astype(dtype)

    def multiply_apart(self, x: jax.Array, backend: Backend) -> jax.Array:
        """In float32. An offset multiplies the sum of its group's inputs, in a small matmul."""
        # An offset nearly cancels the middle code, which is therefore taken off before rounding.
        middle = 8 if self.high_words is None else 16
        centered = Packed(
            replace(self.encoding, zero=middle), self.words, self.high_words, self.scales
        )
        offsets = self.offsets.astype(jnp.float32) + middle * self.scales.astype(jnp.float32)
        if backend.invariant:  # XLA's sums vary, so the offsets are the scales of a matrix of ones
            ones = replace(self.encoding, zero=-1), jnp.zeros_like(self.words)
            shifts = packed_matmul(PackedInputs(x, Packed(*ones, None, offsets), "f4"), backend)
        else:
            sums = x.reshape(len(x), -1, self.encoding.group_size).sum(axis=-1, dtype=jnp.float32)
            shifts = sums @ offsets[: sums.shape[1]]
        return packed_matmul(PackedInputs(x, centered, jnp.float32), backend) + shifts


def multiply_packed(inputs: PackedInputs, backend: Backend) -> jax.Array:
    """`packed_matmul`, for weights with or without offsets. Its twin dequantizes either."""
    x, weights = inputs.x, inputs.weights
    if takes_kernel(len(x), backend) and isinstance(weights, PackedWithOffsets):
        return fence(weights.multiply_apart(x, backend), backend, inputs.out_dtype or x.dtype)
    return packed_matmul(inputs, backend)
