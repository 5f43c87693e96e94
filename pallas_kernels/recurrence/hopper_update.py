"""The single-token update in Mosaic GPU.

A block takes 64 rows of one head's state through shared memory into registers and back. Rows are
independent, and every byte of the state is read once and written once.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import _mosaic as mosaic
from pallas_kernels._mosaic import BY_COLUMN, BY_ROW, Ref, load_untiled, per_column, per_row
from pallas_kernels.ragged import Ragged
from pallas_kernels.recurrence.inputs import RecurrenceInputs, TokenInputs

_ROWS = 64
# A mixed batch has room for many more sequences than it holds, and an idle block is not free.
_MIXED_LANES = 16


@jax.jit
def update(inputs: RecurrenceInputs) -> tuple[jax.Array, jax.Array]:
    """Advances the sequences that have exactly one token, and leaves the others alone."""
    v, slots, kv_lens = inputs.by_token.v, inputs.slots, inputs.ragged.kv_lens
    (_, num_heads, value_dim), decode = v.shape, inputs.ragged.is_decode
    num_lanes = len(slots) if decode else min(len(slots), _MIXED_LANES)
    states_ref = jax.new_ref(inputs.states)

    def kernel(
        by_token: TokenInputs,
        slots: Ref,
        ragged: Ragged,
        num_live: Ref,
        out: Ref,
        staged: Ref,
        ready: Ref,
    ) -> None:
        lane, starts, lengths = lax.axis_index("lane"), ragged.query_starts, ragged.kv_lens
        advance = partial(_advance, by_token, states_ref, out, staged, ready, inputs.delta_rule)
        if decode:
            slot, length = slots[lane], lengths[lane]
            pl.when(length > 0)(lambda: advance(lane, slot, length))
            return

        @pl.loop(0, mosaic.div(num_live[0] - lane + num_lanes - 1, num_lanes))
        def _(turn: jax.Array) -> None:
            sequence = lane + turn * num_lanes
            token, slot, length = starts[sequence], slots[sequence], lengths[sequence]
            pl.when(starts[sequence + 1] == token + 1)(lambda: advance(token, slot, length))

    num_live = kv_lens if decode else jnp.count_nonzero(kv_lens, keepdims=True).astype(jnp.int32)
    out = plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct(v.shape, v.dtype),
        scratch_types=(mosaic.swizzled(jnp.float32, _ROWS, states_ref.shape[3]), plgpu.Barrier()),
        grid=(num_lanes, num_heads, value_dim // _ROWS),
        grid_names=("lane", "head", "rows"),
        compiler_params=mosaic.FAST_MATH,
        kernel_name="recurrent_update",
    )(inputs.by_token, slots, inputs.ragged, num_live)
    return out, jax.freeze(states_ref)


def _advance(
    by_token: TokenInputs,
    states: Ref,
    out: Ref,
    staged: Ref,
    ready: Ref,
    delta_rule: bool,
    token: jax.Array,
    slot: jax.Array,
    length: jax.Array,
) -> None:
    head, rows = lax.axis_index("head"), pl.ds(lax.axis_index("rows") * _ROWS, _ROWS)
    group = mosaic.div(head, by_token.v.shape[1] // by_token.k.shape[1])
    state_ref = states.at[slot, head, rows]
    plgpu.copy_gmem_to_smem(state_ref, staged, ready)
    q, k = (load_untiled(x.at[token, group], BY_COLUMN) for x in (by_token.q, by_token.k))
    v = load_untiled(by_token.v.at[token, head, rows], BY_ROW).astype(jnp.float32)
    decay, strength = jnp.exp(by_token.log_decay[token, head]), by_token.strength[token, head]

    plgpu.barrier_wait(ready)
    state = mosaic.select(length > 1, mosaic.load_tiled(staged) * decay, 0)
    k = per_column(k.astype(jnp.float32), state)
    if delta_rule:
        v -= (state * k).sum(axis=1)
    state += per_row(v * strength, state) * k
    staged[...] = state
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(staged, state_ref)
    result = (state * per_column(q.astype(jnp.float32), state)).sum(axis=1)
    mosaic.store_untiled(out.at[token, head, rows], result.astype(out.dtype))
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
