"""What the attention kernels have in common. Row r of a tile is its token `r // tile_heads`."""

from functools import reduce

import jax
import jax.numpy as jnp

from pallas_kernels._mosaic import iota, rem
from pallas_kernels.ragged import Tiles
from pallas_kernels.window import Window


def visible(
    window: Window,
    tile_heads: int,
    shape: tuple[int, ...],
    first_key: jax.Array,
    first_position: jax.Array,
) -> jax.Array:
    """`[row, key]`, for a tile whose first query is at `first_position`."""
    row, key = iota(shape, 0), iota(shape, 1) + first_key
    # key <= first_position + row // tile_heads, without the division
    is_visible = (key - first_position) * tile_heads <= row
    if window:
        first_blind = window.size + (key - rem(key, window.size) if window.chunked else key)
        is_visible &= row < (first_blind - first_position) * tile_heads
    return is_visible


def token_places(tiles: Tiles, tile_tokens: int, num_tokens: int) -> jax.Array:
    """Where each token would be, were every tile full."""
    token = jnp.arange(num_tokens)
    tile = jnp.sum(token[:, None] >= tiles.first_token + tiles.num_tokens, axis=1)
    return tile * tile_tokens + token - tiles.first_token.at[tile].get(mode="clip")


def merge_splits(partials: jax.Array, log_totals: jax.Array) -> jax.Array:
    """Of `[split, token, head, dim]` and `[split, token, head]`."""
    # Unrolled, XLA makes one small kernel of this; written as a reduction, four.
    # It would also give the peak a kernel of its own, were that not as wide as the result.
    logs = [x[..., None] + 0 * part for x, part in zip(log_totals, partials, strict=True)]
    peak = reduce(jnp.maximum, logs)
    weights = [jnp.exp2(log - peak) for log in logs]
    weighted = sum(weight * part for weight, part in zip(weights, partials, strict=True))
    return jnp.divide(weighted, sum(weights)).astype(partials.dtype)
