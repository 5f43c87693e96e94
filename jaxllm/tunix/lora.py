"""Finds the adapters that Qwix has put into a model, and merges them into its weights."""

import re
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxllm.errors import InvalidArgumentError


class Adapter(NamedTuple):
    a: str  # the names of its two parameters
    b: str
    scale: float
    product: str  # the einsum of the two that has the weight's axes

    def merge(self, weight: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
        return _merge(weight, a, b, self.scale, self.product)


def find_adapters(model: nnx.Module) -> dict[str, Adapter]:
    """By the name of the weight that each adapts."""
    rules = getattr(getattr(model, "_qwix_provider", None), "_rules", [])
    if any(rule.weight_qtype or rule.act_qtype for rule in rules):
        raise InvalidArgumentError("an actor that Qwix quantizes, as in QLoRA, is not supported")
    modules, adapters = dict(nnx.iter_modules(model)), {}
    for path, _ in nnx.to_flat_state(nnx.state(model, nnx.LoRAParam)):
        name = re.sub(r"_lora_[ab]$", "", dotted(path))
        product, operation = _product_for(modules.get(path[:-1]))
        own = [
            rule
            for rule in rules
            if re.fullmatch(rule.module_path, "/".join(map(str, path[:-1])))
            and operation in (rule.op_names or [operation])
        ]
        if not (product and own):
            raise InvalidArgumentError(
                f"the adapter {dotted(path)} cannot be merged; only Qwix's LoRA on a projection can"
            )
        # Gemma 4 scales one weight as it runs, but not that weight's adapter.
        scale = own[0].alpha / own[0].rank / (getattr(modules[path[:-1]], "w_scale", None) or 1)
        adapters[name] = Adapter(f"{name}_lora_a", f"{name}_lora_b", scale, product)
    return adapters


def dotted(path: Iterable[Any]) -> str:
    return ".".join(map(str, path))


def _product_for(module: nnx.Module | None) -> tuple[str | None, str]:
    """With the operation that Qwix intercepts there."""
    if isinstance(module, nnx.Linear):
        return "ir,ro->io", "dot_general"
    if not (adapted := getattr(module, "w_lora_einsum_str", None)):
        return None, ""
    _, a, b, _ = re.split(",|->", adapted)
    _, weight, _ = re.split(",|->", vars(module)["einsum_str"])
    return f"{a},{b}->{weight}", "einsum"


@partial(jax.jit, static_argnums=(3, 4))  # so that layers share it, and nothing is transferred
def _merge(weight: jax.Array, a: jax.Array, b: jax.Array, scale: float, product: str) -> jax.Array:
    a, b = a.astype(jnp.float32), b.astype(jnp.float32)
    return weight.astype(jnp.float32) + scale * jnp.einsum(product, a, b, precision="highest")
