"""Sorts an adapter's tensors by the module that they belong to, and finds it in the model."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from jaxllm._reporting import logger
from jaxllm.errors import InvalidArgumentError
from jaxllm.files.adapters.targets import find_expert
from jaxllm.files.naming import Naming
from jaxllm.files.tensors import some_of

PEFT_PREFIX, WRAPPED = "base_model.model.", ".base_layer"

# What follows `.lora_`. A live PEFT model also has the adapter's name there.
_ROLE = re.compile(
    r"(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.[^.]+)??(?:\.weight)?|(a|b)"
)
_ONLY_FOR_TRAINING = ("velora_embed", "monteclora_sampler.")
_OWN_COPY = re.compile(r"\.modules_to_save\.[^.]+(?=\.)")


@dataclass
class Module:
    """Tensors are anything with a shape. Their roles are what follows `lora_` in their names."""

    name: str  # as the adapter spells it
    path: str  # of its matrix, or of the experts whose stack PEFT has wrapped
    expert: tuple[int, str] | None = None  # with the part, if it is one expert's matrix
    tensors: dict[str, Any] = field(default_factory=dict)


def sort_tensors(
    named: Iterable[tuple[str, Any]], naming: Naming
) -> tuple[list[Module], dict[str, Any]]:
    """The adapted modules, and the tensors that are no factors, without PEFT's prefix."""
    modules, others = dict[str, Module | None](), {}
    for name, tensor in named:
        name = name.removeprefix(PEFT_PREFIX)
        owner, found, role = name.replace(".weight_lora_", ".lora_").rpartition(".lora_")
        if not (found and (match := _ROLE.fullmatch(role))):
            if not (found and role.startswith(_ONLY_FOR_TRAINING)):
                others[name] = tensor
            continue
        if owner not in modules:
            modules[owner] = _find_module(owner, naming)
        if module := modules[owner]:
            if (role := match[1] or match[2]) in module.tensors:
                raise InvalidArgumentError(f"{owner} has lora_{role} twice; give only one adapter")
            module.tensors[role] = tensor
    used = list(filter(None, modules.values()))
    if not modules:
        held = f"only {some_of(others)}" if others else "no tensors at all"
        raise InvalidArgumentError(f"there are no LoRA matrices, but {held}")
    if len(used) < len(modules):
        unused = some_of(name for name, module in modules.items() if not module)
        if not used:
            raise InvalidArgumentError(f"only {unused} are adapted, which no text passes through")
        warn_left_out(unused)
    return used, others


def warn_left_out(names: str) -> None:
    logger.warning(
        f"the adapter's {names} are left out, since no text passes through them. Any images and "
        "audio pass through the base's towers"
    )


def plain_name(name: str, naming: Naming) -> str | None:
    """None for a part that text does not use, such as a vision tower."""
    plain = naming.plain_name(name)
    # A wrapper in memory keeps its towers under `model.`, and a base model has no such prefix.
    if plain is None or (inner := naming.plain_name(name.removeprefix("model."))) is None:
        return None
    if naming.is_optional(plain) or naming.modality_of(inner):
        return None
    if not plain.startswith(("model.", "lm_head.")):
        plain = naming.plain_name(f"model.{plain}")
    return None if plain is None or naming.modality_of(plain) else plain


def unwrapped(name: str) -> str:
    """The name of a base's tensor, from the one that it has while an adapter wraps its module."""
    return _OWN_COPY.sub("", name.replace(WRAPPED, "").replace(".base_module", ""))


def _find_module(name: str, naming: Naming) -> Module | None:
    if name in naming.targets:
        return Module(name, name)
    if not (plain := plain_name(f"{name.removesuffix(WRAPPED)}.weight", naming)):
        return None
    path = plain.removesuffix(".weight")
    if f"{path}.down_proj" in naming.targets and path.endswith(".experts"):
        return Module(name, path)
    if not name.endswith(WRAPPED):
        if path in naming.targets:
            return Module(name, path)
        if found := find_expert(path, naming.targets):
            return Module(name, found[0], found[1:])
    raise InvalidArgumentError(
        f"{name!r:.200} is adapted, but the model has no such projection, embedding or experts. "
        "Was the adapter made for another model?"
    )
