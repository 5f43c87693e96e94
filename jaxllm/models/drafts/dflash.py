"""DFlash: a few layers that fill in a block of masked tokens in one pass.

The keys and values of the tokens before the block come from the target's residuals.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

import jaxllm._checks as check
from jaxllm.layers.attention import Attention, AttentionConfig
from jaxllm.layers.linear import Linear
from jaxllm.layers.norm import RMSNorm
from jaxllm.layers.proposer import Cursor, Step
from jaxllm.layers.state import StateTree
from jaxllm.models.decoder import CausalLM, DecoderLayer, layer_runner
from jaxllm.models.drafts import separate
from jaxllm.models.drafts.head import require_equal
from jaxllm.models.hf_config import readers
from jaxllm.models.hf_config.config import HFConfig, whole
from jaxllm.models.hf_config.readers import FULL, SLIDING
from pallas_kernels.window import NO_WINDOW, Window

# Other values belong to its descendants, or to the drafts of families that we lack.
_FIXED_FIELDS: dict[str, Any] = {
    **dict.fromkeys(("projector_type", "conv_kernel_size", "selector_rank", "markov_rank")),
    **dict.fromkeys(("attention_sink_bias", "add_swa_attention_sink_bias"), False),
    **dict.fromkeys(("attention_value_scale", "input_embedding_scale", "output_multiplier"), 1),
    "attention_mode": "gqa",
}


class DFlash(separate.SeparateHead):
    is_parallel = True

    def __init__(
        self,
        num_drafts: int,
        target: CausalLM,
        config: HFConfig,
        stored_names: Collection[str] | None,
    ) -> None:
        config = _flattened(config)
        super().__init__(num_drafts, target, config, stored_names)
        separate.require_fixed(config, _FIXED_FIELDS)
        count, size, dtype = len(target.model.layers), self.feature_size, target.dtype
        require_equal("num_target_layers", config.size("num_target_layers", count), "depth", count)
        # z-lab's heads call the target's embedding, and speculators' copy its table.
        self.keeps_scale = is_original = not separate.is_speculators(config)
        name = "target_layer_ids" if is_original else "aux_hidden_state_layer_ids"
        self.residual_ids = separate.read_residual_ids(config, name, target, is_original)
        mask = whole(config.get("mask_token_id"))
        self.mask_token_id = check.integer("mask_token_id", mask, 0, target.vocab_size - 1)
        self.block_size = num_drafts + _num_silent(config)
        norm = readers.read_norm(config)
        self.fc = Linear(len(self.residual_ids) * target.hidden_size, size, dtype)
        self.hidden_norm, self.norm = RMSNorm(size, norm, dtype), RMSNorm(size, norm, dtype)

        def layer(own: AttentionConfig) -> Any:
            mlp = readers.read_mlp(config, dtype)
            return DecoderLayer(config, norm, dtype, self_attn=Attention(own, dtype), mlp=mlp)

        self.layers = nnx.List(map(layer, _read_attention(config, target, self.block_size)))

    def state_spec(self) -> StateTree:
        return [layer.state_spec() for layer in self.layers]

    def features(self, target: CausalLM, residuals: list[Array]) -> Array:
        joined = jnp.concatenate([residuals[index] for index in self.residual_ids], axis=-1)
        return self.hidden_norm(self.fc(joined))

    def follow(self, target: CausalLM, state: StateTree, step: Step) -> StateTree:
        layers = zip(self.layers, state, strict=True)
        return [layer.self_attn.store(step.features, own, step.batch) for layer, own in layers]

    def propose(
        self, target: CausalLM, state: StateTree, cursor: Cursor
    ) -> tuple[Array, StateTree]:
        masks = (0, 0), (0, self.block_size - 1)
        block = jnp.pad(cursor.token_ids[:, None], masks, constant_values=self.mask_token_id)
        batch = cursor.batch(block, 0)
        x, run = self.embed(target, batch.token_ids, self.keeps_scale), layer_runner(batch)
        state = list(state)
        for index, layer in enumerate(self.layers):
            x, state[index] = run(layer, x, state[index])
        rows = x.reshape(*block.shape, -1)[:, -self.num_drafts :].swapaxes(0, 1)
        logits, ids = self.scores(target, self.norm.deferred(rows.reshape(-1, self.feature_size)))
        by_draft = enumerate(jnp.split(logits, self.num_drafts))
        return jnp.stack([cursor.choose(own, index, ids) for index, own in by_draft], 1), state


def max_num_drafts(config: HFConfig) -> int:
    config = _flattened(config)
    num_silent = _num_silent(config)
    return check.integer("block_size", config.size("block_size"), 1 + num_silent) - num_silent


def _flattened(config: HFConfig) -> HFConfig:
    return HFConfig(separate.flattened(config).fields | config.section("dflash_config").fields)


def _num_silent(config: HFConfig) -> int:
    """Each mask predicts its own position, unless every token of the block predicts the next."""
    return 0 if config.flag("sample_from_anchor") else 1


def _read_attention(config: HFConfig, target: CausalLM, block_size: int) -> list[AttentionConfig]:
    kinds = readers.read_layer_types(config, (FULL, SLIDING), lambda _: FULL)
    # The block is causal in sliding layers only, unless a field says otherwise.
    slides_causally = SLIDING in kinds and not config.flag("sliding_window_non_causal")
    if config.flag("use_swa") and SLIDING not in kinds:
        kinds = [SLIDING] * len(kinds)
    override = "causal" if config.get("is_causal") is None else "is_causal"
    window_name = "swa_window_size" if config.get("swa_window_size") else "sliding_window"
    full = separate.read_attention(config, has_head_norms=True)

    def read(kind: str) -> AttentionConfig:
        is_causal = config.flag(override, kind == SLIDING and slides_causally)
        window = separate.read_window(config, target, window_name) if kind == SLIDING else NO_WINDOW
        if window and not is_causal:  # it ends where the block begins
            window = Window(window.size + block_size)
        return replace(full, window=window, sees_block=not is_causal)

    return list(map(read, kinds))
