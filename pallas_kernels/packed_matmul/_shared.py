"""What the packed kernels have in common. A lane is one band of rows of one part of the weights."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import _mosaic as mosaic
from pallas_kernels._mosaic import Ref, Refs, div
from pallas_kernels._portable import PANEL, swizzled
from pallas_kernels.packed_matmul import registers
from pallas_kernels.packed_matmul.packed import BY_GROUP, Packed
from pallas_kernels.packed_matmul.packed import ROW_MULTIPLE as BAND
from pallas_kernels.packed_matmul.words import RUN

_MIN_TILE, _MAX_TILE = 8, 128
_CHUNK = 64  # columns that are unpacked while Hopper's tensor cores take those before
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
            shape = num_stages, num_lanes, BAND, count
            buffers[name] = swizzled(array.dtype, *shape, panel=min(count, PANEL))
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
        panel = min(buffer.shape[3], PANEL) if name in _WORDS else 0
        yield getattr(weights, name).at[(*matrix, *span)], buffer, panel


def padded_for_copies(x: jax.Array) -> jax.Array:
    """TMA reads zeros beyond its array, but only in whole tiles of 8 x 64, or in the first."""
    padding = (0, -len(x) % 8 if len(x) > 8 else 0), (0, -x.shape[1] % _CHUNK)
    return jnp.pad(x.astype(jnp.bfloat16), padding)


def chunks(lane: Packed, x: Ref) -> Iterator[tuple[jax.Array, Ref]]:
    """The two operands of each wgmma of a stage, which holds `lane` and `x [token, column]`."""
    operands = registers.operands(lane, x.shape[1])
    for start in range(0, x.shape[1], _CHUNK):
        left = jnp.concatenate(list(islice(operands, _CHUNK // RUN)), axis=1)
        yield left, x.at[:, pl.ds(start, _CHUNK)].transpose((1, 0))


def finisher(
    refs: Refs, expert: Any, part: int, rows: pl.Slice
) -> Callable[[jax.Array], jax.Array]:
    """Loads a lane's terms for each row now, and gives a function that applies them to its sums."""

    def load(ref: Ref, *index: int) -> Any:
        if ref is None:
            return None
        by_row = mosaic.load_untiled(ref.at[(expert, part, *index, rows)], mosaic.BY_ROW)
        return by_row.astype(jnp.float32)

    weights, bias = refs.weights, load(refs.bias)
    scale, divisor = load(weights.row_scales, 0), load(weights.row_divisors, 0)

    def finish(acc: jax.Array) -> jax.Array:
        acc *= registers.result_factor(weights.encoding.kind)
        if scale is not None:
            acc *= mosaic.per_row(scale, acc)
        if divisor is not None:
            acc *= mosaic.per_row(1 / divisor, acc)
        return acc if bias is None else acc + mosaic.per_row(bias, acc)

    return finish
