"""Finds an adapter in a trainer's memory: a PEFT model or its state, or a module of NNX."""

import re
import sys
from collections.abc import Mapping
from typing import Any

from flax import nnx

import jaxllm._checks as check
from jaxllm.errors import InvalidArgumentError
from jaxllm.files.adapters.config import AdapterConfig
from jaxllm.files.adapters.names import PEFT_PREFIX, WRAPPED
from jaxllm.files.adapters.origins import Origin, with_config
from jaxllm.files.adapters.targets import HEAD_PATH
from jaxllm.files.in_memory import TORCH_WRAPPERS, named_values
from jaxllm.files.naming import Naming

_EXPECTED = (
    "a PEFT folder or hub id, a PEFT model, an NNX module or state, or a pair of tensors and "
    "their config"
)
_PEFT_ROLES = ("lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B", "lora_magnitude_vector")
_NNX_FACTORS = (".lora_a", ".lora_b")
_QWIX_FACTORS = (".weight_lora_a", ".weight_lora_b")


def is_pair(source: Any) -> bool:
    """Of tensors and a config, and not two pairs of a name and an array."""
    is_two = isinstance(source, tuple | list) and len(source) == 2
    if not is_two or isinstance(source[0], str):
        return False
    return isinstance(source[1], Mapping) or hasattr(source[1], "peft_type")


def is_peft_model(source: Any) -> bool:
    """One whose adapter has been merged and unloaded may still have its config."""
    if not hasattr(getattr(source, "module", source), "peft_config"):  # under DDP, say
        return False
    return any(".lora_" in name for name, _ in source.named_parameters())


def has_nnx_factors(tensors: list[tuple[str, Any]]) -> bool:
    return any(name.endswith(_NNX_FACTORS + _QWIX_FACTORS) for name, _ in tensors)


def from_memory(source: Any, naming: Naming) -> Origin:
    if is_pair(source):
        fields = source[1] if isinstance(source[1], Mapping) else vars(source[1])
        origin = with_config(_named(source[0]), AdapterConfig(fields))
        origin = origin._replace(holds_base=has_nnx_factors(origin.tensors))
    elif isinstance(source, nnx.Module | nnx.State | Mapping):
        origin = _from_nnx(source, naming)
    elif is_peft_model(source):
        origin = _from_peft(getattr(source, "module", source))
    else:
        check.refuse("the adapter", _EXPECTED, source)
    if misfit := next((pair for pair in origin.tensors if not hasattr(pair[1], "shape")), None):
        check.refuse(f"tensor {misfit[0]!r}", "an array from JAX, NumPy or torch", misfit[1])
    # Qwix adapts products, so on a tied embedding it reaches only the head.
    renamed = {naming.embedding + factor: HEAD_PATH + factor for factor in _QWIX_FACTORS}
    return origin._replace(tensors=[(renamed.get(name, name), x) for name, x in origin.tensors])


def _named(tensors: Any) -> list[tuple[str, Any]]:
    if not isinstance(tensors, nnx.Module | nnx.State):
        return list(named_values(tensors))
    found = list[tuple[str, Any]]()
    _collect(vars(tensors) if isinstance(tensors, nnx.Module) else tensors.raw_mapping, "", found)
    return found


def _collect(node: Mapping[Any, Any], prefix: str, found: list[tuple[str, Any]]) -> None:
    """Several times as fast as flattening it as a pytree."""
    for key, child in node.items():
        kinds = type(child).__mro__  # `isinstance` is slow for these
        if nnx.Variable in kinds:
            found.append((f"{prefix}{key}", child.get_raw_value()))
        elif nnx.Module in kinds or dict in kinds:
            _collect(child if dict in kinds else vars(child), f"{prefix}{key}.", found)
        elif hasattr(child, "nbytes"):
            found.append((f"{prefix}{key}", child))


def _from_peft(model: Any) -> Origin:
    """Whoever has such a model has imported PEFT."""
    peft, active = sys.modules["peft"], model.active_adapters
    names = active() if callable(active) else active
    if len(names) != 1:
        raise InvalidArgumentError(f"the PEFT model must have one active adapter, but has {names}")
    [active], fields = names, vars(model.peft_config[names[0]])
    config, tensors = AdapterConfig(fields), list[tuple[str, Any]]()
    scales = {}  # a layer's own, since they can be changed after the config was read
    for name, layer in model.named_modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer) and active in layer.scaling:
            name = TORCH_WRAPPERS.sub("", name).removeprefix(PEFT_PREFIX)
            parameter = f"{name.replace(WRAPPED, '')}.{vars(layer).get('parameter_name', 'weight')}"
            scales[parameter.removesuffix(".weight")] = float(layer.scaling[active])
            for role in _PEFT_ROLES:
                if active in (table := getattr(layer, role) or ()):
                    own = table[active]
                    tensors.append((f"{name}.{role}", getattr(own, "weight", own)))
    if config.trains_biases or fields.get("modules_to_save"):  # PEFT finds those, but far slower
        options = {"unwrap_compiled": True, "save_embedding_layers": False}
        tensors = _named(peft.get_peft_model_state_dict(model, adapter_name=active, **options))
    return Origin(tensors, config, lambda name, _: scales[name])


def _from_nnx(source: Any, naming: Naming) -> Origin:
    """`nnx.LoRA` has no scale. Qwix keeps its own in the rules, which only a module has."""
    tensors = _named(source)
    if not has_nnx_factors(tensors) and any(".lora_" in name for name, _ in tensors):
        raise InvalidArgumentError("PEFT's tensors need their config; give (tensors, config)")
    rules, scales = qwix_rules(source), {}
    for name, _ in tensors:
        if name.endswith(_QWIX_FACTORS[0]):
            module = name.removesuffix(_QWIX_FACTORS[0])
            scales[HEAD_PATH if module == naming.embedding else module] = qwix_scale(module, rules)
    unscaled = AdapterConfig({"lora_alpha": 1})
    return Origin(tensors, unscaled, lambda name, _: scales.get(name, 1.0), holds_base=True)


def qwix_rules(source: Any) -> list[Any]:
    rules = getattr(getattr(source, "_qwix_provider", None), "_rules", [])
    if any(rule.weight_qtype or rule.act_qtype for rule in rules):
        raise InvalidArgumentError("a module that Qwix quantizes, as in QLoRA, is not supported")
    return rules


def qwix_scale(module: str, rules: list[Any]) -> float:
    path = module.replace(".", "/")
    for rule in rules:
        takes_products = not rule.op_names or "dot_general" in rule.op_names
        if takes_products and re.fullmatch(rule.module_path, path):
            return rule.alpha / rule.rank
    raise InvalidArgumentError(
        f"Qwix's scale for {module} is not in a state. Give the module itself, or "
        '(state, {"lora_alpha": alpha})'
    )
