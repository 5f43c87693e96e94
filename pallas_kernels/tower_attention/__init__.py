"""Attention both ways among a picture's patches, in memory that is linear in their number."""

from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import cudnn
from pallas_kernels.backend import Backend
from pallas_kernels.tower_attention import twin
from pallas_kernels.tower_attention.inputs import TowerInputs

__all__ = ["MAX_WORKING_BYTES", "TowerInputs", "tower_attention"]

MAX_WORKING_BYTES = 3 * 4 * twin.MAX_SCORES  # the twin's scores, their exponentials and weights


def tower_attention(inputs: TowerInputs, backend: Backend) -> jax.Array:
    """An array like `q`, whose values for padding are finite and mean nothing."""
    if not (backend.mosaic and cudnn.takes(inputs.q)):
        return twin.attend(inputs)
    on_gpu = partial(attend_fused, implementation="cudnn")
    return lax.platform_dependent(inputs, cuda=on_gpu, default=twin.attend)


def attend_fused(inputs: TowerInputs, implementation: Literal["cudnn", "xla"]) -> jax.Array:
    """With "xla", a CPU can check all but the kernel."""
    q, length = inputs.q, inputs.length
    # Padded queries attend too, so that what the next layer reads there is defined.
    lengths = None if length is None else jnp.full(len(q), length, jnp.int32)
    return jax.nn.dot_product_attention(
        q,
        inputs.k,
        inputs.v,
        scale=inputs.scale,
        key_value_seq_lengths=lengths,
        implementation=implementation,
    )
