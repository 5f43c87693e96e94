"""Splits of a sequence's pages that depend only on their positions, for batch invariance.

Runs of pages are dealt out to the splits in turn, so that a fixed number of them share any length
evenly. Each split's result is rounded, and the results are folded in order. One block may do all
of that, or each split may have its own block, and the bits are the same. A split in which a row
sees no key leaves the row exactly as it was.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import _inline as inline
from pallas_kernels import _mosaic as mosaic
from pallas_kernels._mosaic import BY_ROW, MATRIX, Ref, div, per_row, rem, select
from pallas_kernels._portable import PARAMS
from pallas_kernels.paged_attention._shared import NO_SCORE, PAGE, ROWS, Plan, Softmax, on_own_tile
from pallas_kernels.paged_attention.spans import Reach
from pallas_kernels.ragged import Tiles
from pallas_kernels.window import Window

_NUM_SPLITS, _RUN_PAGES = 16, 8
# Of a head's channels in `merge`, which are too few to share among warps.
_CHANNELS = plgpu.Layout.TILED(
    plgpu.Tiling(((4, 64), (2,))), warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1
).reduce(0)


class Share(NamedTuple):
    """The pages of one split."""

    split: jax.Array
    num_splits: int

    def page(self, index: jax.Array) -> jax.Array:
        """Which of the sequence's pages this split has at `index`."""
        if self.num_splits == 1:
            return index
        run = div(index, _RUN_PAGES) * self.num_splits + self.split
        return run * _RUN_PAGES + rem(index, _RUN_PAGES)

    def count_before(self, page: jax.Array) -> jax.Array:
        if self.num_splits == 1:
            return page
        cycle = self.num_splits * _RUN_PAGES
        in_last = jnp.clip(rem(page, cycle) - self.split * _RUN_PAGES, 0, _RUN_PAGES)
        return div(page, cycle) * _RUN_PAGES + in_last


def count(window: Window) -> int:
    """A short window has too few pages to share."""
    return 1 if window and window.size <= 2 * _RUN_PAGES * PAGE else _NUM_SPLITS


def count_used(key_end: jax.Array) -> jax.Array:
    return jnp.minimum(div(key_end - 1, _RUN_PAGES * PAGE) + 1, _NUM_SPLITS)


def in_turn(
    attend: Callable[[jax.Array], tuple[jax.Array, jax.Array]], key_end: jax.Array, buffer: Ref
) -> jax.Array:
    """Inside a kernel. `attend` gives a split's `[row, dim]`, and its rows' log totals.

    The sum waits in `buffer`, since registers have no room for it beside a split's own.
    """
    by_row = plgpu.layout_cast(jnp.zeros(ROWS, jnp.float32), BY_ROW)

    def visit(split: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        part, log_total = attend(split)
        acc = select(split > 0, mosaic.load_tiled(buffer), 0)
        buffer[...], peak, total = _fold((acc, *carry), part, log_total, (MATRIX, BY_ROW), per_row)
        return peak, total

    _, total = lax.fori_loop(0, count_used(key_end), visit, (by_row + NO_SCORE, by_row))
    acc = mosaic.load_tiled(buffer)
    return acc * per_row(1 / total, acc)


def merge(
    plan: Plan, partials: jax.Array, log_totals: jax.Array, tiles: Tiles, reach: Reach | None
) -> jax.Array:
    """Of `[split, token, head, dim]` and `[split, head block, tile, row]`. A block takes a row."""
    return plgpu.kernel(
        partial(_merge_kernel, plan),
        out_type=jax.ShapeDtypeStruct(partials.shape[1:], partials.dtype),
        grid=(len(tiles.sequence), plan.head_blocks, plan.tile_tokens * plan.tile_heads),
        grid_names=("tile", "heads", "row"),
        compiler_params=PARAMS,
        kernel_name="merge_fixed_splits",
    )(partials, log_totals, tiles, reach)


def _merge_kernel(
    plan: Plan, partials: Ref, log_totals: Ref, tiles: Tiles, reach: Reach | None, out: Ref
) -> None:
    head_block, row = lax.axis_index("heads"), lax.axis_index("row")
    offset, head = (
        div(row, plan.tile_heads),
        head_block * plan.tile_heads + rem(row, plan.tile_heads),
    )

    def spread(x: jax.Array | float) -> jax.Array:
        return plgpu.layout_cast(jnp.full(out.shape[2], x, jnp.float32), _CHANNELS)

    def merge_row(tile: jax.Array, own: Tiles) -> None:
        token = own.first_token + offset
        num_used = count_used(own.kv_end if reach is None else reach.of_tile[tile])
        merged = spread(0), spread(NO_SCORE), spread(0)
        # Unrolled, so that all loads are in flight together. Unused splits hold anything.
        for split in range(plan.num_splits):
            part = mosaic.load_untiled(partials.at[split, token, head], _CHANNELS)
            log = spread(log_totals[split, head_block, tile, row])
            after = _fold(merged, part, log, (_CHANNELS, _CHANNELS), lambda x, _: x)
            merged = jax.tree.map(partial(select, split < num_used), after, merged)
        acc, _, total = merged
        mosaic.store_untiled(out.at[token, head], (acc * (1 / total)).astype(out.dtype))

    on_own_tile(
        plan,
        tiles,
        lambda tile, own: pl.when(offset < own.num_tokens)(lambda: merge_row(tile, own)),
    )


def _fold(
    merged: Softmax,
    part: jax.Array,
    log_total: jax.Array,
    layouts: tuple[Any, Any],
    spread: Callable[[jax.Array, jax.Array], jax.Array],
) -> Softmax:
    """`layouts` are those of `part` and `log_total`, and `spread` goes from the latter's shape."""
    acc, peak, total = merged
    new_peak = jnp.maximum(peak, log_total)
    decay, weight = jnp.exp2(peak - new_peak), jnp.exp2(log_total - new_peak)
    kept = acc * spread(decay, acc)
    acc = inline.fma(part.astype(jnp.float32), spread(weight, acc), kept, layouts[0])
    return acc, new_peak, inline.fma(total, decay, weight, layouts[1])
