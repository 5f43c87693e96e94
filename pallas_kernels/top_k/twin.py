"""The choice in plain JAX: the kernel's specification, and what CPUs and trainers run."""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.top_k.inputs import TopKInputs

_MAX_COMPARISONS = 2**22


def choose(inputs: TopKInputs) -> tuple[jax.Array, jax.Array]:
    scores = lax.stop_gradient(inputs.weights if inputs.scores is None else inputs.scores)
    scores = jnp.where(jnp.isnan(scores), jnp.inf, scores)
    find = _by_sorting if scores.size * scores.shape[-1] > _MAX_COMPARISONS else _by_ranks
    experts, weights = find(scores, inputs.weights, inputs.num_choices)
    return experts, jax.nn.softmax(weights) if inputs.softmax else weights


def _by_sorting(scores: jax.Array, weights: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    experts = lax.top_k(scores, count)[1]
    return experts, jnp.take_along_axis(weights, experts, axis=-1, mode="clip")


def _by_ranks(scores: jax.Array, weights: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """A GPU compares all pairs of a few rows sooner than it sorts them."""
    index = jnp.arange(scores.shape[-1])
    own, other = scores[..., :, None], scores[..., None, :]
    rank = ((other > own) | ((other == own) & (index < index[:, None]))).sum(-1)
    is_chosen = rank[..., None, :] == jnp.arange(count)[:, None]
    experts, weights = (jnp.where(is_chosen, x, 0).sum(-1) for x in (index, weights[..., None, :]))
    return experts, weights
