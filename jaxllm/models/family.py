"""What a family's file exports."""

from collections.abc import Callable
from dataclasses import dataclass

from jax.typing import DTypeLike

from jaxllm.models.config import HFConfig
from jaxllm.models.decoder import CausalLM


@dataclass(frozen=True)
class Family:
    build: Callable[[HFConfig, DTypeLike], CausalLM]  # from the language model's own config
    model_types: tuple[str, ...]  # the first is the family's name
    architectures: tuple[str, ...]
    skipped: tuple[str, ...] = ()  # prefixes of tensors that are no part of the language model
