"""A differentiable layer of experts in plain JAX, which costs only the experts in use.

Pairs of a token and an expert are ordered into tiles that have one expert each. A batched matmul
then takes some tiles and a copy of their experts. `lax.ragged_dot` would need no copy, but a CPU
expands it over all experts, and a GPU's is slow.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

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
    # Every index is different, so that the rows' gradients need no atomic sums.
    rows, spare = groups.rows.T, num_pairs + jnp.arange(num_tiles * tile_rows)
    pairs = spare.at[rows.ravel()].set(jnp.arange(num_pairs, dtype=spare.dtype))
    pairs = pairs.reshape(num_passes, -1, tile_rows)

    @partial(jax.checkpoint, prevent_cse=False)
    def run_tiles(tiles: tuple[jax.Array, ...]) -> jax.Array:
        y, share, experts = tiles
        y = (y * share).astype(x.dtype) if weighs_input else y
        for stage in stages:
            y = _multiply(y, stage, jnp.minimum(experts, num_experts - 1))
        return y if weighs_input else (y * share).astype(x.dtype)

    by_pair = jnp.tile(x, (num_choices, 1)), shares.T.reshape(-1, 1)
    tiles = *(_take(y, pairs) for y in by_pair), groups.tile_experts.reshape(num_passes, -1)
    out = _take(lax.map(run_tiles, tiles).reshape(len(spare), -1), rows)
    return out.reshape(num_choices, num_tokens, -1).sum(axis=0, dtype=jnp.float32)


def _take(x: jax.Array, index: jax.Array) -> jax.Array:
    return x.at[index].get(mode="fill", fill_value=0, unique_indices=True)


def _multiply(tiles: jax.Array, stage: Stage, experts: jax.Array) -> jax.Array:
    own: Any = stage.weights[experts]
    matrices = own.dequantize(tiles.dtype) if isinstance(own, Packed) else own
    parts = _einsum("trk,tpnk->trpn", tiles, matrices).astype(jnp.float32)
    if stage.bias is not None:
        parts += stage.bias[experts, None]
    out = stage.activation(*jnp.unstack(parts, axis=2)) if stage.activation else parts[:, :, 0]
    return out.astype(tiles.dtype)
