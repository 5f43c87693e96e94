"""Chooses experts for tokens."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

_MAX_COMPARISONS = 2**22


class Route(NamedTuple):
    experts: jax.Array  # [..., choice], all different
    weights: jax.Array  # [..., choice], float32


def softmax_route(logits: jax.Array, num_choices: int, renormalize: bool = True) -> Route:
    if renormalize:
        experts, chosen = top_route(logits, num_choices)
        return Route(experts, jax.nn.softmax(chosen))
    return top_route(jax.nn.softmax(logits), num_choices)


def top_route(weights: jax.Array, num_choices: int, scores: jax.Array | None = None) -> Route:
    """The experts with the highest `scores`, or else `weights`."""
    scores = lax.stop_gradient(weights if scores is None else scores)
    scores = jnp.where(jnp.isnan(scores), jnp.inf, scores)  # first, so that it is reported
    if scores.size * scores.shape[-1] > _MAX_COMPARISONS:
        experts = lax.top_k(scores, num_choices)[1]
        return Route(experts, jnp.take_along_axis(weights, experts, axis=-1, mode="clip"))
    # A GPU compares all pairs of a few rows sooner than it sorts them, and sums in the same kernel.
    index = jnp.arange(scores.shape[-1])
    own, other = scores[..., :, None], scores[..., None, :]
    rank = ((other > own) | ((other == own) & (index < index[:, None]))).sum(-1)
    is_chosen = rank[..., None, :] == jnp.arange(num_choices)[:, None]
    return Route(*(jnp.where(is_chosen, x, 0).sum(-1) for x in (index, weights[..., None, :])))
