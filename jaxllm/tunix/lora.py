"""Finds the adapters that Qwix has put into a model, and reads them as the engine's."""

import os
import re
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxllm.errors import InvalidArgumentError
from jaxllm.files.adapters.adapter import Adapter, LowRank
from jaxllm.models.inspect import name_of

# Tunix's conversions of a projection only flatten its heads, turn it, and part keys from values.
_PLAIN_OPERATIONS = {"reshape", "transpose", "unstack"}


class Adapted(NamedTuple):
    """One weight of Tunix's."""

    name: str
    scale: float
    paths: tuple[str, ...]  # of the engine's matrices that it holds, which share one A


def find_adapted(model: nnx.Module, conversions: Iterable[Mapping[str, Any]]) -> list[Adapted]:
    """`conversions` are Tunix's rules for Hugging Face's names."""
    rules = getattr(getattr(model, "_qwix_provider", None), "_rules", [])
    if any(rule.weight_qtype or rule.act_qtype for rule in rules):
        raise InvalidArgumentError("an actor that Qwix quantizes, as in QLoRA, is not supported")
    targets = {
        x["source_keys"][0]: tuple(key.removesuffix(".weight") for key in x["target_keys"])
        for x in conversions
        if len(x["source_keys"]) == 1 and set().union(*x["ops"]) <= _PLAIN_OPERATIONS
    }
    modules, adapted = dict(nnx.iter_modules(model)), {}
    for path, _ in nnx.to_flat_state(nnx.state(model, nnx.LoRAParam)):
        name, module = re.sub(r"_lora_[ab]$", "", name_of(path)), modules.get(path[:-1])
        operation = "dot_general" if isinstance(module, nnx.Linear) else "einsum"
        own = [
            rule
            for rule in rules
            if re.fullmatch(rule.module_path, "/".join(map(str, path[:-1])))
            and operation in (rule.op_names or [operation])
        ]
        is_projection = operation == "dot_general" or hasattr(module, "w_lora_einsum_str")
        if not (is_projection and own and name in targets):
            raise InvalidArgumentError(
                f"the adapter {name_of(path)} is not supported; only Qwix's LoRA on a projection is"
            )
        # Gemma 4 scales one weight as it runs, but not that weight's adapter.
        scale = own[0].alpha / own[0].rank / (getattr(module, "w_scale", None) or 1)
        adapted[name] = Adapted(name, float(scale), targets[name])
    return list(adapted.values())


def as_adapter(adapted: list[Adapted], arrays: Mapping[str, jax.Array]) -> Adapter:
    pairs = [(arrays[f"{x.name}_lora_a"], arrays[f"{x.name}_lora_b"]) for x in adapted]
    flat = _flattened(pairs, tuple(len(x.paths) for x in adapted))
    matrices = {
        path: LowRank(a, b, x.scale, is_transposed=True)
        for x, (a, parts) in zip(adapted, flat, strict=True)
        for path, b in zip(x.paths, parts, strict=True)
    }
    return Adapter(matrices, os.urandom(32))


@partial(jax.jit, static_argnums=1)  # one launch for hundreds of small arrays
def _flattened(
    pairs: list[tuple[jax.Array, jax.Array]], counts: tuple[int, ...]
) -> list[tuple[jax.Array, list[jax.Array]]]:
    """Qwix gives A the weight's axes of input and then the rank, and B the rank and the others."""
    return [
        (a.copy().reshape(-1, len(b)), jnp.split(b.copy().reshape(len(b), -1), count, axis=1))
        for (a, b), count in zip(pairs, counts, strict=True)
    ]
