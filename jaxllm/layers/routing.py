"""Chooses experts for tokens."""

from typing import NamedTuple

import jax

from pallas_kernels.backend import Backend
from pallas_kernels.top_k import TopKInputs, top_k


class Route(NamedTuple):
    experts: jax.Array  # [..., choice], all different
    weights: jax.Array  # [..., choice], float32


def softmax_route(
    logits: jax.Array, num_choices: int, backend: Backend, renormalize: bool = True
) -> Route:
    if renormalize:
        return Route(*top_k(TopKInputs(logits, num_choices, softmax=True), backend))
    return top_route(jax.nn.softmax(logits), num_choices, backend)


def top_route(
    weights: jax.Array, num_choices: int, backend: Backend, scores: jax.Array | None = None
) -> Route:
    """The experts with the highest `scores`, or else `weights`."""
    return Route(*top_k(TopKInputs(weights, num_choices, scores), backend))
