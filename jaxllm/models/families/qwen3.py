"""Dense Qwen3: Llama with a norm on each query and key head, and optional windowed layers."""

from dataclasses import replace

from jax.typing import DTypeLike

import jaxllm._checks as check
from jaxllm.models.decoder import CausalLM, Family, Parsers
from jaxllm.models.families import llama
from jaxllm.models.hf_config import readers
from jaxllm.models.hf_config.config import HFConfig, whole
from jaxllm.models.hf_config.readers import FULL, SLIDING
from pallas_kernels.window import NO_WINDOW


def build(config: HFConfig, dtype: DTypeLike) -> CausalLM:
    config = config.with_defaults(
        max_position_embeddings=32_768, num_key_value_heads=32, head_dim=128, sliding_window=4096
    )
    full = readers.read_attention(config, qk_norm=readers.read_norm(config))
    window = readers.read_window(config) if config.flag("use_sliding_window") else NO_WINDOW
    attention = {FULL: full, SLIDING: replace(full, window=window)}
    num_full = check.integer("max_window_layers", whole(config.get("max_window_layers", 28)), 0)
    kinds = readers.read_layer_types(config, attention, lambda i: FULL if i < num_full else SLIDING)
    return llama.assemble(config, [attention[kind] for kind in kinds], dtype)


FAMILY = Family(build, ("qwen3",), ("Qwen3ForCausalLM",), parsers=Parsers("qwen3", "hermes"))
