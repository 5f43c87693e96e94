"""Llama 1 to 3, and models of the same shape such as SmolLM2."""

from collections.abc import Callable, Sequence

from flax import nnx
from jax.typing import DTypeLike

from jaxllm.layers.attention import Attention, AttentionConfig
from jaxllm.models.decoder import CausalLM, Decoder, DecoderLayer, Family, Parsers
from jaxllm.models.hf_config import readers
from jaxllm.models.hf_config.config import HFConfig


def build(config: HFConfig, dtype: DTypeLike) -> CausalLM:
    config = config.with_defaults(max_position_embeddings=2048)
    attention = readers.read_attention(config)
    return assemble(config, [attention] * readers.read_num_layers(config), dtype)


def assemble(
    config: HFConfig,
    attention: Sequence[AttentionConfig],
    dtype: DTypeLike,
    feed_forward: Callable[[int], nnx.Module] | None = None,
    name: str = "mlp",
) -> CausalLM:
    """A Llama whose layers attend as given. `feed_forward` makes a layer's block of that name."""
    norm, layers = readers.read_norm(config), []
    for index, own in enumerate(attention):
        block = feed_forward(index) if feed_forward else readers.read_mlp(config, dtype)
        blocks = {"self_attn": Attention(own, dtype), name: block}
        layers.append(DecoderLayer(config, norm, dtype, **blocks))
    return CausalLM(config, Decoder(config, layers, norm, dtype))


FAMILY = Family(build, ("llama",), ("LlamaForCausalLM",), parsers=Parsers(calls="llama4_pythonic"))
