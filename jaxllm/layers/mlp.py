"""The dense feed-forward block."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxllm.layers.linear import Linear, ParallelProjections


class SwiGLU(ParallelProjections):
    projections = ("gate_proj", "up_proj")

    def __init__(self, hidden_size: int, width: int, dtype: DTypeLike, bias: bool = False) -> None:
        self.gate_proj = Linear(hidden_size, width, dtype, bias)
        self.up_proj = Linear(hidden_size, width, dtype, bias)
        self.down_proj = Linear(width, hidden_size, dtype, bias)

    def __call__(self, x: jax.Array) -> jax.Array:
        gate, up = self.project(x)
        return self.down_proj((jax.nn.silu(gate.astype(jnp.float32)) * up).astype(x.dtype))
