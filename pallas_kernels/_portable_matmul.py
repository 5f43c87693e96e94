"""What the portable grouped and packed matmuls share.

A block has one tile of tokens, and one or two bands of 64 output channels. A band of one part of
the weights, such as the gate, is a lane.
"""

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import _inline as inline
from pallas_kernels import _portable as portable
from pallas_kernels._mosaic import MATRIX, Ref, rem, store_untiled
from pallas_kernels._portable import MMA_DEPTH, MMA_ROWS, PANEL

_TALL_TILE = 32  # from here, the limit is how often the tokens are read again
_STAGE_BYTES = 96 * 1024  # of an SM
_MAX_STAGES = 4


def count_bands(tile_rows: int, num_parts: int, out_size: int) -> int:
    return 2 if tile_rows >= _TALL_TILE and num_parts == 1 and out_size > MMA_ROWS else 1


def count_stages(stage_bytes: int, num_blocks: int) -> int:
    """So that `num_blocks` share the smallest SM, if they can have two stages each."""
    return max(2, min(_MAX_STAGES, _STAGE_BYTES // num_blocks // stage_bytes))


def own_bands(count: int, out_size: int) -> list[pl.Slice]:
    """The last block may overlap its neighbour, and then writes the same values again."""
    first = jnp.minimum(lax.axis_index("band") * count, out_size // MMA_ROWS - count)
    return [pl.Slice((first + index) * MMA_ROWS, MMA_ROWS) for index in range(count)]


def stream_products(
    x: Ref,
    first_step: jax.Array | int,
    end: jax.Array | int,
    num_lanes: int,
    fetch: Callable[[jax.Array, jax.Array], None],
    operands: Callable[[jax.Array, int], Iterator[jax.Array]],
) -> list[jax.Array]:
    """`weights @ tokens.T` for lanes of 64 rows of weights, through a ring of stages.

    Args:
      x: `[stage, token, column]`, in shared memory.
      first_step, end: the steps to add up, each of which has one stage of columns.
      num_lanes: how many results there are.
      fetch: starts the copies of a step into a stage, those of `x` included.
      operands: gives a stage's weights for a lane, `MMA_DEPTH` columns at a time.
    """
    num_stages, num_tokens, depth = x.shape

    def fetch_if_any(step: jax.Array, _: None = None) -> None:
        lax.cond(step < end, lambda: fetch(step, rem(step, num_stages)), lambda: None)
        inline.commit()  # even an empty group, so that `wait` can count

    def multiply_stage(step: jax.Array, accs: list[jax.Array]) -> list[jax.Array]:
        inline.wait(num_stages - 2)
        fetch_if_any(step + num_stages - 1)  # into the stage that the step before has left
        stage = rem(step, num_stages)
        lefts = [operands(stage, lane) for lane in range(num_lanes)]
        for column in range(0, depth, PANEL):
            panel = portable.load_right(x.at[stage, :, column : column + PANEL].transpose((1, 0)))
            for start in range(0, PANEL, MMA_DEPTH):
                right = panel[start : start + MMA_DEPTH]
                accs = [
                    inline.add_product(a, next(w), right) for a, w in zip(accs, lefts, strict=True)
                ]
        return accs

    lax.fori_loop(first_step, first_step + num_stages - 1, fetch_if_any, None)
    return lax.fori_loop(
        first_step, end, multiply_stage, [portable.zeros(MMA_ROWS, num_tokens)] * num_lanes
    )


def store_bands(
    out: Ref,
    bands: list[pl.Slice],
    sums: list[jax.Array],
    activation: Callable[..., jax.Array] | None,
) -> None:
    """`out` is `[token, channel]`, in global memory, and `sums` has each band's lanes in turn."""
    num_parts = len(sums) // len(bands)
    for index, band in enumerate(bands):
        parts = sums[index * num_parts : (index + 1) * num_parts]
        result = activation(*parts) if activation else parts[0]
        rounded = plgpu.layout_cast(result.astype(out.dtype), MATRIX)
        by_token = plgpu.layout_cast(rounded, plgpu.Layout.WGMMA_TRANSPOSED)
        store_untiled(out.at[:, band].transpose((1, 0)), by_token)
