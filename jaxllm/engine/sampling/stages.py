"""Sampling, as pure functions that run on the device.

Logits pass through the `STAGES` that some row needs, and the token is drawn from what is left. A
stage leaves alone the rows that do not need it. The host picks the stages, because a branch
inside a GPU program would make the host wait for the forward pass.

With `invariant`, a row's result has the same bits in every bucket, whichever stages its
neighbours need.
"""

from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
from jax import lax

from jaxllm.engine.sampling.selection import add_up, draw, draw_from_nucleus, keep_largest, largest
from jaxllm.engine.sampling.settings import (
    MAX_SMALL_TOP_K,
    NOT_FINITE,
    SETTINGS,
    SamplerState,
)
from pallas_kernels import softmax
from pallas_kernels.rounding import rounded

_LARGE = 1e30  # still finite when divided by the lowest temperature


Settings = dict[str, jax.Array]  # each is [row, 1]


def abstract_state(max_num_seqs: int, vocab_size: int) -> SamplerState:
    table = (1 + max_num_seqs, vocab_size)
    return SamplerState(
        last_token=jax.ShapeDtypeStruct(table[:1], jnp.int32),
        output_counts=jax.ShapeDtypeStruct(table, jnp.int32),
        in_prompt=jax.ShapeDtypeStruct(table, jnp.bool_),
        is_stop=jax.ShapeDtypeStruct(table, jnp.bool_),
        bias=jax.ShapeDtypeStruct(table, jnp.float32),
    )


def unpack_settings(packed: jax.Array) -> Settings:
    """`packed` is an array of `SETTINGS` records, viewed as `[row, NUM_SETTINGS]` int32."""
    return {
        name: lax.bitcast_convert_type(packed[:, column, None], SETTINGS[name])
        for column, name in enumerate(SETTINGS.names or ())
    }


def penalties(
    logits: jax.Array,
    settings: Settings,
    state: SamplerState,
    invariant: bool = False,
    uncounted: Iterable[jax.Array] = (),
) -> jax.Array:
    """Each of `uncounted` has one more output token for each row, or a negative number."""
    _, counts, in_prompt, is_stop, bias = (table[settings["slot"][:, 0]] for table in state)
    for token_ids in uncounted:
        counts += token_ids[:, None] == jnp.arange(logits.shape[1])
    adjusted, penalty = logits + bias, settings["repetition_penalty"]
    penalised = jnp.where(adjusted > 0, adjusted / penalty, adjusted * penalty)
    adjusted = jnp.where(in_prompt | (counts > 0), penalised, adjusted)
    by_count = settings["frequency_penalty"] * counts
    if invariant:
        adjusted, by_count = rounded(adjusted), rounded(by_count)
    adjusted -= by_count + settings["presence_penalty"] * (counts > 0)
    banned = is_stop & (settings["position"] < settings["min_position"])
    adjusted = jnp.where(banned, -jnp.inf, jnp.clip(adjusted, -_LARGE, _LARGE))
    return jnp.where(settings["has_penalties"], adjusted, logits)


def scale(
    logits: jax.Array, settings: Settings, _: SamplerState | None = None, invariant: bool = False
) -> jax.Array:
    """Moves the peak to 0, divides by the temperature, and applies `min_p`."""
    temperature = jnp.where(settings["temperature"] > 0, settings["temperature"], 1)
    if invariant:
        logits = softmax.below_peak(logits, temperature)
        return jnp.where(logits < softmax.log(settings["min_p"]), -jnp.inf, logits)
    # Or XLA would give each whole row to one block, which is three times as slow.
    peak = lax.optimization_barrier(logits.max(-1, keepdims=True))
    logits = (logits - peak) / temperature
    return jnp.where(logits < jnp.log(settings["min_p"]), -jnp.inf, logits)


def _top_k(
    logits: jax.Array, settings: Settings, _: SamplerState, invariant: bool = False
) -> jax.Array:
    kept = keep_largest(logits, lambda x: 1, settings["top_k"])
    return jnp.where(settings["top_k"] > 0, kept, logits)


