"""Chooses experts for tokens."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxllm.layers.batch import AnyBatch
from jaxllm.layers.sequences import Sequences
from pallas_kernels.top_k import TopKInputs, top_k


class Route(NamedTuple):
    experts: jax.Array  # [..., choice], all different
    weights: jax.Array  # [..., choice], float32


def softmax_route(
    logits: jax.Array, num_choices: int, batch: AnyBatch, renormalize: bool = True
) -> Route:
    weights = logits if renormalize else jax.nn.softmax(logits)
    return top_route(weights, num_choices, batch, softmax=renormalize)


def top_route(
    weights: jax.Array,
    num_choices: int,
    batch: AnyBatch,
    scores: jax.Array | None = None,
    softmax: bool = False,
) -> Route:
    """The experts with the highest `scores`, or else `weights`. Replayed ones come before all."""
    if isinstance(batch, Sequences) and batch.routed_experts is not None:
        is_replayed = (batch.routed_experts[..., None] == jnp.arange(weights.shape[-1])).any(-2)
        scores = jnp.where(is_replayed, jnp.inf, weights if scores is None else scores)
    return Route(*top_k(TopKInputs(weights, num_choices, scores, softmax), batch.backend))
