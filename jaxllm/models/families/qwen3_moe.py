"""Qwen3 with experts, and the expert block of later Qwens."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxllm.layers.batch import AnyBatch
from jaxllm.layers.deferred import Input, value_of
from jaxllm.layers.experts import Experts
from jaxllm.layers.linear import Linear
from jaxllm.layers.routing import softmax_route
from jaxllm.models.decoder import CausalLM, Family, Parsers
from jaxllm.models.families import llama
from jaxllm.models.hf_config import readers
from jaxllm.models.hf_config.config import HFConfig
from pallas_kernels.rounding import fence
from pallas_kernels.window import NO_WINDOW


class ExpertBlock(nnx.Module):
    takes_deferred = True

    def __init__(self, config: HFConfig, dtype: DTypeLike, has_shared: bool) -> None:
        readers.require_silu(config)
        experts = readers.read_experts(config)
        self.renormalize, self.has_shared = config.flag("norm_topk_prob"), has_shared
        self.gate = Linear(experts.hidden_size, experts.num_experts, dtype, out_dtype=jnp.float32)
        self.experts = Experts(experts, dtype)
        if has_shared:
            self.shared_expert = readers.read_mlp(config, dtype, "shared_expert_intermediate_size")
            self.shared_expert_gate = Linear(experts.hidden_size, 1, dtype, out_dtype=jnp.float32)

    def __call__(self, x: Input, batch: AnyBatch) -> jax.Array:
        logits, num_choices = self.gate(x), self.experts.config.num_choices
        route = softmax_route(logits, num_choices, batch, self.renormalize)
        x = value_of(x)
        out = self.experts(x, route, batch)
        if self.has_shared:
            share = fence(jax.nn.sigmoid(self.shared_expert_gate(x)), batch.backend)
            out += fence(share * self.shared_expert(x), batch.backend)
        return out


def read_feed_forward(
    config: HFConfig, dtype: DTypeLike, index: int, has_shared: bool
) -> nnx.Module:
    dense_layers, step = config.integers("mlp_only_layers"), config.size("decoder_sparse_step", 1)
    if index in dense_layers or (index + 1) % step:
        return readers.read_mlp(config, dtype)
    return ExpertBlock(config, dtype, has_shared)


def build(config: HFConfig, dtype: DTypeLike) -> CausalLM:
    config = config.with_defaults(
        max_position_embeddings=32_768, num_key_value_heads=4, sliding_window=4096
    )
    norm = readers.read_norm(config)
    window = readers.read_window(config) if config.flag("use_sliding_window") else NO_WINDOW
    attention = readers.read_attention(config, qk_norm=norm, window=window)
    feed_forward = partial(read_feed_forward, config, dtype, has_shared=False)
    by_layer = [attention] * readers.read_num_layers(config)
    return llama.assemble(config, by_layer, dtype, feed_forward)


FAMILY = Family(build, ("qwen3_moe",), ("Qwen3MoeForCausalLM",), parsers=Parsers("qwen3", "hermes"))
