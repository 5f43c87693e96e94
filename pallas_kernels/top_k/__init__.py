"""Each token's best experts, and their weights.

Ties go to the first. NaN counts as the highest score, so that it is passed on and reported.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp

from pallas_kernels.backend import Backend
from pallas_kernels.rounding import rounded
from pallas_kernels.row_sums import log_sum_exp
from pallas_kernels.top_k import twin
from pallas_kernels.top_k.inputs import TopKInputs

__all__ = ["TopKInputs", "probabilities", "top_k"]

_MAX_CHOICES, _MAX_EXPERTS = 32, 1024  # a warp's threads, and what their registers hold


def top_k(inputs: TopKInputs, backend: Backend) -> tuple[jax.Array, jax.Array]:
    """The experts, best first, and their weights. Each is `[..., choice]`."""
    shape = inputs.weights.shape
    fits = len(shape) == 2 and inputs.num_choices <= _MAX_CHOICES and shape[1] <= _MAX_EXPERTS
    # For one token XLA is as fast, and a step would wait for the host's work on one more kernel.
    if not (fits and (shape[0] > 1 or backend.invariant) and backend.has_kernel("routing")):
        return _choose_invariantly(inputs, backend) if backend.invariant else twin.choose(inputs)
    # Imported late: the module needs a newer JAX than the twin does.
    from pallas_kernels.top_k import portable

    return portable.choose(inputs)


def probabilities(logits: jax.Array, backend: Backend) -> jax.Array:
    if not backend.invariant:
        return jax.nn.softmax(logits)
    return rounded(jnp.exp(rounded(logits) - log_sum_exp(logits)))


def _choose_invariantly(inputs: TopKInputs, backend: Backend) -> tuple[jax.Array, jax.Array]:
    scores = rounded(inputs.weights if inputs.scores is None else inputs.scores)
    scores = jnp.where(scores == 0, 0, scores)  # the twin sorts many rows, and -0 is then below 0
    experts, weights = twin.choose(replace(inputs, scores=scores, softmax=False))
    return experts, probabilities(weights, backend) if inputs.softmax else rounded(weights)
