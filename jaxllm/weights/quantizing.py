"""Turns an unquantized tensor into each device's part of its codes and scales, on the devices.

Scales may span devices, so each device quantizes whole matrices and then keeps its part. The codes
are thus the same on any number of devices, and no collective is needed.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxllm.files.quantization.unquantized import Unquantized
from jaxllm.files.tensors import ALL_ROWS, row_spans
from jaxllm.layers.quantized import rounding
from jaxllm.layers.quantized.formats import Format
from jaxllm.layers.rearranged import Arrangement
from jaxllm.layers.splitting import Split
from jaxllm.runtime.devices import AXIS


class QuantizingPlan:
    """A stack is quantized a block of experts at a time."""

    def __init__(self, whole: Unquantized, splits: Sequence[Split | None]) -> None:
        """`splits` are those of the tensors that it becomes."""
        is_stack, first = whole.arrangement is not None, splits[0]
        by_expert = first if is_stack and first and first.axis == 0 else None
        own = by_expert.shard_shape(whole.shape) if by_expert else whole.shape
        # Whether a device can be sent its own experts alone, and a block at a time.
        self.takes_blocks = is_stack and not _shares_scale(whole.format)
        self.split, self.shape = (by_expert, own) if self.takes_blocks else (None, whole.shape)
        # They are the same for every dtype, so that fewer programs are compiled.
        self.spans = row_spans(own, np.dtype(jnp.bfloat16)) if is_stack else [ALL_ROWS]
        self.num_experts = len(range(own[0])[self.spans[0]]) if is_stack else None  # in a block
        cuts = [None if by_expert else split for split in splits]
        self.indices = tuple(cut and cut.indices.astype(np.int32) for cut in cuts)
        axes = tuple(cut and cut.axis for cut in cuts)
        stride = own[0] if by_expert and not self.split else 0
        self.options = whole.format, whole.arrangement, self.num_experts, stride, axes

    def of_block(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (self.num_experts, *shape[1:]) if self.num_experts else shape


def quantize(
    format_: Format,
    arrangement: Arrangement | None,
    num_experts: int,
    stride: int,
    axes: tuple[int | None, ...],
    values: jax.Array,
    position: jax.Array,
    indices: tuple[Any, ...],
    order: jax.Array | None = None,
) -> tuple[jax.Array, ...]:
    """The program for a plan's `options`.

    In `values`, a device's block begins at `position[0]`, plus `stride` for each device before it.
    """
    overall = rounding.largest_magnitude(values) if _shares_scale(format_) else None
    shard = lax.axis_index(AXIS)
    if arrangement and (stacking := format_.fields[0].stacking):
        block = lax.dynamic_slice_in_dim(values, position[0] + shard * stride, num_experts)
        values = arrangement(block)
        if stacking.joined:
            values = values.swapaxes(1, 2) if stacking.interleaved else values
            values = values.reshape(num_experts, -1, values.shape[-1])
    stored = rounding.quantize(format_, values, order, overall)
    return tuple(
        x if axis is None else jnp.take(x, own[shard], axis, mode="clip")
        for x, axis, own in zip(stored, axes, indices, strict=True)
    )


def _shares_scale(format_: Format) -> bool:
    return any(x.stacking and x.stacking.shared for x in rounding.rounded_fields(format_))
