"""Paged attention for large mixed steps, in Mosaic GPU for Hopper.

A block has an SM to itself. One warpgroup only copies; two others each take 64 rows of a tile, and
share its pages, which halves the traffic from L2. They take turns: one works out a softmax while
the tensor cores run the other's two matmuls. A block takes a run of tiles, so that one's first
pages arrive while the one before is being finished.

Wide heads leave room for only one buffer of queries, which also takes the results.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import _mosaic as mosaic
from pallas_kernels import _overlap as overlap
from pallas_kernels._mosaic import BY_ROW, MATRIX, Ref, div, iota, per_row, rem
from pallas_kernels.paged_attention._shared import NO_SCORE, PAGE, ROWS, Plan, make_plan
from pallas_kernels.paged_attention.inputs import AttentionInputs
from pallas_kernels.paged_attention.prefill_plan import Work, plan_work
from pallas_kernels.paged_attention.spans import plan_reach
from pallas_kernels.ragged import Tiles, plan_tiles

_WORKERS = 2  # each takes `ROWS` rows, and so `tile_tokens` of the plan
_STAGES = 2
_NARROW, _WIDE = 128, 256  # heads; narrower ones gain little
_STAGE_VALUES = 2 * PAGE * _NARROW
_MIN_TILES = 256  # about two for each SM, since pages are not split among blocks
_FEW_TOKENS = 17  # a sequence's token and its drafts, which would leave most of a tile empty
_MIN_WINDOW = 1024  # in narrow ones, too much of each step is masked
_PARAMS = plgpu.CompilerParams(
    approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane, reduction_scratch_bytes=0
)


class _Stream(NamedTuple):
    """Stages of shared memory that the copier fills and the workers read."""

    buffer: Ref
    ready: Ref
    free: Ref


class _Scratch(NamedTuple):
    q_rows: Ref  # row-major, since only aligned rows can be copied to a swizzled layout
    q: Ref
    out_rows: Ref
    q_ready: Ref
    q_free: Ref
    k: _Stream
    v: _Stream
    unclean_ready: Ref
    turn: Ref

    @property
    def step_keys(self) -> int:
        return self.k.buffer.shape[1]

    @property
    def has_one_buffer(self) -> bool:
        return self.out_rows is self.q_rows


class _Softmax(NamedTuple):
    peak: jax.Array
    total: jax.Array
    decay: jax.Array  # of the values so far, before `weights` add to them
    weights: jax.Array


def takes(inputs: AttentionInputs) -> bool:
    """Whether this kernel can run a step, and is the faster one for it."""
    (num_tokens, num_heads, dim), window = inputs.q.shape, inputs.window
    return (
        (inputs.ragged.tokens_per_sequence or num_tokens) > _FEW_TOKENS
        and dim in (_NARROW, _WIDE)
        and inputs.pages.dtype == inputs.q.dtype
        and inputs.scale > 0  # peaks are found before scaling
        and (not window or window.size >= _MIN_WINDOW)
        and num_tokens * num_heads >= _MIN_TILES * _WORKERS * ROWS
    )


@partial(jax.jit, static_argnames="num_sms")
def attend(inputs: AttentionInputs, num_sms: int) -> jax.Array:
    q, pages, ragged, sinks = inputs.q, inputs.pages, inputs.ragged, inputs.sinks
    (num_tokens, _, dim), plan = q.shape, make_plan(inputs)
    tile_heads, head_blocks = plan.tile_heads, plan.head_blocks
    tiles = plan_tiles(ragged, num_tokens, _WORKERS * plan.tile_tokens)
    step_keys, reach = _STAGE_VALUES // dim, plan_reach(inputs, tiles, 0)
    work, bounds = plan_work(tiles, ragged, plan.window, step_keys, num_sms / head_blocks, reach)
    if sinks is not None:  # by row, in base 2
        by_head = sinks.astype(jnp.float32).reshape(head_blocks, tile_heads) * math.log2(math.e)
        sinks = jnp.tile(by_head, math.ceil(ROWS / tile_heads))[:, :ROWS]

    pages_stream = _Stream(
        mosaic.swizzled(q.dtype, _STAGES, step_keys, dim),
        plgpu.Barrier(num_arrivals=step_keys // PAGE, num_barriers=_STAGES),
        plgpu.Barrier(num_arrivals=_WORKERS, num_barriers=_STAGES),
    )
    rows, each_worker = (
        plgpu.SMEM((_WORKERS, ROWS, dim), q.dtype),
        plgpu.Barrier(num_arrivals=_WORKERS),
    )
    tiled = mosaic.swizzled(q.dtype, *rows.shape)
    return plgpu.kernel(
        partial(_kernel, plan),
        out_type=jax.ShapeDtypeStruct(q.shape, q.dtype),
        scratch_types=(
            plgpu.RefUnion(rows, tiled) if dim == _WIDE else (rows, tiled, rows),
            each_worker,
            each_worker,
            pages_stream,
            pages_stream,
            plgpu.Barrier(num_arrivals=step_keys // PAGE),
            plgpu.Barrier(num_barriers=_WORKERS),
        ),
        grid=(len(bounds) - 1, head_blocks),
        grid_names=("run", "heads"),
        num_threads=_WORKERS + 1,
        thread_name="warpgroup",
        compiler_params=_PARAMS,
        kernel_name="paged_prefill",
    )(q, pages, inputs.page_table, sinks, work, bounds, _row_ends(inputs, plan, work))


def _row_ends(inputs: AttentionInputs, plan: Plan, work: Work) -> jax.Array | None:
    """With spans, one past the last key of each `[tile, worker, row]`."""
    if inputs.visible_end is None:
        return None
    tiles = Tiles(*work[:3], kv_end=work.first_position + work.num_tokens)
    offsets = np.arange(_WORKERS)[:, None] * plan.tile_tokens + np.arange(ROWS) // plan.tile_heads
    reach = plan_reach(inputs, tiles, offsets)
    return reach and reach.of_rows


def _kernel(
    plan: Plan,
    q_ref: Ref,
    pages_ref: Ref,
    table_ref: Ref,
    sinks: Ref | None,
    work: Work,
    bounds: Ref,
    row_ends: Ref | None,
    out_ref: Ref,
    buffers: Sequence[Ref],
    *scratch_refs: Ref,
) -> None:
    q_rows, q, *out_rows = buffers
    smem = _Scratch(q_rows, q, *out_rows or [q_rows], *scratch_refs)
    run, warpgroup = lax.axis_index("run"), lax.axis_index("warpgroup")
    start, stop = bounds[run], bounds[run + 1]

    def each_tile(visit: Callable[..., None], *by_tile: Ref) -> None:
        """Steps are numbered through the run, and take the stages in turn."""

        def body(index: jax.Array, first_step: jax.Array) -> jax.Array:
            tile = Work(*(x[index] for x in work))
            visit(tile, first_step, *(x.at[index] for x in by_tile))
            return first_step + tile.num_steps

        lax.fori_loop(start, stop, body, jnp.int32(0))

    frees = [smem.q_free, *(x.free.at[i] for x in (smem.k, smem.v) for i in range(_STAGES))]

    def copier() -> None:
        plgpu.set_max_registers(40, action="decrease")
        each_tile(partial(_copy_tile, plan, smem, q_ref, pages_ref, table_ref))
        for free in frees:  # Mosaic wants every arrival awaited
            plgpu.barrier_wait(free)

    def worker() -> None:
        plgpu.set_max_registers(232, action="increase")
        for free in frees:
            plgpu.barrier_arrive(free)
        pl.when(warpgroup == _WORKERS - 1)(lambda: _pass_turn(smem))
        spans = () if row_ends is None else (row_ends,)
        each_tile(partial(_attend_tile, plan, smem, sinks, out_ref), *spans)
        pl.when(warpgroup == 0)(lambda: _await_turn(smem))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    pl.when(start < stop)(lambda: lax.cond(warpgroup < _WORKERS, worker, copier))


def _heads(plan: Plan) -> pl.Slice | slice:
    return pl.ds(lax.axis_index("heads") * plan.tile_heads, plan.tile_heads)


def _copy_tokens(plan: Plan, ref: Ref, first: jax.Array, rows: Ref, ready: Ref | None) -> None:
    """Copies a worker's tokens in one piece: into `rows` if `ready` is given, or else out."""
    tokens = ref.at[pl.ds(first, plan.tile_tokens), _heads(plan)]
    rows = rows.at[: plan.tile_tokens * plan.tile_heads].reshape(tokens.shape)
    if ready is None:
        plgpu.copy_smem_to_gmem(rows, tokens)
    else:
        plgpu.copy_gmem_to_smem(tokens, rows, ready)


