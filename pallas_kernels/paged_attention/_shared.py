"""What the attention kernels have in common. Row r of a tile is its token `r // tile_heads`."""

import math
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import _inline as inline
from pallas_kernels._mosaic import BY_ROW, MATRIX, div, iota, load_untiled, per_row, rem
from pallas_kernels.backend import MOSAIC_PAGE_SIZE as PAGE
from pallas_kernels.backend import MOSAIC_PART_DIM
from pallas_kernels.paged_attention.inputs import AttentionInputs
from pallas_kernels.paged_attention.spans import Reach, plan_reach
from pallas_kernels.ragged import Tiles
from pallas_kernels.window import Window

ROWS = 64
NO_SCORE = -1e30  # finite, so that a row that has seen no key yet subtracts no infinities
_MAX_SPLITS = 32

Softmax = tuple[jax.Array, jax.Array, jax.Array]  # weighted values, peak score, sum of weights


class Plan(NamedTuple):
    """What a kernel is specialised for."""

    tile_tokens: int  # that fit in `ROWS` rows
    tile_heads: int
    head_blocks: int
    blocks_per_kv_head: int  # above 1 only for groups wider than a tile
    num_parts: int  # of the value channels
    num_splits: int  # of a tile's pages
    log2_scale: float  # scores are kept in base 2
    window: Window
    decode: bool
    invariant: bool = False


def make_plan(inputs: AttentionInputs, splits_for: Callable[[int], int] = lambda _: 1) -> Plan:
    """`splits_for` is told how many blocks there would be without splits."""
    (num_tokens, num_heads, dim), window = inputs.q.shape, inputs.window
    group, decode = num_heads // inputs.pages.shape[1], inputs.ragged.is_decode
    heads = max(n for n in range(1, ROWS + 1) if group % n == 0)
    tokens = min(ROWS // heads, inputs.ragged.tokens_per_sequence or num_tokens)
    head_blocks, num_parts = num_heads // heads, math.ceil(dim / MOSAIC_PART_DIM)
    wanted = splits_for(math.ceil(num_tokens / tokens) * head_blocks * num_parts)
    max_pages = min(inputs.page_table.shape[1], window.size // PAGE + 1 if window else _MAX_SPLITS)
    counts = head_blocks, group // heads, num_parts, max(1, min(wanted, _MAX_SPLITS, max_pages))
    return Plan(tokens, heads, *counts, inputs.scale * math.log2(math.e), window, decode)


def on_own_tile(plan: Plan, tiles: Tiles, attend: Callable[[jax.Array, Tiles], None]) -> None:
    """Calls `attend` with the number and the entries of this block's tile, if that is in use."""
    # A prompt's last tiles see the most keys, so start them first.
    index = tiles.kv_end.shape[0] - 1 - lax.axis_index("tile")
    kv_end = tiles.kv_end[index]

    @pl.when(kv_end > 0)
    def _() -> None:
        # Decoding spares three loads that everything else would wait for.
        own = (index, index, jnp.int32(1)) if plan.decode else (x[index] for x in tiles[:3])
        attend(index, Tiles._make((*own, kv_end)))


def reach_of_rows(inputs: AttentionInputs, plan: Plan, tiles: Tiles) -> Reach | None:
    return plan_reach(inputs, tiles, np.arange(ROWS) // plan.tile_heads)


def own_reach(
    reach: Reach | None, tile: jax.Array, kv_end: jax.Array
) -> tuple[jax.Array, jax.Array | None]:
    """One past the last key that a tile sees and, with spans, that each of its rows does."""
    if reach is None:
        return kv_end, None
    return reach.of_tile[tile], load_untiled(reach.of_rows.at[tile], BY_ROW)


def own_share(
    plan: Plan, split: jax.Array, start: jax.Array, stop: jax.Array
) -> tuple[jax.Array, jax.Array]:
    if plan.num_splits == 1:
        return start, stop
    share = div(stop - start + plan.num_splits - 1, plan.num_splits)
    start = jnp.minimum(start + split * share, stop)
    return start, jnp.minimum(start + share, stop)


def masked(
    plan: Plan,
    scores: jax.Array,
    first_key: jax.Array,
    position: jax.Array,
    row_ends: jax.Array | None,
) -> jax.Array:
    """`scores` is `[row, key]`, of a tile whose first query is at `position`."""
    row, key, window = iota(scores.shape, 0), iota(scores.shape, 1) + first_key, plan.window
    if row_ends is None:  # key <= position + row // tile_heads, without the division
        is_visible = (key - position) * plan.tile_heads <= row
    else:
        is_visible = key < per_row(row_ends, scores)
    if window:
        first_blind = window.size + (key - rem(key, window.size) if window.chunked else key)
        is_visible &= row < (first_blind - position) * plan.tile_heads
    return jnp.where(is_visible, scores, -jnp.inf)


def weigh(scores: jax.Array, peak: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """One step of an online softmax: the new peak, the decay of all before, and the weights."""
    new_peak = jnp.maximum(peak, scores.max(axis=1))
    return new_peak, jnp.exp2(peak - new_peak), jnp.exp2(scores - per_row(new_peak, scores))


def scaled(plan: Plan, scores: jax.Array, scale: jax.Array | float) -> jax.Array:
    """A plain product would join the subtraction of the peak only where no mask lies between."""
    return inline.fma(scores, scale, 0, MATRIX) if plan.invariant else scores * scale


def new_total(plan: Plan, total: jax.Array, decay: jax.Array, weights: jax.Array) -> jax.Array:
    if plan.invariant:
        return inline.fma(total, decay, weights.sum(axis=1), BY_ROW)
    return total * decay + weights.sum(axis=1)


def token_places(tiles: Tiles, tile_tokens: int, num_tokens: int) -> jax.Array:
    """Where each token would be, were every tile full."""
    token = jnp.arange(num_tokens)
    tile = jnp.sum(token[:, None] >= tiles.first_token + tiles.num_tokens, axis=1)
    return tile * tile_tokens + token - tiles.first_token.at[tile].get(mode="clip")


def merge_splits(partials: jax.Array, log_totals: jax.Array) -> jax.Array:
    """Of `[split, token, head, dim]` and `[split, token, head]`."""
    # Unrolled, XLA makes one small kernel of this; written as a reduction, four.
    # It would also give the peak a kernel of its own, were that not as wide as the result.
    logs = [x[..., None] + 0 * part for x, part in zip(log_totals, partials, strict=True)]
    peak = reduce(jnp.maximum, logs)
    weights = [jnp.exp2(log - peak) for log in logs]
    weighted = sum(weight * part for weight, part in zip(weights, partials, strict=True))
    return jnp.divide(weighted, sum(weights)).astype(partials.dtype)
