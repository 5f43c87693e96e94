"""Gated DeltaNet."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxllm.layers.batch import AnyBatch
from jaxllm.layers.deferred import Input, Output
from jaxllm.layers.linear import OutputProjection, declare, end_block, split_heads
from jaxllm.layers.norm import NormConfig, RMSNorm
from jaxllm.layers.projections import ParallelProjections
from jaxllm.layers.recurrent import (
    CausalConv,
    RecurrentConfig,
    RecurrentState,
    log_decay,
    recur,
    softplus,
)
from jaxllm.layers.splitting import Split, Splitter, in_turn
from pallas_kernels.causal_conv import HeadLengths
from pallas_kernels.recurrence import TokenInputs, kernel_obstacle
from pallas_kernels.rounding import fence


class GatedDeltaNet(ParallelProjections):
    def __init__(self, config: RecurrentConfig, dtype: DTypeLike) -> None:
        self.config, self.dtype = config, dtype
        self.declare_projections(config.hidden_size, dtype, False, **self.input_sizes())
        self.conv1d = CausalConv(config, dtype, bias=False)
        self.A_log = declare((config.num_heads,), jnp.float32)
        self.dt_bias = declare((config.num_heads,), jnp.float32)
        self.norm = RMSNorm(config.value_dim, NormConfig(config.eps), dtype)
        self.out_proj = OutputProjection(config.value_size, config.hidden_size, dtype)

    def shard(self, splitter: Splitter) -> None:
        self.config, heads, keys, values = self.config.split(splitter)
        qkv = in_turn(keys, keys, values)
        self.split_projections(splitter, in_proj_qkv=qkv)
        self.conv1d.keep_channels(splitter, qkv)
        for name in ("A_log", "dt_bias"):
            splitter.keep(self, name, Split(0, heads))
        self.out_proj.keep_columns(splitter)

    def input_sizes(self) -> dict[str, int]:
        config = self.config
        return {
            "in_proj_qkv": config.conv_size,
            "in_proj_z": config.value_size,
            "in_proj_b": config.num_heads,
            "in_proj_a": config.num_heads,
        }

    def project_inputs(self, x: Input) -> list[jax.Array]:
        """The convolution reads its own channels of the first, which spares a copy of them."""
        return self.project(x, cuts_first=False)

    def state_spec(self) -> RecurrentState:
        return self.config.state_spec(self.dtype)

    def kernel_obstacle(self) -> str | None:
        return kernel_obstacle(self.config.key_dim, self.config.value_dim)

    def __call__(
        self, x: Input, state: RecurrentState | None, batch: AnyBatch
    ) -> tuple[Output, RecurrentState]:
        config, state, backend = self.config, state or RecurrentState(), batch.backend
        qkv, gate, beta, rate = self.project_inputs(x)
        heads, size = HeadLengths(config.key_dim, (config.key_dim**-0.5, 1.0)), config.key_size
        (q, k, v), tails = self.conv1d(qkv, state.tails, batch, size, 2 * size, heads=heads)
        step = softplus(rate + self.dt_bias[...], backend)
        inputs = TokenInputs(
            q=split_heads(q, config.key_dim),
            k=split_heads(k, config.key_dim),
            v=split_heads(v, config.value_dim),
            log_decay=log_decay(self.A_log[...], step, backend),
            strength=fence(jax.nn.sigmoid(beta.astype(jnp.float32)), backend),
        )
        out, state = recur(inputs, state._replace(tails=tails), batch, delta_rule=True)
        # Gated by head, so that XLA makes one kernel of this and the norm.
        gates = fence(jax.nn.silu(gate.reshape(out.shape).astype(jnp.float32)), backend)
        out = fence(self.norm(out.astype(jnp.float32)) * gates, backend, x.dtype)
        return end_block(self.out_proj, out.reshape(gate.shape), x), state
