"""Dense Qwen3: Llama with a norm on each query and key head, and optional windowed layers."""

from dataclasses import replace

from jax.typing import DTypeLike

from jaxllm import _checks as check
from jaxllm.models import fields, llama
from jaxllm.models.config import HFConfig, whole
from jaxllm.models.decoder import CausalLM
from jaxllm.models.family import Family
from jaxllm.models.fields import FULL, SLIDING
from pallas_kernels.window import NO_WINDOW


def build(config: HFConfig, dtype: DTypeLike) -> CausalLM:
    config = config.with_defaults(
        max_position_embeddings=32_768, num_key_value_heads=32, head_dim=128, sliding_window=4096
    )
    full = fields.read_attention(config, qk_norm=fields.read_norm(config))
    window = fields.read_window(config) if config.flag("use_sliding_window") else NO_WINDOW
    attention = {FULL: full, SLIDING: replace(full, window=window)}
    num_full = check.integer("max_window_layers", whole(config.get("max_window_layers", 28)), 0)
    kinds = fields.read_layer_types(config, attention, lambda i: FULL if i < num_full else SLIDING)
    return llama.assemble(config, [attention[kind] for kind in kinds], dtype)


FAMILY = Family(build, ("qwen3",), ("Qwen3ForCausalLM",))
