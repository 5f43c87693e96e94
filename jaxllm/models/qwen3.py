"""Dense Qwen3: Llama with a norm on each query and key head, and optional windowed layers."""

from dataclasses import replace

from jax.typing import DTypeLike

from jaxllm import _checks as check
from jaxllm.layers.attention import Attention
from jaxllm.layers.state import NO_WINDOW
from jaxllm.models.config import HFConfig
from jaxllm.models.decoder import CausalLM, read_attention, read_num_layers, read_window


def build(config: HFConfig, dtype: DTypeLike) -> CausalLM:
    config = config.with_defaults(
        max_position_embeddings=32_768, num_key_value_heads=32, head_dim=128, sliding_window=4096
    )
    attention = replace(read_attention(config), qk_norm_eps=config.positive("rms_norm_eps", 1e-6))
    window = read_window(config) if config.flag("use_sliding_window") else NO_WINDOW
    windows = {"full_attention": NO_WINDOW, "sliding_attention": window}
    mixers = [
        Attention(
            replace(attention, window=windows[check.choice("layer type", kind, windows)]), dtype
        )
        for kind in _layer_types(config)
    ]
    return CausalLM(config, mixers, dtype)


def _layer_types(config: HFConfig) -> list[str]:
    num_layers = read_num_layers(config)
    if (kinds := config.get("layer_types")) is None:
        num_full = check.integer("max_window_layers", config.get("max_window_layers", 28), 0)
        return [
            "full_attention" if i < num_full else "sliding_attention" for i in range(num_layers)
        ]
    if not isinstance(kinds, list) or len(kinds) < num_layers:
        check.refuse("layer_types", f"a list of {num_layers} entries", kinds)
    return kinds[:num_layers]
