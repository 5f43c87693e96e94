"""Reads one of Tunix's models as an adapter, and tensors with Hugging Face's names and shapes."""

from collections.abc import Iterator
from dataclasses import replace
from importlib import import_module
from typing import Any

import jax
from flax import nnx
from tunix.models import hf_mapping

from jaxllm.errors import InvalidArgumentError
from jaxllm.files.adapters.adapter import Adapter
from jaxllm.files.checkpoint import Checkpoint
from jaxllm.layers.rope import Rope
from jaxllm.models.hf_config.rope import read_rope
from jaxllm.models.inspect import name_of
from jaxllm.tunix.lora import as_adapter, find_adapted

# By its package in `tunix.models`, the module that maps a family's names.
_FAMILIES = {
    **dict.fromkeys(("llama3", "qwen2", "qwen3", "qwen3p5"), "params"),
    **dict.fromkeys(("gemma3", "gemma4"), "params_safetensors"),
}
_TOWERS = "vision_config", "vision_encoder", "audio_encoder"
_LLAMA_THETA = 1e6


class Actor:
    def __init__(self, module: nnx.Module, checkpoint: Checkpoint) -> None:
        family = _family_of(module)
        self._module, config = module, vars(module)["config"]
        self._manifest = _manifest(family, config)
        self._adapted = find_adapted(module, self._manifest["rules"])
        if family == "llama3":
            _require_plain_rope(checkpoint, config.head_dim)

    def tensors(self, params: nnx.State, with_unchanged: bool) -> Iterator[dict[str, jax.Array]]:
        """Converts a parameter at a time. Values that `params` lacks are the module's own."""
        given = _arrays(params)
        arrays = _arrays(nnx.state(self._module, nnx.Param)) | given
        for rule in self._manifest["rules"]:
            if with_unchanged or not given.keys().isdisjoint(rule["source_keys"]):
                values = {name: _on_device(arrays[name]) for name in rule["source_keys"]}
                yield hf_mapping.to_hf_impl(self._manifest | {"rules": [rule]}, values)

    def adapter(self, params: nnx.State) -> Adapter | None:
        if not self._adapted:
            return None
        own = _arrays(nnx.state(self._module, nnx.LoRAParam))
        arrays = own | _arrays(params)
        return as_adapter(self._adapted, {name: _on_device(arrays[name]) for name in own})


def _family_of(module: nnx.Module) -> str:
    """Qwix gives a module a subclass of its own."""
    homes = {kind.__module__ for kind in type(module).__mro__}
    for family in _FAMILIES:
        if f"tunix.models.{family}.model" in homes:
            return family
    raise InvalidArgumentError(
        f"the actor {type(module).__name__} is not supported. It must be a model of "
        f"tunix.models: {', '.join(_FAMILIES)}"
    )


def _manifest(family: str, config: Any) -> dict[str, Any]:
    """Tunix's own rules, for the language model alone."""
    params = import_module(f"tunix.models.{family}.{_FAMILIES[family]}")
    config = replace(config, **{name: None for name in _TOWERS if hasattr(config, name)})
    model = import_module(f"tunix.models.{family}.model")
    variant = [model.HfVariant.CAUSAL_LM] if hasattr(model, "HfVariant") else []
    return params.build_to_hf_manifest(config, *variant)


def _require_plain_rope(checkpoint: Checkpoint, head_dim: int) -> None:
    if read_rope(checkpoint.config, head_dim) != Rope.plain(head_dim, _LLAMA_THETA):
        overrides = {"rope_parameters": {"rope_type": "default", "rope_theta": _LLAMA_THETA}}
        raise InvalidArgumentError(
            f"Tunix's Llama3 uses an unscaled rope with theta {_LLAMA_THETA:,.0f}, whatever its "
            "config says, so it would train another model than the one that samples. To sample "
            f"with that rope too, give the rollout hf_overrides={overrides}"
        )


def _arrays(state: nnx.State) -> dict[str, jax.Array]:
    return {name_of(path): x.get_value() for path, x in nnx.to_flat_state(state)}


def _on_device(array: jax.Array) -> jax.Array:
    """With `offload_to_cpu`, the actor waits in the host's memory."""
    if array.sharding.memory_kind != "pinned_host":
        return array
    return jax.device_put(array, array.sharding.with_memory_kind("device"))
