"""How far the queries of each tile see, where spans of tokens see each other both ways."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from pallas_kernels.paged_attention.inputs import AttentionInputs
from pallas_kernels.ragged import Tiles


class Reach(NamedTuple):
    """One past the last key. It is never past the sequence, whatever `visible_end` holds."""

    of_tile: jax.Array  # [tile]: at least `kv_end`, and 0 for one that is not in use
    of_rows: jax.Array  # [tile, ...]: at most `of_tile`


def plan_reach(inputs: AttentionInputs, tiles: Tiles, offsets: ArrayLike) -> Reach | None:
    """`offsets` say which of a tile's tokens each row is. None without spans."""
    if (visible_end := inputs.visible_end) is None:
        return None
    # No query sees further than the one after it, so a tile's last sees furthest.
    of_last = visible_end.at[tiles.first_token + tiles.num_tokens - 1].get(mode="clip")
    of_tile = jnp.clip(of_last, tiles.kv_end, inputs.ragged.kv_lens[tiles.sequence])
    of_tile = jnp.where(tiles.kv_end > 0, of_tile, 0)
    causal = jnp.add.outer(tiles.kv_end - tiles.num_tokens + 1, offsets)
    of_rows = visible_end.at[jnp.add.outer(tiles.first_token, offsets)].get(mode="clip")
    limit = of_tile.reshape(-1, *[1] * jnp.ndim(offsets))
    return Reach(of_tile, jnp.minimum(jnp.maximum(of_rows, causal), limit))
