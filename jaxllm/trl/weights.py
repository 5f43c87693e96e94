"""Reads a torch model as a base and a LoRA adapter, or else with PEFT's changes merged in."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from jaxllm._reporting import logger
from jaxllm.errors import InvalidArgumentError
from jaxllm.files.adapters.adapter import Adapter
from jaxllm.files.adapters.reading import read_adapter
from jaxllm.files.naming import Naming


def separate_adapter(model: Any, naming: Naming) -> Adapter | None:
    """None unless the model is exactly a frozen base and one LoRA adapter."""
    if not hasattr(model, "get_base_model"):
        return None
    layers = [layer for _, layer in _adapted_layers(model, "")]
    if any(x.disable_adapters or getattr(x, "merged", False) for x in layers):
        return None
    if any(x.requires_grad and ".lora_" not in name for name, x in model.named_parameters()):
        return None
    try:
        return read_adapter(model, naming)
    except InvalidArgumentError as error:
        logger.debug("the adapter is merged: %s", error)
        return None


def base_tensors(model: Any) -> Iterator[dict[str, Any]]:
    """Of a model that has a `separate_adapter`."""
    state = model.get_base_model().state_dict()
    yield {name.replace(".base_layer", ""): x for name, x in state.items() if ".lora_" not in name}


def merged_tensors(model: Any) -> Iterator[dict[str, Any]]:
    """First all that needs no copy, and then each adapted layer. The model is not changed.

    Merging in place and unmerging would round the frozen weights anew in every step.
    """
    if hasattr(model, "get_base_model"):
        if model.active_peft_config.is_prompt_learning:
            raise InvalidArgumentError("PEFT's learned prompts cannot be merged into weights")
        model = model.get_base_model()
    adapted = dict(_adapted_layers(model, ""))
    prefixes = tuple(adapted)
    first = {name: x for name, x in model.state_dict().items() if not name.startswith(prefixes)}
    # In one update, the engine checks that tied weights are still equal.
    tables = model.get_input_embeddings(), model.get_output_embeddings()
    for prefix in prefixes:
        if adapted[prefix] in tables:
            first |= _merged(adapted.pop(prefix), prefix)
    yield first
    del first
    for prefix, layer in adapted.items():
        yield _merged(layer, prefix)


def _adapted_layers(module: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    for name, child in module.named_children():
        if hasattr(child, "adapter_layer_names"):
            yield f"{prefix}{name}.", child
        else:
            yield from _adapted_layers(child, f"{prefix}{name}.")


def _merged(layer: Any, prefix: str) -> dict[str, Any]:
    """What PEFT's `merge_and_unload` would leave in the layer's place."""
    layer = deepcopy(layer)
    if unload := getattr(layer, "unload_and_optionally_merge_module", None):
        return unload(merge=True, safe_merge=False, adapter_names=None).state_dict(prefix=prefix)
    layer.merge()
    return layer.get_base_layer().state_dict(prefix=prefix)
