"""Where the sequences lie in a trainer's packed or padded rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


class Segments(NamedTuple):
    """Each is `[row, position]`. A run of padding is a segment too."""

    offsets: jax.Array  # from the start of the token's segment
    is_token: jax.Array  # and not padding

    @staticmethod
    def of(segment_ids: jax.Array) -> "Segments":
        """A segment is a run of one id, and 0 is padding."""
        index = jnp.arange(segment_ids.shape[1], dtype=jnp.int32)
        is_first = segment_ids != jnp.roll(segment_ids, 1, axis=1)
        return Segments(index - lax.cummax(is_first * index, axis=1), segment_ids != 0)

    @staticmethod
    def whole(num_rows: int, length: int) -> "Segments":
        offsets = jnp.broadcast_to(jnp.arange(length, dtype=jnp.int32), (num_rows, length))
        return Segments(offsets, jnp.ones(offsets.shape, bool))
