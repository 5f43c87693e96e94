"""What the FP8 matmul takes."""

from dataclasses import dataclass, field
from typing import Any

import jax
from jax.typing import DTypeLike

from pallas_kernels.dense_matmul.inputs import Activation
from pallas_kernels.fp8_matmul.rows import Fp8Rows
from pallas_kernels.packed_matmul.packed import Packed


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Fp8Inputs:
    """As `GroupedInputs`. A dense matrix is one expert, whose halves are its parts if gated."""

    x: Fp8Rows
    weights: Packed  # [expert, part, out, in] or [out, in], for which `takes_fp8` holds
    bias: jax.Array | None  # like the weights, less the last axis
    tile_experts: Any  # None for a dense matrix
    activation: Activation | None = field(metadata={"static": True})
    out_dtype: DTypeLike | None = field(metadata={"static": True})  # None gives `Fp8Rows`
    residual: jax.Array | None = None  # added to a dense result; it may be written over
