"""The choice in Mosaic GPU, for any GPU. Its scalars are each thread's own.

A warp takes a token. Its threads share the scores, and thread c keeps the choice c.
"""

from functools import reduce

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import _inline as inline
from pallas_kernels import _portable as portable
from pallas_kernels._mosaic import Ref, Refs, div, rem
from pallas_kernels.top_k.inputs import TopKInputs

_WARP, _WARPS = 32, 4
_TAKEN = -(2**31)  # below the key of any score


@jax.jit
def choose(inputs: TopKInputs) -> tuple[jax.Array, jax.Array]:
    shape = len(inputs.weights), inputs.num_choices
    return plgpu.kernel(
        _kernel,
        out_type=(jax.ShapeDtypeStruct(shape, jnp.int32), jax.ShapeDtypeStruct(shape, jnp.float32)),
        grid=(pl.cdiv(shape[0], _WARPS),),
        grid_names=("tokens",),
        compiler_params=portable.PARAMS,
        kernel_name="top_k",
    )(inputs)


def _kernel(refs: Refs, experts: Ref, weights: Ref) -> None:
    (num_tokens, num_experts), thread = refs.weights.shape, inline.thread_index()
    # Spare warps repeat the last token, and write the same values again.
    token = jnp.minimum(lax.axis_index("tokens") * _WARPS + div(thread, _WARP), num_tokens - 1)
    lane, scores = rem(thread, _WARP), refs.weights if refs.scores is None else refs.scores
    # A spare place repeats the last expert, and is taken together with it.
    ids = [jnp.minimum(lane + first, num_experts - 1) for first in range(0, num_experts, _WARP)]

    def take_best(choice: jax.Array, carry: tuple[list[jax.Array], jax.Array]) -> tuple:
        keys, own = carry
        best = inline.warp_max(reduce(lax.max, keys))
        ties = [_pick(key == best, -id_, _TAKEN) for key, id_ in zip(keys, ids, strict=True)]
        expert = -inline.warp_max(reduce(lax.max, ties))
        keys = [_pick(id_ == expert, _TAKEN, key) for key, id_ in zip(keys, ids, strict=True)]
        return keys, _pick(lane == choice, expert, own)

    start = [_key(scores[token, id_]) for id_ in ids], jnp.int32(0)
    _, own = lax.fori_loop(0, refs.num_choices, take_best, start)
    weight, is_choice = refs.weights[token, own], lane < refs.num_choices
    if refs.softmax:
        weight = lax.select(is_choice, weight, jnp.float32(-jnp.inf))
        peak = lax.bitcast_convert_type(_flip(inline.warp_max(_key(weight))), jnp.float32)
        weight = jnp.exp(weight - peak)
        weight /= inline.warp_sum(weight)

    @pl.when(is_choice)
    def store() -> None:
        experts[token, lane], weights[token, lane] = own, weight


def _key(score: jax.Array) -> jax.Array:
    """An integer that compares as the score does."""
    score = lax.select(score == 0, jnp.float32(0), score)
    score = lax.select(score == score, score, jnp.float32(jnp.inf))
    return _flip(lax.bitcast_convert_type(score, jnp.int32))


def _flip(bits: jax.Array) -> jax.Array:
    """Reverses the order of the negative numbers."""
    return _pick(bits < 0, bits ^ 0x7FFFFFFF, bits)


def _pick(condition: jax.Array, chosen: jax.Array | int, other: jax.Array | int) -> jax.Array:
    return lax.select(condition, jnp.int32(chosen), jnp.int32(other))
