"""Differentiable causal attention over whole sequences, in memory that is linear in length."""

from functools import partial

import jax
from jax import lax

from pallas_kernels import cudnn
from pallas_kernels.sequence_attention import blockwise, fused
from pallas_kernels.sequence_attention.inputs import SequenceInputs

__all__ = ["SequenceInputs", "sequence_attention"]


def sequence_attention(inputs: SequenceInputs, may_use_cudnn: bool) -> jax.Array:
    """An array like `q`, whose values for padding are finite and mean nothing."""
    if not (may_use_cudnn and inputs.sinks is None and cudnn.takes(inputs.q)):
        return blockwise.attend(inputs)
    # A process that has a GPU may still compute on its CPU.
    on_gpu = partial(fused.attend, implementation="cudnn")
    return lax.platform_dependent(inputs, cuda=on_gpu, default=blockwise.attend)
