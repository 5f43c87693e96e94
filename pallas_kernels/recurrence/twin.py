"""The recurrences in plain JAX: the kernels' specification, and what CPUs run."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.ragged import Rollback, plan_tiles
from pallas_kernels.recurrence import invariant_twin
from pallas_kernels.recurrence.inputs import RecurrenceInputs, SavedWrites, TokenInputs

_CHUNK = 64

_einsum = partial(jnp.einsum, precision=lax.Precision.HIGHEST)


@jax.jit
def update(inputs: RecurrenceInputs) -> tuple[jax.Array, jax.Array]:
    """One token for each sequence."""
    by_token, states, slots = inputs.by_token, inputs.states, inputs.slots
    q, k, v, log_decay, strength = _by_head(by_token)
    state = jnp.where((inputs.ragged.kv_lens > 1)[:, None, None, None], states[slots], 0)
    state *= jnp.exp(log_decay)[..., None, None]
    if inputs.delta_rule:
        v -= (state * k[:, :, None]).sum(-1)
    state += (strength[..., None] * v)[..., None] * k[:, :, None]
    out = (state * q[:, :, None]).sum(-1)
    return out.astype(by_token.v.dtype), states.at[slots].set(state)


@jax.jit
def scan(inputs: RecurrenceInputs) -> tuple[jax.Array, jax.Array]:
    """Any number of tokens for each sequence, one chunk of one sequence at a time."""
    by_token, num_tokens = inputs.by_token, len(inputs.by_token.v)
    offset = jnp.arange(min(_CHUNK, num_tokens))
    tiles = plan_tiles(inputs.ragged, num_tokens, offset.size)

    def visit(tile: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        out, states = carry
        count, slot = tiles.num_tokens[tile], inputs.slots[tiles.sequence[tile]]
        token = jnp.where(offset < count, tiles.first_token[tile] + offset, num_tokens)
        # A token of zeros leaves the state as it is.
        chunk = TokenInputs(*(x.at[token].get(mode="fill", fill_value=0) for x in by_token))
        state = jnp.where(tiles.kv_end[tile] > count, states[slot], 0)
        state, result = _advance(state, chunk, inputs.delta_rule)
        return out.at[token].set(result, mode="drop"), states.at[slot].set(state)

    num_tiles = jnp.count_nonzero(tiles.num_tokens)
    return lax.fori_loop(0, num_tiles, visit, (jnp.zeros_like(by_token.v), inputs.states))


@partial(jax.jit, static_argnames="invariant")
def recur_tentatively(
    inputs: RecurrenceInputs, saved: SavedWrites, rollback: Rollback, invariant: bool
) -> tuple[jax.Array, jax.Array, SavedWrites]:
    """For the decoding sequences, token by token."""
    by_token, ragged, slots = inputs.by_token, inputs.ragged, inputs.slots
    if not ragged.tokens_per_sequence:
        slots *= rollback.is_decoding
    starts, counts = ragged.query_starts[:-1], jnp.diff(ragged.query_starts)
    position, ring, width = ragged.kv_lens - counts, saved.keys.shape[1], saved.values.shape[1]

    def where(condition: jax.Array, chosen: jax.Array, other: jax.Array | int) -> jax.Array:
        return jnp.where(condition[:, None, None, None], chosen, other)

    def by_head(x: jax.Array) -> jax.Array:
        return x.astype(jnp.float32).repeat(by_token.v.shape[1] // x.shape[1], axis=1)[:, :, None]

    def replay(index: jax.Array, state: jax.Array) -> jax.Array:
        place = slots, (position - rollback.num_kept + index) % ring
        if invariant:
            write = SavedWrites(saved.keys[place], saved.decays[place], saved.values[slots, index])
            after = invariant_twin.apply(state, write)
        else:
            added = saved.values[slots, index, ..., None] * by_head(saved.keys[place])
            after = state * saved.decays[place][..., None, None] + added
        return where(index < rollback.num_kept, after, state)

    def advance(state: jax.Array, index: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
        own = TokenInputs(*(x.at[starts + index].get(mode="clip") for x in by_token))
        if invariant:
            after, out, write = invariant_twin.advance(state, own, inputs.delta_rule)
            return where(index < counts, after, state), [out, *write]
        k, decay, v = by_head(own.k), jnp.exp(own.log_decay), own.v.astype(jnp.float32)
        after = state * decay[..., None, None]
        v = own.strength[..., None] * (v - (after * k).sum(-1) if inputs.delta_rule else v)
        after += v[..., None] * k
        out = (after * by_head(own.q)).sum(-1).astype(own.v.dtype)
        return where(index < counts, after, state), [out, own.k, decay, v]

    state = where(position > 0, inputs.states[slots], 0)
    before = lax.fori_loop(0, rollback.num_kept.max(), replay, state)
    offsets = jnp.arange(ragged.tokens_per_sequence or width)
    after, stacked = lax.scan(advance, before, offsets)
    out, k, decay, v = stacked
    offsets = offsets[:, None]
    tokens = jnp.where((offsets < counts) & (slots > 0), starts + offsets, len(by_token.v))
    place = slots, (position + offsets) % ring
    return (
        jnp.zeros_like(by_token.v).at[tokens].set(out, mode="drop"),
        inputs.states.at[slots].set(where(rollback.is_tentative, before, after)),
        SavedWrites(
            saved.keys.at[place].set(k),
            saved.decays.at[place].set(decay),
            saved.values.at[slots, offsets].set(v),
        ),
    )


def _advance(state: jax.Array, chunk: TokenInputs, delta_rule: bool) -> tuple[jax.Array, jax.Array]:
    """All of a chunk's tokens at once. Axes: head, token, source token, key and value channel."""
    q, k, v, log_decay, strength = (x.swapaxes(0, 1) for x in _by_head(chunk))
    log_kept = jnp.cumsum(log_decay, axis=1)[..., None]  # of the incoming state
    causal = jnp.tri(log_kept.shape[1], dtype=bool)
    # Summed afresh from each source, since a difference of long sums would lose digits.
    log_between = jnp.cumsum(jnp.where(causal.T, 0, log_decay[..., None]), axis=1)
    between = jnp.where(causal, jnp.exp(log_between), 0)
    strength = strength[..., None]
    if delta_rule:  # each token's write depends on those before it
        wanted = strength * (v - jnp.exp(log_kept) * _einsum("htk,hvk->htv", k, state))
        overlap = strength * between * _einsum("htk,hsk->hts", k, k)
        written = lax.linalg.triangular_solve(
            jnp.tril(overlap, -1), wanted, left_side=True, lower=True, unit_diagonal=True
        )
    else:
        written = strength * v
    out = jnp.exp(log_kept) * _einsum("htk,hvk->htv", q, state)
    out += _einsum("hts,hsv->htv", between * _einsum("htk,hsk->hts", q, k), written)
    added = _einsum("hsv,hsk->hvk", written * between[:, -1, :, None], k)
    return state * jnp.exp(log_kept[:, -1:]) + added, out.swapaxes(0, 1).astype(chunk.v.dtype)


def _by_head(by_token: TokenInputs) -> TokenInputs:
    q, k, v, log_decay, strength = (x.astype(jnp.float32) for x in by_token)
    q, k = (x.repeat(v.shape[1] // x.shape[1], axis=1) for x in (q, k))
    return TokenInputs(q, k, v, log_decay, strength)