def _await_turn(smem: _Scratch) -> None:
    plgpu.barrier_wait(smem.turn.at[lax.axis_index("warpgroup")])


def _pass_turn(smem: _Scratch) -> None:
    plgpu.barrier_arrive(smem.turn.at[rem(lax.axis_index("warpgroup") + 1, _WORKERS)])


def _copy_tile(
    plan: Plan,
    smem: _Scratch,
    q_ref: Ref,
    pages_ref: Ref,
    table_ref: Ref,
    tile: Work,
    first_step: jax.Array,
) -> None:
    def fetch_queries() -> None:
        plgpu.barrier_wait(smem.q_free)
        for worker in range(_WORKERS):  # rows past the tile's end are computed, and then dropped
            first = tile.first_token + worker * plan.tile_tokens
            _copy_tokens(plan, q_ref, first, smem.q_rows.at[worker], smem.q_ready)

    step_keys, step_pages = smem.step_keys, smem.step_keys // PAGE
    kv_head = div(lax.axis_index("heads"), plan.blocks_per_kv_head)
    last_page = div(tile.kv_len - 1, PAGE)

    def fetch(step: jax.Array | int, values: bool, ready: Ref | None = None) -> None:
        stream, stage = smem.v if values else smem.k, rem(first_step + step, _STAGES)
        indices = [tile.first_page + step * step_pages + i for i in range(step_pages)]
        pages = [table_ref[tile.sequence, jnp.minimum(index, last_page)] for index in indices]
        plgpu.barrier_wait(stream.free.at[stage])
        for i, page in enumerate(pages):
            plgpu.copy_gmem_to_smem(
                pages_ref.at[page, kv_head, int(values)],
                stream.buffer.at[stage, pl.ds(i * PAGE, PAGE)],
                stream.ready.at[stage] if ready is None else ready,
            )

    if smem.has_one_buffer:  # it is free only once the tile before has left
        fetch(0, values=False)
        fetch_queries()
    else:
        fetch_queries()
        fetch(0, values=False)

    @pl.loop(0, tile.num_steps)
    def _(step: jax.Array) -> None:
        pl.when(step + 1 < tile.num_steps)(lambda: fetch(step + 1, values=False))
        base, stage = tile.first_page * PAGE + step * step_keys, rem(first_step + step, _STAGES)
        start, stop = tile.first_key - base, tile.kv_len - base

        def fetch_and_clean() -> None:
            fetch(step, values=True, ready=smem.unclean_ready)
            plgpu.barrier_wait(smem.unclean_ready)
            _keep_rows(smem.v.buffer.at[stage], start, stop)
            for _ in range(step_pages):  # in place of the copies
                plgpu.barrier_arrive(smem.v.ready.at[stage])

        lax.cond(
            (start <= 0) & (stop >= step_keys), lambda: fetch(step, values=True), fetch_and_clean
        )


