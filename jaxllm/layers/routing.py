"""Chooses experts for tokens."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxllm.layers.batch import AnyBatch
from pallas_kernels.top_k import TopKInputs, probabilities, top_k


class Route(NamedTuple):
    experts: jax.Array  # [..., choice], all different
    weights: jax.Array  # [..., choice], float32


def softmax_route(
    logits: jax.Array, num_choices: int, batch: AnyBatch, renormalize: bool = True
) -> Route:
    weights = logits if renormalize else probabilities(logits, batch.backend)
    return top_route(weights, num_choices, batch, softmax=renormalize)


def top_route(
    weights: jax.Array,
    num_choices: int,
    batch: AnyBatch,
    scores: jax.Array | None = None,
    softmax: bool = False,
) -> Route:
    """The experts with the highest `scores`, or else `weights`. Replayed ones come before all."""
    if batch.routed_experts is not None:
        own = weights if scores is None else scores
        scores = jnp.where(_is_among(batch.routed_experts, own), jnp.inf, own)
        if batch.backend.invariant:  # sums follow the experts' order, so the best must come first
            chosen, _ = top_k(TopKInputs(scores, num_choices), batch.backend)
            finite = jnp.maximum(own, jnp.finfo(own.dtype).min)
            scores = jnp.where(_is_among(chosen, own), finite, -jnp.inf)
    return Route(*top_k(TopKInputs(weights, num_choices, scores, softmax), batch.backend))


def _is_among(experts: jax.Array, scores: jax.Array) -> jax.Array:
    return (experts[..., None] == jnp.arange(scores.shape[-1])).any(-2)
