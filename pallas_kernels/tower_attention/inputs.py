"""What attention in a tower takes."""

from dataclasses import dataclass, field

import jax


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TowerInputs:
    """Every patch of a tile sees all of that tile's real patches."""

    q: jax.Array  # [tile, patch, head, dim]
    k: jax.Array  # [tile, patch, kv_head, dim]
    v: jax.Array  # finite, in the padding too
    length: jax.Array | None  # int32, at least 1: how many patches are real. None if all are
    scale: float = field(metadata={"static": True})
