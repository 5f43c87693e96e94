"""Idefics 3 and SmolVLM: a Llama that sees."""

from dataclasses import replace

from jax.typing import DTypeLike

import jaxllm._checks as check
from jaxllm.models.decoder import CausalLM, Family
from jaxllm.models.families import llama
from jaxllm.models.hf_config.config import HFConfig
from jaxllm.models.towers.idefics3 import TOWER


def build(config: HFConfig, dtype: DTypeLike) -> CausalLM:
    check.choice("text_config's model_type", config.get("model_type", "llama"), ["llama"])
    return llama.build(config, dtype)


FAMILY = Family(
    build,
    ("idefics3",),
    ("Idefics3ForConditionalGeneration",),
    skipped=tuple(TOWER.prefixes),
    towers=(TOWER,),
    decoder_name="text_model",
)
SMOLVLM = replace(
    FAMILY, model_types=("smolvlm",), architectures=("SmolVLMForConditionalGeneration",)
)
