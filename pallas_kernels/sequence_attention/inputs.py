"""What attention over whole sequences takes."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp

from pallas_kernels.segments import Segments
from pallas_kernels.window import Window


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SequenceInputs:
    """A token sees its own segment alone, and windows and chunks count from that one's start."""

    q: jax.Array  # [row, position, head, dim]
    k: jax.Array  # [row, position, kv_head, dim]
    v: jax.Array
    segments: Segments | None  # None if each row is one sequence
    sinks: jax.Array | None  # [head]
    scale: float = field(metadata={"static": True})
    window: Window = field(metadata={"static": True})


def pad_positions(x: jax.Array, multiple: int) -> jax.Array:
    return jnp.pad(x, [(0, 0), (0, -x.shape[1] % multiple)] + [(0, 0)] * (x.ndim - 2))
