"""Turns a trainer's layers into the engine's while they are traced, adapters included."""

from dataclasses import dataclass
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxllm.errors import InvalidArgumentError
from jaxllm.files.adapters.trainers import qwix_rules, qwix_scale
from jaxllm.layers.linear import PRODUCT, Linear, Matrix, declare
from jaxllm.models.decoder import CausalLM
from jaxllm.models.inspect import name_of
from jaxllm.weights.adapter_slots.layout import part_sizes
from jaxllm.weights.layout import WeightLayout
from jaxllm.weights.writing import device_writes
from pallas_kernels.backend import Backend
from pallas_kernels.low_rank import RANK_MULTIPLE, Adapters
from pallas_kernels.rounding import rounded

_QWIX_MARKS = "qwix_path", "qwix_rngs", "disable_quant_stats_update"  # on every module


class _LowRank(nnx.Module):
    def __init__(self, a: nnx.Variable[Any], b: nnx.Variable[Any], scale: float) -> None:
        self.a, self.b, self.scale = a, b, scale  # [in, rank] and [rank, out]


@dataclass(frozen=True)
class EngineForm:
    """It does to one layer what loading an engine and filling an adapter's slot do to all."""

    backend: Backend

    def plain(self, model: CausalLM) -> CausalLM:
        """An adapted matrix gets the attribute `low_rank`, whichever library adapted it."""
        rules, plain = qwix_rules(model), nnx.clone(model)
        if any(getattr(rule, "dropout", 0) for rule in rules):
            _refuse("Qwix's dropout")
        for name in [x for x in vars(plain) if x not in ("model", "lm_head")]:
            if isinstance(getattr(plain, name), nnx.Module | nnx.Variable):  # such as a value head
                delattr(plain, name)
        _unwrap(plain, (), rules)
        return plain

    def laid_out(self, part: nnx.Module, num_tokens: int) -> Any:
        low_ranks, tensors = dict[str, _LowRank](), dict[str, jax.Array]()
        layer: Any
        for path, layer in list(nnx.iter_modules(part)):
            if hasattr(layer, "low_rank"):
                low_ranks[name_of(path)] = layer.low_rank
                del layer.low_rank
        for path, layer in list(nnx.iter_modules(part)):
            for name, x in list(vars(layer).items()):
                if isinstance(x, nnx.Variable):
                    is_master = name in getattr(layer, "masters", ())
                    value = rounded(x[...], layer.rounds_to) if is_master else x[...]
                    tensors[name_of((*path, name))] = value
                    setattr(layer, name, declare(value.shape, value.dtype))
            layer.is_trained, layer.masters = False, ()
        layout = WeightLayout(part, self.backend)
        part = layout.bind(_arrays(layout, tensors))
        layers = {name_of(path): layer for path, layer in nnx.iter_modules(part)}
        for name, layer in layers.items():
            sizes = part_sizes(name, layers) if isinstance(layer, Matrix) else {}
            if sizes.keys() & low_ranks.keys():
                parts = [(low_ranks.get(path), size) for path, size in sizes.items()]
                layer.adapters = nnx.data({PRODUCT: _one_slot(layer, parts, num_tokens)})
        return part


def _unwrap(layer: Any, path: tuple[str, ...], rules: list[Any]) -> None:
    """Qwix's marks go too, or layers that are alike would each be traced."""
    for name in vars(layer).keys() & _QWIX_MARKS:
        delattr(layer, name)
    if hasattr(layer, "weight_lora_a") and issubclass(type(layer), Matrix):
        scale = qwix_scale(name_of(path), rules)
        _adapt(layer, path, _LowRank(layer.weight_lora_a, layer.weight_lora_b, scale))
        del layer.weight_lora_a, layer.weight_lora_b
    for name, child in list(vars(layer).items()):
        own = (*path, name)
        if type(child) is nnx.LoRA and isinstance(child.base_module, Linear):
            _adapt(child.base_module, own, _LowRank(child.lora_a, child.lora_b, 1.0))
            setattr(layer, name, child := child.base_module)
        if isinstance(child, nnx.LoRAParam):
            _refuse(f"the adapter {name_of(own)}")
        if isinstance(child, nnx.Module) and not isinstance(child, _LowRank):
            if not (type(child) is nnx.List or type(child).__module__.startswith("jaxllm.")):
                _refuse(f"the {type(child).__name__} at {name_of(own)}")
            _unwrap(child, own, rules)


def _adapt(layer: Any, path: tuple[str, ...], low_rank: _LowRank) -> None:
    if hasattr(layer, "low_rank"):
        _refuse(f"two adapters on {name_of(path)}")
    layer.low_rank = low_rank


def _refuse(what: str) -> NoReturn:
    raise InvalidArgumentError(
        f"batch_invariant=True does not work with {what}, since an engine could not run it"
    )


def _arrays(layout: WeightLayout, tensors: dict[str, jax.Array]) -> list[jax.Array]:
    arrays = list(map(device_writes.zeros, layout.shapes))
    for name, (index, first_row, arrangement, field, order_name) in layout.places.items():
        written = arrays[index], tensors[name], jnp.array([first_row, 0])
        if field:
            order = jnp.argsort(tensors[order_name], stable=True) if order_name else None
            arrays[index] = device_writes.write_packed(field, None, *written, order)
        else:
            arrays[index] = device_writes.write_rows(arrangement, *written)
    return arrays


def _one_slot(
    matrix: Matrix, parts: list[tuple[_LowRank | None, int]], num_tokens: int
) -> Adapters:
    rank = max(len(x.b) for x, _ in parts if x)
    rank += -rank % RANK_MULTIPLE

    def padded(x: _LowRank | None, size: int) -> tuple[jax.Array, jax.Array]:
        a, b = jnp.zeros((rank, matrix.in_size)), jnp.zeros((size, rank))
        if x is None:
            return a, b
        scaled = x.b[...].astype(jnp.float32) * np.float32(x.scale)
        return a.at[: len(scaled)].set(x.a[...].T), b.at[:, : len(scaled)].set(scaled.T)

    a, b = zip(*(padded(*x) for x in parts), strict=True)
    return Adapters(
        a=rounded(jnp.stack(a), matrix.dtype)[None, None],
        b=rounded(jnp.concatenate(b), matrix.dtype)[None, None],
        factors=jnp.ones((1, 1, 2, matrix.out_size)),
        layer=jnp.zeros(1, jnp.int32),
        ids=jnp.ones(num_tokens, jnp.int32),
        part_sizes=tuple(size for _, size in parts),
        rank=rank,
    )
