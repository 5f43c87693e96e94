"""Mamba-2."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxllm.layers.batch import AnyBatch
from jaxllm.layers.deferred import Input, Output
from jaxllm.layers.linear import Linear, OutputProjection, declare, end_block, split_heads
from jaxllm.layers.norm import NormConfig, RMSNorm
from jaxllm.layers.recurrent import (
    CausalConv,
    RecurrentConfig,
    RecurrentState,
    log_decay,
    recur,
    softplus,
)
from jaxllm.layers.splitting import Split, Splitter, in_turn
from pallas_kernels.recurrence import TokenInputs, kernel_obstacle
from pallas_kernels.rounding import fence


class Mamba2(nnx.Module):
    takes_deferred = True

    def __init__(
        self,
        config: RecurrentConfig,
        dtype: DTypeLike,
        bias: bool,
        conv_bias: bool,
        step_limits: tuple[float, float],
    ) -> None:
        self.config, self.dtype, self.step_limits = config, dtype, step_limits
        in_size = config.value_size + config.conv_size + config.num_heads
        self.in_proj = Linear(config.hidden_size, in_size, dtype, bias)
        self.conv1d = CausalConv(config, dtype, conv_bias)
        self.A_log = declare((config.num_heads,), jnp.float32)
        self.dt_bias = declare((config.num_heads,), jnp.float32)
        self.D = declare((config.num_heads,), jnp.float32)
        self.norm = RMSNorm(config.value_size, NormConfig(config.eps), dtype)
        self.out_proj = OutputProjection(config.value_size, config.hidden_size, dtype, bias)

    def shard(self, splitter: Splitter) -> None:
        self.config, heads, keys, values = self.config.split(splitter)
        vkq = in_turn(values, keys, keys)
        self.in_proj.keep_rows(splitter, in_turn(values, vkq, heads))
        self.conv1d.keep_channels(splitter, vkq)
        for name in ("A_log", "dt_bias", "D"):
            splitter.keep(self, name, Split(0, heads))
        splitter.keep(self.norm, "weight", Split(0, values))
        self.out_proj.keep_columns(splitter)

    def state_spec(self) -> RecurrentState:
        return self.config.state_spec(self.dtype)

    def kernel_obstacle(self) -> str | None:
        return kernel_obstacle(self.config.key_dim, self.config.value_dim)

    def __call__(
        self, x: Input, state: RecurrentState | None, batch: AnyBatch
    ) -> tuple[Output, RecurrentState]:
        config, state, backend = self.config, state or RecurrentState(), batch.backend
        size = config.value_size
        projected = fence(self.in_proj(x), backend, x.dtype)
        gate, vkq, step = jnp.split(projected, [size, size + config.conv_size], axis=-1)
        # Mamba's x, B and C.
        (v, k, q), tails = self.conv1d(vkq, state.tails, batch, size, size + config.key_size)
        step = jnp.clip(softplus(step + self.dt_bias[...], backend), *self.step_limits)
        inputs = TokenInputs(
            q=split_heads(q, config.key_dim),
            k=split_heads(k, config.key_dim),
            v=split_heads(v, config.value_dim),
            log_decay=log_decay(self.A_log[...], step, backend),
            strength=step,
        )
        out, state = recur(inputs, state._replace(tails=tails), batch, delta_rule=False)
        out = (out + fence(self.D[...][:, None] * inputs.v, backend)).reshape(gate.shape)
        gates = fence(jax.nn.silu(gate.astype(jnp.float32)), backend)
        out = self.norm(out * gates, config.num_groups)
        return end_block(self.out_proj, fence(out, backend, x.dtype), x), state
