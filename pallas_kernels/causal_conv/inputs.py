"""What the convolution takes."""

from dataclasses import dataclass

import jax

from pallas_kernels.ragged import Ragged


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ConvInputs:
    """A sequence that begins with these tokens starts from zeros, whatever its slot holds."""

    x: jax.Array  # [token, channel]
    taps: jax.Array  # [tap, channel]; the last multiplies the token itself
    bias: jax.Array | None  # [channel]
    tails: jax.Array  # [slot, taps - 1, channel], float32; donate it to update it in place
    slots: jax.Array  # [sequence]; padding names a spare one
    ragged: Ragged
