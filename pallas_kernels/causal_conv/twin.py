"""The convolution in plain JAX: the kernel's specification, and what CPUs and trainers run."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.backend import Backend
from pallas_kernels.causal_conv.inputs import LENGTH_EPS, ConvInputs, HeadLengths
from pallas_kernels.rounding import fence
from pallas_kernels.row_sums import row_sum


@partial(jax.jit, static_argnames="backend")
def convolve(inputs: ConvInputs, backend: Backend) -> tuple[list[jax.Array], jax.Array]:
    x, tails, slots = inputs.x[:, : inputs.taps.shape[1]], inputs.tails, inputs.slots
    query_starts = inputs.ragged.query_starts
    tail_len, lengths = tails.shape[1], jnp.diff(query_starts)
    old = jnp.where((inputs.ragged.kv_lens > lengths)[:, None, None], tails[slots], 0)
    if inputs.num_rejected is not None:
        rows = (jnp.arange(tail_len) - inputs.num_rejected[:, None]).clip(0)
        old = jnp.take_along_axis(old, rows[..., None], axis=1, mode="clip")

    def inputs_at(sequence: jax.Array, offset: jax.Array) -> jax.Array:
        """A negative offset reaches into the tail."""
        new = x.at[query_starts[sequence] + offset].get(mode="clip")
        return jnp.where(offset[..., None] >= 0, new, old[sequence, offset.clip(max=-1)])

    token, sequence = jnp.arange(len(x)), jnp.arange(len(slots))
    owner = jnp.searchsorted(query_starts[1:-1], token, side="right", method="compare_all")
    lags = range(1 - len(inputs.taps), 1)
    window = [inputs_at(owner, token - query_starts[owner] + lag) for lag in lags]
    new_tails = inputs_at(sequence[:, None], lengths[:, None] + jnp.arange(-tail_len, 0))
    out = fence(_activate(window, inputs.taps, inputs.bias, backend), backend, x.dtype)
    return into_parts(out, inputs.splits, inputs.heads, backend), tails.at[slots].set(new_tails)


def convolve_from_zero(
    x: jax.Array, taps: jax.Array, bias: jax.Array | None, offsets: jax.Array | None = None
) -> jax.Array:
    """The output for whole sequences, `x [..., position, channel]`. Differentiable.

    Where they are packed, `offsets [..., position]` count from the start of each.
    """
    padded = jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(len(taps) - 1, 0), (0, 0)])
    window = [padded[..., start : start + x.shape[-2], :] for start in range(len(taps))]
    if offsets is not None:
        window = [jnp.where(offsets[..., None] >= lag, y, 0) for lag, y in enumerate(window[::-1])]
        window.reverse()
    return _activate(window, taps, bias, Backend()).astype(x.dtype)


def into_parts(
    out: jax.Array, splits: tuple[int, ...], heads: HeadLengths | None, backend: Backend
) -> list[jax.Array]:
    parts = jnp.split(out, splits, axis=-1)
    if heads:
        for index, length in enumerate(heads.lengths):
            wide = parts[index].astype(jnp.float32).reshape(*out.shape[:-1], -1, heads.head_dim)
            squares = wide * wide
            sums = row_sum(squares) if backend.invariant else squares.sum(-1, keepdims=True)
            unit = fence(wide * fence(lax.rsqrt(sums + LENGTH_EPS), backend), backend)
            parts[index] = fence(unit * length, backend, out.dtype).reshape(parts[index].shape)
    return parts


def _activate(
    window: list[jax.Array], taps: jax.Array, bias: jax.Array | None, backend: Backend
) -> jax.Array:
    terms = (
        fence(x.astype(jnp.float32) * tap, backend) for x, tap in zip(window, taps, strict=True)
    )
    return jax.nn.silu(sum(terms, 0 if bias is None else bias))
