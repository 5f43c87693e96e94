"""Builds a Flax model, with shapes in place of weights, from the family that a config names."""

from collections.abc import Mapping
from contextlib import suppress

from jax.typing import DTypeLike

from jaxllm.errors import CheckpointError
from jaxllm.models.decoder import CausalLM, Family
from jaxllm.models.families import (
    gemma3,
    gemma4,
    gemma4_unified,
    gpt_oss,
    idefics3,
    llama,
    llama4,
    ministral3,
    mistral,
    nemotron_h,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    qwen3_next,
)
from jaxllm.models.hf_config.config import HFConfig, reading

FAMILIES = [
    llama.FAMILY,
    mistral.FAMILY,
    mistral.MINISTRAL,
    ministral3.FAMILY,
    qwen2.FAMILY,
    qwen3.FAMILY,
    qwen3_moe.FAMILY,
    qwen3_5.DENSE,
    qwen3_5.MOE,
    qwen3_next.FAMILY,
    nemotron_h.FAMILY,
    gemma3.FAMILY,
    gemma4.FAMILY,
    gemma4_unified.FAMILY,
    gpt_oss.FAMILY,
    llama4.FAMILY,
    idefics3.FAMILY,
    idefics3.SMOLVLM,
]
_DRAFT_WORDS = ("eagle", "draft")


def build_model(config: HFConfig, dtype: DTypeLike, origin: str = "config.json") -> CausalLM:
    """The model that a config describes, with shapes in place of weights."""
    with reading(origin):
        return find_family(config).build(config.language_model(), dtype)


def find_family(config: HFConfig) -> Family:
    model_type, architectures = config.get("model_type"), config.get("architectures")
    # Older Llamas spell it LLaMA, and a model that torch has sharded is saved with a prefix.
    listed = architectures if isinstance(architectures, list | tuple) else [architectures]
    names = {str(name).lower().removeprefix("fsdp") for name in listed}
    for family in FAMILIES:
        typed = model_type in family.model_types
        named = any(name.lower() in names for name in family.architectures)
        if (typed and (named or not architectures)) or (named and not model_type):
            return _held_by(config, family)
    problem = f"unsupported architectures {architectures!r:.200} with model_type {model_type!r:.80}"
    if any(word in name for name in names for word in _DRAFT_WORDS):
        raise CheckpointError(
            f"{problem}: this is a draft model for speculative decoding, which cannot run alone"
        )
    supported = ", ".join(f"{f.model_types[0]} ({' or '.join(f.architectures)})" for f in FAMILIES)
    raise CheckpointError(
        f"{problem}; supported: {supported}. If it is one of these under another name, give that "
        "one as architectures in hf_overrides"
    )


def _held_by(config: HFConfig, first: Family) -> Family:
    """Where families share a wrapper, its language model's type decides. `first` is the default."""
    wrappers, inner = set(first.model_types[1:]), config.get("text_config")
    sharing = {x.model_types[0]: x for x in FAMILIES if wrappers.intersection(x.model_types)}
    if len(sharing) < 2 or not isinstance(inner, Mapping):
        return first
    name = HFConfig(inner).get("model_type", first.model_types[0])
    if not isinstance(name, str) or name not in sharing:
        raise CheckpointError(
            f"unsupported language model: text_config has the model_type {name!r:.80}; this "
            f"wrapper may hold {', '.join(sharing)}"
        )
    return sharing[name]


def with_exact_architectures(config: HFConfig) -> HFConfig:
    """For a checkpoint of ours. Earlier releases took, and saved, any name that held a family's."""
    with suppress(CheckpointError):
        find_family(config)
        return config
    written = str(config.get("architectures")).lower()
    held = [x for family in FAMILIES for x in family.architectures if x.lower() in written]
    return config.with_fields(architectures=held) if held else config
