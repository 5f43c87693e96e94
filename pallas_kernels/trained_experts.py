"""A differentiable layer of experts in plain JAX, which costs only the experts in use.

Pairs of a token and an expert are ordered into tiles that have one expert each. A batched matmul
then takes some tiles and a copy of their experts. `lax.ragged_dot` would need no copy, but a CPU
expands it over all experts, and a GPU's is slow.

No array of all tiles starts as zeros, as a scan's result or a gather's gradient would. For a GPU,
XLA makes those zeros for every layer in one kernel, and so holds them all at once.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.derivatives import move_rows, with_derivative_of
from pallas_kernels.experts import Stage
from pallas_kernels.grouped_matmul.groups import group_by_counts
from pallas_kernels.packed_matmul import Packed

_MAX_TILE_ROWS = 512  # with so many, copying an expert costs about as much as multiplying by it
_NUM_PASSES = 8  # over the tiles, so that the copies are a fraction of the layer's weights

_einsum = partial(jnp.einsum, precision=lax.Precision.HIGHEST)


def run_trained_experts(
    x: jax.Array,
    expert_ids: jax.Array,
    shares: jax.Array,
    stages: Sequence[Stage],
    weighs_input: bool,
) -> jax.Array:
    """As `run_experts`. If it `weighs_input`, a share scales an expert's input instead."""
    (num_tokens, num_choices), num_pairs = expert_ids.shape, expert_ids.size
    num_experts = stages[0].weights.shape[0]
    # Each expert wastes less than a tile, which is no more than the mean load.
    tile_rows = min(_MAX_TILE_ROWS, 1 << max(num_pairs // num_experts, 1).bit_length() - 1)
    num_tiles = (num_pairs + num_experts * (tile_rows - 1)) // tile_rows
    num_passes = min(_NUM_PASSES, num_tiles)
    num_tiles += -num_tiles % num_passes
    groups = group_by_counts(expert_ids, num_experts, num_tiles, tile_rows)
    rows, spare = groups.rows.T.ravel(), num_pairs + jnp.arange(num_tiles * tile_rows)
    pairs = spare.at[rows].set(jnp.arange(num_pairs, dtype=spare.dtype))

    def in_tiles(by_pair: jax.Array) -> jax.Array:
        return move_rows(by_pair, pairs, rows).reshape(num_passes, -1, tile_rows, by_pair.shape[1])

    @partial(jax.checkpoint, prevent_cse=False)
    def run_pass(tiles: jax.Array, own: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
        index, y, share, experts = own
        y = with_derivative_of(y, tiles[index])  # so that no copy of `tiles` is kept for each pass
        y = (y * share).astype(x.dtype) if weighs_input else y
        for stage in stages:
            y = _multiply(y, stage, jnp.minimum(experts, num_experts - 1))
        y = y if weighs_input else (y * share).astype(x.dtype)
        tiles, y = lax.optimization_barrier((tiles, y))  # or the backward pass would copy `tiles`
        return tiles.at[index].set(y), None

    tiles, tile_shares = in_tiles(jnp.tile(x, (num_choices, 1))), in_tiles(shares.T.reshape(-1, 1))
    experts = groups.tile_experts.reshape(num_passes, -1)
    by_pass = jnp.arange(num_passes), lax.stop_gradient(tiles), tile_shares, experts
    out = move_rows(lax.scan(run_pass, tiles, by_pass)[0].reshape(len(spare), -1), rows, pairs)
    return out.reshape(num_choices, num_tokens, -1).sum(axis=0, dtype=jnp.float32)


def _multiply(tiles: jax.Array, stage: Stage, experts: jax.Array) -> jax.Array:
    own: Any = stage.weights[experts]
    matrices = own.dequantize(tiles.dtype) if isinstance(own, Packed) else own
    parts = _einsum("trk,tpnk->trpn", tiles, matrices).astype(jnp.float32)
    if stage.bias is not None:
        parts += stage.bias[experts, None]
    out = stage.activation(*jnp.unstack(parts, axis=2)) if stage.activation else parts[:, :, 0]
    return out.astype(tiles.dtype)
