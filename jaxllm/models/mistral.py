"""Mistral and Devstral: Llama with an optional window on every layer."""

from dataclasses import replace

from jax.typing import DTypeLike

from jaxllm.errors import InvalidArgumentError
from jaxllm.layers.attention import Attention
from jaxllm.models.config import HFConfig
from jaxllm.models.decoder import CausalLM, read_attention, read_num_layers, read_window


def build(config: HFConfig, dtype: DTypeLike) -> CausalLM:
    config = config.with_defaults(
        max_position_embeddings=131_072, num_key_value_heads=8, sliding_window=4096
    )
    if config.get("layer_types"):
        raise InvalidArgumentError("layer_types makes this a Ministral, which is not supported")
    attention = replace(read_attention(config), window=read_window(config))
    mixers = [Attention(attention, dtype) for _ in range(read_num_layers(config))]
    return CausalLM(config, mixers, dtype)
