"""Reads the config fields that most families spell alike."""

from collections.abc import Callable, Collection
from typing import Any

from jax.typing import DTypeLike

import jaxllm._checks as check
from jaxllm.layers.attention import AttentionConfig, PositionEncoding
from jaxllm.layers.experts import ExpertsConfig
from jaxllm.layers.mlp import GatedMLP
from jaxllm.layers.norm import NormConfig
from jaxllm.models.hf_config.config import HFConfig
from jaxllm.models.hf_config.rope import MAX_LENGTH, read_max_length, read_rope
from pallas_kernels.window import NO_WINDOW, Window

MAX_LAYERS = 1024
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"

_MAX_HEADS = _MAX_HEAD_DIM = 4096
_MAX_EXPERTS = 4096
_MAX_TAPS = 64


def read_num_layers(config: HFConfig) -> int:
    return config.size("num_hidden_layers", limit=MAX_LAYERS)


def read_layer_types(
    config: HFConfig, choices: Collection[str], default: Callable[[int], str]
) -> list[str]:
    """`default` gives a layer's type from its index, where the config lists none."""
    num_layers = read_num_layers(config)
    if (kinds := config.get("layer_types")) is None:
        return list(map(default, range(num_layers)))
    if not isinstance(kinds, list) or len(kinds) < num_layers:
        check.refuse("layer_types", f"a list of {num_layers} entries", kinds)
    return [check.choice("each of layer_types", kind, choices) for kind in kinds[:num_layers]]


def full_every(interval: int, otherwise: str) -> Callable[[int], str]:
    return lambda index: otherwise if (index + 1) % interval else FULL


def read_window(config: HFConfig, name: str = "sliding_window", chunked: bool = False) -> Window:
    """A window that covers every position is no window."""
    if config.get(name) and (size := config.size(name, limit=MAX_LENGTH)) < read_max_length(config):
        return Window(size, chunked)
    return NO_WINDOW


def read_norm(config: HFConfig, offset: float = 0.0) -> NormConfig:
    return NormConfig(config.positive("rms_norm_eps", 1e-6), offset)


def read_heads(config: HFConfig, groups_name: str, heads_name: str) -> tuple[int, int]:
    num_heads = config.size(heads_name, limit=_MAX_HEADS)
    num_groups = config.size(groups_name, num_heads)
    if num_heads % num_groups:
        check.refuse(groups_name, f"a divisor of {heads_name}, which is {num_heads}", num_groups)
    return num_groups, num_heads


def read_head_dim(config: HFConfig, name: str, default: int | None = None) -> int:
    return config.size(name, default, _MAX_HEAD_DIM)


def read_num_taps(config: HFConfig, name: str) -> int:
    return check.integer(name, config.size(name, 4), 2, _MAX_TAPS)


def read_attention(
    config: HFConfig,
    rope_reader: Callable[[HFConfig, int], PositionEncoding] | None = read_rope,
    **features: Any,
) -> AttentionConfig:
    hidden_size = config.size("hidden_size")
    num_kv_heads, num_heads = read_heads(config, "num_key_value_heads", "num_attention_heads")
    head_dim = read_head_dim(config, "head_dim", hidden_size // num_heads)
    rope = rope_reader(config, head_dim) if rope_reader else None
    bias = config.flag("attention_bias")
    return AttentionConfig(hidden_size, num_heads, num_kv_heads, head_dim, rope, bias, **features)


def read_mlp(config: HFConfig, dtype: DTypeLike, width_name: str = "intermediate_size") -> GatedMLP:
    require_silu(config)
    hidden_size, width = config.size("hidden_size"), config.size(width_name)
    return GatedMLP(hidden_size, width, dtype, bias=config.flag("mlp_bias"))


def require_silu(config: HFConfig, name: str = "hidden_act") -> None:
    check.choice(name, config.get(name, "silu"), ("silu", "swish"))


def require_causal(config: HFConfig) -> None:
    if not config.flag("is_causal", True):
        check.refuse("is_causal", "true, since attention to later tokens is not supported", False)


def read_experts(
    config: HFConfig,
    count_name: str = "num_experts",
    choices_name: str = "num_experts_per_tok",
    width_name: str = "moe_intermediate_size",
    **features: Any,
) -> ExpertsConfig:
    # transformers renames the count when it saves a config again.
    if config.get(count_name) is None and config.get("num_local_experts") is not None:
        count_name = "num_local_experts"
    count = config.size(count_name, limit=_MAX_EXPERTS)
    sizes = config.size("hidden_size"), config.size(width_name)
    return ExpertsConfig(*sizes, count, config.size(choices_name, limit=count), **features)
