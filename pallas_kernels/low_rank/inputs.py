"""The slots of LoRA adapters for one matmul, and the slot that each token uses."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp

RANK_MULTIPLE = 16  # for a dense matrix's kernels


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Adapters:
    """For `factors * (y + b @ a @ x)`, where `y` is a matrix's own product with a token `x`.

    The arrays hold all layers that are alike, and a dense matrix is one expert. Each slot has a run
    of equally many *ranks*. `b` must be finite, since it also meets the zeros of other tokens.
    """

    a: jax.Array  # [layer, expert, part, slot * rank, in]
    b: jax.Array  # [layer, expert, out, slot * rank]
    factors: jax.Array  # [layer, expert, id, out], float32: DoRA's, and otherwise 1
    layer: jax.Array  # [1]
    ids: jax.Array  # [token]: 0 for none, and otherwise one more than the slot
    part_sizes: tuple[int, ...] = field(metadata={"static": True})  # runs of `out`
    rank: int = field(metadata={"static": True})

    def own_ranks(self, h: jax.Array, ids: jax.Array) -> jax.Array:
        """Of `h [token, slot * rank]`. By selection, since another slot's values may be NaN."""
        return jnp.where(ids[:, None] == 1 + jnp.arange(h.shape[-1]) // self.rank, h, 0)

    def scaled(self, y: jax.Array, ids: jax.Array, experts: jax.Array | int = 0) -> jax.Array:
        return y * self.factors.at[self.layer[0], experts, ids].get(mode="clip")
