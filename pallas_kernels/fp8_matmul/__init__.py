"""A matmul of FP8 weights and FP8 activations, which tensor cores run at twice bfloat16's rate.

Each token has its own scales, so its result does not depend on the other tokens' values.
"""

from typing import Any

import jax

from pallas_kernels.backend import Backend
from pallas_kernels.dense_matmul import Norm
from pallas_kernels.fp8_matmul import twin
from pallas_kernels.fp8_matmul.inputs import Fp8Inputs
from pallas_kernels.fp8_matmul.rows import TILE, Fp8Rows
from pallas_kernels.packed_matmul import Packed

__all__ = ["Fp8Inputs", "Fp8Rows", "fp8_matmul", "is_faster", "quantize"]


def is_faster(weights: jax.Array | Packed, num_rows: int, backend: Backend) -> bool:
    """Whether to quantize the rows that meet a matrix. A few only wait for its bytes."""
    takes_fp8 = backend.fp8_activations and isinstance(weights, Packed) and weights.takes_fp8
    return takes_fp8 and num_rows > TILE // 2


def quantize(x: jax.Array, backend: Backend, norm: Norm | None = None) -> Fp8Rows:
    """After any `norm`. A group that holds NaN or infinity makes its row's products non-finite."""
    if not backend.mosaic:
        return twin.quantize(norm(x) if norm else x)
    # Imported late: the module needs a newer JAX than the twin does.
    from pallas_kernels.fp8_matmul import hopper_quantize

    return hopper_quantize.quantize(x, norm)


def fp8_matmul(inputs: Fp8Inputs, backend: Backend) -> Any:
    """`[row, out]` or `Fp8Rows`, undefined in unused tiles."""
    if not backend.mosaic:
        return twin.multiply(inputs)
    from pallas_kernels.fp8_matmul import hopper

    return hopper.multiply(inputs, backend.num_sms)
