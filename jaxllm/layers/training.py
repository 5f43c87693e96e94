"""How the layers of a trainer's copy of a model differ from the engine's."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike


def hand_to_trainer(model: nnx.Module, rounds_to: DTypeLike | None) -> None:
    """Parameters that were declared with the dtype `rounds_to` become float32 master weights."""
    layer: Any
    for _, layer in list(nnx.iter_modules(model)):
        layer.is_trained = True
        for name, parameter in list(vars(layer).items()) if rounds_to else ():
            if isinstance(parameter, nnx.Param) and parameter.dtype == rounds_to:
                setattr(layer, name, nnx.Param(jax.ShapeDtypeStruct(parameter.shape, jnp.float32)))
                layer.rounds_to, layer.masters = rounds_to, (*getattr(layer, "masters", ()), name)


def is_trained(layer: nnx.Module) -> bool:
    return getattr(layer, "is_trained", False)


def read(layer: Any, name: str) -> Any:
    """A parameter's value, or None. A master weight is rounded, as the engine's copy of it is."""
    if (parameter := getattr(layer, name)) is None:
        return None
    is_master = name in getattr(layer, "masters", ())
    return parameter[...].astype(layer.rounds_to) if is_master else parameter[...]
