"""Quantizes a matrix by rounding to the nearest code, with scales from each group's extremes.

The arithmetic is in float32, and in the order of the library that defines each format.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from jaxllm.layers.quantized.formats import OFFSETS_ROLE, UNUSED_ROLE, Format, QuantTensor

_Plain = dict[str, jax.Array]  # by role

_E4M3_MAX, _E4M3_MIN, _E2M1_MAX = 448.0, 2.0**-9, 6.0
_E2M1_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)


def can_round(format_: Format) -> bool:
    """GGUF's other types search for their scales."""
    return format_.title in _ROUNDINGS


def rounded_fields(format_: Format) -> list[QuantTensor]:
    """The others come from calibration, and do not follow from the weights."""
    return [field for field in format_.fields if field.role not in (UNUSED_ROLE, "order")]


def largest_magnitude(values: jax.Array) -> jax.Array:
    """Magnitudes sort as their bits do, for which XLA needs no widened copy."""
    bits = lax.bitcast_convert_type(values, jnp.dtype(f"u{values.dtype.itemsize}"))
    return _as_float32(lax.bitcast_convert_type((bits << 1 >> 1).max(), values.dtype))


def quantize(
    format_: Format,
    values: jax.Array,
    order: jax.Array | None = None,
    overall: jax.Array | None = None,
) -> list[jax.Array]:
    """From `[..., row, column]` to the stored form of each of `rounded_fields`.

    Where experts share a scale, `overall` is the `largest_magnitude` of them all.
    A value that is not finite makes its scale so, and thus still shows in the logits.
    """
    x = values if order is None else jnp.take(values, order, axis=-1, mode="clip")
    shared = () if overall is None else (overall,)
    plain = _ROUNDINGS[format_.title](format_, _as_float32(x), *shared)
    if order is not None:
        plain["words"] = jnp.take(plain["words"], jnp.argsort(order), axis=-1, mode="clip")
    return [_encode(field, plain[field.role]) for field in rounded_fields(format_)]


def _as_float32(x: jax.Array) -> jax.Array:
    """XLA's maximum may pass over NaN."""
    return jnp.where(jnp.isnan(x), jnp.inf, x).astype(jnp.float32)


def _encode(field: QuantTensor, plain: jax.Array) -> jax.Array:
    if plain.ndim == 2:
        return field.encode(plain)
    if field.stacking and field.stacking.shared:
        return field.encode(plain[0])
    return jax.vmap(partial(_encode, field))(plain)


def _fp8(format_: Format, x: jax.Array, overall: jax.Array | None = None) -> _Plain:
    field = rounded_fields(format_)[1]
    scales = _as_stored(field, _divide(_largest(field, x, overall), _E4M3_MAX))
    codes = jnp.clip(_divide(x, _by_column(field, scales)), -_E4M3_MAX, _E4M3_MAX)
    bits = lax.bitcast_convert_type(codes.astype(jnp.float8_e4m3fn), jnp.uint8)
    return {"words": bits, field.role: scales}


def _nvfp4(format_: Format, x: jax.Array, overall: jax.Array | None = None) -> _Plain:
    """The matrix's scale takes the largest of the groups' scales to 448."""
    _, inner, outer = rounded_fields(format_)
    largest, overall = _largest(inner, x), _largest(outer, x, overall)
    if outer.role == "row_divisors":  # compressed-tensors
        whole = 1 / overall * (_E4M3_MAX * _E2M1_MAX)
        whole = jnp.where(jnp.isinf(overall), jnp.nan, jnp.where(jnp.isinf(whole), 1, whole))
        whole = _as_stored(outer, whole)
        scales = whole * _divide(largest, _E2M1_MAX)
        scales = _as_stored(inner, jnp.minimum(scales, _E4M3_MAX))
        steps = _divide(scales, whole)
    else:
        whole = _as_stored(outer, _divide(overall, _E4M3_MAX * _E2M1_MAX))
        scales = jnp.where(largest == 0, 1, _divide(largest, _E2M1_MAX * whole))
        scales = _as_stored(inner, jnp.clip(scales, _E4M3_MIN, _E4M3_MAX))
        steps = scales * whole
    return {
        "words": _e2m1(_divide(x, _by_column(inner, steps))),
        "scales": scales,
        outer.role: whole,
    }


def _mxfp4(format_: Format, x: jax.Array) -> _Plain:
    """A scale is the least power of two under which nothing is clipped."""
    field = rounded_fields(format_)[1]
    least = _divide(_largest(field, x), _E2M1_MAX)
    exponents = (lax.bitcast_convert_type(least, jnp.uint32) + (2**23 - 1)) >> 23
    exponents = jnp.where(jnp.isfinite(least), jnp.maximum(exponents, 1), 255)
    steps = lax.bitcast_convert_type(exponents << 23, jnp.float32)
    return {"words": _e2m1(_divide(x, _by_column(field, steps))), "scales": exponents}


