"""The convolution in Mosaic GPU, for any GPU.

A block takes some channels of one tile of a sequence. Only a sequence's first tile reads its tail,
so that tile also writes the new one.
"""

import math
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise, zip_longest
from operator import mul

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import _inline as inline
from pallas_kernels import _mosaic as mosaic
from pallas_kernels._mosaic import Ref
from pallas_kernels._portable import PARAMS
from pallas_kernels.backend import Backend
from pallas_kernels.causal_conv.inputs import LENGTH_EPS, ConvInputs, HeadLengths
from pallas_kernels.causal_conv.twin import into_parts
from pallas_kernels.ragged import Ragged, Tiles, plan_tiles

_TILE_TOKENS = 16  # no fewer than the taps
_MAX_CHANNELS = 512
_THREADS, _WARPS = 128, 4


@partial(jax.jit, static_argnames="backend")
def convolve(inputs: ConvInputs, backend: Backend) -> tuple[list[jax.Array], jax.Array]:
    x, slots, ragged, splits = inputs.x, inputs.slots, inputs.ragged, inputs.splits
    num_tokens, num_channels, heads = len(x), inputs.taps.shape[1], inputs.heads
    width = math.gcd(num_channels, _MAX_CHANNELS, *splits)
    # A block's channels lie in one part, and a warp's are one head.
    if width % _THREADS or (heads and heads.head_dim * _WARPS != width):
        [whole], tails = convolve(replace(inputs, splits=(), heads=None), backend)
        return into_parts(whole, splits, heads, backend), tails
    if x.shape[1] % _THREADS:  # rows must be aligned for loads of several channels
        x = x[:, :num_channels]
    sizes = [end - start for start, end in pairwise((0, *splits, num_channels))]
    tile_tokens = min(ragged.tokens_per_sequence or _TILE_TOKENS, _TILE_TOKENS)
    tiles = None if ragged.is_decode else plan_tiles(ragged, num_tokens, tile_tokens)
    tails_ref = jax.new_ref(inputs.tails)
    out = plgpu.kernel(
        partial(_kernel, width, tile_tokens, heads, backend.invariant, tails_ref),
        out_type=[jax.ShapeDtypeStruct((num_tokens, size), x.dtype) for size in sizes],
        grid=(len(tiles.sequence if tiles else slots), num_channels // width),
        grid_names=("tile", "channels"),
        compiler_params=PARAMS,
        kernel_name="causal_conv",
    )(x, inputs.taps, inputs.bias, slots, inputs.num_rejected, ragged, tiles)
    return out, jax.freeze(tails_ref)


def _kernel(
    width: int,
    tile_tokens: int,
    heads: HeadLengths | None,
    invariant: bool,
    tails: Ref,
    x: Ref,
    taps: Ref,
    bias: Ref | None,
    slots: Ref,
    num_rejected: Ref | None,
    ragged: Ragged,
    tiles: Tiles | None,
    *parts: Ref,
) -> None:
    tile, channels = lax.axis_index("tile"), pl.Slice(lax.axis_index("channels") * width, width)
    layout = plgpu.Layout.WG_STRIDED((width,), vec_size=width // _THREADS)
    tail_len, query_starts, kv_lens = tails.shape[1], ragged.query_starts, ragged.kv_lens
    if tiles is None:  # decoding
        sequence, first, start, stop = tile, tile, tile, tile + 1
        count = jnp.minimum(kv_lens[tile], 1)
    else:
        sequence, first, count = (field[tile] for field in tiles[:3])
        start, stop = query_starts[sequence], query_starts[sequence + 1]
    tail, continues = tails.at[slots[sequence]], kv_lens[sequence] > stop - start
    num_taps = taps.shape[0]
    tail_end = tail_len - (0 if num_rejected is None else num_rejected[sequence])

    def load(ref: Ref, *index: jax.Array | int) -> jax.Array:
        return mosaic.load_tiled(ref.at[(*index, channels)], layout).astype(jnp.float32)

    def input_at(token: jax.Array, reads_tail: bool) -> jax.Array:
        new = load(x, jnp.clip(token, start, stop - 1))
        if not reads_tail:
            return new
        old = load(tail, jnp.clip(token - start + tail_end, 0, tail_len - 1))
        return mosaic.select(token >= start, new, mosaic.select(continues, old, 0))

    def convolve_tile(is_first: bool) -> None:
        # Every load comes before the first store, so that they are all in flight together.
        lags = range(1 - num_taps, tile_tokens)
        rows = [input_at(first + lag, is_first and lag < 0) for lag in lags]
        weights = [load(taps, tap) for tap in range(num_taps)]
        base = 0 if bias is None else load(bias)
        if is_first:
            ends = (input_at(stop + lag, True) for lag in range(-tail_len, 0))
            are_loaded = tiles is None and tail_len == num_taps - 1
            for index, row in enumerate(rows[1:] if are_loaded else list(ends)):
                tail[index, channels] = row
        # Products of 16-bit values are exact, so it does not matter which become FMAs.
        totals = (sum(map(mul, weights, rows[offset:]), base) for offset in range(tile_tokens))
        results = [total * lax.logistic(total) for total in totals]
        lengths, stops = heads.lengths if heads else (), accumulate(out.shape[1] for out in parts)
        for out, end, length in zip_longest(parts, stops, lengths):
            own = channels.start - (end - out.shape[1])
            pl.when((own >= 0) & (own < out.shape[1]))(partial(store, out, own, length, results))

    def store(out: Ref, column: jax.Array, length: float | None, results: list[jax.Array]) -> None:
        # Those past the end come first, and land on the last row, which is then written over.
        for offset, result in reversed(list(enumerate(results))):
            if length:
                squares = inline.fma(result, result, 0, layout) if invariant else result * result
                result *= length * lax.rsqrt(inline.warp_sum(squares, layout) + LENGTH_EPS)
            out[first + lax.min(offset, count - 1), pl.ds(column, width)] = result.astype(out.dtype)

    pl.when((count > 0) & (first == start))(partial(convolve_tile, True))
    if (ragged.tokens_per_sequence or math.inf) > tile_tokens:
        pl.when((count > 0) & (first > start))(partial(convolve_tile, False))
