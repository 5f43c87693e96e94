"""What LoRA adapters add to a matmul, where each token may have another adapter."""

import jax
import jax.numpy as jnp

from pallas_kernels.backend import MOSAIC_CHANNEL_MULTIPLE, Backend
from pallas_kernels.grouped_matmul import GroupedInputs, Groups, grouped_matmul, kernel_obstacle
from pallas_kernels.low_rank import invariant, twin
from pallas_kernels.low_rank.inputs import RANK_MULTIPLE, Adapters
from pallas_kernels.rounding import fence

__all__ = ["RANK_MULTIPLE", "Adapters", "adapt", "adapt_experts", "adapt_rows"]

_MAX_KERNEL_RANKS = 256  # of all slots: the widest `wgmma`


def adapt(y: jax.Array, x: jax.Array, adapters: Adapters, backend: Backend) -> jax.Array:
    """`y` is a dense matrix's own product with `x`. The result is float32.

    What is added does not depend on `y`, so a GPU can compute the two side by side.
    """
    if len(x) == 1 and not backend.invariant:
        added = twin.multiply_one(x, adapters)
    elif backend.mosaic and not backend.portable and _suits_kernels(x, adapters):
        # Imported late: the module needs a newer JAX than the twin does.
        from pallas_kernels.low_rank import hopper

        added = hopper.multiply(x, adapters, backend.num_sms, not backend.invariant)
    elif backend.invariant:
        added = invariant.multiply(x, adapters, backend)
    else:
        added = twin.multiply(x, adapters)
    return adapters.scaled(fence(y, backend).astype(jnp.float32) + added, adapters.ids)


def adapt_rows(
    rows: jax.Array, token_ids: jax.Array, adapters: Adapters, backend: Backend
) -> jax.Array:
    """For an embedding's `rows`. Its input is one-hot, and so picks a column of `a`."""
    layer, ids = adapters.layer[0], adapters.ids
    h = adapters.a.at[layer, 0, 0, :, token_ids].get(mode="clip")
    own, b = adapters.own_ranks(h, ids), adapters.b[layer, 0]
    added = invariant.expand(own, b, backend) if backend.invariant else twin.product(own, b)
    return adapters.scaled(rows.astype(jnp.float32) + added, ids)


def adapt_experts(
    y: jax.Array, x: jax.Array, groups: Groups, adapters: Adapters, backend: Backend
) -> jax.Array:
    """As `adapt`, for rows in tiles that have one expert each."""
    (num_layers, num_experts), experts = adapters.a.shape[:2], groups.tile_experts
    among_all = adapters.layer * num_experts + experts
    among_all = jnp.where(experts < num_experts, among_all, num_layers * num_experts)

    def by_tile(rows: jax.Array, stacked: jax.Array) -> jax.Array:
        weights = stacked.reshape(num_layers * num_experts, 1, *stacked.shape[-2:])
        if not kernel_obstacle(*weights.shape[2:]):
            return grouped_matmul(GroupedInputs(rows, weights, None, among_all), backend)
        own = jnp.take(weights[:, 0], among_all, axis=0, mode="clip")
        return twin.product(rows.reshape(len(own), groups.tile_rows, -1), own).reshape(len(x), -1)

    ids = jnp.take(adapters.ids, groups.tokens, mode="clip")
    if backend.invariant:
        added = invariant.multiply_experts(x, among_all, ids, adapters, backend)
    else:
        added = by_tile(adapters.own_ranks(by_tile(x, adapters.a), ids), adapters.b)
    return adapters.scaled(y.astype(jnp.float32) + added, ids, experts.repeat(groups.tile_rows))


def _suits_kernels(x: jax.Array, adapters: Adapters) -> bool:
    (num_tokens, in_size), (out_size, num_ranks) = x.shape, adapters.b.shape[2:]
    is_aligned = in_size % MOSAIC_CHANNEL_MULTIPLE == 0 and out_size % 8 == 0
    has_whole_tiles = num_tokens < 8 or num_tokens % 8 == 0
    is_narrow = num_ranks <= _MAX_KERNEL_RANKS
    return is_aligned and has_whole_tiles and is_narrow and x.dtype == adapters.b.dtype
