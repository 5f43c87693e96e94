"""Seeded random weights, made on the device."""

import zlib
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.models.census import expert_layers
from jaxllm.models.decoder import CausalLM
from jaxllm.weights.layout import named_shapes

_GAINS = (".weight", "scale", ".layer_scalar")  # if they are vectors
_ROUTER_BIASES = (".router.bias", ".e_score_correction_bias")
_RESIDUAL_WRITERS = (".o_proj.", ".out_proj.", ".down_proj")


class RandomSource:
    def __init__(self, model: CausalLM, seed: int) -> None:
        self._shapes, self._seed = named_shapes(model), seed
        # What layers add has a part that all tokens share, and that would send them all to the
        # same experts. Kept as small as an embedding, it does not.
        size = model.hidden_size * len(model.model.layers)
        self._residual_scale = size**-0.5 if expert_layers(model) else 1.0

    def read(self, name: str) -> jax.Array:
        spec = self._shapes[name]
        seed = np.uint32(zlib.crc32(f"{self._seed} {name}".encode()))
        # A matrix scaled like this keeps the size of its input, so logits stay finite at any depth.
        mean, bound = 0.0, (3 / spec.shape[-1]) ** 0.5
        if spec.ndim == 1 and name.endswith(_GAINS):
            mean, bound = 1.0, min(bound, 0.25)
        elif name.endswith(_ROUTER_BIASES):
            bound = 0.0
        elif any(part in name for part in _RESIDUAL_WRITERS):
            bound *= self._residual_scale
        return _uniform(seed, mean, bound, spec.shape, spec.dtype)

    def check_unchanged(self) -> None:
        pass


@partial(jax.jit, static_argnames=("shape", "dtype"))
def _uniform(
    seed: jax.Array, mean: float, bound: float, shape: tuple[int, ...], dtype: np.dtype
) -> jax.Array:
    noise = jax.random.uniform(jax.random.key(seed), shape, jnp.float32, -1, 1)
    return (mean + bound * noise).astype(dtype)
