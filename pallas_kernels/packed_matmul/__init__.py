"""A matmul with quantized weights, which stay packed until they are in registers.

`grouped_matmul` takes the same `Packed` for experts.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp

from pallas_kernels.backend import Backend
from pallas_kernels.packed_matmul import twin
from pallas_kernels.packed_matmul.inputs import PackedInputs
from pallas_kernels.packed_matmul.packed import ROW_MULTIPLE, Encoding, Packed

__all__ = ["ROW_MULTIPLE", "Encoding", "Packed", "PackedInputs", "packed_matmul", "takes_kernel"]

# With more, it is faster to dequantize the whole matrix for cuBLAS.
MAX_KERNEL_TOKENS = 1024
MAX_PORTABLE_TILE = 16  # tokens; up to here that kernel is the faster on Hopper too
_MAX_TILE = 128


def packed_matmul(inputs: PackedInputs, backend: Backend) -> jax.Array:
    x, weights = inputs.x, inputs.weights
    if weights.order is not None:
        x = jnp.take(x, weights.order, axis=-1, mode="clip")
    inputs = PackedInputs(x, replace(weights, order=None), jnp.dtype(inputs.out_dtype or x.dtype))
    if not takes_kernel(len(x), backend):
        return twin.multiply(inputs, backend.invariant)
    # Imported late: the modules need a newer JAX than the twin does.
    from pallas_kernels.packed_matmul import hopper, hopper_prefill, portable

    kernel = hopper if len(x) <= _MAX_TILE else hopper_prefill
    if backend.portable:
        kernel = portable
    elif backend.invariant:
        # Hopper's two give the same bits. Unsplit, the persistent one may leave most SMs idle.
        kernel = hopper if 3 * hopper_prefill.count_units(inputs) < backend.num_sms else kernel
    elif len(x) <= MAX_PORTABLE_TILE * weights.bytes_per_value:
        kernel = portable  # with more codes to a byte, it is sooner limited by its arithmetic
    return kernel.multiply(inputs, backend.num_sms, may_split=not backend.invariant)


def takes_kernel(num_tokens: int, backend: Backend) -> bool:
    is_few = num_tokens <= MAX_KERNEL_TOKENS
    return backend.has_kernel("packed_matmul") and (is_few or backend.invariant)
