"""Mistral and Devstral: Llama with an optional window, on every layer or on those listed."""

from dataclasses import replace

from jax.typing import DTypeLike

from jaxllm.models.decoder import CausalLM, Family, Parsers
from jaxllm.models.families import llama
from jaxllm.models.hf_config import readers
from jaxllm.models.hf_config.config import HFConfig
from jaxllm.models.hf_config.readers import FULL, SLIDING


def build(config: HFConfig, dtype: DTypeLike) -> CausalLM:
    config = config.with_defaults(
        max_position_embeddings=131_072, num_key_value_heads=8, sliding_window=4096
    )
    full = readers.read_attention(config)
    attention = {FULL: full, SLIDING: replace(full, window=readers.read_window(config))}
    config = config.with_fields(layer_types=config.get("layer_types") or None)
    kinds = readers.read_layer_types(config, attention, lambda _: SLIDING)
    return llama.assemble(config, [attention[kind] for kind in kinds], dtype)


FAMILY = Family(build, ("mistral",), ("MistralForCausalLM",), parsers=Parsers(calls="mistral"))
