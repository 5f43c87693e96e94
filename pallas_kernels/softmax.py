"""The softmax over a vocabulary, with the same bits in every program.

Its weights are added as integers, so the order does not matter, and XLA may choose it.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from pallas_kernels.rounding import rounded

_DIGIT, _NUM_DIGITS = 2.0**12, 3  # the sums of fewer than 2 ** 20 digits fit in 32 bits


def below_peak(logits: jax.Array, temperature: ArrayLike | None = None) -> jax.Array:
    """Each row less its largest, and divided by the temperature."""
    logits = rounded(logits)
    # Or XLA would give each whole row to one block, which is three times as slow.
    logits -= lax.optimization_barrier(logits.max(-1, keepdims=True))
    if temperature is None:
        return logits
    # XLA would multiply by the reciprocal of a constant.
    return rounded(logits / lax.optimization_barrier(jnp.asarray(temperature, jnp.float32)))


def add_weights(weights: jax.Array) -> jax.Array:
    """`[..., 1]`. A weight lies between 0 and 1, and counts to the nearest 2 ** -36."""
    rest = rounded(weights)
    terms = [jnp.isnan(rest).astype(jnp.uint32)]
    for index in range(1, 1 + _NUM_DIGITS):
        whole = jnp.floor(rest * _DIGIT + 0.5 * (index == _NUM_DIGITS))
        terms.append(whole.astype(jnp.uint32))
        rest = rest * _DIGIT - whole
    add, zeros = partial(jax.tree.map, lax.add), [np.uint32(0)] * len(terms)
    num_nans, *sums = lax.reduce(terms, zeros, add, [weights.ndim - 1])
    # Products with a power of two are exact, so an FMA changes nothing.
    total = sum(x.astype(jnp.float32) * _DIGIT**-index for index, x in enumerate(sums, 1))
    return rounded(jnp.where(num_nans > 0, jnp.nan, total))[..., None]


def log_total(shifted: jax.Array) -> jax.Array:
    """`[..., 1]`: the log of the softmax's divisor, for what `below_peak` gave."""
    return log(add_weights(jnp.exp(shifted)))


def log_probabilities(
    logits: jax.Array, token_ids: jax.Array, temperature: ArrayLike | None = None
) -> jax.Array:
    """Of one token for each row of float32 logits. `temperature` is `[..., 1]` or one number."""
    shifted = below_peak(logits, temperature)
    chosen = jnp.take_along_axis(shifted, token_ids[..., None], axis=-1)
    return (chosen - log_total(shifted))[..., 0]


def log(x: jax.Array) -> jax.Array:
    """For finite `x >= 0`. On a CPU, XLA's own takes other code for arrays of 3 or 5 entries."""
    fraction, exponent = jnp.frexp(x)
    is_low = fraction < 0.5**0.5
    fraction, exponent = jnp.where(is_low, 2 * fraction, fraction), exponent - is_low
    ratio = rounded((fraction - 1) / (fraction + 1))  # the log is twice its artanh
    square, series = rounded(ratio * ratio), jnp.full_like(x, 2 / 9)
    for power in (7, 5, 3, 1):
        series = rounded(rounded(series * square) + 2 / power)
    value = rounded(series * ratio) + rounded(exponent.astype(x.dtype) * math.log(2))
    return jnp.where(x == 0, -jnp.inf, value)
