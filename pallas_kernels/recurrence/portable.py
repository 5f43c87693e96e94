"""The recurrences in Mosaic GPU, for any GPU: token by token, without tensor cores.

A block keeps some rows of one head's state in registers while it walks a sequence's tokens. Rows
are independent, and every byte of the state is read once and written once.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels._mosaic import Ref, div, load_untiled, select, store_untiled
from pallas_kernels._portable import PARAMS
from pallas_kernels.ragged import Ragged
from pallas_kernels.recurrence.inputs import RecurrenceInputs, TokenInputs

_ROWS = 32
_TOKENS_AT_ONCE = 4  # whose loads are in flight together
# A mixed batch has room for many more sequences than it holds, and an idle block is not free.
_MIXED_LANES = 16
# Eight threads share a row, and read a whole cache line of it at a time.
_STATE = plgpu.Layout.TILED(
    plgpu.Tiling(((16, 32), (4, 32), (4,))), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1
)


@jax.jit
def recur(inputs: RecurrenceInputs) -> tuple[jax.Array, jax.Array]:
    v, slots, kv_lens = inputs.by_token.v, inputs.slots, inputs.ragged.kv_lens
    (_, num_heads, value_dim), decode = v.shape, inputs.ragged.is_decode
    num_lanes = len(slots) if decode else min(len(slots), _MIXED_LANES)
    states_ref = jax.new_ref(inputs.states)

    def kernel(by_token: TokenInputs, slots: Ref, ragged: Ragged, num_live: Ref, out: Ref) -> None:
        lane, starts, lens = lax.axis_index("lane"), ragged.query_starts, ragged.kv_lens
        walk = partial(_walk, by_token, states_ref, out, inputs.delta_rule)
        if decode:
            slot, length = slots[lane], lens[lane]
            pl.when(length > 0)(lambda: walk(slot, length > 1, lane, None))
            return

        @pl.loop(0, div(num_live[0] - lane + num_lanes - 1, num_lanes))
        def _(turn: jax.Array) -> None:
            sequence = lane + turn * num_lanes
            start, stop = starts[sequence], starts[sequence + 1]
            walk(slots[sequence], lens[sequence] > stop - start, start, stop)

    num_live = kv_lens if decode else jnp.count_nonzero(kv_lens, keepdims=True).astype(jnp.int32)
    out = plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct(v.shape, v.dtype),
        grid=(num_lanes, num_heads, value_dim // _ROWS),
        grid_names=("lane", "head", "rows"),
        compiler_params=PARAMS,
        kernel_name="portable_recurrence",
    )(inputs.by_token, slots, inputs.ragged, num_live)
    return out, jax.freeze(states_ref)


def _walk(
    by_token: TokenInputs,
    states: Ref,
    out: Ref,
    delta_rule: bool,
    slot: jax.Array,
    continues: jax.Array,
    start: jax.Array,
    stop: jax.Array | None,
) -> None:
    """Without `stop`, there is one token."""
    head, rows = lax.axis_index("head"), pl.ds(lax.axis_index("rows") * _ROWS, _ROWS)
    group = div(head, by_token.v.shape[1] // by_token.k.shape[1])

    def load(token: jax.Array) -> TokenInputs:
        q, k = (load_untiled(x.at[token, group], _STATE.reduce(0)) for x in by_token[:2])
        v = load_untiled(by_token.v.at[token, head, rows], _STATE.reduce(1))
        return TokenInputs(q, k, v, by_token.log_decay[token, head], by_token.strength[token, head])

    def spread(x: jax.Array, axis: int) -> jax.Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(x, (_ROWS, states.shape[3]), [axis]), _STATE)

    def advance(state: jax.Array, token: jax.Array, own: TokenInputs) -> jax.Array:
        q, k = (spread(x.astype(jnp.float32), 1) for x in own[:2])
        state, v = state * jnp.exp(own.log_decay), own.v.astype(jnp.float32)
        if delta_rule:
            v -= (state * k).sum(axis=1)
        state += spread(v * own.strength, 0) * k
        store_untiled(out.at[token, head, rows], (state * q).sum(axis=1).astype(out.dtype))
        return state

    def advance_run(count: int, first: jax.Array, index: jax.Array, state: jax.Array) -> jax.Array:
        tokens = [first + index * count + offset for offset in range(count)]
        for token, own in zip(tokens, list(map(load, tokens)), strict=True):
            state = advance(state, token, own)
        return state

    state = select(continues, load_untiled(states.at[slot, head, rows], _STATE), 0)
    if stop is None:
        state = advance(state, start, load(start))
    else:
        for count in (_TOKENS_AT_ONCE, 1):
            num_runs = div(stop - start, count)
            state = lax.fori_loop(0, num_runs, partial(advance_run, count, start), state)
            start += num_runs * count
    store_untiled(states.at[slot, head, rows], state)
