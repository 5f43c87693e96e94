"""The recurrences for decoding sequences whose tokens may be taken back, for any GPU.

As in `portable`, a block has some rows of one head's state in registers. It first applies the saved
writes of the tokens that were kept, so the state is still read once and written once.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import _inline as inline
from pallas_kernels._mosaic import Ref, div, load_untiled, rem, select, store_untiled
from pallas_kernels._portable import PARAMS
from pallas_kernels.ragged import Ragged, Rollback
from pallas_kernels.recurrence import portable
from pallas_kernels.recurrence.inputs import RecurrenceInputs, SavedWrites, TokenInputs
from pallas_kernels.recurrence.portable import ROWS, STATE, TOKENS_AT_ONCE, own_rows, spread

_MIXED_LANES = 16


@partial(jax.jit, static_argnames="invariant")
def recur(
    inputs: RecurrenceInputs, saved: SavedWrites, rollback: Rollback, invariant: bool
) -> tuple[jax.Array, jax.Array, SavedWrites]:
    v, slots, most = inputs.by_token.v, inputs.slots, inputs.ragged.tokens_per_sequence
    num_lanes = len(slots) if most else min(len(slots), _MIXED_LANES)
    states_ref, saved_refs = jax.new_ref(inputs.states), jax.tree.map(jax.new_ref, saved)

    def kernel(
        by_token: TokenInputs, slots: Ref, ragged: Ragged, rollback: Rollback, count: Ref, out: Ref
    ) -> None:
        lane, refs = lax.axis_index("lane"), (by_token, states_ref, saved_refs, out)
        visit = partial(_visit, *refs, inputs.delta_rule, invariant, slots, ragged, rollback)
        if most:
            pl.when(ragged.kv_lens[lane] > 0)(lambda: visit(lane))
        else:
            num_turns = div(count[0] - lane + num_lanes - 1, num_lanes)
            pl.loop(0, num_turns)(lambda turn: visit(lane + turn * num_lanes))

    count = slots if most else rollback.is_decoding.sum(keepdims=True)
    out = plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct(v.shape, v.dtype),
        grid=(num_lanes, v.shape[1], v.shape[2] // ROWS),
        grid_names=("lane", "head", "rows"),
        compiler_params=PARAMS,
        kernel_name="tentative_recurrence",
    )(inputs.by_token, slots, inputs.ragged, rollback, count)
    return out, jax.freeze(states_ref), jax.tree.map(jax.freeze, saved_refs)


def _visit(
    by_token: TokenInputs,
    states: Ref,
    saved: SavedWrites,
    out: Ref,
    delta_rule: bool,
    invariant: bool,
    slots: Ref,
    ragged: Ragged,
    rollback: Rollback,
    sequence: jax.Array,
) -> None:
    head, group, rows = own_rows(by_token)
    slot, num_kept = slots[sequence], rollback.num_kept[sequence]
    start, stop = ragged.query_starts[sequence], ragged.query_starts[sequence + 1]
    position, ring = ragged.kv_lens[sequence] - (stop - start), saved.keys.shape[1]
    run_size = min(TOKENS_AT_ONCE, saved.values.shape[1])

    def replay(run: jax.Array, state: jax.Array) -> jax.Array:
        # A short run loads its last write again, so that all loads are in flight together.
        indices = [run * run_size + offset for offset in range(run_size)]
        writes = [load_write(lax.min(index, num_kept - 1)) for index in indices]
        for index, (k, decay, value) in zip(indices, writes, strict=True):
            value, k = spread(value, 0, state), spread(k.astype(jnp.float32), 1, state)
            if invariant:  # as in `walk`
                after = inline.fma(value, k, state * decay, STATE)
            else:
                added = value * k
                after = state * decay + added
            state = select(index < num_kept, after, state)
        return state

    def load_write(index: jax.Array) -> SavedWrites:
        place = rem(position - num_kept + index, ring)
        return SavedWrites(
            load_untiled(saved.keys.at[slot, place, group], STATE.reduce(0)),
            saved.decays[slot, place, head],
            load_untiled(saved.values.at[slot, index, head, rows], STATE.reduce(1)),
        )

    def save_write(token: jax.Array, write: SavedWrites) -> None:
        # Blocks that share a key or a decay all store the same.
        place = rem(position + token - start, ring)
        store_untiled(saved.keys.at[slot, place, group], write.keys)
        saved.decays[slot, place, head] = write.decays
        store_untiled(saved.values.at[slot, token - start, head, rows], write.values)

    own = states.at[slot, head, rows]
    walk = partial(portable.walk, by_token, out, delta_rule, invariant)
    state = select(position > 0, load_untiled(own, STATE), 0)
    state = lax.fori_loop(0, div(num_kept + run_size - 1, run_size), replay, state)
    if ragged.is_decode:
        store_untiled(own, walk(state, start))
        return
    is_tentative = rollback.is_tentative[sequence] > 0
    pl.when(is_tentative & (num_kept > 0))(partial(store_untiled, own, state))
    state = walk(state, start, stop, run_size, save_write)
    pl.when(~is_tentative)(partial(store_untiled, own, state))
