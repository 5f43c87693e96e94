"""Differentiable causal attention over whole sequences, in memory that is linear in length."""

from functools import partial

import jax
from jax import lax

from pallas_kernels.sequence_attention import blockwise, fused
from pallas_kernels.sequence_attention.inputs import SequenceInputs

__all__ = ["SequenceInputs", "sequence_attention"]

_AMPERE, _HOPPER = 8.0, 9.0  # compute capabilities


def sequence_attention(inputs: SequenceInputs, may_use_cudnn: bool) -> jax.Array:
    """An array like `q`, whose values for padding are finite and mean nothing."""
    if not (may_use_cudnn and _suits_cudnn(inputs, _compute_capability())):
        return blockwise.attend(inputs)
    # A process that has a GPU may still compute on its CPU.
    on_gpu = partial(fused.attend, implementation="cudnn")
    return lax.platform_dependent(inputs, cuda=on_gpu, default=blockwise.attend)


def _suits_cudnn(inputs: SequenceInputs, capability: float) -> bool:
    q, dim = inputs.q, inputs.q.shape[-1]
    # JAX allows 256 on later cards too, where not every cuDNN has a backward pass for it.
    fits = dim % 8 == 0 and dim <= (256 if capability == _HOPPER else 128)
    return capability >= _AMPERE and q.dtype.itemsize == 2 and fits and inputs.sinks is None


def _compute_capability() -> float:
    """0 without an NVIDIA GPU. AMD's are names, such as "gfx942"."""
    capability = getattr(jax.local_devices()[0], "compute_capability", "")
    return float(capability) if capability[:1].isdigit() else 0
