"""A ragged batch, and its tiles: runs of tokens that belong to one sequence."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Ragged:
    """Sequences whose new tokens share one axis. Padding sequences own none, and come last."""

    query_starts: jax.Array  # [sequence + 1]: s owns `query_starts[s]:query_starts[s + 1]`
    kv_lens: jax.Array  # [sequence]: its length with these tokens; 0 for padding
    # A promise that none has more.
    tokens_per_sequence: int | None = field(default=None, metadata={"static": True})

    @property
    def is_decode(self) -> bool:
        return self.tokens_per_sequence == 1


class Rollback(NamedTuple):
    """What recurrent state needs where a step's tokens are *tentative*: only the next step knows
    how many of them stay. Each has an entry for each sequence, and decoding sequences come first.
    """

    num_kept: jax.Array  # of the tentative tokens of its step before; 0 if that had none
    num_rejected: jax.Array  # the others
    is_tentative: jax.Array  # whether this step's are, as int32
    is_decoding: jax.Array  # as int32. Only such a sequence may have any of the above

    def settled(self) -> "Rollback":
        """For the next step, if none of this one's tokens are tentative."""
        none = jnp.zeros_like(self.num_kept)
        return Rollback(none, none, none, self.is_decoding)


class Tiles(NamedTuple):
    """One entry per tile. Tiles in use come first; the rest have no tokens and no keys."""

    sequence: jax.Array
    first_token: jax.Array  # on the batch's token axis
    num_tokens: jax.Array
    kv_end: jax.Array  # one past the position of the tile's last token


def plan_tiles(ragged: Ragged, num_tokens: int, tile_tokens: int) -> Tiles:
    query_starts, kv_lens, num_seqs = ragged.query_starts, ragged.kv_lens, len(ragged.kv_lens)
    if ragged.is_decode:
        index = jnp.arange(num_seqs, dtype=jnp.int32)
        return Tiles(index, index, jnp.minimum(kv_lens, 1), kv_lens)

    query_lens = jnp.diff(query_starts)
    if ragged.tokens_per_sequence and ragged.tokens_per_sequence <= tile_tokens:
        return Tiles(jnp.arange(num_seqs, dtype=jnp.int32), query_starts[:-1], query_lens, kv_lens)
    tiles_per_seq = (query_lens + tile_tokens - 1) // tile_tokens
    tile_ends = jnp.cumsum(tiles_per_seq)
    # Each sequence wastes less than one tile.
    max_tiles = min(num_tokens, (num_tokens + num_seqs * (tile_tokens - 1)) // tile_tokens)
    tile = jnp.arange(max_tiles, dtype=jnp.int32)
    sequence = jnp.searchsorted(tile_ends, tile, side="right", method="compare_all")
    sequence = jnp.minimum(sequence, num_seqs - 1)
    offset = (tile - (tile_ends - tiles_per_seq)[sequence]) * tile_tokens
    count = jnp.clip(query_lens[sequence] - offset, 0, tile_tokens)
    kv_end = (kv_lens - query_lens)[sequence] + offset + count
    return Tiles(sequence, query_starts[sequence] + offset, count, jnp.where(count > 0, kv_end, 0))
