"""What the packed kernels have in common. A lane is one band of rows of one part of the weights."""

from collections.abc import Iterator
from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels._mosaic import Ref, div
from pallas_kernels._portable import swizzled
from pallas_kernels.packed_matmul.packed import BY_GROUP, Packed
from pallas_kernels.packed_matmul.packed import ROW_MULTIPLE as BAND

_MIN_TILE, _MAX_TILE = 8, 128
_WORDS = ("words", "high_words")


def count_tile_rows(num_tokens: int) -> int:
    return min(_MAX_TILE, max(_MIN_TILE, pl.next_power_of_2(num_tokens)))


def weight_buffers(weights: Packed, num_stages: int, num_lanes: int, depth: int) -> dict[str, Ref]:
    """Shared memory for each of the weights' arrays. A stage has `depth` columns."""
    if (out_size := weights.shape[2]) % BAND:
        raise ValueError(f"the weights' rows must be a multiple of {BAND}, got {out_size}")
    buffers, encoding = {}, weights.encoding
    for name in (*_WORDS, *BY_GROUP):
        if (array := getattr(weights, name)) is None:
            continue
        if name in _WORDS:
            count = array.shape[-1] * depth // encoding.width
            buffers[name] = swizzled(array.dtype, num_stages, num_lanes, BAND, count, panel=count)
        else:
            count = pl.cdiv(depth, encoding.columns_in_group(name))
            buffers[name] = plgpu.SMEM((num_stages, num_lanes, count, BAND), array.dtype)
    return buffers


def weight_sources(
    weights: Packed, buffers: dict[str, Ref], lane: tuple[Any, ...], step: jax.Array, depth: int
) -> Iterator[tuple[Ref, Ref, int]]:
    """For one step of a lane `(expert, part, rows)`: each source, its buffer, and its panel."""
    *matrix, rows = lane
    for name, buffer in buffers.items():
        if name in _WORDS:
            span = rows, pl.Slice(step * buffer.shape[3], buffer.shape[3])
        else:
            group = div(step * depth, weights.encoding.columns_in_group(name))
            span = pl.Slice(group, buffer.shape[2]), rows
        panel = buffer.shape[3] if name in _WORDS else 0
        yield getattr(weights, name).at[(*matrix, *span)], buffer, panel
