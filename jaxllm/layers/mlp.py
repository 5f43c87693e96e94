"""Dense feed-forward blocks. They take a batch only so as to be called like expert blocks."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxllm.layers.activations import swiglu
from jaxllm.layers.batch import AnyBatch
from jaxllm.layers.deferred import Input
from jaxllm.layers.linear import Linear, OutputProjection, end_block
from jaxllm.layers.projections import ParallelProjections
from jaxllm.layers.splitting import Splitter
from pallas_kernels.dense_matmul import Activation


class GatedMLP(ParallelProjections):
    output_projection = OutputProjection

    def __init__(
        self,
        hidden_size: int,
        width: int,
        dtype: DTypeLike,
        activation: Activation = swiglu,
        bias: bool = False,
    ) -> None:
        self.activation = activation
        self.declare_projections(hidden_size, dtype, bias, gate_proj=width, up_proj=width)
        self.down_proj = self.output_projection(width, hidden_size, dtype, bias)

    def shard(self, splitter: Splitter) -> None:
        channels = splitter.evenly(self.down_proj.in_size, "channels of an MLP")
        self.split_projections(splitter, gate_proj=channels, up_proj=channels)
        self.down_proj.keep_columns(splitter)

    def __call__(self, x: Input, batch: AnyBatch | None = None) -> Any:
        """An array, unless the input is deferred."""
        return end_block(self.down_proj, self.project_gated(x, self.activation, self.down_proj), x)


class UngatedMLP(nnx.Module):
    takes_deferred = True

    def __init__(
        self, hidden_size: int, width: int, dtype: DTypeLike, activation: Activation, bias: bool
    ) -> None:
        self.activation = activation
        self.up_proj = Linear(hidden_size, width, dtype, bias)
        self.down_proj = OutputProjection(width, hidden_size, dtype, bias)

    def shard(self, splitter: Splitter) -> None:
        channels = splitter.evenly(self.down_proj.in_size, "channels of an MLP")
        self.up_proj.keep_rows(splitter, channels)
        self.down_proj.keep_columns(splitter)

    def __call__(self, x: Input, batch: AnyBatch | None = None) -> Any:
        hidden = self.activation(self.up_proj(x).astype(jnp.float32))
        return end_block(self.down_proj, hidden.astype(x.dtype), x)
