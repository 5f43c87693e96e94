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
from jaxllm.files.source import ALL_ROWS, row_spans
from jaxllm.layers.quantized import rounding
from jaxllm.layers.quantized.formats import Format
from jaxllm.layers.rearranged import Arrangement
from jaxllm.layers.splitting import Split
from jaxllm.runtime.devices import AXIS


class QuantizingPlan:
    """A stack is quantized a few experts at a time, unless all of them share a scale."""

    def __init__(self, whole: Unquantized, splits: Sequence[Split | None]) -> None:
        """`splits` are those of the tensors that it becomes."""
        stackings = [field.stacking for field in rounding.rounded_fields(whole.format)]
        is_in_blocks, first = all(x and not x.shared for x in stackings), splits[0]
        # A device that has only some experts is sent only those.
        self.split = first if is_in_blocks and first and first.axis == 0 else None
        self.shape = self.split.shard_shape(whole.shape) if self.split else whole.shape
        # They are the same for every dtype, so that fewer programs are compiled.
        self.spans = row_spans(self.shape, np.dtype(jnp.bfloat16)) if is_in_blocks else [ALL_ROWS]
        self.num_experts = self.spans[0].stop  # in a block; None for all
        cuts = [None if self.split else split for split in splits]
        self.indices = tuple(cut and cut.indices.astype(np.int32) for cut in cuts)
        axes = tuple(cut and cut.axis for cut in cuts)
        self.options = whole.format, whole.arrangement, self.num_experts, axes

    def of_block(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (self.num_experts, *shape[1:]) if self.num_experts else shape


def quantize(
    format_: Format,
    arrangement: Arrangement | None,
    num_experts: int | None,
    axes: tuple[int | None, ...],
    values: jax.Array,
    position: jax.Array,
    indices: tuple[Any, ...],
    order: jax.Array | None = None,
) -> tuple[jax.Array, ...]:
    """The program for a plan's `options`. `position` has the block's first expert in `values`."""
    if num_experts:
        values = lax.dynamic_slice_in_dim(values, position[0], num_experts)
    if arrangement and (stacking := format_.fields[0].stacking):
        values = arrangement(values)
        if stacking.joined:
            values = values.swapaxes(1, 2) if stacking.interleaved else values
            values = values.reshape(len(values), -1, values.shape[-1])
    stored = rounding.quantize(format_, values, order)
    return tuple(
        x if axis is None else jnp.take(x, own[lax.axis_index(AXIS)], axis, mode="clip")
        for x, axis, own in zip(stored, axes, indices, strict=True)
    )
