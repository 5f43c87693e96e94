from types import SimpleNamespace

import jax
import numpy as np

from jaxllm.layers.routing import softmax_route
from pallas_kernels.backend import Backend


@jax.jit
def route(logits, replayed):
    batch = SimpleNamespace(routed_experts=replayed, backend=Backend(invariant=True))
    return softmax_route(logits, 4, batch)


def test_an_invariant_router_puts_replayed_experts_in_its_own_order():
    rng = np.random.default_rng(0)
    logits = rng.standard_normal((20, 16), np.float32)
    own = jax.device_get(route(logits, None))
    some = np.where(rng.random((20, 4)) < 0.3, -1, rng.permuted(own.experts, axis=1))
    jax.tree.map(np.testing.assert_array_equal, route(logits, some), own)

    worst = logits.argsort()[:, :4]
    np.put_along_axis(logits, worst[:, :1], -np.inf, axis=1)  # as outside the best groups
    np.testing.assert_array_equal(route(logits, worst.astype(some.dtype)).experts, worst[:, ::-1])
