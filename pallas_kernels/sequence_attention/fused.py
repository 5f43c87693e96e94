"""Attention through `jax.nn.dot_product_attention`, whose cuDNN kernels hold no scores.

That function knows nothing of segments, and a mask would be quadratic. So each call takes one
segment from every row, longest first, and a loop makes as many calls as the fullest row needs.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.segments import Segments
from pallas_kernels.sequence_attention.inputs import SequenceInputs, pad_positions

_TILE = 128  # cuDNN's backward pass has given NaN for other lengths
# A call is padded to a bucket. cuDNN skips that padding, but it is still copied.
_BUCKET_RATIO, _MIN_BUCKET_TILES = 4, 4

_Arrays = tuple[jax.Array, ...]
_Function = Callable[..., Any]


@partial(jax.jit, static_argnames=("implementation", "tile"))
def attend(
    inputs: SequenceInputs, implementation: Literal["cudnn", "xla"], tile: int = _TILE
) -> jax.Array:
    """With "xla", a CPU can check all but the kernel."""
    (num_rows, length, *_), window, segments = inputs.q.shape, inputs.window, inputs.segments
    size = window.size if window.size < length else 0
    is_sliding, chunk = size and not window.chunked, size if window.chunked else 0

    def call(qkv: _Arrays, lengths: jax.Array | None) -> jax.Array:
        return jax.nn.dot_product_attention(
            *qkv,
            scale=inputs.scale,
            is_causal=True,
            query_seq_lengths=lengths,
            key_value_seq_lengths=lengths,
            local_window_size=(size - 1, 0) if is_sliding and size < qkv[0].shape[1] else None,
            implementation=implementation,
        )

    qkv = inputs.q, inputs.k, inputs.v
    if segments is None and not chunk:
        return call(tuple(pad_positions(x, tile) for x in qkv), None)[:, :length]
    offsets, is_token = segments or Segments.whole(num_rows, length)
    spans = *_longest_first(offsets % chunk if chunk else offsets, is_token), is_token
    return _attend_segments(call, _buckets(chunk or length, tile), qkv, spans)


def _longest_first(offsets: jax.Array, is_token: jax.Array) -> _Arrays:
    """The starts and lengths of each row's segments, as `[rank, row]`. Spare ones are empty."""
    is_last = jnp.roll(offsets == 0, -1, axis=1)
    lengths = jnp.where(is_last & is_token, offsets + 1, 0)
    starts = jnp.arange(offsets.shape[1], dtype=jnp.int32) - offsets
    negated, starts = lax.sort_key_val(-lengths, starts)
    return starts.T, -negated.T


def _buckets(longest: int, tile: int) -> tuple[int, ...]:
    counts = [-(-longest // tile)]
    while counts[-1] >= _BUCKET_RATIO * _MIN_BUCKET_TILES:
        counts.append(-(-counts[-1] // _BUCKET_RATIO))
    return tuple(count * tile for count in counts)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend_segments(
    call: _Function, buckets: tuple[int, ...], qkv: _Arrays, spans: _Arrays
) -> jax.Array:
    return _map_segments(lambda own, lengths: (call(own, lengths),), buckets, qkv, spans, 1)[0]


def _forward(call: _Function, buckets: tuple[int, ...], qkv: _Arrays, spans: _Arrays) -> Any:
    return _attend_segments(call, buckets, qkv, spans), (qkv, spans)


def _backward(call: _Function, buckets: tuple[int, ...], saved: Any, cotangent: jax.Array) -> Any:
    """JAX cannot reverse a loop whose length depends on data."""

    def gradients(own: _Arrays, lengths: jax.Array) -> _Arrays:
        return jax.vjp(partial(call, lengths=lengths), own[:3])[1](own[3])[0]

    qkv, spans = saved
    return _map_segments(gradients, buckets, (*qkv, cotangent), spans, 3), None


_attend_segments.defvjp(_forward, _backward)


def _map_segments(
    function: _Function, buckets: tuple[int, ...], arrays: _Arrays, spans: _Arrays, count: int
) -> _Arrays:
    """`function` gives `count` results, shaped like its first arrays. Padding gets zeros."""
    (starts, lengths, is_token), (num_rows, length, *_) = spans, arrays[0].shape

    def visit(bucket: int, rank: jax.Array, results: _Arrays) -> _Arrays:
        offset = jnp.arange(bucket)
        is_own = offset < lengths[rank, :, None]
        at = (
            jnp.arange(num_rows)[:, None],
            jnp.where(is_own, starts[rank, :, None], length) + offset,
        )
        own = tuple(x.at[at].get(mode="fill", fill_value=0) for x in arrays)
        # A row that has no more segments attends to one token of zeros.
        pairs = zip(results, function(own, jnp.maximum(lengths[rank], 1)), strict=True)
        return tuple(x.at[at].set(new, mode="drop", unique_indices=True) for x, new in pairs)

    # XLA may make plain zeros, which wait for nothing, for all layers at once.
    results = tuple(x * is_token[..., None, None] for x in arrays[:count])
    longest = lengths.max(axis=1)
    for bucket, smaller in zip(buckets, (*buckets[1:], 0), strict=True):
        first, end = (longest > bucket).sum(), (longest > smaller).sum()
        results = lax.fori_loop(first, end, partial(visit, bucket), results)
    return results
