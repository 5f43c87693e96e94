"""Mistral and Devstral: Llama with an optional window, on every layer or on those listed."""

from collections.abc import Callable
from dataclasses import replace

from jax.typing import DTypeLike

from jaxllm.layers.attention import AttentionConfig
from jaxllm.models.decoder import CausalLM, Family, Parsers
from jaxllm.models.families import llama
from jaxllm.models.hf_config import readers
from jaxllm.models.hf_config.config import HFConfig
from jaxllm.models.hf_config.readers import FULL, SLIDING
from jaxllm.models.towers.pixtral import TOWER


def build(config: HFConfig, dtype: DTypeLike) -> CausalLM:
    config = config.with_defaults(
        max_position_embeddings=131_072, num_key_value_heads=8, sliding_window=4096
    )
    return assemble(config, readers.read_attention(config), dtype)


def assemble(config: HFConfig, full: AttentionConfig, dtype: DTypeLike) -> CausalLM:
    attention = {FULL: full, SLIDING: replace(full, window=readers.read_window(config))}
    config = config.with_fields(layer_types=config.get("layer_types") or None)
    kinds = readers.read_layer_types(config, attention, lambda _: SLIDING)
    return llama.assemble(config, [attention[kind] for kind in kinds], dtype)


def family(build: Callable[[HFConfig, DTypeLike], CausalLM], name: str, class_name: str) -> Family:
    """One of the language models that the `mistral3` wrapper may hold."""
    architectures = class_name, "Mistral3ForConditionalGeneration"
    skipped, parsers = tuple(TOWER.prefixes), Parsers(calls="mistral")
    return Family(build, (name, "mistral3"), architectures, skipped, parsers, towers=(TOWER,))


FAMILY = family(build, "mistral", "MistralForCausalLM")
MINISTRAL = family(build, "ministral", "MinistralForCausalLM")
