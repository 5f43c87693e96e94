"""Orders (token, expert) pairs into tiles that have one expert each, without a sort."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.backend import Backend

_MIN_KERNEL_ROWS = 8  # wgmma's narrowest
_MAX_ROWS = 128


class Groups(NamedTuple):
    tile_experts: jax.Array  # [tile]; the number of experts for an unused tile
    rows: jax.Array  # [token, choice]: where each pair is; past the end if it has no expert
    tokens: jax.Array  # [row]: the token that it takes; any, for a spare row

    @property
    def tile_rows(self) -> int:
        return len(self.tokens) // len(self.tile_experts)

    @property
    def tiles_are_alike(self) -> bool:
        """Whether every tile takes all the tokens, whichever of them chose its expert."""
        return len(self.rows) <= min(self.tile_rows, _MIN_KERNEL_ROWS)

    def combine(self, y: jax.Array, shares: jax.Array) -> jax.Array:
        """`[row, size]` to `[token, size]`: the sum of each token's rows times their shares."""
        # XLA makes one fast loop of these terms, but is ten times as slow with a reduction.
        first, *others = (
            jnp.where(rows < len(y), jnp.take(y, rows[:, 0], axis=0, mode="clip"), 0) * share
            for rows, share in zip(self.rows.T[..., None], shares.T[..., None], strict=True)
        )
        return sum(others, first)


def group_by_expert(
    expert_ids: jax.Array, num_experts: int, backend: Backend, *, out_of: int = 0
) -> Groups:
    """`expert_ids` is `[token, choice]`. A pair that names `num_experts` gets no row.

    `out_of` is how many experts the tokens chose from, if other devices have the rest.
    """
    # Tiles of at least twice the mean load, so that few experts need a second.
    twice = 2 * expert_ids.size // (out_of or num_experts)
    wanted = min(len(expert_ids), _MAX_ROWS, max(twice, 16 if twice > 4 else _MIN_KERNEL_ROWS))
    tile_rows = max(_MIN_KERNEL_ROWS if backend.mosaic else 1, 1 << (wanted - 1).bit_length())
    are_few = len(expert_ids) <= _MIN_KERNEL_ROWS
    return (_by_first_pair if are_few else _by_counts)(expert_ids, num_experts, tile_rows)


def _by_first_pair(expert_ids: jax.Array, num_experts: int, tile_rows: int) -> Groups:
    """Each pair has a tile, which is used if no pair before it names its expert."""
    ids, pair, num_tokens = expert_ids.ravel(), jnp.arange(expert_ids.size), len(expert_ids)
    num_rows, first = len(ids) * tile_rows, pair
    if num_tokens > 1:  # one token's experts differ
        first = jnp.where(ids[:, None] == ids, pair, len(ids)).min(axis=1)
    rows = first.reshape(expert_ids.shape) * tile_rows + jnp.arange(num_tokens)[:, None]
    return Groups(
        jnp.where(first == pair, ids, num_experts) if num_tokens > 1 else ids,
        jnp.where(expert_ids < num_experts, rows, num_rows),
        jnp.minimum(jnp.arange(num_rows) % tile_rows, num_tokens - 1),
    )


def _by_counts(expert_ids: jax.Array, num_experts: int, tile_rows: int) -> Groups:
    chosen = (expert_ids[:, :, None] == jnp.arange(num_experts)).any(axis=1)
    num_so_far = jnp.cumsum(chosen, axis=0, dtype=jnp.int32)
    tile_counts = (num_so_far[-1] + tile_rows - 1) // tile_rows
    tile_ends = jnp.cumsum(tile_counts)
    # Each expert wastes less than one tile. So the last row is spare if any pair has none.
    max_tiles = min(expert_ids.size, (expert_ids.size + num_experts * (tile_rows - 1)) // tile_rows)
    tile_experts = jnp.searchsorted(
        tile_ends, jnp.arange(max_tiles), side="right", method="compare_all"
    )
    num_rows, row_by_expert = max_tiles * tile_rows, (tile_ends - tile_counts) * tile_rows
    rows = jnp.take_along_axis(
        row_by_expert + num_so_far - 1, expert_ids, axis=1, mode="fill", fill_value=num_rows
    )
    tokens = (
        jnp.zeros(num_rows, jnp.int32).at[rows].set(jnp.arange(len(rows))[:, None], mode="drop")
    )
    return Groups(tile_experts, rows, tokens)
