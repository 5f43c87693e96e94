"""Private. One file per model family, and the table that picks one from a config."""

from collections.abc import Callable
from typing import NamedTuple

from jax.typing import DTypeLike

from jaxllm.errors import CheckpointError, InvalidArgumentError
from jaxllm.models import llama, mistral, qwen3
from jaxllm.models.config import HFConfig
from jaxllm.models.decoder import CausalLM


class Family(NamedTuple):
    architecture: str
    build: Callable[[HFConfig, DTypeLike], CausalLM]


FAMILIES = {
    "llama": Family("LlamaForCausalLM", llama.build),
    "mistral": Family("MistralForCausalLM", mistral.build),
    "qwen3": Family("Qwen3ForCausalLM", qwen3.build),
}


def build_model(config: HFConfig, dtype: DTypeLike) -> CausalLM:
    """The model that a config describes, with shapes in place of weights."""
    family = _find_family(config)
    if quantization := config.get("quantization_config"):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else None
        raise CheckpointError(f"quantized checkpoints are not supported (quant_method {method!r})")
    try:
        return family.build(config, dtype)
    except InvalidArgumentError as error:
        raise CheckpointError(f"config.json: {error}") from None


def _find_family(config: HFConfig) -> Family:
    model_type, architectures = config.get("model_type"), config.get("architectures")
    for name, family in FAMILIES.items():
        named = family.architecture.lower() in str(architectures).lower()
        if (model_type == name and (named or not architectures)) or (named and not model_type):
            return family
    supported = ", ".join(f"{name} ({family.architecture})" for name, family in FAMILIES.items())
    raise CheckpointError(
        f"unsupported architecture {architectures!r} with model_type {model_type!r}; "
        f"supported: {supported}"
    )