def _keep_rows(values: Ref, start: jax.Array, stop: jax.Array) -> None:
    """In pieces that the copier has the registers for."""

    @pl.loop(0, values.shape[0] // PAGE)
    def _(page: jax.Array) -> None:
        @pl.loop(0, values.shape[1] // 64)
        def _(part: jax.Array) -> None:
            piece = values.at[pl.ds(page * PAGE, PAGE), pl.ds(part * 64, 64)]
            mosaic.keep_rows(piece, start - page * PAGE, stop - page * PAGE)


def _attend_tile(
    plan: Plan,
    smem: _Scratch,
    sinks: Ref | None,
    out_ref: Ref,
    tile: Work,
    first_step: jax.Array,
    row_ends: Ref | None = None,
) -> None:
    worker = lax.axis_index("warpgroup")
    skipped = worker * plan.tile_tokens
    own = tile._replace(
        first_token=tile.first_token + skipped,
        num_tokens=tile.num_tokens - skipped,
        first_position=tile.first_position + skipped,
    )
    q = smem.q.at[worker]
    # Unlike a wgmma's, this layout has no bank conflicts in row-major memory.
    wide = plgpu.Layout.SMEM_GMEM_COPY(q.shape, q.dtype, swizzle=128)
    plgpu.barrier_wait(smem.q_ready)

    def compute() -> None:
        ends = None if row_ends is None else mosaic.load_untiled(row_ends.at[worker], BY_ROW)
        queries = mosaic.load_untiled(smem.q_rows.at[worker], wide)
        q[...] = queries  # a store begins with a barrier
        plgpu.commit_smem()
        if not smem.has_one_buffer:
            plgpu.barrier_arrive(smem.q_free)
        q[...] = _walk_pages(plan, smem, q, sinks, own, first_step, ends).astype(q.dtype)
        out = mosaic.load_tiled(q, wide)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # and this ends with one
        mosaic.store_untiled(smem.out_rows.at[worker], out)
        plgpu.commit_smem()
        _copy_out(plan, smem.out_rows.at[worker], out_ref, own)
        if smem.has_one_buffer:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            plgpu.barrier_arrive(smem.q_free)

    def keep_pace() -> None:
        plgpu.barrier_arrive(smem.q_free)

        @pl.loop(first_step, first_step + tile.num_steps)
        def _(step: jax.Array) -> None:
            _await_turn(smem)
            _pass_turn(smem)
            for stream in (smem.k, smem.v):
                plgpu.barrier_wait(stream.ready.at[rem(step, _STAGES)])
                plgpu.barrier_arrive(stream.free.at[rem(step, _STAGES)])

    lax.cond(own.num_tokens > 0, compute, keep_pace)


def _copy_out(plan: Plan, rows: Ref, out_ref: Ref, tile: Work) -> None:
    def all_tokens() -> None:
        _copy_tokens(plan, out_ref, tile.first_token, rows, None)

    def some_tokens() -> None:
        @pl.loop(0, tile.num_tokens)
        def _(token: jax.Array) -> None:
            source = rows.at[pl.ds(token * plan.tile_heads, plan.tile_heads)]
            plgpu.copy_smem_to_gmem(source, out_ref.at[tile.first_token + token, _heads(plan)])

    lax.cond(tile.num_tokens >= plan.tile_tokens, all_tokens, some_tokens)


def _walk_pages(
    plan: Plan,
    smem: _Scratch,
    q: Ref,
    sinks: Ref | None,
    tile: Work,
    first_step: jax.Array,
    row_ends: jax.Array | None,
) -> jax.Array:
    """Online softmax, with the values one step behind the keys."""
    step_keys = smem.step_keys

    def take(stream: _Stream, step: jax.Array | int) -> Ref:
        stage = rem(first_step + step, _STAGES)
        plgpu.barrier_wait(stream.ready.at[stage])
        return stream.buffer.at[stage]

    def release(stream: _Stream, step: jax.Array | int) -> None:
        plgpu.barrier_arrive(stream.free.at[rem(first_step + step, _STAGES)])

    def weigh(step: jax.Array | int, scores: jax.Array, last: _Softmax, masked: bool) -> _Softmax:
        if masked:
            first_key = tile.first_page * PAGE + step * step_keys
            visible = _visible(plan, scores, tile.first_position, first_key, row_ends)
            scores = jnp.where(visible, scores, -jnp.inf)
        peak = jnp.maximum(last.peak, scores.max(axis=1) * plan.log2_scale)
        decay = jnp.exp2(last.peak - peak)
        weights = jnp.exp2(scores * plan.log2_scale - per_row(peak, scores))
        total = last.total * decay + weights.sum(axis=1)
        return _Softmax(peak, total, decay, weights.astype(q.dtype))

    def with_scores(
        step: jax.Array | int, work: Callable[[], overlap.T]
    ) -> tuple[jax.Array, overlap.T]:
        keys = take(smem.k, step)
        _await_turn(smem)
        scores, result = overlap.product_during(q, keys.transpose((1, 0)), work)
        release(smem.k, step)
        return scores, result

    def add_values(
        step: jax.Array, acc: jax.Array, softmax: _Softmax, then: Callable[[], None]
    ) -> jax.Array:
        values = take(smem.v, step)
        acc *= per_row(softmax.decay, acc)
        acc, _ = overlap.add_product_during(acc, softmax.weights, values, then)
        release(smem.v, step)
        return acc

    def visit(
        step: jax.Array, carry: tuple[jax.Array, _Softmax], masked: bool
    ) -> tuple[jax.Array, _Softmax]:
        scores, acc = with_scores(step, lambda: add_values(step - 1, *carry, pass_turn))
        return acc, weigh(step, scores, carry[1], masked)

    pass_turn = partial(_pass_turn, smem)
    zeros = plgpu.layout_cast(jnp.zeros((ROWS,), jnp.float32), BY_ROW)
    acc = plgpu.layout_cast(jnp.zeros(q.shape, jnp.float32), MATRIX)
    empty = _Softmax(zeros + NO_SCORE, zeros, zeros, acc)
    if sinks is not None:  # a key without a value
        peak = mosaic.load_untiled(sinks.at[lax.axis_index("heads")], BY_ROW)
        empty = empty._replace(peak=peak, total=zeros + 1)
    scores, _ = with_scores(0, pass_turn)
    carry = acc, weigh(0, scores, empty, masked=True)

    # Every row sees the whole of the steps from `first_whole` to `end_whole`.
    base, first_whole = tile.first_page * PAGE, jnp.int32(1)
    if plan.window:
        last_position = tile.first_position + plan.tile_tokens - 1
        first_whole = div(
            plan.window.first_visible(last_position) - base + step_keys - 1, step_keys
        )
        first_whole = jnp.clip(first_whole, 1, tile.num_steps)
        carry = lax.fori_loop(1, first_whole, partial(visit, masked=True), carry)
    end_whole = jnp.maximum(div(tile.first_position + 1 - base, step_keys), first_whole)
    carry = lax.fori_loop(first_whole, end_whole, partial(visit, masked=False), carry)
    acc, last = lax.fori_loop(end_whole, tile.num_steps, partial(visit, masked=True), carry)

    acc = add_values(tile.num_steps - 1, acc, last, lambda: None)
    return acc * per_row(1 / jnp.maximum(last.total, 1e-30), acc)


def _visible(
    plan: Plan,
    scores: jax.Array,
    first_position: jax.Array,
    first_key: jax.Array,
    row_ends: jax.Array | None,
) -> jax.Array:
    """`[row, key]`. The arithmetic is on the rows' side, of which a thread has only two."""
    row, key = iota(scores.shape, 0), iota(scores.shape, 1)
    position = first_position + div(row, plan.tile_heads)
    if row_ends is None:
        visible = key <= position - first_key
    else:
        visible = key < per_row(row_ends - first_key, scores)
    if plan.window:
        size = plan.window.size
        oldest = position - (rem(position, size) if plan.window.chunked else size - 1)
        visible &= key >= oldest - first_key
    return visible
