"""Dense Qwen3: Qwen2 with a norm on each query and key head in place of the biases."""

from jax.typing import DTypeLike

from jaxllm.models.decoder import CausalLM, Family, Parsers
from jaxllm.models.families import llama, qwen2
from jaxllm.models.hf_config import readers
from jaxllm.models.hf_config.config import HFConfig


def build(config: HFConfig, dtype: DTypeLike) -> CausalLM:
    config = config.with_defaults(**qwen2.DEFAULTS, head_dim=128)
    full = readers.read_attention(config, qk_norm=readers.read_norm(config))
    return llama.assemble(config, qwen2.with_windows(config, full), dtype)


FAMILY = Family(build, ("qwen3",), ("Qwen3ForCausalLM",), parsers=Parsers("qwen3", "hermes"))
