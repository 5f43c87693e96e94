"""Gemma 4: Gemma 3 with wide global heads, and either experts beside each MLP or, in the small
models, an embedding for each layer and last layers that share keys and values."""

from dataclasses import replace
from typing import cast

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

import jaxllm._checks as check
from jaxllm.layers.activations import geglu
from jaxllm.layers.attention import AttentionConfig
from jaxllm.layers.batch import AnyBatch
from jaxllm.layers.embedding import Embedding, MediaRows
from jaxllm.layers.experts import Experts, ExpertsConfig
from jaxllm.layers.linear import Linear, declare, split_heads
from jaxllm.layers.norm import NormConfig, RMSNorm, rms_normalize
from jaxllm.layers.routing import Route, softmax_route
from jaxllm.layers.splitting import add_up
from jaxllm.layers.state import StateTree
from jaxllm.layers.training import read
from jaxllm.models.decoder import CausalLM, Decoder, Embedded, Family, Parsers
from jaxllm.models.families import gemma3
from jaxllm.models.hf_config import readers
from jaxllm.models.hf_config.config import HFConfig, whole
from jaxllm.models.hf_config.readers import FULL, SLIDING
from jaxllm.models.towers.gemma4 import TOWER
from jaxllm.models.towers.gemma4_audio import TOWER as AUDIO_TOWER
from pallas_kernels.backend import Backend
from pallas_kernels.rounding import fence
from pallas_kernels.window import NO_WINDOW

_DEFAULTS = gemma3.DEFAULTS | {
    "vocab_size": 262_144,
    "num_hidden_layers": 30,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
}
_ROPES = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_theta": 1e6, "rope_type": "proportional", "partial_rotary_factor": 0.25},
}


class Router(nnx.Module):
    def __init__(self, experts: ExpertsConfig, eps: float, dtype: DTypeLike) -> None:
        self.num_choices, self.eps = experts.num_choices, eps
        self.scale = declare((experts.hidden_size,), dtype)
        self.proj = Linear(experts.hidden_size, experts.num_experts, dtype, out_dtype=jnp.float32)
        self.per_expert_scale = declare((experts.num_experts,), dtype)

    def __call__(self, x: jax.Array, batch: AnyBatch) -> Route:
        backend = batch.backend
        scaled = fence(rms_normalize(x, self.eps, backend) * read(self, "scale"), backend)
        logits = self.proj(fence(scaled * x.shape[-1] ** -0.5, backend, x.dtype))
        experts, weights = softmax_route(logits, self.num_choices, batch)
        return Route(
            experts, weights * jnp.take(read(self, "per_expert_scale"), experts, mode="clip")
        )


class Layer(gemma3.Layer):
    def __init__(
        self, config: HFConfig, attention: AttentionConfig, norm: NormConfig, dtype: DTypeLike
    ) -> None:
        is_wide = attention.borrows_kv and config.flag("use_double_wide_mlp")
        super().__init__(attention, config.size("intermediate_size") * (1 + is_wide), norm, dtype)
        size, self.has_experts = attention.hidden_size, config.flag("enable_moe_block")
        self.layer_scalar = declare((1,), dtype)
        if self.has_experts:
            experts = readers.read_experts(config, choices_name="top_k_experts", activation=geglu)
            self.router, self.experts = Router(experts, norm.eps, dtype), Experts(experts, dtype)
            self.post_feedforward_layernorm_1 = RMSNorm(size, norm, dtype)
            self.pre_feedforward_layernorm_2 = RMSNorm(size, norm, dtype)
            self.post_feedforward_layernorm_2 = RMSNorm(size, norm, dtype)
        if input_size := _layer_input_size(config):
            self.per_layer_input_gate = Linear(size, input_size, dtype)
            self.per_layer_projection = Linear(input_size, size, dtype)
            self.post_per_layer_input_norm = RMSNorm(size, norm, dtype)

    def feed_forward(self, x: jax.Array, batch: AnyBatch) -> jax.Array:
        if not self.has_experts:
            return super().feed_forward(x, batch)
        dense = self.mlp(self.pre_feedforward_layernorm.deferred(x))
        routed = self.experts(self.pre_feedforward_layernorm_2(x), self.router(x, batch), batch)
        dense, routed = add_up(batch, x.dtype, dense, routed)
        both = self.post_feedforward_layernorm_1(dense) + self.post_feedforward_layernorm_2(routed)
        return fence(both, self.backend, x.dtype)

    def finish(self, x: jax.Array, own_input: jax.Array | None) -> jax.Array:
        if own_input is not None:
            gated = geglu(self.per_layer_input_gate(x).astype(jnp.float32), own_input)
            projected = self.per_layer_projection(fence(gated, self.backend, x.dtype))
            x = fence(x + self.post_per_layer_input_norm(projected.astype(x.dtype)), self.backend)
        return fence(x * read(self, "layer_scalar"), self.backend)


