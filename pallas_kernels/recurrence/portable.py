"""The recurrences in Mosaic GPU, for any GPU: token by token, without tensor cores.

A block keeps some rows of one head's state in registers while it walks a sequence's tokens. Rows
are independent, and every byte of the state is read once and written once.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import _inline as inline
from pallas_kernels._mosaic import Ref, div, load_untiled, select, store_untiled
from pallas_kernels._portable import PARAMS
from pallas_kernels.ragged import Ragged
from pallas_kernels.recurrence.inputs import RecurrenceInputs, SavedWrites, TokenInputs

ROWS = 32
TOKENS_AT_ONCE = 4  # whose loads are in flight together
# A mixed batch has room for many more sequences than it holds, and an idle block is not free.
_MIXED_LANES, _INVARIANT_LANES = 16, 64
_LINE = 32  # values
# Eight threads share a row, and read a whole cache line of it at a time.
STATE = plgpu.Layout.TILED(
    plgpu.Tiling(((16, 32), (4, 32), (4,))), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1
)


@partial(jax.jit, static_argnames="invariant")
def recur(inputs: RecurrenceInputs, invariant: bool) -> tuple[jax.Array, jax.Array]:
    v, slots, kv_lens = inputs.by_token.v, inputs.slots, inputs.ragged.kv_lens
    (_, num_heads, value_dim), decode = v.shape, inputs.ragged.is_decode
    mixed_lanes = _INVARIANT_LANES if invariant else _MIXED_LANES
    num_lanes = len(slots) if decode else min(len(slots), mixed_lanes)
    states_ref = jax.new_ref(inputs.states)

    def kernel(by_token: TokenInputs, slots: Ref, ragged: Ragged, num_live: Ref, out: Ref) -> None:
        lane, starts, lens = lax.axis_index("lane"), ragged.query_starts, ragged.kv_lens
        visit = partial(_visit, by_token, states_ref, out, inputs.delta_rule, invariant)
        if decode:
            slot, length = slots[lane], lens[lane]
            pl.when(length > 0)(lambda: visit(slot, length > 1, lane))
            return

        @pl.loop(0, div(num_live[0] - lane + num_lanes - 1, num_lanes))
        def _(turn: jax.Array) -> None:
            sequence = lane + turn * num_lanes
            if invariant:  # prompts come last, and should run beside the decodes, not after them
                sequence = num_live[0] - 1 - sequence
            start, stop = starts[sequence], starts[sequence + 1]
            visit(slots[sequence], lens[sequence] > stop - start, start, stop)

    num_live = kv_lens if decode else jnp.count_nonzero(kv_lens, keepdims=True).astype(jnp.int32)
    out = plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct(v.shape, v.dtype),
        grid=(num_lanes, num_heads, value_dim // ROWS),
        grid_names=("lane", "head", "rows"),
        compiler_params=PARAMS,
        kernel_name="portable_recurrence",
    )(inputs.by_token, slots, inputs.ragged, num_live)
    return out, jax.freeze(states_ref)


def _visit(
    by_token: TokenInputs,
    states: Ref,
    out: Ref,
    delta_rule: bool,
    invariant: bool,
    slot: jax.Array,
    continues: jax.Array,
    start: jax.Array,
    stop: jax.Array | None = None,
) -> None:
    head, _, rows = own_rows(by_token)
    state = select(continues, load_untiled(states.at[slot, head, rows], STATE), 0)
    state = walk(by_token, out, delta_rule, invariant, state, start, stop)
    store_untiled(states.at[slot, head, rows], state)


def own_rows(by_token: TokenInputs) -> tuple[jax.Array, jax.Array, Any]:
    """This block's head, the group that has its keys, and its rows."""
    head, rows = lax.axis_index("head"), pl.ds(lax.axis_index("rows") * ROWS, ROWS)
    return head, div(head, by_token.v.shape[1] // by_token.k.shape[1]), rows


def spread(x: jax.Array, axis: int, state: jax.Array) -> jax.Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(x, state.shape, [axis]), STATE)


def _read(state: jax.Array, vector: jax.Array, invariant: bool) -> jax.Array:
    """The state times a vector that has been spread over its rows."""
    if not invariant:
        return (state * vector).sum(axis=1)
    total = state[:, :_LINE] * vector[:, :_LINE]
    for line in (slice(start, start + _LINE) for start in range(_LINE, state.shape[1], _LINE)):
        total = inline.fma(state[:, line], vector[:, line], total, STATE)
    return total.sum(axis=1)


def walk(
    by_token: TokenInputs,
    out: Ref,
    delta_rule: bool,
    invariant: bool,
    state: jax.Array,
    start: jax.Array,
    stop: jax.Array | None = None,
    run_size: int = TOKENS_AT_ONCE,
    on_write: Callable[[jax.Array, SavedWrites], None] = lambda *_: None,
) -> jax.Array:
    """Stores the tokens' outputs, and gives the state after them. Without `stop`, there is one."""
    head, group, rows = own_rows(by_token)

    def load(token: jax.Array) -> TokenInputs:
        q, k = (load_untiled(x.at[token, group], STATE.reduce(0)) for x in by_token[:2])
        v = load_untiled(by_token.v.at[token, head, rows], STATE.reduce(1))
        return TokenInputs(q, k, v, by_token.log_decay[token, head], by_token.strength[token, head])

    def advance(state: jax.Array, token: jax.Array, own: TokenInputs) -> jax.Array:
        q, k = (spread(x.astype(jnp.float32), 1, state) for x in own[:2])
        decay = jnp.exp(own.log_decay)
        state, v = state * decay, own.v.astype(jnp.float32)
        if delta_rule:
            v -= _read(state, k, invariant)
        v *= own.strength
        on_write(token, SavedWrites(own.k, decay, v))
        v = spread(v, 0, state)
        state = inline.fma(v, k, state, STATE) if invariant else state + v * k
        store_untiled(out.at[token, head, rows], _read(state, q, invariant).astype(out.dtype))
        return state

    def advance_run(count: int, first: jax.Array, index: jax.Array, state: jax.Array) -> jax.Array:
        tokens = [first + index * count + offset for offset in range(count)]
        for token, own in zip(tokens, list(map(load, tokens)), strict=True):
            state = advance(state, token, own)
        return state

    if stop is None:
        return advance(state, start, load(start))
    if invariant:  # runs take so many registers that the decodes beside a prompt would be slow

        def visit(token: jax.Array, carry: tuple[jax.Array, TokenInputs]) -> Any:
            following = load(lax.min(token + 1, stop - 1))
            return advance(carry[0], token, carry[1]), following

        return lax.fori_loop(start, stop, visit, (state, load(start)))[0]
    for count in (run_size, 1):
        num_runs = div(stop - start, count)
        state = lax.fori_loop(0, num_runs, partial(advance_run, count, start), state)
        start += num_runs * count
    return state
