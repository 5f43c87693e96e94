"""The chunked scan in Mosaic GPU, on Hopper's tensor cores.

Two kernels run. The first works on all chunks at once, and finds what does not depend on the
state: how much each token reads of each earlier token's write and, for the delta rule, how those
writes correct one another. The second walks each sequence's chunks with 64 rows of one head's
state in registers. It works on transposed values, which makes the state a wgmma's left operand.
That walk is serial, so another warpgroup copies its operands in.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import _mosaic as mosaic
from pallas_kernels import _overlap as overlap
from pallas_kernels._mosaic import BY_COLUMN, BY_ROW, Ref, load_untiled, per_column, per_row
from pallas_kernels.recurrence import hopper_update
from pallas_kernels.recurrence.chunks import (
    CHUNK,
    KEPT,
    KEPT_TO_END,
    LOG_KEPT,
    STRENGTH,
    Chunks,
    Runs,
    chunk_gates,
    plan_chunks,
)
from pallas_kernels.recurrence.inputs import RecurrenceInputs, TokenInputs

_ROWS = 64
_STAGES = 3
_LANES = 8  # sequences that are walked side by side
_OPERAND = jnp.bfloat16  # also for float16 models, whose range a state can outgrow
_SQUARE = (CHUNK, CHUNK)
_READS, _CORRECTIONS = range(2)
# The default semantics infer layouts, and find none for the transposed loads.
_PARAMS = plgpu.CompilerParams(approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane)


@jax.jit
def scan(inputs: RecurrenceInputs) -> tuple[jax.Array, jax.Array]:
    by_token, delta_rule = inputs.by_token, inputs.delta_rule
    num_tokens, num_heads, value_dim = by_token.v.shape
    _, num_groups, key_dim = by_token.k.shape
    singles, states = hopper_update.update(inputs)
    chunks, runs = plan_chunks(inputs)
    padding = ((0, -num_tokens % CHUNK), (0, 0))
    flat = TokenInputs(*(jnp.pad(x.reshape(num_tokens, -1), padding) for x in by_token))
    q, k, v = (x.astype(_OPERAND) for x in flat[:3])
    gates = chunk_gates(flat, chunks)
    num_chunks, num_matrices = len(chunks.block), 1 + delta_rule
    swizzled = partial(mosaic.swizzled, _OPERAND)
    # Writes to similar keys nearly cancel, so they need float16's three extra bits. Unlike
    # Mamba's, they stay about as large as the values.
    fine = jnp.float16 if delta_rule else _OPERAND

    matrices = plgpu.kernel(
        partial(_relate_tokens, num_heads // num_groups),
        out_type=jax.ShapeDtypeStruct((num_chunks, num_heads, num_matrices, *_SQUARE), fine),
        scratch_types=(
            swizzled(CHUNK, key_dim),
            swizzled(CHUNK, key_dim),
            mosaic.swizzled(fine, num_matrices, *_SQUARE),
            mosaic.swizzled(jnp.float16, num_matrices, *_SQUARE),
            plgpu.Barrier(num_arrivals=2),
        ),
        grid=(num_chunks, num_groups),
        grid_names=("chunk", "group"),
        compiler_params=_PARAMS,
        kernel_name="recurrent_relate",
    )(q, k, gates, chunks)

    states_ref, num_lanes = jax.new_ref(states), min(_LANES, len(runs.slot))
    out_ref = jax.new_ref(jnp.pad(singles.reshape(num_tokens, -1), padding))
    plgpu.kernel(
        partial(_walk_runs, states_ref, out_ref, num_lanes),
        out_type=(),
        scratch_types=(
            swizzled(_STAGES, CHUNK, key_dim),
            swizzled(_STAGES, CHUNK, key_dim),
            swizzled(_STAGES, CHUNK, _ROWS),
            plgpu.SMEM((_STAGES, *gates.shape[2:]), jnp.float32),
            mosaic.swizzled(fine, _STAGES, num_matrices, *_SQUARE),
            mosaic.swizzled(singles.dtype, CHUNK, _ROWS),
            plgpu.SMEM((CHUNK, _ROWS), singles.dtype),
            plgpu.Barrier(num_arrivals=len(_Operands._fields), num_barriers=_STAGES),
            plgpu.Barrier(num_barriers=_STAGES),
        ),
        grid=(num_lanes, num_heads, value_dim // _ROWS),
        grid_names=("lane", "head", "rows"),
        num_threads=2,
        thread_name="warpgroup",
        compiler_params=_PARAMS,
        kernel_name="recurrent_scan",
    )(_Operands(q, k, v, gates, matrices), chunks, runs)
    return jax.freeze(out_ref)[:num_tokens].reshape(singles.shape), jax.freeze(states_ref)


def _relate_tokens(
    group_size: int,
    q_ref: Ref,
    k_ref: Ref,
    gates: Ref,
    chunks: Chunks,
    out: Ref,
    q: Ref,
    k: Ref,
    staging: Ref,
    workspace: Ref,
    ready: Ref,
) -> None:
    chunk, group = lax.axis_index("chunk"), lax.axis_index("group")
    block, start, stop = (x[chunk] for x in chunks)
    delta_rule = out.shape[2] > _CORRECTIONS

    @pl.when(start < stop)
    def _() -> None:
        window = (pl.ds(block * CHUNK, CHUNK), pl.ds(group * k.shape[1], k.shape[1]))
        plgpu.copy_gmem_to_smem(q_ref.at[window], q, ready)
        plgpu.copy_gmem_to_smem(k_ref.at[window], k, ready)
        plgpu.barrier_wait(ready)
        token, source = mosaic.iota(_SQUARE, 0), mosaic.iota(_SQUARE, 1)
        causal = (start <= source) & (source <= token) & (token < stop)
        scores = jnp.where(causal, mosaic.product(q, k.transpose((1, 0))), 0)
        if delta_rule:
            likeness = mosaic.product(k, k.transpose((1, 0)))
            likeness = jnp.where(causal & (source < token), likeness, 0)

        @pl.loop(0, group_size)
        def _(member: jax.Array) -> None:
            head = group * group_size + member
            log_kept = gates.at[chunk, head, LOG_KEPT]
            log_between = per_row(load_untiled(log_kept, BY_ROW), scores)
            log_between -= per_column(load_untiled(log_kept, BY_COLUMN), scores)
            between = jnp.exp(jnp.minimum(log_between, 0))
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            staging[_READS] = (scores * between).astype(staging.dtype)
            if delta_rule:
                strength = per_row(load_untiled(gates.at[chunk, head, STRENGTH], BY_ROW), scores)
                inverse = _invert(likeness * between * strength, workspace.at[0], workspace.at[1])
                staging[_CORRECTIONS] = inverse.astype(staging.dtype)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(staging, out.at[chunk, head])

        plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _invert(lower: jax.Array, lower_ref: Ref, inverse_ref: Ref) -> jax.Array:
    """`(I + lower) ** -1` by block substitution, with diagonal blocks that double in size.

    Unlike a power series it stays accurate when keys repeat. Entries are at most 1, so the
    operands can have float16's three extra bits.
    """
    # Row and column lie in one block of `2 * size`, but in different halves, if this is their
    # highest differing bit.
    differing = mosaic.iota(_SQUARE, 0) ^ mosaic.iota(_SQUARE, 1)
    lower_ref[...] = lower.astype(jnp.float16)
    inverse = jnp.where(differing == 1, -lower, (differing == 0).astype(jnp.float32))
    for level in range(1, CHUNK.bit_length() - 1):
        rounded = inverse.astype(jnp.float16)
        inverse_ref[...] = rounded
        plgpu.commit_smem()
        joins = jnp.where(differing >> level == 1, -mosaic.product(rounded, lower_ref), 0)
        inverse = mosaic.add_product(inverse, joins.astype(jnp.float16), inverse_ref)
    return inverse


class _Operands(NamedTuple):
    q: Ref
    k: Ref
    v: Ref
    gates: Ref
    matrices: Ref


class _Run(NamedTuple):
    first: jax.Array  # chunk
    end: jax.Array
    slot: jax.Array
    num_earlier_tokens: jax.Array


def _walk_runs(
    states: Ref,
    out: Ref,
    num_lanes: int,
    operands: _Operands,
    chunks: Chunks,
    runs: Runs,
    *scratch: Ref,
) -> None:
    *buffers, staging, rows, ready, free = scratch
    lane, head, part = (lax.axis_index(name) for name in ("lane", "head", "rows"))
    _, num_heads, value_dim, key_dim = states.shape
    group = mosaic.div(head, num_heads * key_dim // operands.k.shape[1])
    key_channels = pl.ds(group * key_dim, key_dim)
    value_channels = pl.ds(head * value_dim + part * _ROWS, _ROWS)

    def each_run(visit: Callable[[_Run], None]) -> None:
        @pl.loop(0, mosaic.div(runs.total[0] - lane + num_lanes - 1, num_lanes))
        def _(turn: jax.Array) -> None:
            visit(_Run(*(x[lane + turn * num_lanes] for x in runs[1:])))

    def copy_run(run: _Run) -> None:
        first_block = chunks.block[run.first]

        @pl.loop(run.first, run.end)
        def _(chunk: jax.Array) -> None:
            stage = mosaic.rem(chunk, _STAGES)
            tokens = pl.ds((first_block + chunk - run.first) * CHUNK, CHUNK)
            windows = [(tokens, key_channels)] * 2 + [(tokens, value_channels)]
            plgpu.barrier_wait(free.at[stage])
            for source, window, buffer in zip(
                operands, windows + [(chunk, head)] * 2, buffers, strict=True
            ):
                plgpu.copy_gmem_to_smem(source.at[window], buffer.at[stage], ready.at[stage])

    def walk_run(run: _Run) -> None:
        first, last = run.first, run.end - 1
        first_block, start, stop = chunks.block[first], chunks.start[first], chunks.stop[last]

        def visit(chunk: jax.Array, state: jax.Array) -> jax.Array:
            stage = mosaic.rem(chunk, _STAGES)
            staged = _Operands(*(buffer.at[stage] for buffer in buffers))
            plgpu.barrier_wait(ready.at[stage])
            own = jnp.where(chunk == first, start, 0), jnp.where(chunk == last, stop, CHUNK)
            mosaic.keep_rows(staged.k, *own)
            state, result = _advance(state, staged)
            plgpu.barrier_arrive(free.at[stage])
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            mosaic.store_transposed(staging, result)
            _copy_out(staging, rows, out, first_block + chunk - first, value_channels, *own)
            return state

        state_ref = states.at[run.slot, head, pl.ds(part * _ROWS, _ROWS)]
        state = mosaic.select(run.num_earlier_tokens > 0, load_untiled(state_ref), 0)
        mosaic.store_untiled(state_ref, lax.fori_loop(first, run.end, visit, state))

    def copier() -> None:
        each_run(copy_run)
        for stage in range(_STAGES):  # Mosaic wants every arrival awaited
            plgpu.barrier_wait(free.at[stage])

    def walker() -> None:
        for stage in range(_STAGES):
            plgpu.barrier_arrive(free.at[stage])
        each_run(walk_run)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    lax.cond(lax.axis_index("warpgroup") == 0, walker, copier)


def _copy_out(
    staging: Ref,
    rows: Ref,
    out: Ref,
    block: jax.Array,
    channels: pl.Slice | slice,
    start: jax.Array,
    stop: jax.Array,
) -> None:
    """Writes only a chunk's own tokens, since other sequences may share its block."""

    def all_tokens() -> None:
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(staging, out.at[pl.ds(block * CHUNK, CHUNK), channels])

    def some_tokens() -> None:
        mosaic.store_untiled(rows, mosaic.load_tiled(staging))
        plgpu.commit_smem()

        @pl.loop(start, stop)
        def _(token: jax.Array) -> None:
            plgpu.copy_smem_to_gmem(rows.at[token], out.at[block * CHUNK + token, channels])

    lax.cond(stop - start == CHUNK, all_tokens, some_tokens)


