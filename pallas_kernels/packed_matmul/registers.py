"""Turns packed words in shared memory into bfloat16 in registers, two values at a time.

A float's bits are moved into a bfloat16 as they are, subnormals included, which leaves it too small
by the difference of the exponents' biases; its scale makes up for that. An integer becomes the
mantissa of 128.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import _inline as inline
from pallas_kernels import _mosaic as mosaic
from pallas_kernels.packed_matmul.packed import ROW_MULTIPLE, Packed
from pallas_kernels.packed_matmul.words import FIELDS, RUN, Bits, moves

_OPERAND = (ROW_MULTIPLE, RUN)
_MISSING_BIAS = {"e4m3": 127 - 7, "e2m1": 127 - 1}
_IN_BFLOAT16 = {"e4m3": (4, 5, 6, 7, 8, 9, 10, 15), "e2m1": (6, 7, 8, 15)}  # where its bits go
_HEADROOM = 32  # of that bias is made up only after the matmul, or a large scale would overflow
_128, _2048 = 0x4300, 0x4500  # as bfloat16, whose last place is then 1 and 16


def result_factor(kind: str) -> float:
    """What a product with `operands` must be multiplied by."""
    return 2.0**_HEADROOM if kind in _MISSING_BIAS else 1.0


def operands(tile: Packed, num_columns: int) -> Iterator[jax.Array]:
    """The weights, 16 columns at a time. `tile` holds references to 64 rows in shared memory."""
    encoding, kind = tile.encoding, tile.encoding.kind
    words = mosaic.load_tiled(tile.words)
    high = None if tile.high_words is None else mosaic.load_tiled(tile.high_words)
    refs = tile.super_scales, tile.super_mins
    supers = [
        None if x is None else mosaic.load_untiled(x.at[0], mosaic.BY_ROW).astype(jnp.float32)
        for x in refs
    ]
    group_terms = cache(lambda group: _group_terms(tile, group, *supers))
    for index in range(num_columns // RUN):
        zero, scale, minimum = group_terms(index * RUN // encoding.columns_in_group("scales"))
        run, bits = _field(words, kind, index)
        if kind in _MISSING_BIAS:
            values = inline.as_bfloat16([(run, moves(bits, _IN_BFLOAT16[kind]))], 0)
        elif kind == "uint8":  # too many bits for one mantissa
            upper, lower = ([(run, moves(half, range(4)))] for half in (bits[4:], bits[:4]))
            values = (
                inline.as_bfloat16(upper, _2048) - (2048 + 256) + inline.as_bfloat16(lower, _128)
            )
            values = values - zero
        else:
            sources = [(run, moves(bits, range(4)))]
            if high is not None:
                high_run, high_bits = _field(high, "uint2", index)
                sources.append((high_run, moves(high_bits, (4, 5))))
            values = inline.as_bfloat16(sources, _128) - zero
        values = values if scale is None else _times(values, scale)
        yield values if minimum is None else values - minimum


def _field(words: jax.Array, kind: str, index: int) -> tuple[jax.Array, Bits]:
    run, field = divmod(index, len(FIELDS[kind]))
    return words[:, run * RUN : (run + 1) * RUN], FIELDS[kind][field]


def _group_terms(
    tile: Packed, group: int, super_scale: Any, super_min: Any
) -> tuple[Any, Any, Any]:
    """What to subtract, then multiply by, then subtract. The last two may be None."""

    def load(ref: mosaic.Ref) -> jax.Array:
        return mosaic.load_untiled(ref.at[group], mosaic.BY_ROW)

    def spread(by_row: jax.Array) -> jax.Array:
        # Rounding a pair at once is four times as fast.
        wide = lax.broadcast_in_dim(by_row.astype(jnp.float32), _OPERAND, [0])
        return plgpu.layout_cast(wide, mosaic.MATRIX).astype(jnp.bfloat16)

    kind = tile.encoding.kind
    offset = -128 if kind == "uint8" else 128
    zero: Any = tile.encoding.zero + offset
    if tile.zeros is not None:
        zero = spread(load(tile.zeros) + offset)
    factor = 2.0 ** (_MISSING_BIAS.get(kind, _HEADROOM) - _HEADROOM)
    if tile.scales is None:
        return zero, None if factor == 1 else factor, None
    stored = load(tile.scales)
    if super_min is None:
        scales = _scales_as_float32(stored, factor)
        return zero, spread(scales if super_scale is None else scales * super_scale), None
    pair = stored.astype(jnp.int32)
    scales = _byte_as_float32(pair & 0xFF) * super_scale
    # A min nearly cancels the middle code, which is therefore taken off before anything rounds.
    middle = 8 if tile.high_words is None else 16
    mins = _byte_as_float32(pair >> 8) * super_min
    return zero + middle, spread(scales), spread(mins - middle * scales)


def _byte_as_float32(byte: jax.Array) -> jax.Array:
    """As the mantissa of 2 ** 23. A conversion would take the slow unit."""
    return lax.bitcast_convert_type(byte | 0x4B000000, jnp.float32) - 2.0**23


def _scales_as_float32(stored: jax.Array, factor: float) -> jax.Array:
    if stored.dtype == jnp.uint8:
        stored = lax.bitcast_convert_type(stored.astype(jnp.int32) << 23, jnp.float32)
    elif stored.dtype == jnp.float8_e4m3fn:  # Hopper's own conversion is slow
        bits = lax.bitcast_convert_type(stored, jnp.int8).astype(jnp.int16) << 7
        stored, factor = lax.bitcast_convert_type(bits & ~0x4000, jnp.float16), factor * 2**8
    return stored.astype(jnp.float32) * factor if factor != 1 else stored.astype(jnp.float32)


def _times(values: jax.Array, scale: Any) -> jax.Array:
    """On a GPU this keeps subnormals."""
    return values * scale
