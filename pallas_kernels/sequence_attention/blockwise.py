"""Attention in plain JAX, a block of queries at a time. The backward pass recomputes the scores."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.segments import Segments
from pallas_kernels.sequence_attention.inputs import SequenceInputs, pad_positions

_BLOCK = 256
# A block takes the keys before its end, in the least of these shares that holds all that it sees.
_KEY_SHARES = (1 / 8, 1 / 4, 1 / 2, 1)

_einsum = jnp.einsum  # bound early, so that Qwix cannot put its own into a cached trace
_checkpoint = partial(jax.checkpoint, prevent_cse=False)


@partial(jax.jit, static_argnames="block")
def attend(inputs: SequenceInputs, block: int = _BLOCK) -> jax.Array:
    (num_rows, length, *_), window = inputs.q.shape, inputs.window
    block = min(block, length)
    offsets = (inputs.segments or Segments.whole(num_rows, length)).offsets
    q, k, v, offsets = (pad_positions(x, block) for x in (inputs.q, inputs.k, inputs.v, offsets))
    num_seen = offsets - window.first_visible(offsets)  # of the tokens before it
    # So that their gradients are summed over the blocks in float32.
    k, v = k.astype(jnp.float32), v.astype(jnp.float32)
    total = q.shape[1]
    reach = block + window.size if window else total
    key_counts = sorted({min(reach, math.ceil(total * x / block) * block) for x in _KEY_SHARES})

    def with_keys(num_keys: int, start: jax.Array, q: jax.Array, num_seen: jax.Array) -> jax.Array:
        first_key = jnp.maximum(start + block - num_keys, 0)
        own_k, own_v = (lax.dynamic_slice_in_dim(x, first_key, num_keys, 1) for x in (k, v))
        lag = (start + jnp.arange(block))[:, None] - (first_key + jnp.arange(num_keys))
        visible = (lag >= 0) & (lag <= num_seen[:, None, None, :, None])
        return _attend(q, own_k.astype(q.dtype), own_v.astype(q.dtype), visible, inputs)

    @_checkpoint
    def attend_block(own: tuple[jax.Array, ...]) -> jax.Array:
        num_needed = (own[2] + block - jnp.arange(block)).max()
        # Unless each is checkpointed too, a branch fills the others' residuals with zeros.
        branches = [_checkpoint(partial(with_keys, count)) for count in key_counts]
        return lax.switch((num_needed > jnp.array(key_counts)).sum(), branches, *own)

    blocks = (x.reshape(num_rows, -1, block, *x.shape[2:]).swapaxes(0, 1) for x in (q, num_seen))
    out = lax.map(attend_block, (jnp.arange(0, total, block), *blocks))
    return out.swapaxes(0, 1).reshape(q.shape)[:, :length]


def _attend(
    q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array, inputs: SequenceInputs
) -> jax.Array:
    """Axes: row, query, key, KV head, head of its group, and channel."""
    dot = partial(_einsum, precision=lax.Precision.HIGHEST if q.dtype == jnp.float32 else None)
    grouped = q.reshape(*q.shape[:2], k.shape[2], -1, q.shape[-1])
    scores = dot("rqhgd,rkhd->rhgqk", grouped, k, preferred_element_type=jnp.float32)
    scores = jnp.where(visible, inputs.scale * scores, -jnp.inf)
    log_total = jax.nn.logsumexp(scores, axis=-1, keepdims=True)
    if inputs.sinks is not None:
        log_total = jnp.logaddexp(log_total, inputs.sinks.reshape(k.shape[2], -1, 1, 1))
    weights = jnp.exp(scores - log_total).astype(v.dtype)
    return dot("rhgqk,rkhd->rqhgd", weights, v).reshape(q.shape)
