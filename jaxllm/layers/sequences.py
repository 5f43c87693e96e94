"""A trainer's rows of whole sequences, as layers see them."""

from dataclasses import dataclass, field
from typing import ClassVar

import jax
from jax import Array

from pallas_kernels.backend import Backend
from pallas_kernels.segments import Segments


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sequences:
    """Takes the place of a step's `Batch`. Activations are `[row, position, ...]`.

    Those of padding must stay finite, or they would spoil the gradients.
    """

    rope_positions: Array  # [row, position]
    segments: Segments | None  # None if each row is one sequence
    routed_experts: Array | None  # [row, position, choice], for the layer at hand
    may_use_cudnn: bool = field(metadata={"static": True})

    backend: ClassVar[Backend] = Backend()
    num_shards: ClassVar[int] = 1
