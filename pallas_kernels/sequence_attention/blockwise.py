"""Attention in plain JAX, a block of queries at a time. The backward pass recomputes the scores."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.segments import Segments
from pallas_kernels.sequence_attention.inputs import SequenceInputs, pad_positions

_BLOCK = 256
# Each takes only the keys up to its own end. More would skip more, and take longer to compile.
_MAX_LOOPS = 4

_einsum = partial(jnp.einsum, precision=lax.Precision.HIGHEST)


@partial(jax.jit, static_argnames="block")
def attend(inputs: SequenceInputs, block: int = _BLOCK) -> jax.Array:
    (num_rows, length, *_), window = inputs.q.shape, inputs.window
    block = min(block, length)
    offsets = (inputs.segments or Segments.whole(num_rows, length)).offsets
    q, k, v, offsets = (pad_positions(x, block) for x in (inputs.q, inputs.k, inputs.v, offsets))
    num_seen = offsets - window.first_visible(offsets)  # of the tokens before it
    # So that their gradients are summed over the blocks in float32.
    k, v = k.astype(jnp.float32), v.astype(jnp.float32)

    def attend_block(num_keys: int, start: jax.Array) -> jax.Array:
        first_key = jnp.maximum(start + block - num_keys, 0)
        own_q, own_seen = (lax.dynamic_slice_in_dim(x, start, block, 1) for x in (q, num_seen))
        own_k, own_v = (lax.dynamic_slice_in_dim(x, first_key, num_keys, 1) for x in (k, v))
        lag = (start + jnp.arange(block))[:, None] - (first_key + jnp.arange(num_keys))
        visible = (lag >= 0) & (lag <= own_seen[:, None, None, :, None])
        return _attend(own_q, own_k.astype(q.dtype), own_v.astype(q.dtype), visible, inputs)

    total, outs = q.shape[1], []
    reach = block + window.size if window else total
    step = total if 2 * reach <= total else -(-total // (block * _MAX_LOOPS)) * block
    for first in range(0, total, step):
        end = min(first + step, total)
        own = jax.checkpoint(partial(attend_block, min(end, reach)), prevent_cse=False)
        outs.append(lax.map(own, jnp.arange(first, end, block)))
    return jnp.concatenate(outs).swapaxes(0, 1).reshape(q.shape)[:, :length]


def _attend(
    q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array, inputs: SequenceInputs
) -> jax.Array:
    """Axes: row, query, key, KV head, head of its group, and channel."""
    grouped = q.reshape(*q.shape[:2], k.shape[2], -1, q.shape[-1])
    scores = _einsum("rqhgd,rkhd->rhgqk", grouped, k, preferred_element_type=jnp.float32)
    scores = jnp.where(visible, inputs.scale * scores, -jnp.inf)
    log_total = jax.nn.logsumexp(scores, axis=-1, keepdims=True)
    if inputs.sinks is not None:
        log_total = jnp.logaddexp(log_total, inputs.sinks.reshape(k.shape[2], -1, 1, 1))
    weights = jnp.exp(scores - log_total).astype(v.dtype)
    return _einsum("rhgqk,rkhd->rqhgd", weights, v).reshape(q.shape)
