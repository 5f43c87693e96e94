"""Grouped-query causal attention, global or windowed."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxllm.layers.batch import Batch
from jaxllm.layers.linear import Linear, ParallelProjections
from jaxllm.layers.norm import RMSNorm
from jaxllm.layers.rope import Rope
from jaxllm.layers.state import NO_WINDOW, PageSpec
from pallas_kernels.paged_attention import paged_attention, write_pages


@dataclass(frozen=True)
class AttentionConfig:
    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: Rope
    bias: bool = False
    qk_norm_eps: float | None = None  # set to normalise each head of q and k before rope
    window: int = NO_WINDOW


class Attention(ParallelProjections):
    projections = ("q_proj", "k_proj", "v_proj")

    def __init__(self, config: AttentionConfig, dtype: DTypeLike) -> None:
        self.config, self.dtype = config, dtype
        q_size, kv_size = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
        self.q_proj = Linear(config.hidden_size, q_size, dtype, config.bias)
        self.k_proj = Linear(config.hidden_size, kv_size, dtype, config.bias)
        self.v_proj = Linear(config.hidden_size, kv_size, dtype, config.bias)
        self.o_proj = Linear(q_size, config.hidden_size, dtype, config.bias)
        if config.qk_norm_eps is not None:
            self.q_norm = RMSNorm(config.head_dim, config.qk_norm_eps, dtype)
            self.k_norm = RMSNorm(config.head_dim, config.qk_norm_eps, dtype)

    def state_spec(self) -> PageSpec:
        config = self.config
        return PageSpec(config.num_kv_heads, config.head_dim, self.dtype, config.window)

    def __call__(
        self, x: jax.Array, pages: jax.Array | None, batch: Batch | None
    ) -> tuple[jax.Array, jax.Array | None]:
        """`x` is `[token, hidden]` with a batch, and `[..., position, hidden]` without."""
        config = self.config
        q, k, v = (y.reshape(*x.shape[:-1], -1, config.head_dim) for y in self.project(x))
        if config.qk_norm_eps is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        positions = jnp.arange(x.shape[-2]) if batch is None else batch.positions
        q, k = config.rope(q, positions), config.rope(k, positions)
        scale = config.head_dim**-0.5

        if batch is None or pages is None:
            out = _dense_attention(q, k, v, scale, config.window)
        else:
            table = batch.page_tables[config.window]
            pages = write_pages(pages, k, v, table.by_token, positions % batch.backend.page_size)
            out = paged_attention(
                q,
                pages,
                table.by_sequence,
                batch.query_starts,
                batch.kv_lens,
                scale=scale,
                window=config.window or None,
                decode=batch.decode,
                backend=batch.backend,
            )
        return self.o_proj(out.reshape(*x.shape[:-1], -1)), pages


def _dense_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, scale: float, window: int
) -> jax.Array:
    """Differentiable attention over whole sequences, each `[..., position, head, dim]`."""
    position = jnp.arange(q.shape[-3])
    distance = position[:, None] - position
    visible = (distance >= 0) & (distance < (window or position.size))
    grouped = q.reshape(*k.shape[:-1], -1, q.shape[-1])
    exact = lax.Precision.HIGHEST
    scores = jnp.einsum(
        "...thgd,...khd->...hgtk", grouped, k, precision=exact, preferred_element_type=jnp.float32
    )
    weights = jax.nn.softmax(scores * scale, where=visible).astype(v.dtype)
    return jnp.einsum("...hgtk,...khd->...thgd", weights, v, precision=exact).reshape(q.shape)
