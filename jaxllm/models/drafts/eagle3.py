"""EAGLE-3: one layer that drafts from a mix of the target's early, middle and late residuals."""

from collections.abc import Collection

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

import jaxllm._checks as check
from jaxllm.layers.attention import Attention, AttentionConfig
from jaxllm.layers.batch import Batch
from jaxllm.layers.linear import Linear
from jaxllm.layers.norm import RMSNorm
from jaxllm.layers.splitting import add_onto
from jaxllm.layers.state import StateTree
from jaxllm.models.decoder import CausalLM
from jaxllm.models.drafts import separate
from jaxllm.models.drafts.head import ChainedHead, Scores
from jaxllm.models.hf_config import readers
from jaxllm.models.hf_config.config import HFConfig
from jaxllm.models.hf_config.readers import FULL, SLIDING
from pallas_kernels.window import NO_WINDOW

_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


class _Layer(nnx.Module):
    """Attention reads the embedding beside the features, and only the features are the residual."""

    def __init__(self, config: HFConfig, attention: AttentionConfig, dtype: DTypeLike) -> None:
        size, norm = attention.hidden_size, readers.read_norm(config)
        self.norms_residual = config.flag("norm_before_residual", separate.is_speculators(config))
        self.input_layernorm = RMSNorm(size, norm, dtype)
        self.hidden_norm = RMSNorm(size, norm, dtype)
        self.self_attn = Attention(attention, dtype)
        self.post_attention_layernorm = RMSNorm(size, norm, dtype)
        self.mlp = readers.read_mlp(config, dtype)

    def store(self, embedded: Array, features: Array, pages: Array, batch: Batch) -> Array:
        return self.self_attn.store(self._join(embedded, features)[0], pages, batch)

    def __call__(
        self, embedded: Array, features: Array, pages: Array, batch: Batch
    ) -> tuple[Array, Array]:
        joined, x = self._join(embedded, features)
        mixed, pages = self.self_attn(joined, pages, batch)
        x = add_onto(x, mixed, batch)
        return add_onto(x, self.mlp(self.post_attention_layernorm.deferred(x)), batch), pages

    def _join(self, embedded: Array, features: Array) -> tuple[Array, Array]:
        """Attention's input, and the residual."""
        normed = self.hidden_norm(features)
        joined = jnp.concatenate([self.input_layernorm(embedded), normed], axis=-1)
        return joined, normed if self.norms_residual else features


class Eagle3(separate.SeparateHead, ChainedHead):
    def __init__(
        self,
        num_drafts: int,
        target: CausalLM,
        config: HFConfig,
        stored_names: Collection[str] | None,
    ) -> None:
        config = separate.flattened(config)
        self.residual_ids = _read_residual_ids(config, target)
        config = HFConfig(config.fields | config.section("eagle_config").fields)
        super().__init__(num_drafts, target, config, stored_names)
        count, width, dtype = len(self.residual_ids), target.hidden_size, target.dtype
        fixed = {"num_hidden_layers": 1, "parallel_drafting": False, "num_aux_hidden_states": count}
        separate.require_fixed(config, fixed)
        norm, self.norms_output = readers.read_norm(config), config.flag("norm_output")
        has_norm, has_norms = config.flag("norm_before_fc"), config.flag("fc_norm")
        self.input_norm = RMSNorm(count * width, norm, dtype) if has_norm else None
        self.fc_norm = nnx.List([RMSNorm(width, norm, dtype) for _ in range(count * has_norms)])
        self.fc = Linear(count * width, self.feature_size, dtype)
        self.layers = nnx.List([_Layer(config, _read_attention(config, target), dtype)])
        self.norm = RMSNorm(self.feature_size, norm, dtype)

    def plain_name(self, stored_name: str) -> str | None:
        name = super().plain_name(stored_name)
        # Some releases of speculators save this norm whether or not it is used.
        return None if name == "input_norm.weight" and self.input_norm is None else name

    def state_spec(self) -> StateTree:
        return self.layers[0].self_attn.state_spec()

    def features(self, target: CausalLM, residuals: list[Array]) -> Array:
        x = jnp.concatenate([residuals[index] for index in self.residual_ids], axis=-1)
        x = x if self.input_norm is None else self.input_norm(x)
        if len(self.fc_norm):
            parts = zip(self.fc_norm, jnp.split(x, len(self.fc_norm), axis=-1), strict=True)
            x = jnp.concatenate([norm(part) for norm, part in parts], axis=-1)
        return self.fc(x)

    def store(self, target: CausalLM, features: Array, state: StateTree, batch: Batch) -> StateTree:
        return self.layers[0].store(self.embed(target, batch.token_ids), features, state, batch)

    def advance(
        self, target: CausalLM, features: Array, state: StateTree, batch: Batch
    ) -> tuple[Scores, Array, StateTree]:
        x, state = self.layers[0](self.embed(target, batch.token_ids), features, state, batch)
        scores = self.scores(target, self.norm.deferred(x))
        return scores, self.norm(x) if self.norms_output else x, state


def _read_residual_ids(config: HFConfig, target: CausalLM) -> tuple[int, ...]:
    nested, count = config.section("eagle_config"), len(target.model.layers)
    if config.get(_LAYER_IDS):
        return separate.read_residual_ids(config, _LAYER_IDS, target, counts_outputs=False)
    if nested.get(_LAYER_IDS):  # as SGLang counts them
        return separate.read_residual_ids(nested, _LAYER_IDS, target, counts_outputs=True)
    if count < 3:
        check.refuse(_LAYER_IDS, f"given for a target of only {count} layers", None)
    return 2, count // 2, count - 3


def _read_attention(config: HFConfig, target: CausalLM) -> AttentionConfig:
    kind = check.choice("model_type", config.get("model_type", "llama"), ("llama", "qwen3"))
    # Other formats may copy the target's model_type, and name their layer in the architecture.
    named = kind if separate.is_speculators(config) else str(config.get("architectures")).lower()
    default = SLIDING if config.flag("use_sliding_window") else FULL
    config = config.with_defaults(num_hidden_layers=1)
    (layer_type,) = readers.read_layer_types(config, (FULL, SLIDING), lambda _: default)
    window = separate.read_window(config, target) if layer_type == SLIDING else NO_WINDOW
    input_size = 2 * config.size("hidden_size")
    return separate.read_attention(config, "qwen3" in named, window=window, input_size=input_size)
