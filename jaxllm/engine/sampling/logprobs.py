"""Log-probabilities on the device: of a row's own token, the likeliest, or listed ones."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxllm.engine.sampling.selection import largest, largest_in_order
from pallas_kernels import softmax

PROMPT_ROWS = 128  # prompt positions whose logits exist at one time
MAX_NARROW_WIDTH = 256  # wider results leave the device at once, so that they never add up
_USUAL_WIDTH = 20
_BLOCK = 512

_Summary = tuple[jax.Array, jax.Array, jax.Array]


def top_widths(max_logprobs: int, vocab_size: int) -> list[int]:
    """The buckets for the number of likeliest tokens, so that few pay for a high limit."""
    limit = vocab_size if max_logprobs == -1 else min(max_logprobs, vocab_size)
    return sorted({min(width, limit) for width in (_USUAL_WIDTH, MAX_NARROW_WIDTH, limit)} - {0})


def wide_bytes(max_logprobs: int, vocab_size: int, num_seqs: int, num_tokens: int) -> int:
    """What a limit above the usual adds to the memory of two steps in flight, at most."""
    if (width := max(top_widths(max_logprobs, vocab_size), default=0)) <= _USUAL_WIDTH:
        return 0
    # `largest` sorts 16 candidates for each entry. A sort holds its pairs about five times.
    sorted_pairs = 5 * max(num_seqs, PROMPT_ROWS) * min(16 * width, vocab_size)
    return 8 * (sorted_pairs + 2 * (num_seqs + num_tokens) * min(width, MAX_NARROW_WIDTH))


def own(
    logits: jax.Array, token_ids: jax.Array, invariant: bool = False, **_donated: jax.Array
) -> jax.Array:
    """For each row: its token's log-probability and rank, and the log of the softmax's divisor.

    It reads the logits once, by carrying each partial sum along with the peak that it is scaled to.
    With `invariant` it first moves the peak to 0, as a neighbour's temperature may already have
    done, and `top` and `listed` do likewise.
    """
    if invariant:
        logits = softmax.below_peak(logits)
        chosen = jnp.take_along_axis(logits, token_ids, axis=1)
        log_total = softmax.log_total(logits)
        rank = 1 + (logits > chosen).sum(1, keepdims=True)
        return jnp.concatenate([chosen - log_total, rank.astype(jnp.float32), log_total], axis=1)

    def merge(first: _Summary, second: _Summary) -> _Summary:
        (peak, total, count), (other_peak, other_total, other_count) = first, second
        scale = lax.exp(-lax.abs(peak - other_peak))
        total = lax.select(
            peak > other_peak, total + other_total * scale, total * scale + other_total
        )
        return lax.max(peak, other_peak), total, count + other_count

    chosen, lowest = jnp.take_along_axis(logits, token_ids, axis=1), jnp.finfo(jnp.float32).min
    # In blocks, or a CPU would add a whole row in turn and lose its small terms.
    padded = jnp.pad(logits, ((0, 0), (0, -logits.shape[1] % _BLOCK)), constant_values=-jnp.inf)
    blocks = padded.reshape(len(logits), -1, _BLOCK)
    is_above = (blocks > chosen[:, :, None]).astype(jnp.int32)
    entries = jnp.maximum(blocks, lowest), jnp.ones_like(blocks), is_above
    peaks, totals, counts = lax.reduce(entries, (lowest, jnp.float32(0), jnp.int32(0)), merge, [2])
    peak = peaks.max(1, keepdims=True)
    log_total = peak + jnp.log((totals * jnp.exp(peaks - peak)).sum(1, keepdims=True))
    rank = 1 + counts.sum(1, keepdims=True)
    return jnp.concatenate([chosen - log_total, rank.astype(jnp.float32), log_total], axis=1)


def top(
    width: int, logits: jax.Array, own: jax.Array, invariant: bool = False
) -> tuple[jax.Array, jax.Array]:
    """Log-probabilities, and their token ids."""
    if invariant:
        values, token_ids = largest_in_order(softmax.below_peak(logits), width)
    else:
        values, token_ids = largest(logits, width)
    return values - own[:, 2:], token_ids


def listed(
    logits: jax.Array, own: jax.Array, listed_ids: jax.Array, invariant: bool = False
) -> jax.Array:
    logits = softmax.below_peak(logits) if invariant else logits
    return jnp.take_along_axis(logits, listed_ids, axis=1) - own[:, 2:]
