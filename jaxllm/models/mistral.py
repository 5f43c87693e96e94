"""Mistral and Devstral: Llama with an optional window on every layer."""

from jax.typing import DTypeLike

from jaxllm.errors import InvalidArgumentError
from jaxllm.models import fields, llama
from jaxllm.models.config import HFConfig
from jaxllm.models.decoder import CausalLM
from jaxllm.models.family import Family


def build(config: HFConfig, dtype: DTypeLike) -> CausalLM:
    config = config.with_defaults(
        max_position_embeddings=131_072, num_key_value_heads=8, sliding_window=4096
    )
    if config.get("layer_types"):
        raise InvalidArgumentError("layer_types makes this a Ministral, which is not supported")
    attention = fields.read_attention(config, window=fields.read_window(config))
    return llama.assemble(config, [attention] * fields.read_num_layers(config), dtype)


FAMILY = Family(build, ("mistral",), ("MistralForCausalLM",))
