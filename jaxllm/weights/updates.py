"""Turns what a caller gives to `update_weights` into checked tensors."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
from flax import nnx

from jaxllm.errors import InvalidArgumentError
from jaxllm.files.adapters import trainers
from jaxllm.files.adapters.adapter import Adapter
from jaxllm.files.gguf.header import PART_SUFFIX
from jaxllm.files.in_memory import as_array, named_values
from jaxllm.files.naming import Naming
from jaxllm.files.source import TensorSource
from jaxllm.files.storage.local_files import local_path
from jaxllm.files.tensors import array_tensor
from jaxllm.models.decoder import CausalLM
from jaxllm.models.inspect import quantized_formats
from jaxllm.weights.merge_base import adapter_update


def prepare_update(weights: Any, naming: Naming) -> TensorSource | Path:
    """Call it on the caller's thread: torch's current stream and a generator's state are there.

    A path is left unopened, so that it holds what it does when the update's turn comes.
    """
    if isinstance(weights, str | os.PathLike):
        return _resolve(weights)
    if isinstance(weights, Adapter):
        return adapter_update(weights, naming)
    if trainers.is_pair(weights) or trainers.is_peft_model(weights):
        return adapter_update(trainers.from_memory(weights, naming), naming)
    named = list(named_values(weights))
    if isinstance(weights, nnx.Module | Mapping) and trainers.has_nnx_factors(named):
        return adapter_update(trainers.from_memory(weights, naming), naming)
    if not named:
        raise InvalidArgumentError("the update is empty. Is it a generator that was used before?")
    if any(isinstance(x, jax.core.Tracer) for _, x in named):
        raise InvalidArgumentError("the weights are traced; call update_weights outside jax.jit")
    if any(isinstance(x, jax.Array) and not x.is_fully_addressable for _, x in named):
        named.sort(key=lambda pair: pair[0])  # or processes would gather parts of different ones
    wanted = ((name, value) for name, value in named if naming.plain_name(name) is not None)
    tensors = [array_tensor(name, as_array(name, value), "the update") for name, value in wanted]
    source = TensorSource(tensors, naming)
    if isinstance(weights, nnx.Module | nnx.State):
        source.require_scales()
    if isinstance(weights, CausalLM) and naming.fields:
        _require_same_formats(weights, naming)
    return source


def _resolve(given: str | os.PathLike[str]) -> Path:
    """The parts of a split GGUF file lie beside its name, which in the hub's cache is a link."""
    path, link = local_path("weights", given), Path(os.path.expanduser(given))
    is_lost = PART_SUFFIX.search(link.name) and not PART_SUFFIX.search(path.name)
    return link.parent.resolve() / link.name if is_lost else path


def _require_same_formats(model: CausalLM, naming: Naming) -> None:
    for prefix, format_ in quantized_formats(model):
        if any(naming.fields.get(f"{prefix}.{field.name}") != field for field in format_.fields):
            raise InvalidArgumentError(f"{prefix} is quantized otherwise than in the engine")
