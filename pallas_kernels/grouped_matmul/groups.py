"""Orders (token, expert) pairs into tiles that have one expert each, without a sort."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.backend import Backend
from pallas_kernels.rounding import fence

_MIN_KERNEL_ROWS = 8  # wgmma's narrowest
_MAX_ROWS = 128
_MAX_KERNEL_PAIRS = 4096  # for its one block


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

    def combine(self, y: jax.Array, shares: jax.Array, backend: Backend) -> jax.Array:
        """`[row, size]` to `[token, size]`: the sum of each token's rows times their shares."""
        # XLA makes one fast loop of these terms, but is ten times as slow with a reduction.
        terms = (
            jnp.where(rows < len(y), jnp.take(y, rows[:, 0], axis=0, mode="clip"), 0) * share
            for rows, share in zip(self.rows.T[..., None], shares.T[..., None], strict=True)
        )
        first, *others = (fence(term, backend) for term in terms)
        return sum(others, first)


def group_by_expert(
    expert_ids: jax.Array,
    num_experts: int,
    backend: Backend,
    *,
    is_token: jax.Array | None = None,
    out_of: int = 0,
) -> Groups:
    """`expert_ids` is `[token, choice]`. A pair that names `num_experts` gets no row.

    Nor does padding, for which `is_token [token]` is false or 0. `out_of` is how many experts the
    tokens chose from, if other devices have the rest.
    """
    num_tokens, num_pairs = len(expert_ids), expert_ids.size
    # Tiles of at least twice the mean load, so that few experts need a second.
    twice = 2 * num_pairs // (out_of or num_experts)
    wanted = min(num_tokens, _MAX_ROWS, max(twice, 16 if twice > 4 else _MIN_KERNEL_ROWS))
    tile_rows = max(_MIN_KERNEL_ROWS if backend.mosaic else 1, 1 << (wanted - 1).bit_length())
    # Each expert wastes less than one tile. So the last row is spare if any pair has none.
    num_tiles = min(num_pairs, (num_pairs + num_experts * (tile_rows - 1)) // tile_rows)
    are_few = num_tokens <= _MIN_KERNEL_ROWS
    if backend.has_kernel("routing") and num_tokens > 1 and num_pairs <= _MAX_KERNEL_PAIRS:
        # Imported late: the module needs a newer JAX than the twin does.
        from pallas_kernels.grouped_matmul.portable_groups import group

        is_token = jnp.ones(num_tokens, bool) if is_token is None else is_token
        num_tiles = min(num_pairs, num_experts) if are_few else num_tiles
        return Groups(*group(expert_ids, is_token, num_experts, num_tiles, tile_rows, are_few))
    if is_token is not None:
        expert_ids = jnp.where(is_token[:, None], expert_ids, num_experts)
    if are_few:
        return _by_first_pair(expert_ids, num_experts, tile_rows)
    return group_by_counts(expert_ids, num_experts, num_tiles, tile_rows)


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


def group_by_counts(
    expert_ids: jax.Array, num_experts: int, num_tiles: int, tile_rows: int
) -> Groups:
    chosen = (expert_ids[:, :, None] == jnp.arange(num_experts)).any(axis=1)
    num_so_far = jnp.cumsum(chosen, axis=0, dtype=jnp.int32)
    tile_counts = (num_so_far[-1] + tile_rows - 1) // tile_rows
    tile_ends = jnp.cumsum(tile_counts)
    tile_experts = jnp.searchsorted(
        tile_ends, jnp.arange(num_tiles), side="right", method="compare_all"
    )
    num_rows, row_by_expert = num_tiles * tile_rows, (tile_ends - tile_counts) * tile_rows
    rows = jnp.take_along_axis(
        row_by_expert + num_so_far - 1, expert_ids, axis=1, mode="fill", fill_value=num_rows
    )
    tokens = (
        jnp.zeros(num_rows, jnp.int32).at[rows].set(jnp.arange(len(rows))[:, None], mode="drop")
    )
    return Groups(tile_experts, rows, tokens)
