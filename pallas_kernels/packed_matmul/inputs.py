"""What the packed matmul takes."""

from dataclasses import dataclass, field

import jax
from jax.typing import DTypeLike

from pallas_kernels.packed_matmul.packed import Packed


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PackedInputs:
    """For `x @ weights.T`."""

    x: jax.Array  # [token, in]; the kernels round float16 to bfloat16
    weights: Packed  # [out, in]; the kernels need `out` to be a multiple of `ROW_MULTIPLE`
    out_dtype: DTypeLike | None = field(default=None, metadata={"static": True})  # if not that of x
