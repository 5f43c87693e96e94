"""Llama 1 to 3, and models of the same shape such as SmolLM2."""

from jax.typing import DTypeLike

from jaxllm.layers.attention import Attention
from jaxllm.models.config import HFConfig
from jaxllm.models.decoder import CausalLM, read_attention, read_num_layers


def build(config: HFConfig, dtype: DTypeLike) -> CausalLM:
    config = config.with_defaults(max_position_embeddings=2048)
    attention = read_attention(config)
    mixers = [Attention(attention, dtype) for _ in range(read_num_layers(config))]
    return CausalLM(config, mixers, dtype)
