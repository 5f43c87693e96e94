"""What the low-rank product takes."""

from dataclasses import dataclass, field

import jax

from pallas_kernels.adapters import Adapters
from pallas_kernels.dense_matmul import Activation


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LowRankInputs:
    """For `gating(factors * (y + b @ a @ x) + bias) + residual`, in the dtype of `y`."""

    x: jax.Array  # [token, in]
    y: jax.Array  # [token, out]: the matrix's own product with `x`
    adapters: Adapters
    bias: jax.Array | None = None  # [out]
    residual: jax.Array | None = None  # like the result
    gating: Activation | None = field(default=None, metadata={"static": True})  # of the two halves
