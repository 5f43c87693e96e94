"""Ministral 3 and Devstral 2: Mistral with YaRN, and queries that grow with their position."""

from jax.typing import DTypeLike

from jaxllm.models.decoder import CausalLM
from jaxllm.models.families import mistral
from jaxllm.models.hf_config import readers
from jaxllm.models.hf_config.config import HFConfig
from jaxllm.models.hf_config.rope import read_temperature

_DEFAULTS = {
    "max_position_embeddings": 262_144,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16,
        "original_max_position_embeddings": 16_384,
        "mscale": 1,
        "mscale_all_dim": 1,
        "llama_4_scaling_beta": 0.1,
    },
}


def build(config: HFConfig, dtype: DTypeLike) -> CausalLM:
    config = config.with_defaults(**_DEFAULTS)
    readers.require_causal(config)
    attention = readers.read_attention(config, query_encoding=read_temperature(config))
    return mistral.assemble(config, attention, dtype)


FAMILY = mistral.family(build, "ministral3", "Ministral3ForCausalLM")
