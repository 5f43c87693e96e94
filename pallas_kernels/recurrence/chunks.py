"""Cuts a ragged batch into chunks for the scan kernels.

The copy engine takes only aligned rows, so a chunk is the part of one sequence that lies in one
aligned block of the token axis. Sequences of a single token get no chunk.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.recurrence.inputs import RecurrenceInputs, TokenInputs

CHUNK = 64
# The rows of `chunk_gates`. "Kept" is the share of the chunk's incoming state left at a token.
LOG_KEPT, KEPT, STRENGTH, KEPT_TO_END = range(4)


class Chunks(NamedTuple):
    """Those in use come first; the rest have `start == stop`."""

    block: jax.Array
    start: jax.Array  # within the block
    stop: jax.Array


class Runs(NamedTuple):
    """The sequences that have chunks, closed up."""

    total: jax.Array  # [1]
    first_chunk: jax.Array
    end_chunk: jax.Array
    slot: jax.Array
    num_earlier_tokens: jax.Array


def plan_chunks(inputs: RecurrenceInputs) -> tuple[Chunks, Runs]:
    slots, ragged, num_tokens = inputs.slots, inputs.ragged, len(inputs.by_token.v)
    starts, stops = ragged.query_starts[:-1], ragged.query_starts[1:]
    is_run = stops - starts > 1
    counts = jnp.where(is_run, (stops - 1) // CHUNK - starts // CHUNK + 1, 0)
    ends = jnp.cumsum(counts)
    block_offset = starts // CHUNK - (ends - counts)
    max_runs = max(1, min(len(slots), num_tokens // 2))

    chunk = jnp.arange(-(-num_tokens // CHUNK) + max_runs - 1)
    owner = _find(ends, chunk)
    block = jnp.where(chunk < ends[-1], chunk + block_offset[owner], 0)
    start, stop = (jnp.clip(x[owner] - block * CHUNK, 0, CHUNK) for x in (starts, stops))
    chunks = Chunks(block, start, jnp.where(chunk < ends[-1], stop, start))

    run_ends = jnp.cumsum(is_run, dtype=jnp.int32)
    owner = _find(run_ends, jnp.arange(max_runs))
    by_sequence = (ends - counts, ends, slots, ragged.kv_lens - (stops - starts))
    return chunks, Runs(run_ends[-1:], *(x[owner] for x in by_sequence))


def chunk_gates(by_token: TokenInputs, chunks: Chunks) -> jax.Array:
    """`[chunk, head, 4, token]`. Tokens of other sequences neither decay nor write."""
    offset = jnp.arange(CHUNK)
    owned = (chunks.start[:, None] <= offset) & (offset < chunks.stop[:, None])
    log_decay, strength = (
        jnp.where(owned[:, None], x.reshape(-1, CHUNK, x.shape[1]).mT[chunks.block], 0)
        for x in (by_token.log_decay, by_token.strength)
    )
    # Left to fuse, XLA repeats the sums for each gate, which can take five times as long.
    log_kept = lax.optimization_barrier(lax.cumsum(lax.optimization_barrier(log_decay), axis=2))
    to_end = jnp.exp(log_kept[..., -1:] - log_kept)
    return jnp.stack([log_kept, jnp.exp(log_kept), strength, to_end], axis=2)


def _find(ends: jax.Array, index: jax.Array) -> jax.Array:
    """The range that holds each index, or else the last."""
    found = jnp.searchsorted(ends, index, side="right", method="compare_all")
    return jnp.minimum(found, len(ends) - 1)
