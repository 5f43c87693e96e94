"""Normalisation."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike

from jaxllm.layers.deferred import Input, Normed
from jaxllm.layers.linear import declare
from jaxllm.layers.training import is_trained, read
from pallas_kernels.backend import Backend
from pallas_kernels.dense_matmul import Norm
from pallas_kernels.rounding import fence
from pallas_kernels.row_sums import NormInputs, rms_norm

_MANY_TOKENS = 1024  # with fewer, one more kernel costs more than a float32 copy does


@dataclass(frozen=True)
class NormConfig:
    eps: float
    offset: float = 0.0  # 1 where a checkpoint stores its weights less 1
    has_weight: bool = True


def rms_normalize(x: jax.Array, eps: float, backend: Backend | None = None) -> jax.Array:
    """Over the last axis. The result is float32."""
    if backend and backend.invariant:
        return rms_norm(NormInputs(x, None, eps, out_dtype=jnp.float32), backend)
    wide = x.astype(jnp.float32)
    return wide * lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + eps)


class RMSNorm(nnx.Module):
    backend = Backend()  # only the engine's private copy gets another

    def __init__(self, size: int, config: NormConfig, dtype: DTypeLike) -> None:
        self.config = config
        self.weight = declare((size,), dtype) if config.has_weight else None

    def deferred(self, x: jax.Array) -> Input:
        """For an input that only `Linear`s read. A trainer's adapters need a plain array."""
        if self.weight is None or is_trained(self):
            return self(x)
        if self.backend.invariant:
            return Normed(self(x), None)
        return Normed(x, Norm(self.weight[...], self.config.eps, self.config.offset))

    def before(self, block: Any, x: jax.Array) -> Input:
        """Deferred for a block that says that it `takes_deferred` inputs."""
        return self.deferred(x) if getattr(block, "takes_deferred", False) else self(x)

    def __call__(self, x: jax.Array, num_groups: int = 1) -> jax.Array:
        """Each of `num_groups` equal runs of channels is normalised by itself."""
        config, backend = self.config, self.backend
        if backend.invariant and num_groups == 1:
            return rms_norm(NormInputs(x, read(self, "weight"), config.eps, config.offset), backend)
        grouped = x.reshape(*x.shape[:-1], num_groups, -1) if num_groups > 1 else x
        normed = rms_normalize(grouped, config.eps, backend).reshape(x.shape)
        return fence(self._weighted(normed), backend, x.dtype)

    def of_heads(self, x: jax.Array) -> jax.Array:
        """For many tokens, XLA would write the values out in float32 for rope's kernel to read."""
        if x.shape[-3] < _MANY_TOKENS or self.backend.invariant:
            return self(x)
        squares = lax.optimization_barrier(jnp.square(x.astype(jnp.float32)).sum(-1, keepdims=True))
        normed = x * lax.rsqrt(squares / x.shape[-1] + self.config.eps)
        return self._weighted(normed).astype(x.dtype)

    def _weighted(self, normed: jax.Array) -> jax.Array:
        if self.weight is None:
            return normed
        weight = read(self, "weight").astype(jnp.float32)
        return normed * (weight + self.config.offset if self.config.offset else weight)
