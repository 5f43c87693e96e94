"""The recurrences token by token in plain JAX, with every rounding and every sum's order fixed."""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.recurrence.inputs import RecurrenceInputs, SavedWrites, TokenInputs
from pallas_kernels.rounding import rounded
from pallas_kernels.row_sums import row_sum

_Carry = tuple[jax.Array, jax.Array]  # the output, and one state or all


@jax.jit
def recur(inputs: RecurrenceInputs) -> tuple[jax.Array, jax.Array]:
    by_token, starts, kv_lens = inputs.by_token, inputs.ragged.query_starts, inputs.ragged.kv_lens

    def visit_token(token: jax.Array, carry: _Carry) -> _Carry:
        own = TokenInputs(*(x[token] for x in by_token))
        state, result, _ = advance(carry[1], own, inputs.delta_rule)
        return carry[0].at[token].set(result), state

    def visit(sequence: jax.Array, carry: _Carry) -> _Carry:
        (out, states), slot = carry, inputs.slots[sequence]
        start, stop = starts[sequence], starts[sequence + 1]
        state = jnp.where(kv_lens[sequence] > stop - start, states[slot], 0)
        out, state = lax.fori_loop(start, stop, visit_token, (out, state))
        return out, states.at[slot].set(state)

    empty = jnp.zeros_like(by_token.v), inputs.states
    return lax.fori_loop(0, jnp.count_nonzero(kv_lens), visit, empty)


def advance(
    state: jax.Array, token: TokenInputs, delta_rule: bool
) -> tuple[jax.Array, jax.Array, SavedWrites]:
    """One token for `state [..., head, value, key]`: the new state, the output and the write."""
    decay, v = rounded(jnp.exp(token.log_decay[..., None, None])), token.v.astype(jnp.float32)
    if delta_rule:
        v -= _read(rounded(state * decay), token.k)
    write = SavedWrites(token.k, decay[..., 0, 0], rounded(token.strength[..., None] * v))
    state = apply(state, write)
    return state, rounded(_read(state, token.q), token.v.dtype), write


def apply(state: jax.Array, write: SavedWrites) -> jax.Array:
    added = write.values[..., None] * _by_head(write.keys, state)
    return rounded(state * write.decays[..., None, None]) + rounded(added)


def _read(state: jax.Array, vector: jax.Array) -> jax.Array:
    return row_sum(state * _by_head(vector, state))[..., 0]


def _by_head(vector: jax.Array, state: jax.Array) -> jax.Array:
    return vector.astype(jnp.float32).repeat(state.shape[-3] // vector.shape[-2], -2)[..., None, :]
