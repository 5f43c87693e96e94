"""The recurrences over whole sequences, in plain JAX that a trainer can differentiate.

All that does not depend on the state is computed for a span of chunks at once, which leaves two
matmuls for each step of the loop. The backward pass keeps only the state at each span's start.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.recurrence.inputs import TokenInputs

_CHUNK = 64
_MAX_SPAN_CHUNKS = 16


@partial(jax.jit, static_argnames=("delta_rule", "max_span_chunks"))
def recur_from_zero(
    by_token: TokenInputs, delta_rule: bool, max_span_chunks: int = _MAX_SPAN_CHUNKS
) -> jax.Array:
    """The output, an array like `v`. The inputs may have leading axes."""
    if by_token.v.ndim > 3:
        return jax.vmap(lambda x: recur_from_zero(x, delta_rule, max_span_chunks))(by_token)
    num_tokens, *head_shape = by_token.v.shape
    num_spans = -(-num_tokens // (_CHUNK * max_span_chunks))

    def in_spans(x: jax.Array) -> jax.Array:
        """`[span, chunk, head, token, ...]`. A token of zeros leaves the state as it is."""
        padded = jnp.pad(x, [(0, -num_tokens % (num_spans * _CHUNK))] + [(0, 0)] * (x.ndim - 1))
        return padded.reshape(num_spans, -1, _CHUNK, *x.shape[1:]).swapaxes(2, 3)

    state = jnp.zeros_like(by_token.v, jnp.float32, (*head_shape, by_token.k.shape[-1]))
    advance = jax.checkpoint(partial(_advance, delta_rule), prevent_cse=False)
    _, out = lax.scan(advance, state, TokenInputs(*map(in_spans, by_token)))
    return out.swapaxes(2, 3).reshape(-1, *head_shape)[:num_tokens]


def _advance(delta_rule: bool, state: jax.Array, span: TokenInputs) -> tuple[jax.Array, jax.Array]:
    # A GPU otherwise rounds operands to TF32, which is no coarser than inputs of 16 bits.
    precision = lax.Precision.HIGHEST if span.v.dtype == jnp.float32 else None
    dot = partial(jnp.matmul, precision=precision)
    q, k, v, log_decay, strength = (x.astype(jnp.float32) for x in span)
    q, k = (x.repeat(v.shape[1] // x.shape[1], axis=1) for x in (q, k))
    log_decay, strength, causal = log_decay[..., None], strength[..., None], jnp.tri(_CHUNK) > 0
    kept = jnp.exp(jnp.cumsum(log_decay, axis=2))  # of the chunk's incoming state
    # `[token, source]`, summed afresh from each source: a difference of sums would lose digits.
    log_between = jnp.matmul(causal, jnp.where(causal.T, 0, log_decay), precision="highest")
    between = jnp.where(causal, jnp.exp(log_between), 0)
    wanted, erased = strength * v, None
    if delta_rule:  # each token's write depends on those before it
        inverse = _invert_unit_lower(strength * between * dot(k, k.mT))
        wanted, erased = dot(inverse, wanted), dot(inverse, strength * kept * k)

    def step(state: jax.Array, chunk: Any) -> tuple[jax.Array, Any]:
        wanted, erased, keys, decay = chunk
        written = wanted - dot(erased, state.mT) if delta_rule else wanted
        return state * decay + dot(written.mT, keys), (state, written)

    by_chunk = wanted, erased, k * between[..., -1, :, None], kept[..., -1:, :]
    state, stacked = lax.scan(step, state, by_chunk)
    incoming, written = stacked
    out = kept * dot(q, incoming.mT) + dot(between * dot(q, k.mT), written)
    return state, out.astype(span.v.dtype)


def _invert_unit_lower(matrix: jax.Array) -> jax.Array:
    """It takes the diagonal as ones. Inverted blocks on the diagonal are joined in pairs.

    LAPACK's batched solver can deadlock when several CPU devices share few cores.
    """
    dot, index = partial(jnp.matmul, precision=lax.Precision.HIGHEST), jnp.arange(_CHUNK)

    def joints(level: int) -> jax.Array:
        block = index >> level
        return jnp.where((block[:, None] == block + 1) & (block % 2 == 0), matrix, 0)

    inverse = jnp.eye(_CHUNK, dtype=matrix.dtype) - joints(0)
    for level in range(1, _CHUNK.bit_length() - 1):
        inverse -= dot(dot(inverse, joints(level)), inverse)
    return inverse
