"""Qwen3.5 and Qwen3.6, dense or with experts: Gated DeltaNet, and gated attention in between."""

from collections.abc import Callable
from dataclasses import replace

from flax import nnx
from jax.typing import DTypeLike

from jaxllm.errors import InvalidArgumentError
from jaxllm.layers.attention import Attention
from jaxllm.layers.deltanet import GatedDeltaNet
from jaxllm.layers.recurrent import RecurrentConfig
from jaxllm.models.decoder import CausalLM, Decoder, DecoderLayer, Family, Parsers
from jaxllm.models.families.qwen3_moe import ExpertBlock
from jaxllm.models.hf_config import readers
from jaxllm.models.hf_config.config import HFConfig
from jaxllm.models.hf_config.readers import FULL, LINEAR
from jaxllm.models.hf_config.rope import read_mrope
from jaxllm.models.towers.qwen3_5 import TOWER


def assemble(
    config: HFConfig,
    dtype: DTypeLike,
    feed_forward: Callable[[int], nnx.Module],
    delta_net: type[GatedDeltaNet] = GatedDeltaNet,
) -> CausalLM:
    config = config.with_defaults(
        max_position_embeddings=32_768, head_dim=256, partial_rotary_factor=0.25
    )
    readers.require_silu(config, "output_gate_type")
    if not config.flag("attn_output_gate", True):
        raise InvalidArgumentError("attention without attn_output_gate is not supported")
    norm = readers.read_norm(config, offset=1)
    attention = readers.read_attention(config, read_mrope, qk_norm=norm, gated=True)
    recurrent = RecurrentConfig(
        attention.hidden_size,
        *readers.read_heads(config, "linear_num_key_heads", "linear_num_value_heads"),
        key_dim=readers.read_head_dim(config, "linear_key_head_dim", 128),
        value_dim=readers.read_head_dim(config, "linear_value_head_dim", 128),
        num_taps=readers.read_num_taps(config, "linear_conv_kernel_dim"),
        eps=norm.eps,
    )

    def mixer(kind: str) -> dict[str, nnx.Module]:
        if kind == FULL:
            return {"self_attn": Attention(attention, dtype)}
        return {"linear_attn": delta_net(recurrent, dtype)}

    pattern = readers.full_every(config.size("full_attention_interval", 4), LINEAR)
    layers = [
        DecoderLayer(config, norm, dtype, **mixer(kind), mlp=feed_forward(index))
        for index, kind in enumerate(readers.read_layer_types(config, (FULL, LINEAR), pattern))
    ]
    return CausalLM(config, Decoder(config, layers, norm, dtype))


def build_dense(config: HFConfig, dtype: DTypeLike) -> CausalLM:
    config = config.with_defaults(num_key_value_heads=4, linear_num_key_heads=16)
    return assemble(config, dtype, lambda _: readers.read_mlp(config, dtype))


def build_moe(config: HFConfig, dtype: DTypeLike) -> CausalLM:
    config = config.with_defaults(num_key_value_heads=2, linear_num_key_heads=16)
    config = config.with_fields(norm_topk_prob=True)
    return assemble(config, dtype, lambda _: ExpertBlock(config, dtype, has_shared=True))


DENSE = Family(
    build_dense,
    ("qwen3_5", "qwen3_5_text"),
    ("Qwen3_5ForConditionalGeneration", "Qwen3_5ForCausalLM"),
    skipped=(*TOWER.prefixes, "mtp."),
    parsers=Parsers("qwen3", "qwen3_coder"),
    towers=(TOWER,),
)
MOE = replace(
    DENSE,
    build=build_moe,
    model_types=("qwen3_5_moe", "qwen3_5_moe_text"),
    architectures=("Qwen3_5MoeForConditionalGeneration", "Qwen3_5MoeForCausalLM"),
)
