"""A causal depthwise convolution followed by SiLU, over a ragged batch.

A sequence's tail is its last inputs, oldest first: `taps - 1` of them, and any tentative ones.
"""

import jax

from pallas_kernels.backend import Backend
from pallas_kernels.causal_conv import twin
from pallas_kernels.causal_conv.inputs import ConvInputs, HeadLengths
from pallas_kernels.causal_conv.twin import convolve_from_zero, into_parts

__all__ = [
    "ConvInputs",
    "HeadLengths",
    "causal_conv",
    "convolve_from_zero",
    "into_parts",
    "kernel_obstacle",
]

_MAX_TAPS = 8


def kernel_obstacle(num_taps: int, num_channels: int) -> str | None:
    """Why the kernel cannot take these sizes, if it cannot."""
    if num_channels % 128 or num_taps > _MAX_TAPS:
        return f"no kernel takes a convolution of {num_taps} taps over {num_channels} channels"
    return None


def causal_conv(inputs: ConvInputs, backend: Backend) -> tuple[list[jax.Array], jax.Array]:
    """The result's parts, undefined for tokens that no sequence owns, and the new tails."""
    if not backend.has_kernel("causal_conv") or kernel_obstacle(*inputs.taps.shape):
        return twin.convolve(inputs, backend)
    # Imported late: the module needs a newer JAX than the twin does.
    from pallas_kernels.causal_conv import portable

    return portable.convolve(inputs, backend)
