"""Each token's best experts, and their weights.

Ties go to the first. NaN counts as the highest score, so that it is passed on and reported.
"""

import jax

from pallas_kernels.backend import Backend
from pallas_kernels.top_k import twin
from pallas_kernels.top_k.inputs import TopKInputs

__all__ = ["TopKInputs", "top_k"]

_MAX_CHOICES, _MAX_EXPERTS = 32, 1024  # a warp's threads, and what their registers hold


def top_k(inputs: TopKInputs, backend: Backend) -> tuple[jax.Array, jax.Array]:
    """The experts, best first, and their weights. Each is `[..., choice]`."""
    shape = inputs.weights.shape
    fits = len(shape) == 2 and inputs.num_choices <= _MAX_CHOICES and shape[1] <= _MAX_EXPERTS
    # For one token XLA is as fast, and a step would wait for the host's work on one more kernel.
    if not (fits and shape[0] > 1 and backend.has_kernel("routing")):
        return twin.choose(inputs)
    # Imported late: the module needs a newer JAX than the twin does.
    from pallas_kernels.top_k import portable

    return portable.choose(inputs)
