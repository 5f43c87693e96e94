"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values, and optional windows."""

from dataclasses import replace

from jax.typing import DTypeLike

import jaxllm._checks as check
from jaxllm.layers.attention import AttentionConfig
from jaxllm.models.decoder import CausalLM, Family, Parsers
from jaxllm.models.families import llama
from jaxllm.models.hf_config import readers
from jaxllm.models.hf_config.config import HFConfig, whole
from jaxllm.models.hf_config.readers import FULL, SLIDING
from pallas_kernels.window import NO_WINDOW

DEFAULTS = {"max_position_embeddings": 32_768, "num_key_value_heads": 32, "sliding_window": 4096}


def build(config: HFConfig, dtype: DTypeLike) -> CausalLM:
    config = config.with_defaults(**DEFAULTS)
    readers.require_causal(config)
    # The 1M models outgrow the context that they were trained for by an attention that we lack.
    if (chunks := config.section("dual_chunk_attention_config")).fields:
        trained = chunks.size("original_max_position_embeddings")
        length = min(trained, config.size("max_position_embeddings"))
        config = config.with_fields(max_position_embeddings=length)
    full = replace(readers.read_attention(config), bias=True, output_bias=False)
    return llama.assemble(config, with_windows(config, full), dtype)


def with_windows(config: HFConfig, full: AttentionConfig) -> list[AttentionConfig]:
    """Each layer's attention. Despite its name, `max_window_layers` counts those without one."""
    window = readers.read_window(config) if config.flag("use_sliding_window") else NO_WINDOW
    attention = {FULL: full, SLIDING: replace(full, window=window)}
    num_full = check.integer("max_window_layers", whole(config.get("max_window_layers", 28)), 0)
    kinds = readers.read_layer_types(config, attention, lambda i: FULL if i < num_full else SLIDING)
    return [attention[kind] for kind in kinds]


FAMILY = Family(build, ("qwen2",), ("Qwen2ForCausalLM",), parsers=Parsers(calls="hermes"))
