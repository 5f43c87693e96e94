"""The pre-norm decoder that families assemble. Attribute paths are checkpoint tensor names."""

from collections.abc import Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jaxllm import _checks as check
from jaxllm.layers.attention import AttentionConfig
from jaxllm.layers.batch import Batch
from jaxllm.layers.linear import Embedding, Linear
from jaxllm.layers.mlp import SwiGLU
from jaxllm.layers.norm import RMSNorm
from jaxllm.layers.state import NO_WINDOW, StateTree
from jaxllm.models.config import HFConfig, read_max_length, read_rope

_MAX_LAYERS = 1024
_MAX_HEAD_DIM = 4096


class Mixer(Protocol):
    """A layer that looks at earlier tokens. Without a batch it gets whole sequences, no state."""

    def state_spec(self) -> StateTree: ...

    def __call__(
        self, x: jax.Array, state: StateTree, batch: Batch | None, /
    ) -> tuple[jax.Array, StateTree]: ...


def read_num_layers(config: HFConfig) -> int:
    return config.size("num_hidden_layers", limit=_MAX_LAYERS)


def read_window(config: HFConfig) -> int:
    """A window that covers every position is no window."""
    window = config.size("sliding_window") if config.get("sliding_window") else NO_WINDOW
    return window if window < read_max_length(config) else NO_WINDOW


def read_attention(config: HFConfig) -> AttentionConfig:
    hidden_size, num_heads = config.size("hidden_size"), config.size("num_attention_heads")
    num_kv_heads = config.size("num_key_value_heads", num_heads)
    if num_heads % num_kv_heads:
        check.refuse("num_key_value_heads", f"a divisor of {num_heads} heads", num_kv_heads)
    head_dim = config.size("head_dim", hidden_size // num_heads, limit=_MAX_HEAD_DIM)
    rope, bias = read_rope(config, head_dim), config.flag("attention_bias")
    return AttentionConfig(hidden_size, num_heads, num_kv_heads, head_dim, rope, bias)


def _norm(config: HFConfig, dtype: DTypeLike) -> RMSNorm:
    return RMSNorm(config.size("hidden_size"), config.positive("rms_norm_eps", 1e-6), dtype)


class DecoderLayer(nnx.Module):
    def __init__(self, config: HFConfig, mixer: Mixer, dtype: DTypeLike) -> None:
        check.choice("hidden_act", config.get("hidden_act", "silu"), ("silu", "swish"))
        hidden_size, width = config.size("hidden_size"), config.size("intermediate_size")
        self.input_layernorm = _norm(config, dtype)
        self.self_attn = mixer
        self.post_attention_layernorm = _norm(config, dtype)
        self.mlp = SwiGLU(hidden_size, width, dtype, config.flag("mlp_bias"))

    def __call__(
        self, x: jax.Array, state: StateTree, batch: Batch | None
    ) -> tuple[jax.Array, StateTree]:
        mixed, state = self.self_attn(self.input_layernorm(x), state, batch)
        x = x + mixed
        return x + self.mlp(self.post_attention_layernorm(x)), state


class Decoder(nnx.Module):
    def __init__(self, config: HFConfig, mixers: Sequence[Mixer], dtype: DTypeLike) -> None:
        self.embed_tokens = Embedding(config.size("vocab_size"), config.size("hidden_size"), dtype)
        self.layers = nnx.List([DecoderLayer(config, mixer, dtype) for mixer in mixers])
        self.norm = _norm(config, dtype)


class CausalLM(nnx.Module):
    """A language model. Calling it is public; the methods are the engine's."""

    def __init__(self, config: HFConfig, mixers: Sequence[Mixer], dtype: DTypeLike) -> None:
        self.vocab_size, self.hidden_size = config.size("vocab_size"), config.size("hidden_size")
        self.max_length, self.dtype = read_max_length(config), jnp.dtype(dtype)
        self.model = Decoder(config, mixers, dtype)
        tied = config.flag("tie_word_embeddings")
        self.lm_head = None if tied else Linear(self.hidden_size, self.vocab_size, dtype)

    def __call__(self, token_ids: ArrayLike) -> jax.Array:
        """Float32 logits `[..., position, vocab]` for `token_ids [..., position]`.

        Differentiable, and uses no cache. Pad on the right.
        """
        no_state = [None] * len(self.model.layers)
        hidden, _ = self.forward(jnp.asarray(token_ids), no_state, None)
        return self.logits(hidden)

    def state_specs(self) -> list[StateTree]:
        return [layer.self_attn.state_spec() for layer in self.model.layers]

    def tied_weights(self) -> dict[str, str]:
        """Tensors that a checkpoint may hold as a copy of, or in place of, another."""
        return {"lm_head.weight": "model.embed_tokens.weight"} if self.lm_head is None else {}

    def forward(
        self, token_ids: jax.Array, state: list[StateTree], batch: Batch | None
    ) -> tuple[jax.Array, list[StateTree]]:
        x, new_state = self.model.embed_tokens(token_ids), []
        for layer, layer_state in zip(self.model.layers, state, strict=True):
            x, layer_state = layer(x, layer_state, batch)
            new_state.append(layer_state)
        return x, new_state

    def logits(self, hidden: jax.Array) -> jax.Array:
        head = self.model.embed_tokens.attend if self.lm_head is None else self.lm_head
        return head(self.model.norm(hidden), jnp.float32)
