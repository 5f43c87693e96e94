"""Rotary position embedding, and the ways of stretching it over longer contexts."""

import math
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.backend import Backend
from pallas_kernels.rounding import fence


@dataclass(frozen=True)
class Rope:
    """Rotates channels i and i + len(frequencies) by `position * frequencies[i]`, and no others.

    There is no table, so nothing grows with the context and sleep has nothing to lose.
    """

    frequencies: tuple[float, ...]
    magnitude: float = 1.0
    pairs_neighbours: bool = False  # channels 2 i and 2 i + 1 instead
    axes: tuple[int, ...] = ()  # M-RoPE: which of a token's three positions each frequency takes

    @classmethod
    def plain(cls, dim: int, theta: float) -> "Rope":
        return cls(tuple(theta ** (-channel / dim) for channel in range(0, dim, 2)))

    def __call__(self, x: jax.Array, positions: jax.Array, backend: Backend) -> jax.Array:
        """`x` is `[..., token, head, dim]`. `positions` is `[..., token]` or `[..., token, 3]`."""
        if positions.ndim == x.ndim - 2:
            by_pair = positions[..., None, None]
        else:  # selections, which XLA fuses as it does a broadcast
            axes = np.array(self.axes or 0)
            time, row, column = jnp.split(positions[..., None, :], 3, axis=-1)
            by_pair = jnp.where(axes == 0, time, jnp.where(axes == 1, row, column))
        angles = fence(by_pair * np.array(self.frequencies, np.float32), backend)
        cos, sin = (fence(part(angles) * self.magnitude, backend) for part in (jnp.cos, jnp.sin))
        num_pairs = len(self.frequencies)
        low, high, rest = jnp.split(x, [num_pairs, 2 * num_pairs], axis=-1)
        if self.pairs_neighbours:  # queries and keys both come out reordered, which no score sees
            low, high = x[..., : 2 * num_pairs : 2], x[..., 1 : 2 * num_pairs : 2]
        new_low = fence(low * cos, backend) - fence(high * sin, backend)
        new_high = fence(high * cos, backend) + fence(low * sin, backend)
        return fence(jnp.concatenate([new_low, new_high, rest], axis=-1), backend, x.dtype)

    def interleave_axes(self, num_rows: int, num_columns: int) -> "Rope":
        """Frequencies take time, row and column in turn. Time also takes what those two leave."""
        counts, pairs = (0, num_rows, num_columns), range(len(self.frequencies))
        return replace(self, axes=tuple(i % 3 if i // 3 < counts[i % 3] else 0 for i in pairs))

    def keep_fastest(self, share: float) -> "Rope":
        """The other pairs stand still."""
        is_kept = np.arange(len(self.frequencies)) < int(share * len(self.frequencies))
        return replace(self, frequencies=tuple((self.frequencies * is_kept).tolist()))

    def stretch(self, factor: float, share: np.ndarray | float = 1.0) -> "Rope":
        """Slows each frequency by `factor` to the extent of its `share`, from 0 to 1."""
        share = np.clip(share, 0, 1)
        slowed = np.array(self.frequencies) * (1 - share + share / factor)
        return replace(self, frequencies=tuple(slowed.tolist()))

    def stretch_llama3(self, factor: float, context: int, low: float, high: float) -> "Rope":
        """Slows channels that turn under `low` times in `context`, blending up to `high`."""
        turns = context * np.array(self.frequencies) / (2 * math.pi)
        # Llama 4 sets low == high, which makes the blend a step.
        return self.stretch(factor, (high - turns) / (high - low) if high > low else turns < low)

    def stretch_yarn(
        self, factor: float, context: int, slow: float, fast: float, truncate: bool
    ) -> "Rope":
        """Like `stretch_llama3`, but the blend is linear in the channel's index."""
        num_pairs = len(self.frequencies)
        first, last = (
            math.log(2 * math.pi * turns / context) / math.log(self.frequencies[1])
            for turns in (fast, slow)
        )
        if truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * num_pairs - 1)
        return self.stretch(factor, (np.arange(num_pairs) - first) / (last - first or 1e-3))


@dataclass(frozen=True)
class Temperature:
    """Scales queries, to sharpen attention after each `step` positions."""

    scale: float
    step: int
    first_position: int = 0

    def __call__(self, q: jax.Array, positions: jax.Array, backend: Backend) -> jax.Array:
        steps = ((positions + self.first_position) // self.step).astype(jnp.float32)
        # On a CPU, `log1p` rounds by the shape.
        growth = jnp.log(1 + steps) if backend.invariant else jnp.log1p(steps)
        return fence(
            q * (1 + fence(self.scale * growth[..., None, None], backend)), backend, q.dtype
        )
