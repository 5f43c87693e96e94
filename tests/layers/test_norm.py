import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxllm.layers.norm import NormConfig, RMSNorm


@pytest.mark.parametrize("num_tokens", [3, 1024])
def test_heads_are_normalised_alike_in_steps_of_any_size(num_tokens):
    rng, norm = np.random.default_rng(0), RMSNorm(8, NormConfig(0.5, offset=1), jnp.float32)
    x, weight = rng.standard_normal((num_tokens, 2, 8)), rng.standard_normal(8)
    norm.weight = nnx.Param(jnp.asarray(weight))
    expected = x / np.sqrt((x**2).mean(axis=-1, keepdims=True) + 0.5) * (weight + 1)
    np.testing.assert_allclose(norm.of_heads(jnp.asarray(x)), expected, rtol=1e-5, atol=1e-6)