def _integers(format_: Format, x: jax.Array) -> _Plain:
    _, field, *zero_fields = rounded_fields(format_)
    middle = 8 if format_.encoding.kind == "uint4" else 128
    top = 2 * middle - 1
    if format_.is_symmetric:
        scales = _divide(_largest(field, x), top / 2)
        zeros = jnp.zeros_like(scales)
    else:
        # GPTQ's first version stores a zero point less one, so it has none of 0.
        lowest, groups = getattr(zero_fields[0].codec, "offset", 0), _groups(field, x)
        low, high = jnp.minimum(groups.min(-1), 0), jnp.maximum(groups.max(-1), 0)
        scales = jnp.maximum(_divide(high - low, top), _divide(high, top - lowest))
        zeros = jnp.where(scales == 0, 0, -middle - _divide(low, scales))
        zeros = jnp.round(jnp.clip(zeros, lowest - middle, middle - 1))
    scales = _as_stored(field, scales)
    codes = jnp.round(_divide(x, _by_column(field, scales)) + _by_column(field, zeros))
    return {"words": jnp.clip(codes + middle, 0, top), "scales": scales, "zeros": zeros + middle}


def _q8_0(format_: Format, x: jax.Array) -> _Plain:
    field = rounded_fields(format_)[1]
    scales = _divide(_largest(field, x), 127)
    return {"words": lax.round(_in_steps(field, x, scales)) + 128, "scales": scales}


def _ggml_nibbles(bits: int, format_: Format, x: jax.Array) -> _Plain:
    """Without an offset, a block's extreme value gets the code 0, whatever its sign."""
    by_role = {field.role: field for field in format_.fields}
    field, zero, top = by_role["scales"], format_.encoding.zero, 2**bits - 1
    groups = _groups(field, x)
    low, high = groups.min(-1), groups.max(-1)
    if OFFSETS_ROLE in by_role:
        scales, x = _divide(high - low, top), x - _by_column(field, low)
    else:
        first = jnp.abs(groups).argmax(-1, keepdims=True)
        scales = jnp.take_along_axis(groups, first, -1)[..., 0] / -zero
    codes = jnp.clip(_in_steps(field, x, scales) + (zero + 0.5), 0, top).astype(jnp.uint8)
    return {"words": codes & 15, "high_words": codes >> 4, "scales": scales, OFFSETS_ROLE: low}


_ROUNDINGS: dict[str, Callable[..., _Plain]] = {
    "FP8": _fp8,
    "NVFP4": _nvfp4,
    "MXFP4": _mxfp4,
    **dict.fromkeys(("W4A16", "W8A16", "GPTQ", "AWQ"), _integers),
    "Q8_0": _q8_0,
    **dict.fromkeys(("Q4_0", "Q4_1"), partial(_ggml_nibbles, 4)),
    **dict.fromkeys(("Q5_0", "Q5_1"), partial(_ggml_nibbles, 5)),
}


def _e2m1(x: jax.Array) -> jax.Array:
    """A tie goes to the even code."""
    size, codes = jnp.abs(x), (x < 0).astype(jnp.uint8) << 3
    for below, midpoint in enumerate(_E2M1_MIDPOINTS):
        codes += size >= midpoint if below % 2 else size > midpoint
    return codes


def _in_steps(field: QuantTensor, x: jax.Array, scales: jax.Array) -> jax.Array:
    """ggml multiplies by the inverse of the unrounded scale."""
    inverses = _by_column(field, 1 / lax.optimization_barrier(scales))
    return jnp.where(jnp.isinf(inverses), 0, x * inverses)


def _group_size(field: QuantTensor) -> int:
    return min(field.encoding.columns_in_group(field.role), field.encoding.in_size)


def _groups(field: QuantTensor, x: jax.Array) -> jax.Array:
    """`[..., row, group, column]`. Zeros fill the last group."""
    size = _group_size(field)
    padded = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % size)])
    return padded.reshape(*x.shape[:-1], -1, size)


def _by_column(field: QuantTensor, by_group: jax.Array) -> jax.Array:
    return jnp.repeat(by_group, _group_size(field), axis=-1)[..., : field.encoding.in_size]


def _largest(field: QuantTensor, x: jax.Array, overall: jax.Array | None = None) -> jax.Array:
    """`[..., row, group]`: the largest magnitude among all values that share that scale."""
    if overall is not None:
        return jnp.full((*x.shape[:-1], 1), overall)
    by_row, size = jnp.abs(_groups(field, x)).max(-1), getattr(field.codec, "block_rows", 1)
    *leading, num_rows, num_groups = by_row.shape
    padded = jnp.pad(by_row, [(0, 0)] * len(leading) + [(0, -num_rows % size), (0, 0)])
    by_block = padded.reshape(*leading, -1, size, num_groups).max(-2)
    return jnp.repeat(by_block, size, axis=-2)[..., :num_rows, :]


def _as_stored(field: QuantTensor, scales: jax.Array) -> jax.Array:
    """Codes are chosen for the scale as it is stored, which is never 0."""
    # Without the barrier, XLA may skip the rounding.
    rounded = lax.optimization_barrier(scales.astype(field.dtype)).astype(jnp.float32)
    least = jnp.finfo(field.dtype if field.dtype.itemsize == 1 else jnp.float32).eps
    return jnp.where(rounded == 0, float(least), rounded)


def _divide(x: jax.Array, y: jax.Array | float) -> jax.Array:
    """XLA would multiply by the reciprocal of a constant or a repeated value, which moves ties."""
    if not isinstance(y, jax.Array):
        x = lax.optimization_barrier(x)  # or it might see that the selection repeats one value
    return x / jnp.where(x == 0, 1, y)