class Model(Decoder):
    backend = Backend()

    def __init__(
        self, config: HFConfig, attention: list[AttentionConfig], dtype: DTypeLike
    ) -> None:
        norm, size = readers.read_norm(config), config.size("hidden_size")
        layers = [Layer(config, own, norm, dtype) for own in attention]
        super().__init__(config, layers, norm, dtype, size**0.5)
        self.donors, self.input_size = _find_donors(attention), _layer_input_size(config)
        if self.input_size:
            vocab_size = config.size("vocab_size_per_layer_input", 262_144)
            pad_id = whole(config.get("pad_token_id"))
            self.pad_id = pad_id if isinstance(pad_id, int) and 0 <= pad_id < vocab_size else 0
            total = len(layers) * self.input_size
            self.embed_tokens_per_layer = Embedding(vocab_size, total, dtype, self.input_size**0.5)
            self.per_layer_model_projection = Linear(size, total, dtype)
            self.per_layer_projection_norm = RMSNorm(self.input_size, norm, dtype)

    def unused_tensors(self) -> tuple[str, ...]:
        borrowers = [index for index, donor in enumerate(self.donors) if donor is not None]
        return tuple(f"model.layers.{i}.self_attn.{kv}_" for i in borrowers for kv in "kv")

    def embed(self, token_ids: jax.Array, media: MediaRows | None = None) -> Embedded:
        x = super().embed(token_ids, media).rows
        if not self.input_size:
            return Embedded(x)
        if media is not None:  # the projection sees a tower's rows, and the table sees padding
            token_ids = jnp.where(media.is_media, self.pad_id, token_ids)
        projected = self.per_layer_model_projection(x) * x.shape[-1] ** -0.5
        normed = self.per_layer_projection_norm(split_heads(projected, self.input_size))
        embedded = split_heads(self.embed_tokens_per_layer(token_ids), self.input_size)
        both = fence(normed + embedded, self.backend)
        return Embedded(x, fence(both * 0.5**0.5, self.backend))

    def borrowed_state(self, index: int, earlier: list[StateTree]) -> StateTree | None:
        donor = self.donors[index]
        return None if donor is None else self._layer(donor).self_attn.lend(earlier[donor])

    @staticmethod
    def after_layer(layer: Layer, x: jax.Array, own_input: jax.Array | None) -> jax.Array:
        return layer.finish(x, own_input)

    def _layer(self, index: int) -> Layer:
        return cast(Layer, self.layers[index])


def build(config: HFConfig, dtype: DTypeLike) -> CausalLM:
    config, attention = read_layers(config)
    return gemma3.with_head(config, Model(config, attention, dtype))


def read_layers(config: HFConfig) -> tuple[HFConfig, list[AttentionConfig]]:
    """The config with its defaults, and each layer's attention."""
    ropes = HFConfig(_ROPES | gemma3.read_rope_sections(config).fields)
    config = config.with_defaults(**_DEFAULTS).with_fields(rope_parameters=None, rope_scaling=None)
    # The last layer is global whatever the config says.
    kinds, norm = [*gemma3.read_layer_types(config)[:-1], FULL], readers.read_norm(config)
    num_shared = whole(config.get("num_kv_shared_layers", 0))
    num_owners = len(kinds) - check.integer("num_kv_shared_layers", num_shared, 0, len(kinds))
    return config, [
        readers.read_attention(
            _layer_config(config, index, kind).with_fields(rope_parameters=ropes.get(kind)),
            window=readers.read_window(config) if kind == SLIDING else NO_WINDOW,
            sees_spans=kind == SLIDING,
            scale=1.0,
            qk_norm=norm,
            v_norm=replace(norm, has_weight=False),
            keys_as_values=kind == FULL and config.flag("attention_k_eq_v"),
            borrows_kv=index >= num_owners,
        )
        for index, kind in enumerate(kinds)
    ]


def _layer_config(config: HFConfig, index: int, kind: str) -> HFConfig:
    if "per_layer_config" in config.fields:  # as transformers saves it again
        by_layer = config.section("per_layer_config")
        keys = (key for key in by_layer.fields if str(key).lstrip("0") == str(index).lstrip("0"))
        return HFConfig(config.fields | by_layer.section(next(keys, "")).fields)
    if kind == SLIDING:
        return config
    if config.flag("attention_k_eq_v") and config.get("num_global_key_value_heads"):
        config = config.with_fields(num_key_value_heads=config.size("num_global_key_value_heads"))
    return config.with_fields(head_dim=config.size("global_head_dim", 512))


def _find_donors(attention: list[AttentionConfig]) -> tuple[int | None, ...]:
    """For a layer that borrows keys and values, the last like it that has its own."""
    owners = {
        replace(own, borrows_kv=True): i for i, own in enumerate(attention) if not own.borrows_kv
    }
    borrowers = [own for own in attention if own.borrows_kv]
    if not owners.keys() >= set(borrowers):
        expected = "small enough to leave a layer of each type"
        check.refuse("num_kv_shared_layers", expected, len(borrowers))
    return tuple(owners.get(own) for own in attention)


def _layer_input_size(config: HFConfig) -> int:
    name = "hidden_size_per_layer_input"
    return config.size(name) if config.get(name) else 0


FAMILY = Family(
    build,
    ("gemma4", "gemma4_text"),
    ("Gemma4ForConditionalGeneration", "Gemma4ForCausalLM"),
    skipped=(*TOWER.prefixes, "model.audio_tower.", "model.embed_audio."),
    parsers=Parsers("gemma4", "gemma4"),
    towers=(TOWER, AUDIO_TOWER),
)
