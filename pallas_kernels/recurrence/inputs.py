"""What a recurrence reads for each token."""

from typing import NamedTuple

import jax


class Inputs(NamedTuple):
    """Head h takes its query and key from group `h // (heads / groups)`."""

    q: jax.Array  # [token, group, key_dim]
    k: jax.Array  # [token, group, key_dim]
    v: jax.Array  # [token, head, value_dim]
    log_decay: jax.Array  # [token, head], float32, at most 0
    strength: jax.Array  # [token, head], float32