def _top_p(
    logits: jax.Array, settings: Settings, _: SamplerState, invariant: bool = False
) -> jax.Array:
    target = settings["top_p"] * add_up(jnp.exp(logits), invariant)
    kept = keep_largest(logits, jnp.exp, target, invariant)
    return jnp.where(settings["top_p"] > 0, kept, logits)


def _small_top_k(
    logits: jax.Array, settings: Settings, _: SamplerState, invariant: bool = False
) -> jax.Array:
    """`_top_k` and then `_top_p`, in a tenth of the time. Rows without a `top_k` have neither."""
    values, _ids = largest(logits, MAX_SMALL_TOP_K)
    last = jnp.take_along_axis(values, jnp.maximum(settings["top_k"] - 1, 0), axis=1)
    total = add_up(jnp.where(logits >= last, jnp.exp(logits), 0), invariant)  # with every tie
    if invariant:  # the very sums that `_top_p` would find
        is_before = jnp.tri(values.shape[1], dtype=bool)
        sums = softmax.add_weights(jnp.where(is_before, jnp.exp(values)[:, None], 0))[..., 0]
    else:
        sums = jnp.cumsum(jnp.exp(values), axis=1)
    is_enough = sums >= settings["top_p"] * total
    cut = jnp.where(is_enough & (settings["top_p"] > 0), values, last).max(-1, keepdims=True)
    return jnp.where(
        (logits >= jnp.maximum(cut, last)) | (settings["top_k"] == 0), logits, -jnp.inf
    )


STAGES: dict[str, Callable[[jax.Array, Settings, SamplerState, bool], jax.Array]] = {
    "penalties": penalties,
    "temperature": scale,
    "top_k": _top_k,
    "top_p": _top_p,
    "small_top_k": _small_top_k,
}


def mask(logits: jax.Array, allowed: jax.Array) -> jax.Array:
    """`allowed` has a bit for each token. It overrules `min_tokens`, or nothing might be left."""
    bits = (allowed[:, :, None] >> jnp.arange(32)) & 1
    is_allowed = bits.reshape(len(logits), -1)[:, : logits.shape[1]] != 0
    is_free = (allowed == -1).all(axis=1, keepdims=True)
    return jnp.where(is_allowed, jnp.where(is_free, logits, jnp.maximum(logits, -_LARGE)), -jnp.inf)


def mask_width(vocab_size: int) -> int:
    return -(-vocab_size // 32)


def draw_tokens(
    logits: jax.Array, settings: Settings, kind: str, invariant: bool = False
) -> jax.Array:
    """`kind` is what `choose_draw` gives. A row's noise depends only on its key and position."""
    if kind == "greedy":
        return jnp.argmax(logits, axis=-1)

    def key_of(data: jax.Array, position: jax.Array) -> jax.Array:
        return jax.random.fold_in(jax.random.wrap_key_data(data, impl="threefry2x32"), position)

    data = jnp.concatenate([settings["key_high"], settings["key_low"]], axis=1)
    keys = jax.vmap(key_of)(data, settings["position"][:, 0])
    inputs, top_p = (logits, keys, settings["temperature"] > 0), settings["drawn_top_p"]
    if kind == "nucleus":
        return draw_from_nucleus(*inputs, top_p, invariant)
    return draw(*inputs, invariant)


def choose_tokens(
    logits: jax.Array,
    settings: Settings,
    state: SamplerState,
    raw_logits: jax.Array,
    kind: str,
    invariant: bool = False,
) -> tuple[jax.Array, SamplerState]:
    """A row whose `raw_logits` are not all finite gets `NOT_FINITE` in place of a token."""
    tokens, slots = draw_tokens(logits, settings, kind, invariant), settings["slot"][:, 0]
    return jnp.where(jnp.isfinite(raw_logits).all(axis=-1), tokens, NOT_FINITE), state._replace(
        last_token=state.last_token.at[slots].set(tokens),
        output_counts=state.output_counts.at[slots, tokens].add(1),
    )
