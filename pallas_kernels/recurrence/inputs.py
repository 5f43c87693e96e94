"""What a recurrence takes."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

from pallas_kernels.ragged import Ragged


class TokenInputs(NamedTuple):
    """Head h takes its query and key from group `h // (heads / groups)`."""

    q: jax.Array  # [token, group, key_dim]
    k: jax.Array  # [token, group, key_dim]
    v: jax.Array  # [token, head, value_dim]
    log_decay: jax.Array  # [token, head], float32, at most 0
    strength: jax.Array  # [token, head], float32


class SavedWrites(NamedTuple):
    """What up to n tentative tokens would do to a state: `S = S * decay + outer(value, key)`.

    Several blocks of a kernel read the first two, so a step must not write over the step before.
    They are rings, in which position p is at `p % (2 * n)`.
    """

    keys: Any  # [slot, 2 * n, group, key_dim], in the tokens' dtype
    decays: Any  # [slot, 2 * n, head], float32
    values: Any  # [slot, n, head, value_dim], float32


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RecurrenceInputs:
    """A sequence that begins with these tokens starts from zeros, whatever its slot holds."""

    by_token: TokenInputs
    states: jax.Array  # [slot, head, value_dim, key_dim], float32; donate it to update it in place
    slots: jax.Array  # [sequence]; padding names a spare one
    ragged: Ragged
    # With it, keys must have a length of at most 1, and for the kernels values must fit float16.
    delta_rule: bool = field(metadata={"static": True})
