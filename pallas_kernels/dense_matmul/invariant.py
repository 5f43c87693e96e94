"""The dense matmul for batch invariance, in which a value depends only on its two rows.

The product is rounded, and so is each step after it. A step thus gives the same bits inside a
matmul's kernel, and after an adapter or a quantized product.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp

from pallas_kernels.backend import MOSAIC_CHANNEL_MULTIPLE, Backend
from pallas_kernels.dense_matmul.inputs import Activation, DenseInputs
from pallas_kernels.dense_matmul.ordered import ordered_dot
from pallas_kernels.rounding import rounded
from pallas_kernels.row_sums import NormInputs, rms_norm

_ROW_MULTIPLE = 8  # of tokens and of weights, for the copies
_MAX_PORTABLE_TILE = 128


def multiply(inputs: DenseInputs, backend: Backend) -> jax.Array:
    x, norm, weights, dtype = inputs.x, inputs.norm, inputs.weights, inputs.out_dtype
    x = rms_norm(NormInputs(x, norm.weight, norm.eps, norm.offset), backend) if norm else x
    rows, residual = x.reshape(-1, x.shape[-1]), inputs.residual
    residual = None if residual is None else residual.reshape(len(rows), -1)
    inputs = replace(inputs, x=rows, norm=None, residual=residual)
    if not has_kernel(x, weights, backend):
        y = rounded(ordered_dot(rows, weights), dtype)
    elif backend.portable:
        y = _on_any_gpu(inputs)
    elif _fuses_steps(inputs):
        return _on_hopper(inputs, backend.num_sms).reshape(*x.shape[:-1], -1)
    else:
        bare = DenseInputs(rows, _padded(weights, _ROW_MULTIPLE), out_dtype=dtype)
        y = _on_hopper(bare, backend.num_sms)[:, : len(weights)]
    return finish(y, inputs.bias, inputs.gating, residual, backend).reshape(*x.shape[:-1], -1)


def finish(
    y: jax.Array,
    bias: jax.Array | None,
    gating: Activation | None,
    residual: jax.Array | None,
    backend: Backend,
) -> jax.Array:
    if bias is not None:
        y = rounded(rounded(y) + rounded(bias), y.dtype)
    if gating and backend.mosaic and not backend.portable:
        # Imported late, as all kernels are: they need a newer JAX than the twins do.
        from pallas_kernels.dense_matmul.hopper_finish import gate

        y = gate(y, gating)
    elif gating:
        y = rounded(gating(*jnp.split(rounded(y).astype(jnp.float32), 2, axis=-1)), y.dtype)
    return y if residual is None else rounded(rounded(residual) + rounded(y))


def has_kernel(x: jax.Array, weights: jax.Array, backend: Backend) -> bool:
    """It does not depend on the sizes, since a kernel's bits are not those of plain JAX."""
    return backend.has_kernel("grouped_matmul") and x.dtype == weights.dtype and x.itemsize == 2


def _fuses_steps(inputs: DenseInputs) -> bool:
    gating, residual = inputs.gating, inputs.residual
    # Gating's last product and the residual could become one FMA.
    is_plain = residual is None or (residual.dtype == inputs.out_dtype and not gating)
    return is_plain and len(inputs.weights) % (_ROW_MULTIPLE * (2 if gating else 1)) == 0


def _on_hopper(inputs: DenseInputs, num_sms: int) -> jax.Array:
    from pallas_kernels.dense_matmul import hopper, hopper_prefill

    num_tokens, residual = len(inputs.x), inputs.residual
    multiple = _ROW_MULTIPLE if num_tokens > _ROW_MULTIPLE else 1
    inputs = replace(
        inputs,
        x=_padded(inputs.x, multiple, MOSAIC_CHANNEL_MULTIPLE),
        weights=_padded(inputs.weights, 1, MOSAIC_CHANNEL_MULTIPLE),
        residual=None if residual is None else _padded(residual, multiple),
    )
    out_size = len(inputs.weights) // (2 if inputs.gating else 1)
    if hopper.is_faster(inputs, num_sms) or out_size % hopper_prefill.BAND_MULTIPLE:
        return hopper.multiply(inputs, num_sms, rounds=True)[:num_tokens]
    plan = hopper_prefill.plans(inputs, num_sms)[0]
    return hopper_prefill.multiply(inputs, plan, num_sms)[:num_tokens]


def _on_any_gpu(inputs: DenseInputs) -> jax.Array:
    """The product alone, with the matrix as the only expert."""
    from pallas_kernels.grouped_matmul import GroupedInputs, portable

    num_tokens, size = len(inputs.x), MOSAIC_CHANNEL_MULTIPLE
    tile_rows = min(max(_ROW_MULTIPLE, 1 << (num_tokens - 1).bit_length()), _MAX_PORTABLE_TILE)
    x, weights = _padded(inputs.x, tile_rows, size), _padded(inputs.weights, size, size)
    grouped = GroupedInputs(x, weights[None, None], None, jnp.zeros(len(x) // tile_rows, jnp.int32))
    return portable.multiply(grouped, inputs.out_dtype)[:num_tokens, : len(inputs.weights)]


def _padded(x: jax.Array, rows: int, columns: int = 1) -> jax.Array:
    """To multiples of those."""
    return jnp.pad(x, ((0, -x.shape[0] % rows), (0, -x.shape[1] % columns)))
