"""Gemma 3: windowed layers between global ones, and a norm on either side of each block."""

from collections.abc import Sequence

import jax
from flax import nnx
from jax.typing import DTypeLike

import jaxllm._checks as check
from jaxllm.errors import InvalidArgumentError
from jaxllm.layers.activations import geglu
from jaxllm.layers.attention import Attention, AttentionConfig
from jaxllm.layers.batch import AnyBatch
from jaxllm.layers.mlp import GatedMLP
from jaxllm.layers.norm import NormConfig, RMSNorm
from jaxllm.layers.splitting import add_up
from jaxllm.layers.state import StateTree
from jaxllm.models.decoder import CausalLM, Decoder, Family
from jaxllm.models.hf_config import readers
from jaxllm.models.hf_config.config import HFConfig
from jaxllm.models.hf_config.readers import FULL, SLIDING
from jaxllm.models.towers.gemma3 import TOWER
from pallas_kernels.backend import Backend
from pallas_kernels.rounding import fence
from pallas_kernels.window import NO_WINDOW

# Published configs leave out every field that has its default.
DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
}
_GELUS = ("gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new", "gelu_fast")  # all one function


class Layer(nnx.Module):
    backend = Backend()

    def __init__(
        self, attention: AttentionConfig, width: int, norm: NormConfig, dtype: DTypeLike
    ) -> None:
        size = attention.hidden_size
        self.input_layernorm = RMSNorm(size, norm, dtype)
        self.self_attn = Attention(attention, dtype)
        self.post_attention_layernorm = RMSNorm(size, norm, dtype)
        self.pre_feedforward_layernorm = RMSNorm(size, norm, dtype)
        self.mlp = GatedMLP(size, width, dtype, geglu)
        self.post_feedforward_layernorm = RMSNorm(size, norm, dtype)

    def state_spec(self) -> StateTree:
        return self.self_attn.state_spec()

    def __call__(
        self, x: jax.Array, state: StateTree, batch: AnyBatch
    ) -> tuple[jax.Array, StateTree]:
        mixed, state = self.self_attn(self.input_layernorm.deferred(x), state, batch)
        x = fence(x + self.post_attention_layernorm(add_up(batch, x.dtype, mixed)[0]), self.backend)
        fed = self.post_feedforward_layernorm(self.feed_forward(x, batch))
        return fence(x + fed, self.backend), state

    def feed_forward(self, x: jax.Array, batch: AnyBatch) -> jax.Array:
        return add_up(batch, x.dtype, self.mlp(self.pre_feedforward_layernorm.deferred(x)))[0]


def read_layer_types(config: HFConfig) -> Sequence[str]:
    pattern = readers.full_every(config.size("sliding_window_pattern", 6), SLIDING)
    return readers.read_layer_types(config, (FULL, SLIDING), pattern)


def read_rope_sections(config: HFConfig) -> HFConfig:
    ropes = config.section("rope_parameters")
    if not ropes.fields.keys() <= {FULL, SLIDING}:
        check.refuse("rope_parameters", "keyed by layer type", ropes.fields)
    return ropes


def require_supported(config: HFConfig) -> None:
    check.choice("hidden_activation", config.get("hidden_activation", _GELUS[0]), _GELUS)
    if config.get("use_bidirectional_attention") in (True, "all"):
        raise InvalidArgumentError("use_bidirectional_attention makes this an embedding model")
    if config.get("attn_logit_softcapping"):
        raise InvalidArgumentError("attn_logit_softcapping is not supported")


def with_head(config: HFConfig, decoder: Decoder) -> CausalLM:
    require_supported(config)
    has_cap = config.get("final_logit_softcapping")
    return CausalLM(
        config, decoder, config.positive("final_logit_softcapping") if has_cap else None
    )


def build(config: HFConfig, dtype: DTypeLike) -> CausalLM:
    config = config.with_defaults(
        **DEFAULTS, vocab_size=262_208, num_hidden_layers=26, sliding_window=4096
    )
    # Older configs have the windowed layers' theta apart, and scale only the global layers.
    ropes, old_scaling = read_rope_sections(config), config.section("rope_scaling").fields
    full = {"rope_theta": config.get("rope_theta", 1e6)} | ropes.section(FULL).fields | old_scaling
    local = {"rope_theta": config.get("rope_local_base_freq", 1e4)} | ropes.section(SLIDING).fields
    # The global layers' scaling is already counted in max_position_embeddings.
    config = config.with_fields(rope_parameters=None, rope_scaling=None)
    norm = readers.read_norm(config, 1)
    scale = config.positive("query_pre_attn_scalar", 256) ** -0.5
    kinds = {FULL: (full, NO_WINDOW), SLIDING: (local, readers.read_window(config))}
    attention = {
        kind: readers.read_attention(
            config.with_fields(rope_parameters=rope),
            qk_norm=norm,
            scale=scale,
            window=window,
            sees_spans=True,
        )
        for kind, (rope, window) in kinds.items()
    }
    width = config.size("intermediate_size")
    layers = [Layer(attention[kind], width, norm, dtype) for kind in read_layer_types(config)]
    decoder = Decoder(config, layers, norm, dtype, config.size("hidden_size") ** 0.5)
    return with_head(config, decoder)


FAMILY = Family(
    build,
    ("gemma3", "gemma3_text"),
    ("Gemma3ForConditionalGeneration", "Gemma3ForCausalLM"),
    skipped=tuple(TOWER.prefixes),
    towers=(TOWER,),
)
