"""Llama 1 to 3, and models of the same shape such as SmolLM2."""

from collections.abc import Sequence

from jax.typing import DTypeLike

from jaxllm.layers.attention import Attention, AttentionConfig
from jaxllm.models.decoder import CausalLM, Decoder, DecoderLayer, Family
from jaxllm.models.hf_config import readers
from jaxllm.models.hf_config.config import HFConfig


def build(config: HFConfig, dtype: DTypeLike) -> CausalLM:
    config = config.with_defaults(max_position_embeddings=2048)
    return assemble(
        config, [readers.read_attention(config)] * readers.read_num_layers(config), dtype
    )


def assemble(config: HFConfig, attention: Sequence[AttentionConfig], dtype: DTypeLike) -> CausalLM:
    """A Llama whose layers attend as given."""
    norm = readers.read_norm(config)
    layers = [
        DecoderLayer(
            config,
            norm,
            dtype,
            self_attn=Attention(own, dtype),
            mlp=readers.read_mlp(config, dtype),
        )
        for own in attention
    ]
    return CausalLM(config, Decoder(config, layers, norm, dtype))


FAMILY = Family(build, ("llama",), ("LlamaForCausalLM",))
