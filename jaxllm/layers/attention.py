"""Grouped-query causal attention: global, windowed or chunked."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxllm.layers.batch import AnyBatch, Batch
from jaxllm.layers.deferred import Input, Output
from jaxllm.layers.linear import OutputProjection, declare, end_block, split_heads
from jaxllm.layers.norm import NormConfig, RMSNorm
from jaxllm.layers.projections import ParallelProjections
from jaxllm.layers.sequences import Sequences
from jaxllm.layers.splitting import Split, Splitter, widen
from jaxllm.layers.state import PageSpec
from pallas_kernels import paged_attention as kernel
from pallas_kernels.backend import Backend
from pallas_kernels.ragged import Ragged
from pallas_kernels.rounding import fence
from pallas_kernels.sequence_attention import SequenceInputs, sequence_attention
from pallas_kernels.window import NO_WINDOW, Window


class PositionEncoding(Protocol):
    def __call__(self, x: jax.Array, positions: jax.Array, backend: Backend, /) -> jax.Array:
        """`x` is `[..., token, head, dim]` and `positions` is `[..., token]`."""


@dataclass(frozen=True)
class AttentionConfig:
    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: PositionEncoding | None
    bias: bool = False
    output_bias: bool = True  # whether `bias` goes for the output's projection too
    window: Window = NO_WINDOW
    scale: float | None = None  # of the scores, if not `head_dim ** -0.5`
    qk_norm: NormConfig | None = None  # of each head, before rope
    v_norm: NormConfig | None = None
    query_encoding: PositionEncoding | None = None  # like rope, but not of the keys
    gated: bool = False  # each head's query is followed by a gate for its output
    sinks: bool = False
    keys_as_values: bool = False  # one projection gives both
    borrows_kv: bool = False  # it has no state, and is called with what another layer lends
    input_size: int | None = None  # if not `hidden_size`
    # Each token sees what its sequence's last does. Every sequence must have `tokens_per_sequence`.
    sees_block: bool = False
    sees_spans: bool = False  # tokens see ahead as far as a batch's `visible_end` says


class _Cache(NamedTuple):
    kv: Any  # pages; for a trainer, keys and values
    scales: kernel.KVScales | None


class Attention(ParallelProjections):
    def __init__(self, config: AttentionConfig, dtype: DTypeLike) -> None:
        self.config, self.dtype = config, dtype
        q_size, kv_size = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
        sizes = {"q_proj": 2 * q_size if config.gated else q_size}
        norms = {"q_norm": config.qk_norm}
        if not config.borrows_kv:
            sizes |= {"k_proj": kv_size} | ({} if config.keys_as_values else {"v_proj": kv_size})
            norms |= {"k_norm": config.qk_norm, "v_norm": config.v_norm}
        self.declare_projections(
            config.input_size or config.hidden_size, dtype, config.bias, **sizes
        )
        for name, norm in norms.items():
            setattr(self, name, norm and RMSNorm(config.head_dim, norm, dtype))
        output_bias = config.bias and config.output_bias
        self.o_proj = OutputProjection(q_size, config.hidden_size, dtype, output_bias)
        self.sinks = declare((config.num_heads,), jnp.float32) if config.sinks else None
        self.kv_scale_names: tuple[str, ...] = ()

    def shard(self, splitter: Splitter) -> None:
        config = self.config
        heads = splitter.evenly(config.num_heads, "attention heads")
        kv_heads = splitter.evenly_or_repeated(config.num_kv_heads, "KV heads")
        kv_rows = widen(kv_heads, config.head_dim)
        self.split_projections(splitter, k_proj=kv_rows, v_proj=kv_rows)
        self.o_proj.keep_columns(splitter)
        splitter.keep(self, "sinks", Split(0, heads))
        self.config = replace(config, num_heads=heads.shape[1], num_kv_heads=kv_heads.shape[1])

    def declare_kv_scales(self, k_name: str, v_name: str, spec: jax.ShapeDtypeStruct) -> None:
        """Adds a checkpoint's two scales as parameters. Only FP8 pages use them."""
        self.kv_scale_names = (k_name, v_name)
        for name in self.kv_scale_names:
            setattr(self, name, declare(spec.shape, spec.dtype))

    def lend(self, state: Any) -> _Cache:
        """This layer's new state, as a layer that borrows it must be given it."""
        return _Cache(state, self._kv_scales(state))

    def state_spec(self) -> PageSpec | None:
        config = self.config
        spec = PageSpec(config.num_kv_heads, config.head_dim, self.dtype, config.window)
        return None if config.borrows_kv else spec

    def kernel_obstacle(self) -> str | None:
        return kernel.kernel_obstacle(self.config.head_dim)

    def __call__(self, x: Input, state: Any, batch: AnyBatch) -> tuple[Output, Any]:
        """In a step, `x` is `[token, hidden]` and the state is pages.

        For a trainer it is `[row, position, hidden]`, and keys and values come back as the state.
        """
        config, backend = self.config, batch.backend
        q, *kv = self.project(x)
        q, *gate = jnp.split(q.reshape(*x.shape[:-1], config.num_heads, -1), 1 + config.gated, -1)
        q = self._encode(q, "q_norm", batch, config.rope, config.query_encoding)
        if kv:
            k, v = self._keys_and_values(kv, batch)
            state = (k, v) if isinstance(batch, Sequences) else self._write(state, k, v, batch)
        out = self._attend(q, state if config.borrows_kv else self.lend(state), batch)
        if gate:
            gates = fence(jax.nn.sigmoid(gate[0].astype(jnp.float32)), backend)
            out = fence(out * gates, backend, x.dtype)
        return end_block(self.o_proj, out.reshape(*x.shape[:-1], -1), x), state

    def store(self, x: Input, pages: jax.Array, batch: Batch) -> jax.Array:
        """Writes the keys and values that a call would, and does not attend."""
        k, v = self._keys_and_values(self.project(x)[1:], batch)
        return self._write(pages, k, v, batch)

    def _keys_and_values(
        self, projected: list[jax.Array], batch: AnyBatch
    ) -> tuple[jax.Array, jax.Array]:
        dim, rope = self.config.head_dim, self.config.rope
        k = self._encode(split_heads(projected[0], dim), "k_norm", batch, rope)
        return k, self._encode(split_heads(projected[-1], dim), "v_norm", batch)

    def _encode(
        self, x: jax.Array, norm_name: str, batch: AnyBatch, *steps: PositionEncoding | None
    ) -> jax.Array:
        if (norm := getattr(self, norm_name)) is not None:
            x = norm.of_heads(x)
        for encoding in filter(None, steps):
            x = encoding(x, batch.rope_positions, batch.backend)
        return x

    def _kv_scales(self, state: Any) -> kernel.KVScales | None:
        if not self.kv_scale_names or isinstance(state, tuple) or state.dtype != kernel.FP8:
            return None
        scales = (getattr(self, name)[...] for name in self.kv_scale_names)
        return kernel.KVScales(*(scale.astype(jnp.float32).reshape(()) for scale in scales))

    def _write(self, pages: jax.Array, k: jax.Array, v: jax.Array, batch: Batch) -> jax.Array:
        page_ids = batch.page_tables[self.config.window].by_token
        offsets = batch.positions % batch.backend.page_size
        return kernel.write_pages(pages, k, v, page_ids, offsets, self._kv_scales(pages))

    def _attend(self, q: jax.Array, cache: _Cache, batch: AnyBatch) -> jax.Array:
        window, scale = self.config.window, self.config.scale or self.config.head_dim**-0.5
        sinks = None if self.sinks is None else self.sinks[...]
        if isinstance(batch, Sequences):
            whole = SequenceInputs(
                q, cache.kv[0], cache.kv[1], batch.segments, sinks, scale, window
            )
            return sequence_attention(whole, batch.may_use_cudnn)
        table = batch.page_tables[window].by_sequence
        inputs = kernel.AttentionInputs(
            q, cache.kv, table, batch.ragged, scale, window, sinks, cache.scales
        )
        if self.config.sees_spans:
            inputs = replace(inputs, visible_end=batch.visible_end)
        if self.config.sees_block:
            return _block_attention(inputs, batch)
        return kernel.paged_attention(inputs, batch.backend)


def _block_attention(inputs: kernel.AttentionInputs, batch: Batch) -> jax.Array:
    """The kernel is causal, so a sequence's tokens become further query heads of its last."""
    (num_tokens, _, dim), num_sequences = inputs.q.shape, len(batch.kv_lens)
    count = num_tokens // num_sequences
    q = inputs.q.reshape(num_sequences, count, inputs.pages.shape[1], -1, dim).swapaxes(1, 2)
    ragged = Ragged(batch.query_starts // count, batch.kv_lens, 1)
    folded = replace(inputs, q=q.reshape(num_sequences, -1, dim), ragged=ragged)
    out = kernel.paged_attention(folded, batch.backend)
    return out.reshape(q.shape).swapaxes(1, 2).reshape(inputs.q.shape)