def _advance(state: jax.Array, chunk: _Operands) -> tuple[jax.Array, jax.Array]:
    """The next state, and the output as `[value channel, token]`."""
    rounded, delta_rule = state.astype(_OPERAND), chunk.matrices.shape[0] > _CORRECTIONS

    def gate(row: int) -> jax.Array:
        by_token = load_untiled(chunk.gates.at[row], BY_COLUMN)
        return lax.broadcast_in_dim(by_token, (_ROWS, CHUNK), [1])

    def write() -> tuple[jax.Array, jax.Array, jax.Array]:
        written, strength = mosaic.load_transposed(chunk.v).astype(jnp.float32), gate(STRENGTH)
        if delta_rule:
            written -= gate(KEPT) * mosaic.product(rounded, chunk.k.transpose((1, 0)))
        written = jnp.where(strength == 0, 0, written * strength)  # other sequences' may be NaN
        if delta_rule:
            corrections = chunk.matrices.at[_CORRECTIONS].transpose((1, 0))
            written = mosaic.product(written.astype(corrections.dtype), corrections)
        lasting = (written * gate(KEPT_TO_END)).astype(_OPERAND)
        return written, lasting, state * chunk.gates[KEPT, CHUNK - 1]

    def read() -> jax.Array:
        reads = chunk.matrices.at[_READS].transpose((1, 0))
        return mosaic.add_product(gate(KEPT) * recalled, written.astype(reads.dtype), reads)

    recalled, (written, lasting, decayed) = overlap.product_during(
        rounded, chunk.q.transpose((1, 0)), write
    )
    return overlap.add_product_during(decayed, lasting, chunk.k, read)
