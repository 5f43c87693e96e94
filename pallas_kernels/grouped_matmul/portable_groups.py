"""Groups a few thousand pairs in Mosaic GPU, for any GPU. Its scalars are each thread's own.

One block counts the pairs in shared memory, where XLA would take eight kernels. The order of the
tiles, and of the rows in them, differs from run to run. No row's result depends on its place.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import _inline as inline
from pallas_kernels import _portable as portable
from pallas_kernels._mosaic import Ref, div, rem

_WARPGROUP, _MAX_WARPGROUPS = 128, 8


@partial(jax.jit, static_argnames=("num_experts", "num_tiles", "tile_rows", "tiles_are_alike"))
def group(
    expert_ids: jax.Array,
    is_token: jax.Array,
    num_experts: int,
    num_tiles: int,
    tile_rows: int,
    tiles_are_alike: bool,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The fields of `Groups`."""
    num_choices, num_rows = expert_ids.shape[1], num_tiles * tile_rows
    num_warpgroups = min(_MAX_WARPGROUPS, pl.cdiv(max(expert_ids.size, num_experts), _WARPGROUP))

    def kernel(
        ids: Ref, is_token: Ref, tile_experts: Ref, rows: Ref, tokens: Ref, counts: Ref
    ) -> None:
        thread = inline.thread_index()

        def own(count: int) -> list[jax.Array]:
            return [thread + first for first in range(0, count, num_warpgroups * _WARPGROUP)]

        def fill(ref: Ref, value: int) -> None:
            for index in own(ref.shape[0]):
                ref[jnp.minimum(index, ref.shape[0] - 1)] = jnp.int32(value)

        def read(pair: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
            inside = jnp.minimum(pair, ids.shape[0] - 1)
            token, expert = div(inside, num_choices), ids[inside]
            is_real = (pair == inside) & (expert < num_experts) & (is_token[token] != 0)
            return pair, token, expert, is_real

        def take_tiles(expert: jax.Array) -> None:
            """The count becomes the expert's first row. After the counts is that of the tiles."""
            needed = div(counts[expert] + tile_rows - 1, tile_rows)
            counts[expert] = inline.fetch_add(counts.at[num_experts], needed) * tile_rows

        def place(pair: jax.Array, token: jax.Array, expert: jax.Array) -> None:
            first = counts.at[expert]
            row = first[...] + token if tiles_are_alike else inline.fetch_add(first, 1)
            rows[pair], tokens[row] = row, token

            @pl.when(tiles_are_alike or rem(row, tile_rows) == 0)
            def name_tile() -> None:
                tile_experts[div(row, tile_rows)] = expert

        def count(expert: jax.Array) -> None:
            inline.fetch_add(counts.at[expert], 1)

        pairs = [read(pair) for pair in own(ids.shape[0])]
        for ref, value in ((counts, 0), (tile_experts, num_experts), (rows, num_rows)):
            fill(ref, value)
        inline.block_barrier()
        for _, _, expert, is_real in pairs:
            pl.when(is_real)(partial(count, expert))
        inline.block_barrier()
        for expert in own(num_experts):
            pl.when(expert < num_experts)(partial(take_tiles, expert))
        inline.block_barrier()
        for *pair, is_real in pairs:
            pl.when(is_real)(partial(place, *pair))

    tile_experts, rows, tokens = plgpu.kernel(
        kernel,
        out_type=[
            jax.ShapeDtypeStruct((n,), jnp.int32) for n in (num_tiles, expert_ids.size, num_rows)
        ],
        scratch_types=(plgpu.SMEM((num_experts + 1,), jnp.int32),),
        num_threads=num_warpgroups,
        thread_name="warpgroup",
        compiler_params=portable.PARAMS,
        kernel_name="group_pairs",
    )(expert_ids.ravel(), lax.convert_element_type(is_token, jnp.int32))
    return tile_experts, rows.reshape(expert_ids.shape), tokens
