"""Llama 4: layers that attend within chunks, global layers without rope, and experts."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

import jaxllm._checks as check
from jaxllm.layers.attention import AttentionConfig
from jaxllm.layers.batch import AnyBatch
from jaxllm.layers.deferred import Input, value_of
from jaxllm.layers.experts import Experts
from jaxllm.layers.linear import Linear
from jaxllm.layers.rope import Rope, Temperature
from jaxllm.layers.routing import Route, top_route
from jaxllm.models.decoder import CausalLM, Family, Parsers
from jaxllm.models.families import llama
from jaxllm.models.hf_config import readers
from jaxllm.models.hf_config.config import HFConfig
from jaxllm.models.hf_config.readers import FULL
from jaxllm.models.hf_config.rope import read_rope
from jaxllm.models.towers.llama4 import TOWER
from pallas_kernels.window import NO_WINDOW

_CHUNKED = "chunked_attention"
_DEFAULTS = {
    "max_position_embeddings": 131_072,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500_000,
    "attention_chunk_size": 8192,
}


class ExpertBlock(nnx.Module):
    takes_deferred = True

    def __init__(self, config: HFConfig, dtype: DTypeLike) -> None:
        experts = readers.read_experts(
            config, width_name="intermediate_size", weighs_input=True, input_first=True
        )
        self.router = Linear(experts.hidden_size, experts.num_experts, dtype, out_dtype=jnp.float32)
        self.experts = Experts(experts, dtype)
        self.shared_expert = readers.read_mlp(config, dtype)

    def __call__(self, x: Input, batch: AnyBatch) -> jax.Array:
        logits, num_choices = self.router(x), self.experts.config.num_choices
        experts, logits = top_route(logits, num_choices, batch)
        route, x = Route(experts, jax.nn.sigmoid(logits)), value_of(x)
        return self.experts(x, route, batch) + self.shared_expert(x)


def build(config: HFConfig, dtype: DTypeLike) -> CausalLM:
    config = config.with_defaults(**_DEFAULTS)
    step = config.size("interleave_moe_layer_step", 1)
    every_step = list(range(step - 1, readers.read_num_layers(config), step))
    expert_layers = config.integers("moe_layers", every_step)

    def feed_forward(index: int) -> nnx.Module:
        if index in expert_layers:
            return ExpertBlock(config, dtype)
        return readers.read_mlp(config, dtype, "intermediate_size_mlp")

    return llama.assemble(config, _read_attention(config), dtype, feed_forward, "feed_forward")


def _read_attention(config: HFConfig) -> list[AttentionConfig]:
    with_rope = readers.read_attention(config, _read_rope)
    without = readers.read_attention(config, None)
    if config.flag("use_qk_norm", True):
        with_rope = replace(with_rope, qk_norm=replace(readers.read_norm(config), has_weight=False))
    if config.get("attn_temperature_tuning", True):  # early configs have 4 for true
        scale = check.number("attn_scale", config.get("attn_scale", 0.1), 0, 1e6)
        temperature = Temperature(scale, config.size("floor_scale", 8192), first_position=1)
        without = replace(without, query_encoding=temperature)

    num_layers, interval = readers.read_num_layers(config), config.size("no_rope_layer_interval", 4)
    # Despite the name, 1 means that a layer has rope.
    has_rope = config.integers("no_rope_layers") or [(i + 1) % interval for i in range(num_layers)]
    if len(has_rope) < num_layers:
        check.refuse("no_rope_layers", f"a list of {num_layers} entries", has_rope)
    windows = {FULL: NO_WINDOW, _CHUNKED: readers.read_window(config, "attention_chunk_size", True)}
    kinds = readers.read_layer_types(config, windows, lambda i: _CHUNKED if has_rope[i] else FULL)
    return [
        replace(with_rope if has_rope[index] else without, window=windows[kind])
        for index, kind in enumerate(kinds)
    ]


def _read_rope(config: HFConfig, head_dim: int) -> Rope:
    rope = replace(read_rope(config, head_dim), pairs_neighbours=True)
    # Llama 4 normalises after rope. That equals doing so before, if rope keeps lengths.
    return replace(rope, magnitude=1.0) if config.flag("use_qk_norm", True) else rope


FAMILY = Family(
    build,
    ("llama4", "llama4_text"),
    ("Llama4ForConditionalGeneration", "Llama4ForCausalLM"),
    skipped=tuple(TOWER.prefixes),
    parsers=Parsers(calls="llama4_pythonic"),
    towers=(TOWER,),
)
