"""The FP8 matmul and its quantizing in plain JAX: the kernels' specification."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.backend import Backend
from pallas_kernels.dense_matmul import finish
from pallas_kernels.fp8_matmul.inputs import Fp8Inputs
from pallas_kernels.fp8_matmul.rows import GROUP, LARGEST, MIN_PEAK, TILE, Fp8Rows
from pallas_kernels.grouped_matmul import GroupedInputs
from pallas_kernels.grouped_matmul import twin as grouped
from pallas_kernels.packed_matmul import PackedInputs, words
from pallas_kernels.packed_matmul import twin as packed

_E4M3 = jnp.float8_e4m3fn


def quantize(x: jax.Array) -> Fp8Rows:
    padded = jnp.pad(x.astype(jnp.float32), ((0, -len(x) % TILE), (0, 0)))
    groups = padded.reshape(len(padded), -1, GROUP)
    peaks = jnp.maximum(jnp.abs(groups).max(axis=-1), MIN_PEAK)
    codes = (groups * (LARGEST / peaks)[..., None]).astype(_E4M3).reshape(padded.shape)
    own = words.pack(lax.bitcast_convert_type(codes, jnp.uint8), "e4m3")
    return Fp8Rows(own, peaks.T / LARGEST, len(x))


def dequantize(x: Fp8Rows) -> jax.Array:
    """In float32."""
    codes = lax.bitcast_convert_type(words.unpack(x.words, "e4m3"), _E4M3)
    groups = codes.astype(jnp.float32).reshape(len(codes), -1, GROUP)
    return (groups * x.scales.T[..., None]).reshape(codes.shape)[: len(x)]


def multiply(inputs: Fp8Inputs) -> Any:
    x, weights, bias = dequantize(inputs.x), inputs.weights, inputs.bias
    if inputs.tile_experts is None:
        y = packed.multiply(PackedInputs(x, weights), invariant=False)
        y = finish(y, bias, inputs.activation, None)
    else:
        y = grouped.multiply(
            GroupedInputs(x, weights, bias, inputs.tile_experts, inputs.activation), Backend()
        )
    if inputs.out_dtype is None:
        return quantize(y)
    return finish(y.astype(inputs.out_dtype), None, None, inputs.residual)
