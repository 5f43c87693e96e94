"""Samples a step that has drafts, and decides which of its tokens stay. It runs on the device.

Each sequence has a row of logits for its last token, and one for each draft. Every row is drawn as
it would be alone, and a draft is accepted if the row before drew it. So the drafts decide only
how many of the sequence's own tokens one step gives.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxllm.engine.sampling import stages
from jaxllm.engine.sampling.settings import NO_TOKEN, NOT_FINITE, REJECTED, SamplerState
from jaxllm.layers.ledger import Ledger
from jaxllm.layers.proposer import NO_DRAFT


def penalties(
    logits: Array, settings: Array, sampler: SamplerState, ledger: Ledger, invariant: bool = False
) -> Array:
    """A row also counts the drafts before it."""
    own, width = stages.unpack_settings(settings), ledger.tokens.shape[1]
    tokens, column = ledger.tokens[own["slot"][:, 0]], jnp.arange(len(logits)) % width
    before = [jnp.where(index <= column, tokens[:, index], NO_DRAFT) for index in range(1, width)]
    return stages.penalties(logits, own, sampler, invariant, before)


def accept(
    kind: str,
    synthetic_rates: tuple[float, ...] | None,
    logits: Array,
    settings: Array,
    sampler: SamplerState,
    raw_logits: Array,
    ledger: Ledger,
    invariant: bool = False,
    **_donated: Any,
) -> tuple[SamplerState, Ledger, Array]:
    own, width = stages.unpack_settings(settings), ledger.tokens.shape[1]
    tokens = stages.draw_tokens(logits, own, kind, invariant).reshape(-1, width)
    is_finite = jnp.isfinite(raw_logits).all(axis=-1).reshape(-1, width)
    slots, column = own["slot"][::width, 0], jnp.arange(width)
    count, fed = jnp.where(slots > 0, ledger.counts[slots, 0], 0), ledger.tokens[slots]
    is_draft = (column > 0) & (column < count[:, None]) & (fed != NO_DRAFT)
    agrees = fed == jnp.roll(tokens, 1, axis=1)
    if synthetic_rates is not None:
        agrees = _by_chance(synthetic_rates, slots, own["position"][::width, 0])
    # A draft's NaN can reach the rows before it, so a step with drafts never fails a request.
    stays = jnp.where(column > 0, is_draft & agrees & is_finite, is_finite | (count[:, None] == 0))
    is_kept = jnp.cumprod(stays, axis=1) > 0
    num_kept = is_kept.sum(axis=1)
    if synthetic_rates is not None:  # the cache holds the drafts
        tokens = jnp.where(column < num_kept[:, None] - 1, jnp.roll(fed, -1, axis=1), tokens)

    last = jnp.where(num_kept > 0, tokens[jnp.arange(len(slots)), num_kept - 1], fed[:, 0])
    sampler = sampler._replace(
        last_token=sampler.last_token.at[slots].set(last),
        output_counts=sampler.output_counts.at[slots[:, None], tokens].add(
            is_kept.astype(jnp.int32)
        ),
    )
    counts = jnp.where(count[:, None] > 0, jnp.stack([num_kept, count - num_kept], axis=1), 0)
    others = jnp.where(is_draft, REJECTED, NO_TOKEN)
    results = jnp.where(is_kept, jnp.where(is_finite, tokens, NOT_FINITE), others)
    ledger = ledger._replace(counts=ledger.counts.at[slots].set(counts))
    return sampler, ledger, results.reshape(-1, 1)


def _by_chance(rates: tuple[float, ...], slots: Array, positions: Array) -> Array:
    def draw(slot: Array, position: Array) -> Array:
        key = jax.random.key(slot, impl="threefry2x32")
        return jax.random.uniform(jax.random.fold_in(key, position))

    return jax.vmap(draw)(slots, positions)[:, None] < jnp.array([1, *rates])
