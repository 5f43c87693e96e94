"""What the grouped matmul takes."""

from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import jax

from pallas_kernels.dense_matmul.inputs import Activation
from pallas_kernels.packed_matmul.packed import Packed

Weights = TypeVar("Weights", bound="jax.Array | Packed")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GroupedInputs(Generic[Weights]):
    """For `activation(x @ weights[e, 0].T + bias[e, 0], ...)`, for each tile and its expert e."""

    x: jax.Array  # [row, in], in equal tiles
    weights: Weights  # [expert, part, out, in]; the parts are gate and up, or just up
    bias: jax.Array | None  # [expert, part, out]
    # [tile]; unused tiles name the number of experts. Inside the dense packed matmul it is None.
    tile_experts: Any
    activation: Activation | None = field(default=None, metadata={"static": True})  # of the parts

    @property
    def tile_rows(self) -> int:
        return len(self.x) // len(self.tile_experts)
