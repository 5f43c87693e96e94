"""What the convolution takes."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax

from pallas_kernels.ragged import Ragged

LENGTH_EPS = 1e-6  # added to a head's sum of squares


class HeadLengths(NamedTuple):
    """The first parts of a result are cut into heads, which are each scaled to their part's."""

    head_dim: int
    lengths: tuple[float, ...]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ConvInputs:
    """A sequence that begins with these tokens starts from zeros, whatever its slot holds."""

    x: jax.Array  # [token, channel]; any channels beyond those of `taps` are ignored
    taps: jax.Array  # [tap, channel]; the last multiplies the token itself
    bias: jax.Array | None  # [channel]
    tails: jax.Array  # [slot, taps - 1, channel], float32; donate it to update it in place
    slots: jax.Array  # [sequence]; padding names a spare one
    ragged: Ragged
    # Where to cut the result's channels. XLA would copy each part for the kernel that reads it.
    splits: tuple[int, ...] = field(default=(), metadata={"static": True})
    heads: HeadLengths | None = field(default=None, metadata={"static": True})
    # [sequence]: so many of its tail's last rows are taken back. `tails` must be that much longer.
    num_rejected: jax.Array | None = None
